import json

import pytest

from peft_tcl.dialogue import Call, Dialogue, Turn, load_dialogues, load_stream, read_dialogues
from peft_tcl.dialogue.examples import dialogue_examples
from peft_tcl.dialogue.streams import load_topic_changes


def test_a_stream_has_the_same_turns_whole_as_windowed(corpora):
    corpora.sgd()
    windowed = load_stream("sgd", corpora.root, mode="e2e")
    for task, splits in load_dialogues("sgd", corpora.root).items():
        for split, dialogues in splits.items():
            rows = [row for dialogue in dialogues for row in dialogue_examples(dialogue, "e2e")]
            assert rows and rows == windowed[task][split].to_list()
    with pytest.raises(ValueError, match="for sgd, sgd15 and multiwoz, which annotate the state"):
        load_dialogues("taskmaster", corpora.root)


def test_a_turn_of_a_mixed_dialogue_belongs_to_the_service_that_answers(corpora):
    turns = [
        turn
        for text, service in (("A bus.", "Buses_1"), ("Fine. Will it rain?", "Weather_1"))
        for turn in (corpora.sgd_user(text), corpora.sgd_system("") | {"frames": [{"service": service, "actions": []}]})
    ]
    corpora.sgd()
    corpora.write("sgd/test/dialogues_001.json", [{"dialogue_id": "m", "services": ["a", "b"], "turns": turns}])
    assert load_topic_changes(corpora.root) == [[["A bus.", "sgd_buses"], ["Fine. Will it rain?", "sgd_weather"]]]
    assert load_topic_changes(corpora.root, "validation") == []


def test_own_dialogues_keep_values_as_typed_and_take_their_task_from_the_file(tmp_path):
    (tmp_path / "taxi.json").write_text(
        '[{"id": 7, "turns": [{"user": "Hi", "intent": "Ride", "slots": {"tip": 1.50, "van": true, "at": null}, '
        '"requested": ["fare"], "result": {"OK": {}}, "reply": "Yes"}, {"user": "Bye"}]}]',
        encoding="utf-16",
    )
    ride = Call("Ride", (("tip", "1.50"), ("van", "True"), ("fare", "?")))
    turns = (Turn("USER", "Hi", (ride,)), Turn("SYSTEM", "Yes", (Call("OK"),)), Turn("USER", "Bye"), Turn("SYSTEM", ""))
    assert read_dialogues(tmp_path) == {"taxi": [Dialogue("7", "taxi", turns)]}


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("Hi", "a turn is 'Hi'"),
        ({"reply": "Hi"}, "'user' is missing or empty"),
        ({"user": "Hi", "slot": {}}, "unknown key 'slot'"),
        ({"user": "Hi", "User": "Ho"}, "'user' twice"),
        ({"user": "Hi", "slots": {"to": "Ely"}}, "slots and no 'intent'"),
        ({"user": "Hi", "intent": "Go", "slots": {"to city": "Ely"}}, "Use _ for a space"),
        ({"user": "Hi", "intent": "Go", "slots": {"to": ["Ely"]}}, "'to' holds a list"),
        ({"user": "Hi", "intent": "Go", "requested": "fare"}, "a list of slot names"),
        ({"user": "Hi", "result": {"fare": 5}}, "the act 'fare' is '5'"),
    ],
)
def test_a_fault_is_named_with_its_line_and_turn(tmp_path, turn, message):
    good = {"user": "Hi"}
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"turns": [good, last]}) for last in (good, turn)))
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: turn 2: .*{message}"):
        read_dialogues(tmp_path / "a.jsonl")
