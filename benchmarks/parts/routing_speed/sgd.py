"""Default routing in a bank of SGD's domains, against the papers' loop, which runs the model once for each task.

peft-tcl train --data sgd --output-dir runs/sgd
python benchmarks/routing_speed.py sgd --bank runs/sgd --output sgd.json

Default routing runs the model only where it is unsure, so it needs many prompts for a fair mean. The loop's time
depends on a prompt's length alone, so it gets the middle prompt of every `--stride`, in order of length. It also
gets the fastest of several batch sizes.
"""

import argparse
from functools import partial
from statistics import fmean
from typing import Any

import torch
from common import race, time_ms, write_results
from parts.routing_speed.steps import papers_loop, require_cpu, route
from parts.shares import percent

from peft_tcl import score_tasks
from peft_tcl.bank.loading import load_bank
from peft_tcl.dialogue import load_stream

BATCH_SIZES = (1, 2, 4)


def fastest_batch_size(model: Any, tokenizer: Any, prompts: list[str]) -> int:
    steps = {size: partial(papers_loop, model, tokenizer, prompts, size, model.task_names[:1]) for size in BATCH_SIZES}
    times = race(steps, 1)
    return min(times, key=lambda size: times[size]["median_ms"])


def sgd(args: argparse.Namespace) -> dict[str, Any]:
    model, tokenizer = load_bank(args.bank)
    stream = load_stream("sgd", args.data_dir, tasks=model.task_names, max_examples=args.prompts_per_task)
    rows = [row for splits in stream.values() for row in splits["test"]]
    prompts = [row["prompt"] for row in rows]
    lengths = {prompt: len(tokenizer.encode(prompt)) for prompt in prompts}
    sample = sorted(prompts, key=lengths.get)[args.stride // 2 :: args.stride]

    # These also warm both sides up.
    exact = score_tasks(model, tokenizer, sample[:2])
    torch.testing.assert_close(papers_loop(model, tokenizer, sample[:2], 2), exact, rtol=1e-4, atol=1e-4)
    route(model, tokenizer, sample[:2])

    size = fastest_batch_size(model, tokenizer, sample)
    loop_ms = time_ms(partial(papers_loop, model, tokenizer, sample, size)) / len(sample)
    outputs = []
    default_ms = time_ms(lambda: outputs.extend(route(model, tokenizer, prompts))) / len(prompts)

    def described(timed: list[str], ms: float) -> dict[str, float]:
        return {"prompts": len(timed), "mean_tokens": fmean(lengths[each] for each in timed), "ms_a_prompt": ms}

    default = described(prompts, default_ms)
    default["passes_a_prompt"] = fmean(len(out.losses) for out in outputs)
    default["right_task"] = percent(out.task == row["task"] for out, row in zip(outputs, rows, strict=True))
    return {
        "base": model.name_or_path,
        "tasks": len(model.task_names),
        "papers_loop": described(sample, loop_ms) | {"batch_size": size},
        "default": default,
        "speedup": loop_ms / default_ms,
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bank", required=True, help="a bank trained on SGD")
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--prompts-per-task", type=int, default=10)
    parser.add_argument("--stride", type=int, default=10, help="the loop gets one prompt in so many")


def run(args: argparse.Namespace) -> None:
    require_cpu()
    write_results(args.output, args.run, sgd(args))
