"""Open what a release stored, and go on with it. Each function works in the current folder."""

import io
import json
import re
import shutil
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from peft_tcl import ContinualTrainer, route_by_loss, use_task
from peft_tcl.cli import main
from peft_tcl.methods import METHODS

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/banks.json"))
PLACE = "/written"  # with underscores after it, stands for the folder that a release wrote its files in
PROMPTS = ["cab fare", "bed room night", "ride ride driver"]
SHAPE = {"bottleneck_size": 8, "sketch_size": 256, "rank": 2, "pseudo_prompts": 4}
RECIPE = {
    **{"num_train_epochs": 2, "per_device_train_batch_size": 6, "gradient_accumulation_steps": 1},
    **{"learning_rate": 2e-2, "logging_steps": 1, "bf16": False, "use_cpu": True, "disable_tqdm": True},
    **{"memory_size": 8, "meta_steps": 2, "fisher_examples": 4, "pseudo_examples": 4, "generator_steps": 2},
}
QUICK = "--model base --epochs 2 --batch-size 6 --learning-rate 2e-2"


@contextmanager
def plain_cpu():
    """As on a machine with no accelerator and no bf16, whatever this one has."""
    known = getattr(torch.cpu, "get_capabilities", lambda: {"architecture": "unknown"})()  # which torch 2.9 lacks
    capabilities = {key: value for key, value in known.items() if "bf16" not in key}
    with (
        patch("torch.cpu.get_capabilities", return_value=capabilities, create=True),
        patch("torch.accelerator.current_accelerator", return_value=None),
        patch("torch.accelerator.is_available", return_value=False),
    ):
        yield


def unpack(source):
    """Copy a release's folder into the current one, as if it had been written here."""
    shutil.copytree(source, ".", dirs_exist_ok=True)
    for path in Path().rglob("*.json"):
        if not path.parent.name.startswith("checkpoint-"):  # whose seal has the sizes of its files
            text = re.sub(f'(?<="){PLACE}_*', Path.cwd().as_posix(), path.read_text())
            path.write_text(text)


class Steps(TrainerCallback):
    """The task, number and loss of each step. The step `stop`, as `[task, number]`, is cut short by Ctrl-C."""

    def __init__(self, stop):
        self.stop, self.taken = stop, []

    def on_step_begin(self, args, state, control, model, **kwargs):
        if [model.open_task, state.global_step + 1] == self.stop:
            raise KeyboardInterrupt

    def on_log(self, args, state, control, model, logs, **kwargs):
        if "loss" in logs:
            self.taken.append([model.open_task, state.global_step, logs["loss"]])


@contextmanager
def watched(stop=None):
    """The steps of every trainer in the block."""
    steps, train_tasks = Steps(stop), ContinualTrainer.train_tasks

    def watching(trainer, *args, **kwargs):
        trainer.args.logging_steps = 1
        trainer.add_callback(steps)
        return train_tasks(trainer, *args, **kwargs)

    with patch.object(ContinualTrainer, "train_tasks", watching):
        yield steps.taken


def command(line):
    """The exit status of `peft-tcl`, and its result."""
    with redirect_stdout(io.StringIO()) as output:
        status = main([*line.split(), "--json"])
    return status, json.loads(output.getvalue() or "null")


def tasks(*names):
    def split(file, name):
        rows = map(json.loads, Path(file).read_text().splitlines())
        return Dataset.from_list([row for row in rows if row["task"] == name])

    return {name: {"train": split("train.jsonl", name), "validation": split("dev.jsonl", name)} for name in names}


def base():
    return AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")


def new_model(name):
    (model, tokenizer), method = base(), METHODS[name]
    config = method.make_config(**{key: size for key, size in SHAPE.items() if is_sized(method, key)})
    set_seed(0)
    return get_peft_model(model, config), tokenizer


def is_sized(method, key):
    """A method that keeps no sketches goes on keeping none."""
    return method.has_setting(key) and getattr(method.make_config(), key)


def stored_model():
    model, tokenizer = base()
    return PeftModel.from_pretrained(model, "bank"), tokenizer


def metrics(values):
    return {key: value for key, value in values.items() if key.endswith("loss") or key == "meta_kept"}


def weights(bank):
    """Each stored tensor's length, and its part along one direction, which tells a sign or an order apart."""
    summary = {}
    for key, tensor in sorted(load_file(Path(bank, "adapter_model.safetensors")).items()):
        # The gradient of the attention keys' bias is only rounding, which Adam turns into steps that vary by CPU.
        if tensor.numel() and not key.endswith(("_extra_state", "c_attn.bias")):
            values, direction = tensor.double().flatten(), torch.arange(tensor.numel()).double().cos()
            summary[key] = [values.norm().item(), (values @ direction / direction.norm()).item()]
    return summary


def learn(name, model, tokenizer, names, stop=None, **arguments):
    """Train in `run`, which gets the memory, and save in `learned`. With `save_steps`, the run can be resumed."""
    method = METHODS[name]
    trainer = method.make_trainer(model, method.make_arguments("run", True, **RECIPE | arguments), tokenizer)
    with watched(stop) as steps:
        outputs = trainer.train_tasks(tasks(*names), resume_from_checkpoint="save_steps" in arguments)
    model.save_pretrained("learned")
    results = {task: {"steps": output.global_step, **metrics(output.metrics)} for task, output in outputs.items()}
    return {"steps": steps, "metrics": results, "weights": weights("learned")}


def third_task(name):
    return learn(name, *stored_model(), ["train"])


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([[7, 120, 112, 40, 126]])).logits[0, -1, ::12].tolist()


def behaviour(model, tokenizer):
    outputs, under = route_by_loss(model.eval(), tokenizer, PROMPTS, max_new_tokens=3), {}
    for task in model.task_names:
        with use_task(model, task):
            under[task] = logits(model)
    answers = [[out.task, out.text, out.scores] for out in outputs]
    return {"tasks": model.task_names, "answers": answers, "logits": under}


def resumable(how, name, stop=None):
    """Two tasks with a checkpoint at every other step, by `python` or by `train`. Either goes on with a stopped run."""
    if how == "python":
        saving = {"save_steps": 2, "save_total_limit": 1, "save_only_model": False}
        with suppress(KeyboardInterrupt):
            return learn(name, *new_model(name), ["hotel", "taxi"], stop, **saving)
        return None
    line = f"train --data train.jsonl --tasks hotel taxi --output-dir bank --save-steps 4 {QUICK} --method {name}"
    with watched(stop) as steps:
        status, result = command(f"{line} --memory-size 8" if name == "replay" else f"{line} --sketch-size 256")
    assert status == (130 if stop else 0)
    results = {task: metrics(values) for task, values in result["trained"].items()} if result else None
    return {"steps": steps, "metrics": results, "weights": weights("bank")}


def benchmark(flags):
    line = f"benchmark --data train.jsonl --test-data dev.jsonl --output-dir scored --max-new-tokens 2 {QUICK}"
    with watched() as steps:
        status, _ = command(f"{line} {flags}")
    if status == 130:
        return None
    assert status == 0 and Path("scored/report.html").is_file()
    scores = {}
    for run in (json.loads(path.read_text()) for path in sorted(Path("scored").glob("*/order-*/run.json"))):
        scores[f"{run['method']} {run['number']}"] = {step["task"]: step["scores"] for step in run["steps"]}
    return {"steps": steps, "scores": scores}
