"""Runs and banks of version 1 that had a `W·E`, on the ways that do not begin at the run's own last bank."""

from pathlib import Path

import pytest
import tiny
import torch
from released import runs
from transformers import AutoModelForCausalLM

from peft_tcl import ContinualTrainer, ContinualTrainingArguments
from peft_tcl.bank.tasks import require_bank

HERE = Path(__file__).parent
RECIPE = {
    **{"num_train_epochs": 2, "per_device_train_batch_size": 6, "bf16": False, "use_cpu": True, "disable_tqdm": True},
    **{"learning_rate": 2e-2, "hypernetwork_learning_rate": 0.05, "save_steps": 2, "save_only_model": False},
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.unpack(HERE / "fb32372" / "inputs")
    runs.unpack(HERE / "fb32372" / "banks" / "tcl")
    with runs.plain_cpu():
        yield


def test_a_script_that_loads_its_first_bank_again_resumes_its_second_update():
    """The release had updated `hotel`, and was stopped after step 3 of `taxi`, whose loss was 2.09402."""
    runs.unpack(HERE / "9178c5d" / "updating")
    model, tokenizer = runs.stored_model()
    trainer = ContinualTrainer(model, ContinualTrainingArguments("run", **RECIPE), processing_class=tokenizer)
    with runs.watched() as steps:
        trainer.train_tasks(runs.tasks("hotel", "taxi"), update=True, resume_from_checkpoint=True)
    assert steps[0] == ["taxi", 3, pytest.approx(2.09402, abs=1e-4)]
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {steps[-1][1]}


def test_a_task_that_is_added_to_an_old_bank_is_not_taken_for_an_old_one():
    model = AutoModelForCausalLM.from_pretrained("bank")
    require_bank(model).add_task("train")
    tiny.perturb(model)
    model.save_pretrained("checkpoint")
    loaded = AutoModelForCausalLM.from_pretrained("checkpoint")
    assert torch.equal(tiny.logits(loaded, "train"), tiny.logits(model, "train"))
