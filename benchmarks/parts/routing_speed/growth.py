"""Time and memory to add a task, save, load and route, as a bank grows.

python benchmarks/routing_speed.py growth --output growth.json

The base model is small and random, so the figures are the bank's own costs. It has no prototypes, and sketches of a
quarter of their default size, which keeps the run within a few GB; `--sketch-size 65536` takes about 9.

`growth` is the exponent from each size to the next: 0 is constant, 1 is linear. Memory is the peak of tensors
beyond what was held before the step; a file that is mapped does not count.
"""

import argparse
import itertools
import math
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import peak_bytes, race, time_ms, write_results
from datasets import Dataset
from parts.banks import add_random_tasks, word_tokenizer
from parts.routing_speed.steps import require_cpu
from transformers import AutoModelForCausalLM, GPT2Config, PrinterCallback

from peft_tcl import route_by_loss
from peft_tcl.bank.loading import load_bank, new_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.methods import METHODS
from peft_tcl.routing.ngrams import add_to_sketch

VOCABULARY, OWN_WORDS, PROMPT_TOKENS = 8192, 40, 12


def save_base(folder: Path, args: argparse.Namespace) -> str:
    shape = {"n_embd": args.width, "n_layer": args.layers, "n_head": 2, "n_positions": 64}
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    word_tokenizer(f"w{i}" for i in range(1, VOCABULARY)).save_pretrained(folder)
    return str(folder)


def tokens_of(task: int, count: int) -> list[list[int]]:
    """Prompts in the words of one task."""
    own = torch.randint(1, VOCABULARY, (OWN_WORDS,), generator=torch.Generator().manual_seed(task))
    return own[torch.randint(OWN_WORDS, (count, PROMPT_TOKENS))].tolist()


def prompts_of(task: int, count: int) -> list[str]:
    return [" ".join(f"w{i}" for i in ids) for ids in tokens_of(task, count)]


class GrowingBank:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        method, self.folder, self.repeats = METHODS[args.method], folder, args.repeats
        config = method.make_config(sketch_size=args.sketch_size, router_encoder=None)
        self.model, self.tokenizer = new_bank(save_base(folder / "base", args), config, args.method)
        self.bank, self.count = require_bank(self.model), 0
        quiet = {"max_steps": 1, "meta_steps": 0, "bf16": False, "use_cpu": True, "disable_tqdm": True}
        arguments = method.make_arguments(str(folder / "run"), False, **quiet)
        self.trainer = method.make_trainer(self.model, arguments, self.tokenizer)
        self.trainer.remove_callback(PrinterCallback)

    def add(self) -> None:
        """A task with random weights and a real sketch."""
        name = f"task-{self.count}"
        add_random_tasks(self.model, [name])
        add_to_sketch(self.bank, name, self.tokenizer, [[prompt] for prompt in tokens_of(self.count, 20)])
        self.count += 1

    def train(self) -> None:
        """A task of one step, which shows what the trainer spends around the steps."""
        rows = [{"prompt": prompt, "completion": "1"} for prompt in prompts_of(self.count, 20)]
        self.trainer.train_task(f"task-{self.count}", Dataset.from_list(rows))
        self.count += 1

    def route(self, prompts: list[str], is_first: bool = False, exact: bool = False) -> list[Any]:
        if is_first:
            self.bank.update()  # as any change to the bank does, this drops what routing has prepared
        return route_by_loss(self.model, self.tokenizer, prompts, exact=exact, max_new_tokens=0)

    def timed(self, step: Any) -> dict[str, Any]:
        return {"peak_bytes": peak_bytes(step), **race({"step": step}, self.repeats)["step"]}

    def grow_and_measure(self, size: int) -> dict[str, Any]:
        self.train()  # once for nothing, so that it is warm
        adds = [time_ms(self.add) for _ in range(size - self.count - self.repeats - 2)]
        result = {"add": {"peak_bytes": peak_bytes(self.add), "mean_ms": fmean(adds), "most_ms": max(adds)}}
        result["train_one_step"] = self.timed(self.train)
        owners, saved = torch.randint(size, (100,)).tolist(), self.folder / "bank"
        prompts = [prompts_of(task, 1)[0] for task in owners]
        result |= {
            "save": self.timed(lambda: save_bank(self.model, saved)),
            "load": self.timed(lambda: load_bank(saved)),
            "route_first_prompt": self.timed(lambda: self.route(prompts[:1], is_first=True)),
            "route_100_prompts": self.timed(lambda: self.route(prompts)),
            "route_1_prompt_exactly": self.timed(lambda: self.route(prompts[:1], exact=True)),
        }
        held = [tensor.untyped_storage().nbytes() for state in self.bank.states for tensor in state.tensors().values()]
        right = [out.task == f"task-{task}" for out, task in zip(self.route(prompts), owners, strict=True)]
        files = sum(path.stat().st_size for path in saved.iterdir())
        return {
            **result,
            "bank": {"tasks": self.count, "held_bytes": sum(held), "file_bytes": files},
            "right": fmean(right),
        }


def growth(results: dict[int, dict[str, Any]]) -> dict[str, list[float]]:
    exponents: dict[str, list[float]] = {}
    for (few, before), (many, after) in itertools.pairwise(results.items()):
        for step, figures in before.items():
            for key in ("median_ms", "mean_ms", "peak_bytes", "held_bytes", "file_bytes"):
                if isinstance(figures, dict) and figures.get(key):
                    exponent = math.log(max(after[step][key], 1e-9) / figures[key], many / few)
                    exponents.setdefault(f"{step}.{key}", []).append(round(exponent, 2))
    return exponents


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", type=int, nargs="+", default=[37, 370, 3700], help="numbers of tasks, rising")
    parser.add_argument("--method", choices=("tcl", "metaltds"), default="tcl")
    parser.add_argument("--sketch-size", type=int, default=16384)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)


def run(args: argparse.Namespace) -> None:
    if any(many - few < args.repeats + 4 for few, many in itertools.pairwise([0, *args.sizes])):
        raise SystemExit(f"Each of --sizes must be at least {args.repeats + 4} above the one before.")
    require_cpu()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        bank = GrowingBank(Path(folder), args)
        results = {size: bank.grow_and_measure(size) for size in args.sizes}
    write_results(args.output, args.run, {"sizes": results, "growth": growth(results)})
