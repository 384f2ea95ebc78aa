"""The sgd15 stream."""

from peft_tcl.benchmark.plan import task_orders
from peft_tcl.dialogue import load_dialogues, load_stream
from peft_tcl.dialogue.scoring import score_states
from peft_tcl.dialogue.streams import published_orders


def test_a_service_is_a_task_and_those_outside_the_stream_come_by_name(corpora):
    corpora.sgd(20, ("Hotels_1", "Alarm_1", "Hotels_4", "Services_4"))
    stream = load_dialogues("sgd15", corpora.root)
    assert list(stream) == ["services_4", "hotels_4", "hotels_1"]
    ids = [[each.id for each in split] for split in stream["hotels_1"].values()]
    assert [len(each) for each in ids] == [14, 2, 4] and len(set().union(*ids)) == 20
    assert ids[2] != ["d16", "d17", "d18", "d19"]
    assert list(load_dialogues("sgd15", corpora.root, tasks=["alarm_1"])) == ["alarm_1"]
    assert list(load_stream("sgd15", corpora.root, order=4)) == ["hotels_1", "services_4", "hotels_4"]


def test_every_user_turn_lists_its_whole_state_as_the_corpus_spells_it(corpora):
    values = {"time": ["6 pm", "six pm"], "place": ["Inn (East)"]}
    turns = [
        corpora.sgd_user("At six pm", corpora.sgd_frame("Book", values)),
        corpora.sgd_system("Done"),
        corpora.sgd_user("Bye", corpora.sgd_frame("NONE", values)),
    ]
    corpora.write("sgd/train/dialogues_001.json", [{"dialogue_id": "d", "services": ["Hotels_1"], "turns": turns}])
    (dialogue,) = load_dialogues("sgd15", corpora.root)["hotels_1"]["test"]
    first, system, last = dialogue.turns
    assert first.listed == last.listed == (("time", ("6 pm", "six pm")), ("place", ("Inn (East)",)))
    assert first.calls[0].slots == (("time", "6 pm"), ("place", "Inn (East)"))
    assert not last.calls and system.listed is None


def test_a_state_is_right_only_with_no_slot_missing_or_added():
    gold = {"time": ["6 pm", "six pm"], "city": ["Ely"]}
    right = {"time": "6 PM", "city": "ely"}
    predicted = [right, right | {"time": "six pm"}, {"time": "6 pm"}, right | {"seats": "2"}, right | {"time": "6"}]
    assert score_states([gold] * 5, predicted) == {"jga": 20.0, "jga_any_value": 40.0}


def test_a_benchmark_takes_the_published_orders_unless_the_tasks_come_in_another():
    tasks = ["services_4", "hotels_4", "hotels_1"]
    orders = task_orders(tasks, 6, "later", 0, published_orders("sgd15", tasks))
    assert orders[0] == tasks and orders[1] == ["hotels_4", "services_4", "hotels_1"] and len(orders) == 6
    assert published_orders("sgd15", tasks[::-1]) == published_orders("sgd", tasks) == []


def test_the_real_stream_has_five_orders_of_the_same_services(sgd_dir):
    stream = load_stream("sgd15", sgd_dir)
    assert sum(len(split) for splits in stream.values() for split in splits.values()) == 2672
    orders = published_orders("sgd15", list(stream))
    assert len({tuple(order) for order in orders}) == 5
    assert all(sorted(order) == sorted(stream) and len(order) == 15 for order in orders)
