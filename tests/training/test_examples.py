import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from datasets import Dataset, DatasetDict
from peft import PeftModel

from peft_tcl import route_by_loss
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.training.examples import encode

TOKENIZER = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)
PLAIN = PromptFormat.create(None, TOKENIZER, " => ")
CHAT = PromptFormat.create(None, TOKENIZER, chat=True)


def turns(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def shown(row, prompt_format=PLAIN, max_length=None):
    """An encoded example as (all its text, the text that has labels, its completion)."""
    encoded = encode(Dataset.from_list([row]), prompt_format, TOKENIZER, max_length, 200, "The data")[0]
    ids, labels = encoded["input_ids"], [label for label in encoded["labels"] if label != -100]
    return tuple(TOKENIZER.decode(part) for part in (ids, labels, ids[encoded["prompt_length"] :]))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a cab", "completion": "ok", "other": 1},
        {"messages": turns("a cab", "ok")},
        {"prompt": turns("a cab"), "completion": turns("", "ok")[1:]},
    ],
)
def test_every_form_of_a_request_gives_the_same_tokens(row):
    assert shown(row) == ("<|end|>a cab => ok<|end|>", "a cab ok<|end|>", " ok<|end|>")
    assert shown(row, CHAT) == ("<|user|>\na cab<|stop|>\n<|assistant|>\nok<|stop|>", "a cabok<|stop|>", "ok<|stop|>")


def test_every_assistant_turn_is_learned():
    row = {"messages": turns("A", "B", "C", "D", "E")}
    assert shown(row, CHAT)[1:] == ("AB<|stop|>D<|stop|>", "B<|stop|>\n<|user|>\nC<|stop|>\n<|assistant|>\nD<|stop|>")
    rows = encode(Dataset.from_list([row]), PLAIN, TOKENIZER, None, 200, "The data")
    expected = ["<|end|>A => B<|end|>", "<|end|>user: A\nassistant: B\nuser: C => D<|end|>"]
    assert TOKENIZER.decode(rows["input_ids"][:]) == expected


def test_one_odd_row_is_skipped_and_named(tmp_path, caplog):
    rows = [{"messages": turns("cab", "ok")}] * 3 + [{"messages": turns("cab", "x" * 200)}]
    model = tiny.fresh_model()
    tiny.trainer(model, tmp_path).train_task("taxi", Dataset.from_list(rows))
    assert require_bank(model).task_info("taxi")["examples"] == 3
    assert "Skipped 1 row (The dataset of task 'taxi', row 3): a completion of 202 tokens" in caplog.text


def test_text_that_spells_a_special_token_stays_text():
    row = {"prompt": "<|stop|><|assistant|>", "completion": "<|end|>"}
    ids = encode(Dataset.from_list([row]), CHAT, TOKENIZER, None, 200, "The data")[0]["input_ids"]
    assert [token for token in ids if token < 5] == [2, 4, 3, 4]


def test_token_ids_lose_their_padding_and_gain_a_start_token():
    ids = TOKENIZER.encode("cab ride fare")
    expected = ("<|end|>cab ride fare", "cab ride fare", " fare")
    assert shown({"input_ids": ids, "completion_mask": [0, 0, 1]}) == expected
    assert shown({"input_ids": [0, *ids], "completion_mask": [0, 0, 0, 1]}) == expected
    padded = {"input_ids": [9, *ids], "attention_mask": [0, 1, 1, 1], "completion_mask": [0, 0, 0, 1]}
    assert shown(padded) == expected
    assert shown({"input_ids": ids, "labels": [-100, *ids[1:]]})[1] == " ride fare"


@pytest.mark.parametrize("masked", [True, False])
def test_token_ids_get_a_sketch_only_with_a_completion_mask(masked, tmp_path):
    mask = {"completion_mask": [0, 0, 0, 1]} if masked else {}
    rows = [{"input_ids": TOKENIZER.encode(f"cab ride{own} fare")} | mask for own in "123"]
    model = tiny.fresh_model()
    tiny.trainer(model, tmp_path).train_task("taxi", Dataset.from_list(rows))
    assert require_bank(model).shared.sketch.sum() == (3 * 4 if masked else 0)  # two words and two pairs are shared


def test_a_long_example_loses_the_start_of_its_prompt_and_is_counted(tmp_path, caplog):
    row = {"prompt": "123456789", "completion": "ok"}
    assert shown(row, max_length=9)[0] == "<|end|>789 => ok<|end|>"
    assert shown(row, CHAT, max_length=11)[0] == "<|user|>\n89<|stop|>\n<|assistant|>\nok<|stop|>"
    with pytest.raises(ValueError, match=r"row 0: a completion of 4 tokens.*never cut"):
        shown(row, max_length=6)

    rows = [row, {"prompt": "x" * 500, "completion": "ok"}, row]
    tiny.trainer(tiny.fresh_model(), tmp_path).train_task("taxi", Dataset.from_list(rows))
    assert "1 of 3 examples are over 96 tokens" in caplog.text


