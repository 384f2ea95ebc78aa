"""CLINC150's requests among its ten domains, among those and 990 samples of SGD's turns, and among its 150 intents.

python benchmarks/routing_speed.py scaling --output scaling.json

The adapters are random: which tasks are run depends on the prototypes and sketches alone.
"""

import argparse
from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import Any

import torch
from common import race, write_results
from parts.banks import add_described_tasks, add_random_tasks
from parts.routing_speed.steps import require_cpu, route

from peft_tcl import TWAConfig
from peft_tcl.bank.loading import DEFAULT_BASE_MODEL, new_bank
from peft_tcl.dialogue import load_dialogues, load_stream
from peft_tcl.utils.seeds import sampled


def scaling(args: argparse.Namespace) -> dict[str, Any]:
    stream = load_stream("clinc150", args.data_dir)
    prompts = [prompt for splits in stream.values() for prompt in splits["test"]["prompt"]][::10]
    domains, intents = defaultdict(list), defaultdict(list)
    for row in (row for splits in stream.values() for row in splits["train"]):
        domains[row["task"]].append([row["prompt"]])
        intents[row["completion"]].append([row["prompt"]])
    dialogues = load_dialogues("sgd", args.data_dir, max_examples={"train": 100}).values()
    turns = [sorted({user.text for each in own["train"] for user, _ in each.exchanges()}) for own in dialogues]
    others = {str(n): [[text] for text in sampled(turns[n % len(turns)], 150, str(n))] for n in range(990)}
    steps, passes = {}, {}
    for tasks in (domains, domains | others, intents):
        model, tokenizer = new_bank(args.model, TWAConfig(task_type="CAUSAL_LM"))
        add_random_tasks(model, list(tasks))
        add_described_tasks(model, tokenizer, tasks)
        steps[f"{len(tasks)}_tasks"] = step = partial(route, model, tokenizer, prompts)
        steps[f"{len(tasks)}_tasks_without_the_model"] = partial(step, max_candidates=1)
    for name, step in steps.items():
        passes[name] = fmean(len(out.losses) for out in step())
    times = race(steps, args.repeats)
    ratios = {
        name: each["median_ms"] / times["10_" + name.partition("_")[2]]["median_ms"] for name, each in times.items()
    }
    return {"prompts": len(prompts), **times, "passes_per_prompt": passes, "over_10_tasks": ratios}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--model", default=DEFAULT_BASE_MODEL)
    parser.add_argument("--repeats", type=int, default=3)


def run(args: argparse.Namespace) -> None:
    require_cpu()
    torch.manual_seed(0)
    write_results(args.output, args.run, scaling(args))
