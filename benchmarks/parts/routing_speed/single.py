"""Exact routing of one prompt of 48 tokens among 37 tasks, on a random GPT-2, against the papers' loop.

python benchmarks/routing_speed.py single --device cuda --output single.json
"""

import argparse
from functools import partial
from typing import Any

import torch
from common import race, write_results
from parts.banks import add_random_tasks, word_tokenizer
from parts.routing_speed.steps import papers_loop
from peft import get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config

from peft_tcl import TWAConfig, score_tasks


def single(args: argparse.Namespace) -> dict[str, Any]:
    config = GPT2Config(n_layer=args.layers)
    dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
    base = AutoModelForCausalLM.from_config(config, dtype=dtype).to(args.device)
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM")).eval()
    add_random_tasks(model, [str(index) for index in range(37)])
    tokenizer = word_tokenizer(map(str, range(1, config.vocab_size)))
    prompts = [" ".join(map(str, torch.randint(1, config.vocab_size, (48,)).tolist()))]
    steps = {
        "papers_loop": partial(papers_loop, model, tokenizer, prompts, 1),
        "exact": partial(score_tasks, model, tokenizer, prompts),
    }
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=max(torch.finfo(dtype).eps, 1e-4), atol=0)
    times = race(steps, args.repeats, args.device)
    return {**times, "speedup": times["papers_loop"]["median_ms"] / times["exact"]["median_ms"]}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)


def run(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    write_results(args.output, args.run, single(args))