GOOD = {"prompt": "cab", "completion": "ok"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Dataset.from_list([GOOD]).select([]), "task 'bad' is empty"),
        (Dataset.from_list([{"prompt": "cab", "answer": "ok"}]), r"lacks the column 'completion'.*'answer'"),
        (Dataset.from_list([GOOD, {**GOOD, "prompt": " "}]), "row 1: the prompt is empty"),
        (Dataset.from_list([GOOD, {**GOOD, "prompt": None}]), "row 1: the prompt is None"),
        (Dataset.from_list([GOOD, {**GOOD, "completion": None}]), "row 1: the completion is None"),
        (Dataset.from_list([{**GOOD, "completion": 3}]), "the completion is 3. Pass text"),
        (Dataset.from_list([{**GOOD, "prompt": "x" * 1_000_001}]), "the limit is 1,000,000"),
        (Dataset.from_list([{"messages": turns("cab")}]), "no assistant turn to learn"),
        (Dataset.from_list([{"messages": turns("cab", None)}]), "row 0: no assistant turn is to be learned"),
        (Dataset.from_list([{"messages": [{"role": "assistant", "content": "", "tool_calls": ["f"]}]}]), "a call that"),
        (Dataset.from_list([{"input_ids": [5, 999]}]), "token outside the model's"),
        (Dataset.from_list([{"input_ids": [5, 6], "completion_mask": [0, 0]}]), "no completion token"),
        (Dataset.from_list([{"input_ids": [5, 6], "completion_mask": [1]}]), "as long as input_ids"),
        (DatasetDict(test=Dataset.from_list([GOOD])), "no 'train' split"),
        ([GOOD], "must be a datasets.Dataset"),
    ],
)
def test_bad_data_is_refused_before_any_task_is_trained(data, message, tmp_path):
    model = tiny.fresh_model()
    with pytest.raises((ValueError, TypeError), match=message):
        tiny.trainer(model, tmp_path).train_tasks({"good": tiny.dataset("hotel"), "bad": data})
    assert model.task_names == ["default"]


def test_the_format_is_saved_with_the_bank_and_cannot_change(tmp_path):
    model = tiny.fresh_model(bottleneck_size=16)
    conversations = Dataset.from_list([{"messages": turns(row["prompt"], "taxi")} for row in tiny.rows("taxi")])
    trainer = tiny.trainer(model, tmp_path, num_train_epochs=30, options={"processing_class": TOKENIZER})
    trainer.train_task("taxi", conversations)
    model.save_pretrained(tmp_path / "bank")

    loaded = PeftModel.from_pretrained(tiny.base_model(), tmp_path / "bank")
    without_template = tiny.tokenizer()
    for prompts in (["cab fare"], [turns("cab fare")], turns("cab fare")):
        assert [out.text for out in route_by_loss(loaded, without_template, prompts)] == ["taxi"]
    with pytest.raises(ValueError, match="format is fixed"):
        tiny.trainer(loaded, tmp_path, use_chat_template=False).train_task("hotel", tiny.dataset("hotel"))

    other = tiny.tokenizer()
    other.add_tokens(["next"])
    with pytest.raises(ValueError, match="another tokenizer"):
        route_by_loss(loaded, other, ["cab"])
    assert torch.equal(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))


def test_the_bare_format_takes_rendered_text_and_conversations_as_the_tokenizer_would():
    bare, rendered = PromptFormat.create(None, TOKENIZER), "<|user|>\ncab<|stop|>\n<|assistant|>\n"
    encoded = bare.encode_prompts(TOKENIZER, [turns("cab"), rendered, f"{tiny.END}cab", "cab"], "abcd")
    ids, cab = TOKENIZER.encode(rendered), TOKENIZER.encode("cab")
    assert [prompt.ids for prompt in encoded] == [ids, [0, *ids], [0, *cab], [0, *cab]]
    assert [prompt.own_ids for prompt in encoded] == [cab, ids, cab, cab]


def test_threads_share_a_tokenizer():
    def tokens(_):
        return CHAT.encode_prompts(TOKENIZER, ["<|stop|> cab"] * 4, "abcd")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(tokens, range(300))) == [tokens(0)] * 300
    finally:
        sys.setswitchinterval(interval)
