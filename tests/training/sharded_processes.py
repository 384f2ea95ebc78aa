"""Run alone and under FSDP, on CPUs or GPUs: learn, resume and route, and save what came out."""

import gc
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from datasets import Dataset
from launching import command
from transformers import TrainerCallback

from peft_tcl import route_by_loss, score_tasks
from peft_tcl.routing.router import Router
from peft_tcl.training.resume.fingerprints import bank_fingerprint
from peft_tcl.tuners.sharding import is_sharded

RANK = int(os.environ.get("RANK", 0))
TASKS = ("hotel", "taxi")
PROMPTS = [row["prompt"] for task in TASKS for row in tiny.rows(task)[:5]][:-1]  # which two cannot share evenly
# Each is a base model, a config and training arguments. GPT-2's head is tied to its embeddings.
CASES = {
    "bottleneck": ("gpt2", {}, {}),
    "lora": ("llama", {"adapter_type": "lora"}, {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}),
}


def held(model):
    """The share of the blocks' own weights that this process holds."""
    weights = [weight for name, weight in model.named_parameters() if ".twa." not in name and ".0." in name]
    return sum(getattr(each, "to_local", each.detach)().numel() for each in weights) / sum(map(torch.numel, weights))


class Start(TrainerCallback):
    """Moves each task away from a blank adapter, and notes where it then starts."""

    def __init__(self):
        self.logits = {}

    def on_train_begin(self, args, state, control, model, **kwargs):
        torch.manual_seed(0)
        tiny.perturb(model, 0.02)
        self.logits.setdefault(model.open_task, tiny.logits(model, model.open_task))


def library(case, folder, batch_size, use_cpu=True):
    (model_type, config, arguments), tokenizer = CASES[case], tiny.tokenizer()
    base = tiny.base_model(model_type)
    torch.manual_seed(RANK)  # the first process's bank is the one that counts
    model = tiny.fresh_model(base, **config)
    # Plain SGD without clipping shows a gradient of the wrong size.
    plain = {"optim": "sgd", "max_grad_norm": 0, "train_sampling_strategy": "sequential", "max_steps": 4}
    plain["use_cpu"] = use_cpu
    trainer = tiny.trainer(model, folder / "run", per_device_train_batch_size=batch_size, **plain, **arguments)
    trainer.add_callback(start := Start())

    odd = tiny.dataset("taxi").select(range(7))
    trainer.train_task("hotel", tiny.dataset("hotel"))
    metrics = trainer.train_task("taxi", tiny.dataset("taxi"), odd).metrics
    trainer.save_model(folder / "bank")
    shared = {"accelerator": trainer.accelerator, "max_batch_tokens": 16}
    result = {
        "logits": {task: tiny.logits(model, task) for task in TASKS},
        "start": start.logits,
        "loss": metrics["eval_loss"],
        "scores": score_tasks(model, tokenizer, PROMPTS, **shared),
        "answers": [
            (out.task, out.text) for out in route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=3, **shared)
        ],
    }
    torch.manual_seed(RANK)
    result["sampled"] = [out.text for out in route_by_loss(model, tokenizer, PROMPTS, do_sample=True, max_new_tokens=9)]
    trainer.train_task("taxi", odd.select(range(2)), update=True)  # for which the task writes a rehearsal

    model.add_task("by hand")
    torch.manual_seed(RANK)
    tiny.perturb(model)
    trainer.remove_callback(start)
    # The rows of one process begin alike, and those of the other do not.
    starts = [*[[9] * 30] * 4, *([9 + row] * 30 for row in range(4))]
    trainer.train_dataset = Dataset.from_dict(
        {"input_ids": [[*start, 5] for start in starts], "completion_mask": [[0] * 30 + [1]] * 8}
    )
    trainer.train()
    model.finish_task()
    return result | {"bank": bank_fingerprint(model), "held": held(model), "is_sharded": is_sharded(model)}


class Fault(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if (model.open_task, state.global_step) == ("taxi", 3):
            raise ZeroDivisionError


class Steps(TrainerCallback):
    count = 0

    def on_step_end(self, *args, **kwargs):
        self.count += 1


def resuming(folder, use_cpu):
    """With the default optimiser and rate, in mixed precision and under dropout."""

    def learn(name, callback):
        model = tiny.fresh_model(tiny.base_model(resid_pdrop=0.1).bfloat16())
        steps = {"per_device_train_batch_size": 2, "max_steps": 5, "save_steps": 2, "bf16": True, "learning_rate": None}
        trainer = tiny.trainer(model, folder / name, options={"callbacks": [callback]}, use_cpu=use_cpu, **steps)
        trainer.train_tasks({task: tiny.dataset(task) for task in TASKS}, resume_from_checkpoint=True)
        return bank_fingerprint(model), callback.count

    with pytest.raises(ZeroDivisionError):
        learn("stopped", Fault())
    return {name: learn(name, Steps()) for name in ("stopped", "unbroken")}


def save_inputs(folder):
    tiny.save_base(folder / "base")
    for task in TASKS:
        (folder / f"{task}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows(task)))


def training(inputs, bank, batch_size):
    steps = ["--max-steps", 2, "--batch-size", batch_size, "--optim", "sgd", "--learning-rate", 0.1, "--bf16", "false"]
    new = ["--model", inputs / "base", "--method", "tcl-lora", "--output-dir", bank]
    command("train", "--data", inputs / "hotel.jsonl", *new, *steps)
    command("train", "--data", inputs / "taxi.jsonl", "--from", bank, *steps)


def inference(inputs, bank):
    shares, start = [], Router.__init__

    def noting(router, model, *args, **kwargs):
        shares.append(held(model))
        start(router, model, *args, **kwargs)

    with patch.object(Router, "__init__", noting):
        scores = command("evaluate", bank, "--data", inputs / "taxi.jsonl", "--max-examples", 3, "--max-new-tokens", 2)
        texts = command("generate", bank, "cab fare", "bed room", "night", "--max-new-tokens", 2)
    return {"printed": (scores, texts), "held": set(shares)}


if __name__ == "__main__":
    gc.freeze()
    inputs, folder = map(Path, sys.argv[1:])
    use_cpu = not torch.cuda.is_available()
    result = {case: library(case, folder / case, batch_size=4, use_cpu=use_cpu) for case in CASES}
    result["resuming"] = resuming(folder, use_cpu)
    training(inputs, folder / "bank", batch_size=4)
    torch.distributed.barrier()  # until the first process has saved the bank
    result["commands"] = inference(inputs, folder / "bank")
    torch.save(result, folder / f"{RANK}.pt")
