from dataclasses import asdict, replace

import pytest
import talk
import tiny
import torch
from llguidance import LLMatcher

from peft_tcl.assistant import Schema, predict_dialogues, score_dialogues
from peft_tcl.assistant.decoding import Decoder
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.grammar import vocabulary
from peft_tcl.dialogue import Call, read_dialogues
from peft_tcl.formats.state_tracking.grammar import change_grammar
from peft_tcl.formats.state_tracking.state import Exchange, State, write_change

TOKENIZER = talk.tokenizer()
SCHEMA = Schema(
    slots={"Ride": ["date", "people", "to_city"], "Réserve/*": ["to_city"], "Stop": []},
    requested={"Ride": ["fare"], "Réserve/*": [], "Stop": []},
    values={"date": None, "people": ["1", 'a "b"; \\'], "to_city": []},
    max_length=128,
    replies=True,
)
SAID = 'go to "St Ives"; or São Paulo \\ 🚕 \x00\x7f /* now'


def untrained_model(base):
    model = tiny.bank_model(["a", "b", "c"], base)
    require_bank(model).update(task_info={task: {"dialogue": asdict(SCHEMA)} for task in model.task_names})
    return model


@pytest.mark.parametrize(
    ("change", "allowed"),
    [
        ("", True),
        (" Stop", True),
        (" Ride; to city: St Ives; people: 1; fare?", True),
        (' Réserve/*; to city: Ives"\\; or São Paulo \\\\ 🚕', True),
        (' Ride; people: a "b"\\; \\\\; to city:; date: 2031-05-06', True),
        (" Fly", False),
        (" Stop; fare?", False),
        (" Ride; to city: Ely", False),
        (" Ride; to city: Ive", False),
        (" Ride; people: 2", False),
        (" Ride; fare: St", False),
        (" Ride" + "; fare?" * 5, False),
    ],
)
def test_the_grammar_allows_the_schema_and_what_was_said(change, allowed):
    matcher = LLMatcher(vocabulary(TOKENIZER), change_grammar(SCHEMA, SAID), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    assert (matcher.consume_tokens(TOKENIZER(f"{change}\n")["input_ids"]) and matcher.is_accepting()) == allowed


@pytest.mark.parametrize(("model_type", "limit"), [("gpt2", 128), ("llama", 128), ("gpt2", 9)])
def test_even_an_untrained_model_makes_only_valid_calls(model_type, limit):
    base = talk.base_model(model_type=model_type)
    torch.manual_seed(2)  # Some random adapters never fill a slot.
    model = untrained_model(base)
    rambling = torch.zeros(512).index_fill(0, torch.tensor(TOKENIZER("\n")["input_ids"]), -20.0)
    model.get_output_embeddings().register_forward_hook(lambda head, inputs, logits: logits + rambling)
    turns = [(task, [], SAID[start:]) for task in model.task_names for start in range(0, 32, 4)]
    assert not all(each.valid for each in Decoder(model, TOKENIZER, False, limit).track(turns))
    decoder = Decoder(model, TOKENIZER, True, limit)
    first = decoder.track(turns)
    later = [(task, [Exchange(text, each.state)], "yes") for (task, _, text), each in zip(turns, first, strict=True)]
    tracked = first + decoder.track(later)
    assert all(each.valid and SCHEMA.fits(each.state) for each in tracked)
    assert any(each.cut_short for each in tracked) and (limit == 9 or any(each.state.slots for each in tracked))
    assert [decoder.track([turn])[0] for turn in turns[::5]] == first[::5]


@pytest.mark.parametrize(("model_type", "constrained"), [("gpt2", True), ("llama", True), ("llama", False)])
def test_dialogues_that_remember_get_the_same_lines_from_fewer_tokens(model_type, constrained, dialogues_file):
    model, counted = untrained_model(talk.base_model(model_type=model_type)), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counted.append(inputs[0].numel()))
    logged = [each for own in read_dialogues(dialogues_file).values() for each in own][::3]
    # The longest outgrow the context, so that their prompts change at the start.
    dialogues = [replace(each, task="abc"[n % 3], turns=each.turns * (1 + n % 3)) for n, each in enumerate(logged)]
    options = {"routed": False, "constrained": constrained, "max_new_tokens": 7, "batch_size": 3}

    remembered, tokens = predict_dialogues(model, TOKENIZER, dialogues, **options), sum(counted)
    assert model.config._attn_implementation == "sdpa" and not model.get_output_embeddings()._forward_pre_hooks
    assert len({row["change"] for row in remembered if "change" in row}) > 2
    model.set_attn_implementation("eager")  # which leaves it all to `generate`
    assert predict_dialogues(model, TOKENIZER, dialogues, **options) == remembered
    assert tokens < 0.7 * (sum(counted) - tokens)


def test_a_tokenizer_that_cannot_be_constrained_names_the_way_out():
    with pytest.raises(ValueError, match="constrained=False"):
        Decoder(untrained_model(None), tiny.tokenizer())


def test_evaluation_scores_the_whole_state_and_never_reads_the_gold_one(learned, dialogues_file):
    dialogues = [each for own in read_dialogues(dialogues_file).values() for each in own[:2]]
    rows = predict_dialogues(*learned, dialogues)
    assert [row["kind"] for row in rows[:5]] == ["api", "response", "api", "response", "response"]
    assert rows[2]["change"] == "Ride; people: 1; fare?"
    assert rows[2]["prediction"] == 'Ride(to_city="Ely",people="1",fare="?")'
    for scores in score_dialogues(rows).values():
        assert scores["known"]["jga"] == scores["routed"]["jga"] == scores["routed"]["routing_accuracy"] == 100
        assert scores["known"]["eer"] == 0

    def mislabelled(dialogue):
        wrong = (Call("Fly", (("to_city", "Rome"),)),)
        turns = tuple(replace(turn, calls=wrong) if turn.calls else turn for turn in dialogue.turns)
        return replace(dialogue, turns=turns, task="hotel")

    def calls(rows, column):
        return [row[column] for row in rows if row["kind"] == "api"]

    others = predict_dialogues(*learned, list(map(mislabelled, dialogues)))
    assert calls(others, "routed_prediction") == calls(rows, "routed_prediction")
    assert calls(others, "prediction")[4:] == calls(rows, "prediction")[4:]
    assert score_dialogues(others)["hotel"]["known"]["jga"] == 0


def test_a_new_intent_can_remove_the_slots_of_the_last_as_in_training():
    before = State("a", "Ride", {"date": "Monday", "people": "1", "to_city": "Ely"})
    after = State("a", "Réserve/*", {"to_city": "Ely"})
    change = write_change(before, after)
    script = iter(TOKENIZER(f" {change}\n")["input_ids"])
    model = untrained_model(talk.base_model(max_position_embeddings=256))
    require_bank(model).update(task_info={"a": {"dialogue": asdict(replace(SCHEMA, max_length=256))}})
    model.get_output_embeddings().register_forward_hook(
        lambda head, inputs, logits: logits.index_fill(-1, torch.tensor(next(script)), 99.0)
    )
    (tracked,) = Decoder(model, TOKENIZER).track([("a", [Exchange("to Ely", before)], "book it")])
    assert (tracked.change, tracked.state) == ("Réserve/*; date:; people:", after)
