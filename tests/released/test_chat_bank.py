"""A task that a release learned from chat logs, with no schemas in its prompt, answers as it did."""

import json
from pathlib import Path

import chats
import pytest
import tiny

from peft_tcl import encode_prompts, load_bank, route_by_loss
from peft_tcl.bank.tasks import require_bank
from peft_tcl.evaluation import calibrate

FOLDER = Path(__file__).parent / "9178c5d"
RECORDED = [json.loads(line) for line in (FOLDER / "answers.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("has_new_task", [False, True])
def test_a_stored_task_gets_the_same_prompts_and_gives_the_same_replies(has_new_task, tmp_path):
    model, tokenizer = load_bank(FOLDER / "chat", str(FOLDER / "base"))
    if has_new_task:
        song = [chats.user("Sing, sing, sing!"), chats.calls(("sing", {}))]
        trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=1)
        trainer.train_task("songs", chats.logs(*[song] * 30))
        assert '"name": "sing"' in tokenizer.decode(encode_prompts(model, tokenizer, [song[:1]])["input_ids"][0])
    tools = [tool for info in require_bank(model).manifest.task_info.values() for tool in info["tools"]]
    assert any("tool_calls" in each["message"] for each in RECORDED)
    for each in RECORDED:
        assert encode_prompts(model, tokenizer, [each["messages"]])["input_ids"][0].tolist() == each["prompt"]
        for given in (None, tools):
            [out] = route_by_loss(model, tokenizer, [each["messages"]], tools=given)
            assert (out.task, out.message) == (each["task"], each["message"])


def test_calibrating_says_that_it_cannot_know_a_stored_tasks_training_data(caplog):
    model, tokenizer = load_bank(FOLDER / "chat", str(FOLDER / "base"))
    calibrate(model, tokenizer, [{"messages": [*RECORDED[0]["messages"], RECORDED[0]["message"]]}])
    assert "even the whole training data would go unnoticed" in caplog.text
