"""Banks from before the router had an encoder, which every later release must open."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from peft_tcl import route_by_loss, score_tasks
from peft_tcl.bank.loading import read_bank
from peft_tcl.baselines import FullWeightsConfig, SAPTConfig
from peft_tcl.methods import METHODS

FIXTURES = Path(__file__).with_name("early")


@pytest.mark.parametrize("folder", ["twa-v1", "masked-v1"])
def test_a_released_bank_opens_whole_and_learns_on(folder, tmp_path):
    expected, tokenizer = json.loads((FIXTURES / folder / "expected.json").read_text()), tiny.tokenizer()
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(FIXTURES / "base"), FIXTURES / folder)
    assert model.task_names == read_bank(FIXTURES / folder)[1].tasks == expected["tasks"]
    outputs = route_by_loss(model, tokenizer, expected["prompts"], max_candidates=1, max_new_tokens=4)
    assert [[out.task, out.text] for out in outputs] == expected["answers"]

    tiny.trainer(model, tmp_path, meta_steps=0).train_task("train", tiny.dataset("train"))
    losses = score_tasks(model, tokenizer, expected["prompts"])
    torch.testing.assert_close(losses[:, :-1], torch.tensor(expected["losses"]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["lora", "olora", "sapt", "ewc"])
def test_a_released_baselines_bank_opens_whole(name, tmp_path):
    folder, method, tokenizer = FIXTURES / f"{name}-v1", METHODS[name], tiny.tokenizer()
    expected = json.loads((folder / "expected.json").read_text())
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(FIXTURES / "base"), folder)
    outputs = route_by_loss(model, tokenizer, expected["prompts"], max_new_tokens=4)
    assert [[out.task, out.text] for out in outputs] == expected["answers"]
    trainer = method.make_trainer(model, method.make_arguments(str(tmp_path), False, bf16=False), tokenizer)
    losses = [trainer.evaluate_task(task, tiny.dataset(task))["loss"] for task in expected["tasks"]]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


@pytest.mark.parametrize("config", [FullWeightsConfig, SAPTConfig])
def test_transformers_own_loader_refuses_the_banks_that_it_would_load_in_part(config, base_dir, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_dir), config(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="shared state"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
