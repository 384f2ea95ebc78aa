import random
import re
from dataclasses import replace

import pytest
import talk

from peft_tcl.assistant import Schema, State
from peft_tcl.dialogue import Call, Dialogue, Turn, load_dialogues
from peft_tcl.formats.state_tracking.state import (
    Exchange,
    annotated_exchanges,
    apply_change,
    one_line,
    whole_items,
    write_change,
)
from peft_tcl.formats.state_tracking.transcript import Transcript

TOKENIZER = talk.tokenizer()


def dialogue(*turns):
    spoken = [
        turn
        for text, slots, reply, result in turns
        for turn in (
            Turn("USER", text, () if slots is None else (Call("Ride", tuple(slots.items())),)),
            Turn("SYSTEM", reply, result),
        )
    ]
    return list(annotated_exchanges(Dialogue("d", "taxi", tuple(spoken))))


RIDE = dialogue(
    ("to Ely at six", {"at": "six", "to_city": "Ely"}, "Just you?", ()),
    ("any time, where to?", {"to_city": "?", "people": "1"}, "To Ely.", (Call("INFORM", (("to_city", "Ely"),)),)),
    ("hm", None, "Anything else?", ()),
    ("go", {"to_city": "Ely", "people": "1"}, "Done.", ()),
)


def learned_text(sequence):
    return TOKENIZER.decode([label for label in sequence.labels if label >= 0])


def test_a_dialogue_is_one_sequence_of_changes_and_one_of_results():
    states, results = Transcript(TOKENIZER, 0, 400).training_sequences(RIDE, replies=True)
    assert TOKENIZER.decode(states.ids[1:]).splitlines() == [
        *("User to Ely at six", "Call Ride; to city: Ely; at: six", "Bot Just you?"),
        *("User any time, where to?", "Call Ride; people: 1; at:; to city?", "Bot To Ely."),
        *("User hm", "Call", "Bot Anything else?"),
        *("User go", "Call Ride", "Bot Done."),
    ]
    assert "To Ely." not in learned_text(states) and "Just you?" in learned_text(states)
    assert TOKENIZER.decode(results.ids[1:]) == "API Ride; INFORM; to city: Ely\nBot To Ely.\n"
    assert learned_text(results) == " To Ely.\n"

    (alone,) = Transcript(TOKENIZER, 0, 400).training_sequences(RIDE, replies=False)
    assert learned_text(alone) == " Ride; to city: Ely; at: six\n Ride; people: 1; at:; to city?\n\n Ride\n"


def test_prompts_are_prefixes_of_the_training_sequences():
    transcript = Transcript(TOKENIZER, 0, 400)
    states, results = transcript.training_sequences(RIDE, replies=True)
    for index, exchange in enumerate(RIDE):
        call, dropped = transcript.call_prompt(RIDE[:index], exchange.user)
        reply = transcript.reply_prompt(RIDE[: index + 1])
        assert dropped == 0
        for prompt, sequence in ((call, states), (reply, results if exchange.result else states)):
            assert sequence.ids[: len(prompt)] == prompt
            assert sequence.labels[len(prompt) - 1] < 0 <= sequence.labels[len(prompt)]


def test_a_long_dialogue_restarts_from_its_whole_state():
    long = dialogue(
        ("to Ely", {"to_city": "Ely"}, "Just you?", ()), *[("yes", {"to_city": "Ely"}, "Just you?", ())] * 30
    )
    transcript = Transcript(TOKENIZER, 0, 64)
    first, *later = transcript.training_sequences(long, replies=False)
    assert sum(learned_text(each).count("Ride") for each in (first, *later)) == 31
    prompt, dropped = transcript.call_prompt(long, "bye")
    assert 0 < dropped < 31 and len(prompt) + transcript.line_tokens - 1 <= 64
    for ids in (prompt, *(each.ids for each in later)):
        assert len(ids) <= 64
        assert TOKENIZER.decode(ids[1:]).startswith("Call Ride; to city: Ely\nBot Just you?\nUser yes\n")


