"""The precision of a run that was given none, on hardware that has bf16."""

import pytest
import tiny
import torch
from peft import get_peft_model
from transformers import TrainerCallback

from peft_tcl import ContinualTrainer, ContinualTrainingArguments
from peft_tcl.methods import METHODS
from peft_tcl.tuners.masked import MaskedAdapterConfig


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    monkeypatch.setattr("peft_tcl.training.arguments.has_native_bf16", lambda on_cpu: True)


@torch.no_grad()
def fragile_base():
    """As in Pythia, all keys share a large part. It changes no prediction, until rounding loses the rest."""
    base = tiny.base_model()
    width = base.config.hidden_size
    for block in base.transformer.h:
        block.attn.c_attn.bias[width : 2 * width] += 3000
    return base


def dtypes_in_training(trainer):
    seen = set()
    mlp = trainer.model.base_model.model.transformer.h[0].mlp
    mlp.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    trainer.train_task("new", tiny.dataset("hotel"))
    return seen


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("make_base", "expected"), [(tiny.base_model, True), (fragile_base, False)])
def test_every_method_takes_bf16_only_on_a_base_that_bears_it(method, make_base, expected, tmp_path):
    model = get_peft_model(make_base(), METHODS[method].make_config())
    arguments = METHODS[method].make_arguments(str(tmp_path), False, use_cpu=True)
    assert METHODS[method].make_trainer(model, arguments, tiny.tokenizer()).args.bf16 is expected


def test_arguments_of_another_class_than_the_methods_leave_the_choice_open(tmp_path):
    model = tiny.fresh_model(fragile_base(), tuner=MaskedAdapterConfig)
    assert not ContinualTrainer(model, ContinualTrainingArguments(str(tmp_path), use_cpu=True)).args.bf16


@pytest.mark.parametrize(("bf16", "expected"), [(None, torch.float32), (True, torch.bfloat16)])
def test_a_fragile_base_trains_in_float32_unless_bf16_is_asked_for(bf16, expected, tmp_path):
    trainer = tiny.trainer(tiny.bank_model(["taxi"], fragile_base()), tmp_path, bf16=bf16, max_steps=1)
    assert dtypes_in_training(trainer) == {expected}


def test_arguments_that_gave_a_sound_base_bf16_give_a_fragile_one_float32(tmp_path):
    arguments = ContinualTrainingArguments(str(tmp_path), use_cpu=True, max_steps=1, learning_rate=0.01)
    for make_base, expected in [(tiny.base_model, torch.bfloat16), (fragile_base, torch.float32)]:
        trainer = ContinualTrainer(tiny.fresh_model(make_base()), arguments, processing_class=tiny.tokenizer())
        assert dtypes_in_training(trainer) == {expected}


def test_a_run_that_stopped_in_bf16_goes_on_without_it(tmp_path):
    steps = []

    class StopOnce(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            steps.append(state.global_step)
            if len(steps) == 3:
                raise ZeroDivisionError

    def learn(bf16):
        recipe = {"max_steps": 4, "save_steps": 2, "bf16": bf16, "options": {"callbacks": [StopOnce()]}}
        trainer = tiny.trainer(tiny.fresh_model(fragile_base()), tmp_path, **recipe)
        trainer.train_task("hotel", tiny.dataset("hotel"), resume_from_checkpoint=True)

    with pytest.raises(ZeroDivisionError):
        learn(True)
    learn(None)
    assert steps == [0, 1, 2, 2, 3]
