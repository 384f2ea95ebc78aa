"""Time and memory of the fused loss beside its peers and a bare matrix product, on random weights.

python benchmarks/kernel.py --output kernel.json
python benchmarks/kernel.py --device cpu --dtype float32 --shapes 64x5000 --tokens 16 256 --output kernel.json

`score` is the per-token loss with no gradient. `train` is the summed loss and its gradient in the hidden states, with
a frozen head. Every setting of a method is checked against fp32 and timed; the fastest correct one stands for it.
Liger (`liger-kernel`) and Cut Cross-Entropy (`cut-cross-entropy`) take part when they are installed.
"""

import argparse
import json
import os
import statistics
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from common import peak_bytes, time_ms
from parts.kernel.methods import METHODS, TOLERANCES, Problem, Step, expected_output, make_problem, positive, shape

GPU_PEERS = {"liger": "liger_kernel", "cce": "cut_cross_entropy"}


def measure(step: Step, expected: tuple[slice, torch.Tensor] | None, args: argparse.Namespace) -> dict[str, Any]:
    """Check and time one setting. A failure is a result too, so that its cell is kept."""
    try:
        first_call_ms = time_ms(step, args.device)  # includes any compilation
        error = None
        if expected is not None:
            rows, truth = expected
            error = float((step()[rows].float() - truth).norm() / truth.norm())
            if not error <= TOLERANCES[args.dtype]:
                return {"status": "wrong output", "detail": f"relative error {error:.3g}"}
        times = [time_ms(step, args.device) for _ in range(args.warmup + args.repeats)][args.warmup :]
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        return {
            "status": "ok",
            "median_ms": median,
            "quartiles_ms": [low, high],
            "first_call_ms": first_call_ms,
            "peak_bytes": peak_bytes(step, args.device),
            "relative_error": error,
        }
    except Exception as failure:
        return describe_failure(failure)
    finally:
        torch.cuda.empty_cache()


def describe_failure(failure: Exception) -> dict[str, Any]:
    if isinstance(failure, torch.OutOfMemoryError) or "can't allocate memory" in str(failure):
        return {"status": "OOM"}
    return {"status": "failed", "detail": f"{type(failure).__name__}: {failure}"[:500]}


def run_method(
    name: str, problem: Problem, expected: tuple[slice, torch.Tensor], args: argparse.Namespace
) -> dict[str, Any]:
    if name in GPU_PEERS and find_spec(GPU_PEERS[name]) is None:
        return {"status": "not installed"}
    if name in GPU_PEERS and args.device != "cuda":
        return {"status": "needs a GPU"}
    try:
        steps = METHODS[name](problem)
    except Exception as failure:
        return describe_failure(failure)
    settings = {label: measure(step, None if name == "matmul" else expected, args) for label, step in steps.items()}
    best = min(settings, key=lambda label: settings[label].get("median_ms", float("inf")))
    return {**settings[best], "setting": best, "settings": settings}


def run_cell(width: int, vocab_size: int, tokens: int, mode: str, args: argparse.Namespace) -> dict[str, Any]:
    problem = make_problem(tokens, width, vocab_size, mode, args)
    expected = expected_output(problem)
    methods = {name: run_method(name, problem, expected, args) for name in args.methods}
    logits_bytes = tokens * vocab_size * problem.hidden.element_size()
    for result in methods.values():
        if result["status"] == "ok":
            result["peak_over_logits"] = result["peak_bytes"] / logits_bytes
            for base in ("fused", "matmul"):
                if methods.get(base, {}).get("status") == "ok":
                    result[f"time_over_{base}"] = result["median_ms"] / methods[base]["median_ms"]
    return {"width": width, "vocab_size": vocab_size, "tokens": tokens, "mode": mode, "methods": methods}


def print_cell(cell: dict[str, Any]) -> None:
    print("{mode}: {tokens} tokens, width {width}, vocabulary {vocab_size}".format(**cell))
    for name, result in cell["methods"].items():
        if result["status"] == "ok":
            line = "{median_ms:9.3f} ms ({quartiles_ms[0]:.3f} to {quartiles_ms[1]:.3f})".format(**result)
            if "time_over_fused" in result:
                line += f"  {result['time_over_fused']:.2f}x fused"
            line += f"  peak {result['peak_over_logits']:.1%} of the logits  [{result['setting']}]"
        else:
            line = f"{result['status']} {result.get('detail', '')}"
        print(f"  {name:24}{line}", flush=True)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
    parser.add_argument(
        "--shapes", type=shape, nargs="+", default=[(768, 50257), (4096, 128256)], metavar="WIDTHxVOCAB"
    )
    parser.add_argument("--tokens", type=positive, nargs="+", default=[64, 512, 4096, 32768])
    parser.add_argument("--modes", choices=("score", "train"), nargs="+", default=["score", "train"])
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=list(METHODS))
    parser.add_argument("--warmup", type=positive, default=3)
    parser.add_argument("--repeats", type=positive, default=20)
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> int:
    if args.repeats < 2:
        raise SystemExit("--repeats must be at least 2 to give a spread.")

    os.environ.setdefault("CCE_AUTOTUNE", "1")  # Cut Cross-Entropy tunes its blocks only when asked
    args.output.parent.mkdir(parents=True, exist_ok=True)
    settings = {name: value for name, value in vars(args).items() if name not in ("output", "run")}
    settings["cce_autotune"] = os.environ["CCE_AUTOTUNE"]
    report = {**args.run, "settings": settings, "cells": []}
    for (width, vocab_size), tokens, mode in product(args.shapes, args.tokens, args.modes):
        report["cells"].append(run_cell(width, vocab_size, tokens, mode, args))
        args.output.write_text(json.dumps(report, indent=2) + "\n")
        print_cell(report["cells"][-1])
    statuses = {cell["methods"]["fused"]["status"] for cell in report["cells"] if "fused" in cell["methods"]}
    return int(bool(statuses - {"ok", "OOM"}))
