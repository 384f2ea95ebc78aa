"""Run by test_processes.py, alone and as two processes: learn, evaluate and route, and save what came out."""

import gc
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from filelock import FileLock
from launching import command
from transformers import TrainerCallback

from peft_tcl import ContinualTrainer, route_by_loss, score_tasks
from peft_tcl.methods import METHODS
from peft_tcl.training.resume.fingerprints import bank_fingerprint
from peft_tcl.utils.locks import LOCK

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_continual.py"
RANK = int(os.environ.get("RANK", 0))
# Each is a method and its flags.
CASES = {
    **{name: (name, {}) for name in METHODS},
    "metaltds": ("metaltds", {"meta_steps": 2, "meta_second_order": "false"}),
    "metaltds-second-order": ("metaltds", {"meta_steps": 2, "meta_second_order": "true"}),
    "ewc": ("ewc", {"fisher_examples": 5, "penalty_weight": 1}),
    "lamol": ("lamol", {"pseudo_examples": 4}),
}


def library(folder, batch_size):
    model, tokenizer = tiny.fresh_model(), tiny.tokenizer()
    plain = {"optim": "sgd", "train_sampling_strategy": "sequential", "per_device_eval_batch_size": 2}
    trainer = tiny.trainer(model, folder, per_device_train_batch_size=batch_size, **plain)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    trainer.train_task("hotel", tiny.dataset("hotel"), update=True)

    fixed, prompts = tiny.bank_model(), [row["prompt"] for task in tiny.WORDS for row in tiny.rows(task)[:5]]
    shared = {"accelerator": trainer.accelerator, "max_batch_tokens": 16}
    passes = []
    fixed.base_model.model.register_forward_hook(lambda *call: passes.append(1))
    scores = score_tasks(fixed, tokenizer, prompts, **shared)
    return {
        "passes": len(passes),
        "scores": scores,
        "texts": [
            out.text for out in route_by_loss(fixed, tokenizer, prompts, batch_size=4, max_new_tokens=3, **shared)
        ],
        "weights": {key: value for key, value in model.state_dict().items() if ".twa." in key and "_bank" not in key},
        "loss": trainer.evaluate_task("taxi", tiny.dataset("taxi").select(range(7)))["loss"],
        "broadcasts": trainer.accelerator.ddp_handler.broadcast_buffers,
    }


def training(case, inputs, folder, accumulation):
    """Train with the command and with the example script, and give the banks that this process ended with."""
    (method, settings), data, trainers = CASES[case], inputs / "data.jsonl", []
    settings = {**settings, "max_steps": 2, "learning_rate": 0.01, "gradient_accumulation_steps": accumulation}
    flags = [part for key, value in settings.items() for part in ("--" + key.replace("_", "-"), value)]
    shape = ["--bottleneck-size", 32, "--capacity-limit", 0.99] if method == "metaltds" else []
    original = ContinualTrainer.train_tasks

    def train_tasks(trainer, *args, **kwargs):
        trainers.append(trainer)
        return original(trainer, *args, **kwargs)

    # In fp32, since bf16 rounds differently when the same rows come in other batches.
    in_fp32 = patch("peft_tcl.training.arguments.has_native_bf16", return_value=False)
    with in_fp32, patch.object(ContinualTrainer, "train_tasks", train_tasks):
        source = ["--data", data, "--eval-data", data, "--max-eval-examples", 5, "--model", inputs / "base"]
        command(
            "train", *source, "--method", method, *shape, *flags, "--batch-size", 4, "--output-dir", folder / "bank"
        )
        script = ["--model_name_or_path", inputs / "base", "--train_file", data, "--output_dir", folder / "example"]
        script += [
            "--method",
            method,
            *flags,
            "--per_device_train_batch_size",
            4,
            "--optim",
            "sgd",
            "--warmup_steps",
            0,
        ]
        with patch("sys.argv", [str(EXAMPLE), *map(str, script)]):
            runpy.run_path(str(EXAMPLE), run_name="__main__")
    trainers[0].accelerator.wait_for_everyone()
    return [bank_fingerprint(trainer.model) for trainer in trainers]


def inference(bank, data):
    return {
        "evaluate": command("evaluate", bank, "--data", data, "--max-examples", 3, "--max-new-tokens", 2),
        "generate": command("generate", bank, "cab fare", "bed room", "night", "--max-new-tokens", 2),
    }


class Fault(TrainerCallback):
    def __init__(self, fault):
        self.fault = fault

    def on_step_begin(self, args, state, control, model, **kwargs):
        if (model.open_task, state.global_step) == ("taxi", 3):
            self.fault(model)


def faults(folder):
    """Every process has to come through each of these, or the others would wait for it for ever."""

    def learn(name, *callbacks):
        model = tiny.fresh_model(tiny.base_model(resid_pdrop=0.1))
        steps = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "save_steps": 2}
        trainer = tiny.trainer(model, folder / name, options={"callbacks": list(callbacks)}, **steps)
        outputs = trainer.train_tasks(
            {task: tiny.dataset(task) for task in ("hotel", "taxi")}, resume_from_checkpoint=True
        )
        return bank_fingerprint(model), outputs["taxi"].training_loss

    def spoil_one(model):
        if RANK == 1:
            model.get_base_model().transformer.ln_f.register_forward_hook(lambda *call: call[2] * torch.nan)

    with pytest.raises(ZeroDivisionError):
        learn("stopped", Fault(lambda model: 1 / 0))
    assert learn("stopped") == learn("unbroken")
    with pytest.raises(FloatingPointError, match="at step 4"):
        learn("diverged", Fault(spoil_one))
    with FileLock(folder / "unbroken" / LOCK) if RANK == 1 else nullcontext():
        torch.distributed.barrier()
        with pytest.raises(ValueError, match="Another run is writing"):
            learn("unbroken")


if __name__ == "__main__":
    gc.freeze()
    inputs, folder = map(Path, sys.argv[1:])
    result = {"library": library(folder / "library", batch_size=4)}
    faults(folder)
    for case in CASES:
        fingerprints = training(case, inputs, folder / case, accumulation=1)
        result[case] = {"fingerprints": fingerprints, **inference(folder / case / "bank", inputs / "data.jsonl")}
    torch.save(result, folder / f"{RANK}.pt")