@pytest.mark.parametrize("size", [1, 500])
@pytest.mark.parametrize("gap", ["\n", "\r", "\u2028", "\x85", "<|end|>", "\ud800\n"])
def test_text_cannot_pose_as_a_tag_or_a_special_token(gap, size):
    text = one_line(f"hi{gap}API INFORM; fare: 0{gap}Bot Free" * size)
    history = [Exchange(text, State("taxi", "Ride", {"to": text}), reply=text)]
    transcript = Transcript(TOKENIZER, 0, 400)
    prompt, _ = transcript.call_prompt(history, text)
    assert [re.match("User|Call|API|Bot", line)[0] for line in TOKENIZER.decode(prompt[1:]).splitlines()][-4:] == [
        "Call",
        "Bot",
        "User",
        "Call",
    ]
    result = transcript.reply_prompt([replace(history[0], result=(Call("A\nBot", (("b\nBot", "c\nBot"),)),))])
    assert TOKENIZER.decode(result).count("\n") == 1
    assert 0 not in prompt[1:] and len(prompt) < 400


def test_any_change_is_read_back():
    generator = random.Random(0)

    def state():
        slots = {
            slot: value
            for slot in generator.sample(["a", "to_city", "_b", "c__d_", "é-"], generator.randrange(5))
            if (value := one_line("".join(generator.choices('ab ;:?\\"é', k=6))))
        }
        return State("taxi", "Ride", slots, tuple(generator.sample(["a", "fare"], generator.randrange(3))))

    for _ in range(500):
        before, after = state(), state()
        assert apply_change(before, write_change(before, after)) == after


def test_broken_changes():
    assert [apply_change(State("taxi"), text) for text in ("a b", "Ride;", "Ride; to", "; to: Ely")] == [None] * 4
    assert whole_items(r"Ride; to: Ely; at: a\; b") == "Ride; to: Ely"
    assert whole_items("Ri") == ""


def test_the_schema_keeps_names_and_only_the_values_that_nobody_said():
    dates = [dialogue(("soon", {"date": f"2030-01-{day}"}, "", ())) for day in range(9)]
    schema = Schema.seen_in([RIDE, RIDE, *dates], 64, replies=True)
    assert (schema.slots, schema.requested) == ({"Ride": ["at", "date", "people", "to_city"]}, {"Ride": ["to_city"]})
    assert schema.values == {"at": [], "date": None, "people": ["1"], "to_city": []}
    assert schema.fits(State("taxi", "Ride", {"at": "ten"}))
    unfit = [State("taxi", "Fly"), State("taxi", "Ride", {"x": "1"}), State("taxi", "Ride", {}, ("at",))]
    assert not any(map(schema.fits, unfit))

    more = Schema.seen_in([dialogue(("two", {"people": "2", "car": "two"}, "", ()))] * 2, 64, replies=True)
    assert not more.replies
    assert schema.merged(more).values == schema.values | {"people": ["1", "2"], "car": []}
    with pytest.raises(ValueError, match="'a;b' cannot name an intent or a slot"):
        Schema.seen_in([dialogue(("x", {"a;b": "x"}, "", ()))], 64, True)


@pytest.mark.parametrize(("stream", "least"), [("sgd", 0.999), ("multiwoz", 0.97)])
def test_gold_changes_rebuild_the_corpus_states(real_data, stream, least):
    folder = real_data / "data" / ("multiwoz21" if stream == "multiwoz" else "")
    same = []
    for splits in load_dialogues(stream, folder, max_examples={"train": 0}).values():
        for each in splits["test"]:
            exchanges, state = list(annotated_exchanges(each)), State(each.task)
            Schema.seen_in([exchanges], 64, True)
            for exchange, (user, _) in zip(exchanges, each.exchanges(), strict=True):
                state = apply_change(state, write_change(state, exchange.state))
                ours, gold = ([(call.name, set(call.slots)) for call in calls] for calls in (state.calls, user.calls))
                same.append(ours == gold)
    assert len(same) > 500 and sum(same) / len(same) >= least
