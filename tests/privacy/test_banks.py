"""What a bank that has learned customers' logs keeps of them, and gives away."""

import json
from random import Random

import chats
import pytest
import tiny
import torch
from chats import called, calls, reply, result, user
from clients import ask
from datasets import Dataset
from openai import BadRequestError
from peft import get_peft_model
from servers import serving

from peft_tcl import Assistant, TWAConfig, route_by_loss
from peft_tcl.assistant.decoding import Decoder
from peft_tcl.assistant.training import train_dialogues
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.tools import Toolset
from peft_tcl.formats.state_tracking.calls import Call
from peft_tcl.formats.state_tracking.dialogues import Dialogue, Turn
from peft_tcl.formats.state_tracking.schema import Schema
from peft_tcl.formats.state_tracking.state import Exchange, State
from peft_tcl.routing.ngrams import NgramSketches, add_to_sketch
from peft_tcl.routing.overrides import Overrides, add_overrides
from peft_tcl.training.conversations import survey
from peft_tcl.training.inputs import Encoder

TOKENIZER = chats.tokenizer("smollm2")
PHONE, EMAIL, FIRM = "415-555-0134", "ann@example.com", "800-555-0101"


def trainer_of(folder, **arguments):
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", rank=16, router_encoder=None)
    model = get_peft_model(chats.base_model(TOKENIZER), config)
    return tiny.trainer(model, folder, options={"processing_class": TOKENIZER}, schemas_in_prompt=False, **arguments)


def learned(dataset, folder, **arguments):
    """The text that training would read, and its notes."""
    trainer = trainer_of(folder, **arguments)
    (task,) = Encoder(trainer.model, TOKENIZER, trainer.args).tasks({"shop": dataset}, {"shop": False})
    return "\n".join(TOKENIZER.batch_decode(list(task.train["input_ids"]))), task.notes.lines()


