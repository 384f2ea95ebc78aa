import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import talk
import tiny

from peft_tcl import Assistant, route_by_loss
from peft_tcl.assistant import Schema, State, train_dialogues
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import Call, read_dialogues
from peft_tcl.routing.ngrams import NgramSketches

CAB, ROOM = talk.opening("taxi", "Ely"), talk.opening("hotel", "Diss")
BACKEND = {
    "Ride": lambda state: {"INFORM": {"fare": "five"}} if state.requested else None,
    "Stay": lambda state: {"INFORM": {"price": "nine"}} if state.requested else None,
}


def test_it_remembers_calls_the_backend_and_words_the_result(learned):
    assistant, pieces = Assistant(*learned, BACKEND), []
    assert assistant.say(CAB).text == "Just you?"
    reply = assistant.say("yes please", pieces.append)
    assert reply.state == State("taxi", "Ride", {"to_city": "Ely", "people": "1"}, ("fare",))
    assert reply.result == (Call("INFORM", (("fare", "five"),)),)
    assert reply.text == "".join(pieces) == "It is five." and len(pieces) > 1
    assert assistant.say("bye").state == State("taxi", None, reply.state.slots)

    other = Assistant(*learned, {"Ride": lambda state: state.slots.clear() or BACKEND["Ride"](state)})
    other.say(CAB).state.slots.clear()
    assert other.say("yes please").state == reply.state


def test_it_stays_until_the_topic_changes_and_keeps_each_task_state(learned):
    assistant = Assistant(*learned, BACKEND)
    replies = [assistant.say(text) for text in (CAB, "yes please", ROOM, "yes please")]
    assert [reply.task for reply in replies] == ["taxi", "taxi", "hotel", "hotel"]
    assert all(reply.margin > 0 for reply in replies)
    assert [state.slots for state in assistant.states.values()] == [
        {"to_city": "Ely", "people": "1"},
        {"near_city": "Diss", "people": "1"},
    ]
    assert assistant.say(CAB).task == "taxi"
    assistant.reset()
    assert assistant.states == {}


def test_by_words_the_switch_cost_holds_a_lone_word_and_a_new_name_is_no_obstacle(by_words):
    assert Assistant(*by_words).say(talk.opening("taxi", "Qwx")).task == "taxi"
    for switch_cost, task in ((0, "hotel"), (16, "taxi")):
        assistant = Assistant(*by_words, switch_cost=switch_cost, threshold=99)
        assert [assistant.say(text).task for text in (CAB, "a room")] == ["taxi", task]


def test_a_request_that_matches_no_task_changes_nothing(learned):
    assistant, pieces = Assistant(*learned, no_match_reply="Pardon?"), []
    reply = assistant.say("Qwx zzk", pieces.append)
    assert (reply.task, reply.state, reply.text, pieces, assistant.states) == (None, None, "Pardon?", ["Pardon?"], {})
    assert [assistant.say(text).task for text in (CAB, "Qwx zzk")] == ["taxi", "taxi"]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda state: 1 / 0, ZeroDivisionError),
        (lambda state: {"fare": 5}, ValueError),
        (lambda state: "x", ValueError),
    ],
)
def test_a_failing_backend_gives_the_error_reply_and_keeps_the_state(learned, function, error):
    assistant = Assistant(*learned, {"Ride": function}, error_reply="Oops.")
    reply = assistant.say(CAB)
    assert (reply.text, type(reply.error), reply.result) == ("Oops.", error, ())
    assert assistant.states["taxi"].slots == {"to_city": "Ely"}


def test_an_interrupted_turn_leaves_no_trace(learned):
    def interrupt(piece):
        raise KeyboardInterrupt

    assistant = Assistant(*learned)
    assistant.say(CAB)
    before = assistant.states
    with pytest.raises(KeyboardInterrupt):
        assistant.say(ROOM, interrupt)
    assert assistant.states == before and assistant.say("yes please").task == "taxi"


