"""Predicting a log's turns without padding."""

import chats
import pytest
import tiny

from peft_tcl import TWAConfig
from peft_tcl.bank.loading import new_bank
from peft_tcl.evaluation import prediction
from peft_tcl.generation import generator
from peft_tcl.routing.router import Router


def test_it_gives_the_replies_and_the_confidence_of_generate(tmp_path, monkeypatch):
    tokenizer = chats.tokenizer("qwen2_5")
    chats.base_model(tokenizer).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", rank=16, sketch_size=4096, router_encoder=None)
    model, tokenizer = new_bank(str(tmp_path), config)
    trainer = tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer}, max_steps=25)
    examples = []
    for task, make in (("rides", chats.ride), ("hotels", chats.stay)):
        logs = chats.logs(*chats.of_several_users(make("Ely"), 4))
        trainer.train_task(task, logs)
        examples += [{**row, "task": task} for row in logs]
    cases = prediction.cases_of(examples)
    router = Router(model, tokenizer)

    with monkeypatch.context() as patch:
        patch.setattr(generator, "generate", None)
        patch.setattr(prediction, "CHAT_BATCH_SIZE", 3)
        found = prediction.predict(router, cases, prediction.Options(40))
    monkeypatch.setattr(prediction, "dense_decoder", lambda router: None)
    expected = prediction.predict(router, cases, prediction.Options(40))
    assert len({str(row["prediction"]) for row in expected}) > 1 and any(row["confidence"] for row in expected)
    for one, other in zip(found, expected, strict=True):
        assert one == other | {"confidence": pytest.approx(other["confidence"], rel=1e-3, abs=0)}
