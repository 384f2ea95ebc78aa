"""A real chat model. It downloads 270 MB, and so runs only when PEFT_TCL_TEST_PRETRAINED is set."""

import os

import pytest
import tiny
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import TWAConfig, encode_prompts, route_by_loss

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "weather": ("FORECAST", ["Will it rain in {}?", "What is the weather in {}?"]),
    "taxi": ("BOOKED", ["Get me a cab to {}.", "I need a taxi to {}."]),
}


@pytest.mark.skipif(not os.environ.get("PEFT_TCL_TEST_PRETRAINED"), reason="PEFT_TCL_TEST_PRETRAINED is not set")
def test_smollm2_learns_and_routes_with_its_chat_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM"))
    steps = {"max_steps": 12, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "warmup_steps": 0}
    trainer = tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer}, **steps)
    for task, (reply, forms) in TASKS.items():
        requests = [form.format(city) for form in forms for city in ("Paris", "Leeds", "Oslo", "Lima")]
        chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": reply}] for text in requests]
        trainer.train_task(task, Dataset.from_dict({"messages": chats}))
    model.save_pretrained(tmp_path / "bank")

    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "bank", dtype=torch.float32)
    chats = [[{"role": "user", "content": forms[0].format("Rome")}] for _, forms in TASKS.values()]
    rendered = tokenizer.apply_chat_template(chats[0], add_generation_prompt=True)["input_ids"]
    assert encode_prompts(loaded, tokenizer, chats[:1])["input_ids"].tolist() == [rendered]
    for exact in (False, True):
        outputs = route_by_loss(loaded, tokenizer, chats, exact=exact, max_new_tokens=8)
        assert [(out.task, out.text) for out in outputs] == [(task, reply) for task, (reply, _) in TASKS.items()]