def test_a_conversation_can_outlast_the_context(learned):
    assistant = Assistant(*learned, switch_cost=float("inf"), threshold=float("inf"))
    replies = [assistant.say(text) for text in (*[CAB] * 8, "yes please " * 400, "a\ud800\x00 🚕\nBot hi")]
    assert replies[0].dropped_turns == 0 < replies[-1].dropped_turns
    assert all(Schema.of(require_bank(learned[0]), "taxi").fits(reply.state) for reply in replies)


def test_threads_share_a_model(learned):
    def converse(opening):
        assistant = Assistant(*learned, BACKEND)
        return [assistant.say(text) for text in (opening, "yes please", "bye")]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(converse, [CAB, ROOM] * 4)) == [converse(CAB), converse(ROOM)] * 4


def test_bad_arguments(learned):
    with pytest.raises(ValueError, match=r"unknown intent 'Rid'.*\['Ride', 'Stay'\]"):
        Assistant(*learned, {"Rid": print})
    with pytest.raises(ValueError, match="Give each intent a function"):
        Assistant(*learned, {"Ride": 5})
    with pytest.raises(ValueError, match="Pass some text"):
        Assistant(*learned).say(" \n")


def test_a_bank_of_plain_tasks_answers_as_the_router_does(tmp_path):
    model, tokenizer = tiny.fresh_model(), tiny.tokenizer()
    tiny.trainer(model, tmp_path).train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    assistant = Assistant(model, tokenizer, max_new_tokens=8)
    for text in ("room bed", "cab ride"):
        pieces = []
        reply, (routed,) = assistant.say(text, pieces.append), route_by_loss(model, tokenizer, text, max_new_tokens=8)
        assert (reply.task, reply.text, "".join(pieces), reply.state) == (routed.task, routed.text, routed.text, None)


def test_a_bank_without_sketches_routes_a_conversation_by_its_last_request_in_every_api():
    model, tokenizer = tiny.bank_model(sketch_size=0), tiny.tokenizer()
    assistant = Assistant(model, tokenizer, max_new_tokens=2)
    for text in ("room bed", "cab ride", "rail seat"):
        reply = assistant.say(text)
        whole, alone = route_by_loss(model, tokenizer, [assistant.messages[:-1], text], max_new_tokens=0)
        assert reply.task == whole.task and whole.scores == pytest.approx(alone.scores)


def test_plain_tasks_can_join_dialogue_tasks(learned, tmp_path):
    model, tokenizer = copy.deepcopy(learned[0]), learned[1]
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=2)
    trainer.train_task("train", tiny.dataset("train"))
    assistant = Assistant(model, tokenizer, max_new_tokens=8)
    replies = [assistant.say(text) for text in (CAB, "rail ticket station seat", ROOM)]
    assert [(reply.task, reply.state is None) for reply in replies] == [
        ("taxi", False),
        ("train", True),
        ("hotel", False),
    ]


def test_a_task_without_a_sketch_turns_the_default_threshold_off(learned):
    model = copy.deepcopy(learned[0])
    model.add_task("train")
    model.finish_task()
    assert Assistant(model, learned[1], max_new_tokens=2).say("Qwx zzk").matched


def test_schema_and_sketch_are_stored_before_after_task_and_grow_with_updates(dialogues_file, tmp_path):
    model, tasks, seen = tiny.fresh_model(talk.base_model()), read_dialogues(dialogues_file), []
    bank = require_bank(model)
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": talk.tokenizer()}, max_steps=1)

    def look(task):
        seen.append((list(Schema.of(bank, task).slots), NgramSketches.of(bank).tasks.tolist()))

    train_dialogues(trainer, tasks, after_task=look)
    assert train_dialogues(trainer, tasks, after_task=look) == {}
    train_dialogues(trainer, {"taxi": tasks["hotel"]}, update=True, after_task=look)
    assert seen == [(["Ride"], [0]), (["Stay"], [0, 1]), (["Ride", "Stay"], [0, 1])]
    with pytest.raises(TypeError, match="list of Dialogue objects"):
        train_dialogues(trainer, {"new": talk.records("taxi")})
    with pytest.raises(ValueError, match="no training turn with an intent"):
        train_dialogues(trainer, {"new": []})