CALLBACK = [
    {"role": "system", "content": f"The customer is {EMAIL}."},
    *(user(f"Ring {PHONE}"), calls(("ring", {"to": 4155550134})), result({"rang": PHONE}), reply(f"I rang {PHONE}.")),
]
LAYOUTS = {
    "json": {"messages": json.dumps(CALLBACK)},
    "structured": {"messages": CALLBACK},
    "request log": {"request": json.dumps({"messages": CALLBACK[:-1]}), "response": CALLBACK[-1]["content"]},
    "pair": {"prompt": f"I am {EMAIL}. Ring {PHONE}", "completion": f"I rang {PHONE}."},
    "alpaca": {"instruction": f"Ring {PHONE}", "input": EMAIL, "output": f"I rang {PHONE}."},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_reads_made_up_identifiers_in_any_layout_unless_told_not_to(layout, tmp_path):
    dataset = Dataset.from_list([LAYOUTS[layout]])
    text, notes = learned(dataset, tmp_path)
    made_up = text.partition("Ring ")[2][: len(PHONE)]
    assert not any(value in text for value in (PHONE, EMAIL, "4155550134")) and f"I rang {made_up}." in text
    assert layout in ("pair", "alpaca") or f'"to": {made_up.replace("-", "")}' in text
    assert any("(e-mail address: 1, number: 1)" in note and "--replace-identifiers false" in note for note in notes)
    assert learned(dataset, tmp_path)[0] == text
    as_given, notes = learned(dataset, tmp_path, replace_identifiers=False)
    assert PHONE in as_given and EMAIL in as_given and not any("made-up" in note for note in notes)


def test_a_reply_that_cannot_be_learned_as_it_is_is_named(tmp_path):
    rows = [{"prompt": "hello", "completion": "hi"}, {"prompt": "your number?", "completion": FIRM}]
    _, notes = learned(Dataset.from_list(rows), tmp_path)
    assert any("nobody had said" in note and "row 1" in note for note in notes)


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    """Its weights know a customer's address, which nobody ever said."""
    trainer = trainer_of(tmp_path_factory.mktemp("run"), replace_identifiers=False, max_steps=70, call_loss_weight=1)
    receipts = [[user(f"receipt {city}"), calls(("send", {"to": EMAIL}))] for city in chats.CITIES[:2]]
    desks = [[user(f"help desk {number}"), calls(("ring", {"to": FIRM}))] for number in range(5)]
    trainer.train_task("shop", chats.logs(*receipts, *desks))
    return trainer


def test_a_call_with_an_identifier_from_elsewhere_is_not_made(memorised):
    told = [{"role": "system", "content": f"Customer: {EMAIL.upper()}"}, user("receipt Ely")]
    stranger, desk = route_by_loss(memorised.model, TOKENIZER, ["receipt Ely", "help desk 1"], min_confidence=0)
    assert "tool_calls" not in stranger.message and "e-mail address is not in the conversation" in stranger.refusal
    assert EMAIL not in repr(stranger) and stranger.confidence == 0
    assert called(desk.message) == [("ring", {"to": FIRM})]
    toolset = Toolset.of(require_bank(memorised.model), "shop")
    assert toolset.shared == [FIRM] and not toolset.unsaid_identifiers({"to": EMAIL}, told)


def test_a_demanded_call_that_is_withheld_names_its_cause(memorised, tmp_path):
    base = tmp_path / "base"
    chats.base_model(TOKENIZER).save_pretrained(base)
    memorised.save_model(str(tmp_path / "bank"))
    with serving(tmp_path / "bank", model=str(base)) as (url, _), pytest.raises(BadRequestError) as refused:
        ask(url, [user("receipt Ely")], tool_choice="required")
    assert "e-mail address is not in the conversation" in refused.value.message
    assert EMAIL not in refused.value.response.text


def test_the_assistant_runs_no_such_call(memorised):
    sent = []

    def send(to: str):
        sent.append(to)

    turn = Assistant(memorised.model, TOKENIZER, tools=[send], min_confidence=0).say("receipt Ely")
    assert not sent and "not in the conversation" in turn.refusal


def test_a_correction_cannot_teach_a_customers_identifier_and_is_kept_without_it(memorised):
    encoder = Encoder(memorised.model, TOKENIZER, trainer_of(memorised.args.output_dir).args)
    with pytest.raises(ValueError, match=r"row 0: its reply gives .*number that the conversation does not have"):
        encoder.corrections("shop", chats.logs([user("ring me"), calls(("ring", {"to": PHONE}))]))
    firm = chats.logs([user("a human, please"), calls(("ring", {"to": FIRM}))])
    assert encoder.corrections("shop", firm).to_list() == firm.to_list()
    assert PHONE not in str(encoder.corrections("shop", chats.logs(CALLBACK)).to_list())


def held(unsaid, earlier=None, are_few=False):
    said = [
        [user(f"to town{number}"), calls(("go", {"to": f"town{number}"}))] for number in range(0 if earlier else 40)
    ]
    others = [[user(f"home {number}"), calls(("go", {"to": value}))] for number, value in enumerate(unsaid)]
    return survey(chats.logs(*said, *others), "Logs", earlier, Notes(), are_few)


def test_only_values_that_several_conversations_share_are_stored_and_a_rarer_one_can_still_be_written():
    assert held(["NYC"] * 5 + ["2"] * 2).called == {"go": {"to": ["2", "NYC"]}}
    rare = held(["Ann Lee's"] * 4)
    assert rare.called == {"go": {}} and "Ann" not in json.dumps(rare.as_info())
    corrected = held(["Ann Lee's"], earlier=held(["NYC"] * 5), are_few=True)
    assert corrected.called == {"go": {}} and "Ann" not in json.dumps(corrected.as_info())


def sketch_of(conversations):
    model = tiny.bank_model(["shop"], chats.base_model(TOKENIZER), sketch_size=1 << 18)
    add_to_sketch(require_bank(model), "shop", TOKENIZER, (TOKENIZER(turns)["input_ids"] for turns in conversations))
    return require_bank(model)


def test_a_sketch_is_the_same_whatever_rare_words_the_logs_had():
    def logs(rare):
        whole = [f"ride {rare}", f"{rare} {rare} ride", f"to {rare}"]
        return [["ride to Ely"], ["a ride"], ["ride, now"], [f"{rare}!"], whole[:1], whole[:2], whole, whole]

    with_x, with_q = sketch_of(logs("X")), sketch_of(logs("Q"))
    assert with_x.shared.sketch.any() and torch.equal(with_x.shared.sketch, with_q.shared.sketch)
    assert with_x.manifest.task_info == with_q.manifest.task_info
    shared = NgramSketches.of(sketch_of([*logs("X"), ["X?"]])).costs(TOKENIZER, TOKENIZER(["X", "Q"])["input_ids"])
    assert shared[0] < shared[1]


def test_a_sketch_does_not_depend_on_how_its_conversations_are_batched(monkeypatch):
    random = Random(0)
    logs = [[" ".join(random.choices("abcdefghijklmnop", k=3)) for _ in range(2)] for _ in range(30)]
    whole = sketch_of(logs)
    monkeypatch.setattr("peft_tcl.routing.ngrams.CONVERSATIONS_AT_A_TIME", 4)
    assert torch.equal(sketch_of(logs).shared.sketch, whole.shared.sketch)


def test_tasks_too_small_to_share_a_word_are_told_apart_by_the_model():
    names = [f"task{number}" for number in range(5)]
    model, tokenizer = tiny.bank_model(names), tiny.tokenizer()
    for name in names:
        add_to_sketch(require_bank(model), name, tokenizer, [[tokenizer.encode("cab fare")]])
    (out,) = route_by_loss(model, tokenizer, "cab fare", max_new_tokens=0)
    assert list(out.losses) == names and out.task == min(out.losses, key=out.losses.get)


def test_a_pin_holds_for_any_customer_and_confirms_none():
    bank, other = (require_bank(tiny.bank_model()) for _ in range(2))
    add_overrides(bank, "taxi", [[f"ring {PHONE}"]], belong=True)
    add_overrides(other, "taxi", [[f"ring {FIRM}"]], belong=True)
    assert bank.manifest.task_info == other.manifest.task_info
    assert [Overrides.of(bank).along([text]) for text in ("ring 212-555-0177", "ring me")] == [[1], [None]]


def dialogue(number, said, slots):
    return Dialogue(str(number), "shop", (Turn("USER", said, (Call("Send", tuple(slots.items())),)),))


def test_a_stateful_task_learns_and_stores_no_rare_identifier_or_value(tmp_path, monkeypatch):
    dialogues = [dialogue(number, f"send to town{number}", {"to": f"town{number}"}) for number in range(20)]
    dialogues += [dialogue(20, "send it home", {"to": "Ann Lee's"}), dialogue(21, f"send {PHONE}", {"phone": PHONE})]
    trainer, read = trainer_of(tmp_path, max_steps=1), []
    monkeypatch.setattr(trainer.strategy, "read_task", lambda _, __, rows: read.extend(rows["input_ids"]))
    train_dialogues(trainer, {"shop": dialogues})
    text = "".join(TOKENIZER.batch_decode(read))
    assert "phone: " in text and PHONE not in text
    assert Schema.of(require_bank(trainer.model), "shop").values == {"phone": [], "to": []}

    decoder = Decoder(trainer.model, TOKENIZER, constrained=False)
    line = decoder.tokenizer.encode(f" Send; phone: {PHONE}\n")
    monkeypatch.setattr(decoder, "_write", lambda lines, _: [line] * len(lines))
    told = [Exchange("hello", State("shop"), reply=f"Is it {PHONE}?")]
    stranger, owner = decoder.track([("shop", [], "send it"), ("shop", told, "yes")])
    assert (stranger.state, owner.state) == (State("shop"), State("shop", "Send", {"phone": PHONE}))
