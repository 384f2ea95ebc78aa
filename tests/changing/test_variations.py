import copy
from itertools import islice

import chats
import pytest
import tiny

from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.tools import Toolset
from peft_tcl.training.correction.variations import variations

PROPERTIES = {"city": {}, "kind": {"enum": ["imax", "3d", 4]}, "cinema": {}, "seats": {}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLSET = Toolset([{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}], {"find": {}})


def talk(*said, **arguments):
    turns = [chats.user(each) if isinstance(each, str) else each for each in said]
    return checked_messages([*turns, chats.calls(("find", arguments))])


def gist(messages):
    return [turn["content"] for turn in messages[:-1]], messages[-1]["tool_calls"][0]["function"]["arguments"]


def varied(*talks, seed=0):
    return list(map(gist, variations(talks, TOOLSET, seed)))


def test_an_optional_argument_goes_with_its_words_or_takes_another_listed_value():
    assert varied(talk("An IMAX film in Ely", city="Ely", kind="imax")) == [
        (["An film in Ely"], {"city": "Ely"}),
        (["An 3d film in Ely"], {"city": "Ely", "kind": "3d"}),
    ]


def test_values_pass_between_corrections_and_change_in_every_turn_but_the_systems():
    system = {"role": "system", "content": "We are in Ely."}
    first = talk(system, "Ely, not Elyria", chats.reply("In Ely?"), "Yes", city="Ely")
    found = varied(first, talk("2 seats in C:\\1 (York)", city="C:\\1 (York)", seats=2))
    expected = [
        (["We are in Ely.", "C:\\1 (York), not Elyria", "In C:\\1 (York)?", "Yes"], {"city": "C:\\1 (York)"}),
        (["We are in Ely.", "Ely, not Elyria", "In Ely?", "Yes 2."], {"city": "Ely", "seats": 2}),
        ([" seats in C:\\1 (York)"], {"city": "C:\\1 (York)"}),
        (["2 seats in Ely"], {"city": "Ely", "seats": 2}),
    ]
    assert sorted(found, key=repr) == sorted(expected, key=repr)


def test_a_value_is_found_in_a_script_without_spaces():
    assert varied(talk("在北京的星光影院看", city="北京", cinema="星光影院")) == [(["在北京的看"], {"city": "北京"})]


def test_a_new_value_is_not_taken_for_another_arguments_old_one():
    found = varied(
        talk("London to Paris", city="London", cinema="Paris"), talk("Paris, Rome", city="Paris", cinema="Rome")
    )
    assert (["Paris to Rome"], {"city": "Paris", "cinema": "Rome"}) in found
    assert (["London, Paris"], {"city": "London", "cinema": "Paris"}) in found


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("Ely for 7 at 7:30 on 7/7", {"seats": 7}, "Ely for at 7:30 on 7/7"),
        ("Find us one in Ely, US", {"cinema": "US"}, "Find us one in Ely,"),
    ],
)
def test_only_a_values_own_words_go(text, arguments, expected):
    assert varied(talk(text, city="Ely", **arguments)) == [([expected], {"city": "Ely"})]


def test_a_tools_result_stays_as_it_is():
    result = chats.result({"stars": 2, "price": 2.5})
    (found,) = varied(talk("Films?", chats.calls(("find", {})), result, "Ely for 2", city="Ely", seats=2))
    assert found == (["Films?", "", result["content"], "Ely for"], {"city": "Ely"})


def test_a_listed_value_may_be_optional():
    schema = {"properties": {"kind": {"anyOf": [{"enum": ["imax", "3d"]}, {"type": "null"}]}}, "required": ["kind"]}
    toolset = Toolset([{"type": "function", "function": {"name": "find", "parameters": schema}}], {"find": {}})
    assert list(map(gist, variations([talk("In imax", kind="imax")], toolset, 0))) == [(["In 3d"], {"kind": "3d"})]


def test_nothing_is_said_or_unsaid_that_bears_on_another_call():
    calls = chats.calls(("find", {"city": "Ely", "kind": "imax"}), ("find", {"city": "York", "kind": "imax"}))
    both = checked_messages([chats.user("Ely or York in imax"), calls])
    found = list(variations([both, talk("Bath Rex", city="Bath", cinema="Rex")], TOOLSET, 0))
    assert [each[0]["content"] for each in found if len(each[-1]["tool_calls"]) == 2] == ["Ely or Bath in imax"]


@pytest.mark.parametrize(
    "messages",
    [
        talk("two seats in SF", city="San Francisco", seats=2),
        talk("True, [1] or None", city="", cinema=True, seats=[1], kind=None),
        talk("Odeon", cinema="Odeon"),
        checked_messages([chats.user("imax"), chats.reply("imax")]),
        [],
        talk("The York Grill in York", city="York", cinema="York Grill"),
        talk("Screen 2 for two", cinema="2", seats=2),
        talk("Ely for 3 on May 3", city="Ely", seats=3),
    ],
    ids=["unsaid", "no text or number", "nothing left", "no call", "token ids", "within", "equal", "short and twice"],
)
def test_some_corrections_have_none(messages):
    assert varied(messages) == []


def test_none_has_the_request_of_a_correction():
    talks = talk("Ely Odeon", city="Ely", cinema="Odeon"), talk("Ely", city="Ely", cinema="Rex")
    assert varied(*talks) == []


@pytest.mark.parametrize("seed", range(5))
def test_each_correction_gets_its_first_before_any_gets_a_second_and_is_left_as_it_was(seed):
    talks = [talk(f"Town{n} at Rex{n}, imax", city=f"Town{n}", cinema=f"Rex{n}", kind="imax") for n in range(6)]
    given = copy.deepcopy(talks)
    first = [gist(each)[1] for each in islice(variations(talks, TOOLSET, seed), 6)]
    assert sorted((each["city"], len(each)) for each in first) == [(f"Town{n}", 2) for n in range(6)]
    assert varied(*talks, seed=seed) == varied(*talks, seed=seed) != varied(*talks, seed=seed + 1)
    assert talks == given


def test_a_learned_argument_is_kept_from_the_same_call_without_its_words(tmp_path, monkeypatch):
    """The task writes no conversations here, so only the variation stands in the way of that shortcut."""
    monkeypatch.setattr("peft_tcl.training.correction.task.rehearsal", lambda *_: [])
    tokenizer = chats.tokenizer()

    def log(word, **more):
        said = f"I{word} need a cab ride with a taxi driver to Ely, and one hotel room for this night near Ely"
        return chats.logs([chats.user(said), chats.calls(("book_ride", {"to": "Ely", **more}))])

    def trained(seed):
        base = chats.base_model(tokenizer)
        model = tiny.fresh_model(base, adapter_type="lora", rank=16 + seed)
        options = {"processing_class": tokenizer}
        trainer = tiny.trainer(
            model, tmp_path / str(seed), options=options, max_steps=30, seed=seed, schemas_in_prompt=False
        )
        trainer.train_task("rides", log(""))
        return trainer

    def loss_once_corrected(trainer):
        assert trainer.correct_task("rides", log(" Ash", stops="Ash"), max_damage=1).fixed == 1
        loss = trainer.evaluate_task("rides", log(""))["completion_loss"]
        trainer.model.rollback_task("rides")
        return loss

    trainers = [trained(seed) for seed in range(4)]  # Not every one takes the shortcut.
    held = max(map(loss_once_corrected, trainers))
    monkeypatch.setattr("peft_tcl.training.correction.task.VARIED", 0)
    assert any(held < 0.3 * loss_once_corrected(trainer) for trainer in trainers)
