"""Time and memory of the fused loss beside its peers and a bare matrix product, on random weights.

    python benchmarks/kernel.py --output kernel.json
    python benchmarks/kernel.py --device cpu --dtype float32 --shapes 64x5000 --tokens 16 256 --output kernel.json

`score` is the per-token loss with no gradient. `train` is the summed loss and its gradient in the hidden states, with
a frozen head. Every setting of a method is checked against fp32 and timed; the fastest correct one stands for it.
Liger (`liger-kernel`) and Cut Cross-Entropy (`cut-cross-entropy`) take part when they are installed.
"""

import argparse
import inspect
import json
import os
import statistics
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from common import describe_run, peak_bytes, time_ms

from peft_tcl.kernels import linear_cross_entropy
from peft_tcl.kernels.reference import reference_loss

CHECKED_TOKENS = 256
# The largest relative error, in the L2 norm against fp32, that counts as the same output.
TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-4}
GPU_PEERS = {"liger": "liger_kernel", "cce": "cut_cross_entropy"}

Step = Callable[[], torch.Tensor]


class Problem(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    targets: torch.Tensor
    train: bool

    def step(self, loss: Callable[..., torch.Tensor], **options: Any) -> Step:
        """One unit of work, which returns the losses, or in training the gradient."""

        def run() -> torch.Tensor:
            losses = loss(self.hidden, self.weight, self.targets, **options)
            return torch.autograd.grad(losses.sum(), self.hidden)[0] if self.train else losses

        return run

    @property
    def reduction(self) -> str:
        """Peers save a matrix product in training when they are allowed to sum the loss themselves."""
        return "sum" if self.train else "none"


def fused(problem: Problem) -> dict[str, Step]:
    return {"default": problem.step(linear_cross_entropy, backend="triton" if problem.hidden.is_cuda else "torch")}


def eager(problem: Problem) -> dict[str, Step]:
    return {"default": problem.step(reference_loss)}


def compiled(problem: Problem) -> dict[str, Step]:
    torch.compiler.reset()  # Otherwise the limit on recompilations turns the later shapes into eager runs.
    modes = ("default", "max-autotune-no-cudagraphs") if problem.hidden.is_cuda else ("default",)
    return {mode: problem.step(torch.compile(reference_loss, mode=mode, dynamic=False)) for mode in modes}


def builtin(problem: Problem) -> dict[str, Step]:
    settings = {"unchunked": None, "auto": torch.nn.LinearCrossEntropyOptions()}
    for size in sorted({min(size, len(problem.hidden)) for size in (256, 1024, 4096, 16384)}):
        settings[f"batch_chunk_size={size}"] = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size)
    step = partial(problem.step, F.linear_cross_entropy, reduction=problem.reduction)
    return {name: step(options=options) for name, options in settings.items()}


def liger(problem: Problem) -> dict[str, Step]:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as loss

    step = partial(problem.step, loss, reduction=problem.reduction)
    if "chunk_mem_const" not in inspect.signature(loss).parameters:  # older releases have no such setting
        return {"default": step()}
    return {f"chunk_mem_const={factor}": step(chunk_mem_const=factor) for factor in (1, 4, 16, 128)}


def cce(problem: Problem) -> dict[str, Step]:
    from cut_cross_entropy import linear_cross_entropy as loss

    step = partial(problem.step, loss, reduction=problem.reduction)
    return {"default": step(), "filter_eps=None": step(filter_eps=None)} if problem.train else {"default": step()}


def matmul(problem: Problem) -> dict[str, Step]:
    """The products alone: one to score, two to train. An odd vocabulary slows cuBLAS, so a padded one is tried too."""
    hidden = problem.hidden.detach()

    def run(weight: torch.Tensor) -> torch.Tensor:
        logits = hidden @ weight.T
        return logits @ weight if problem.train else logits

    steps: dict[str, Step] = {"default": partial(run, problem.weight)}
    if padding := -len(problem.weight) % 64:
        steps["padded"] = partial(run, F.pad(problem.weight, (0, 0, 0, padding)))
    return steps


METHODS = {
    "fused": fused,
    "eager": eager,
    "compile": compiled,
    "F.linear_cross_entropy": builtin,
    "liger": liger,
    "cce": cce,
    "matmul": matmul,
}


def make_problem(tokens: int, width: int, vocab_size: int, mode: str, args: argparse.Namespace) -> Problem:
    """Random inputs whose logits have a standard deviation of 3."""
    torch.manual_seed(args.seed)
    with torch.device(args.device):
        hidden = torch.randn(tokens, width, dtype=getattr(torch, args.dtype), requires_grad=mode == "train")
        weight = torch.randn(vocab_size, width, dtype=hidden.dtype).mul_(3 / width**0.5)
        return Problem(hidden, weight, torch.randint(vocab_size, (tokens,)), mode == "train")


def expected_output(problem: Problem) -> tuple[slice, torch.Tensor]:
    """The fp32 output for evenly spaced tokens. All of them would need the memory that is being saved."""
    rows = slice(None, None, -(-len(problem.hidden) // CHECKED_TOKENS))
    hidden = problem.hidden[rows].detach().float().requires_grad_(problem.train)
    return rows, Problem(hidden, problem.weight.float(), problem.targets[rows], problem.train).step(reference_loss)()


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


def shape(text: str) -> tuple[int, int]:
    width, vocab_size = map(positive, text.split("x"))
    return width, vocab_size


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file, rewritten after every cell")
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
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU was found. Pass --device cpu, with small --shapes and --tokens.")
    if args.repeats < 2:
        parser.error("--repeats must be at least 2 to give a spread.")

    os.environ.setdefault("CCE_AUTOTUNE", "1")  # Cut Cross-Entropy tunes its blocks only when asked
    args.output.parent.mkdir(parents=True, exist_ok=True)
    settings = {name: value for name, value in vars(args).items() if name != "output"}
    settings["cce_autotune"] = os.environ["CCE_AUTOTUNE"]
    report = {**describe_run(__file__, argv, args.device), "settings": settings, "cells": []}
    for (width, vocab_size), tokens, mode in product(args.shapes, args.tokens, args.modes):
        report["cells"].append(run_cell(width, vocab_size, tokens, mode, args))
        args.output.write_text(json.dumps(report, indent=2) + "\n")
        print_cell(report["cells"][-1])
    statuses = {cell["methods"]["fused"]["status"] for cell in report["cells"] if "fused" in cell["methods"]}
    return int(bool(statuses - {"ok", "OOM"}))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
