"""A random problem, and the ways to compute its loss."""

import argparse
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from peft_tcl.kernels import linear_cross_entropy
from peft_tcl.kernels.reference import reference_loss

CHECKED_TOKENS = 256
# The largest relative error, in the L2 norm against fp32, that counts as the same output.
TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-4}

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


def shape(text: str) -> tuple[int, int]:
    width, vocab_size = map(positive, text.split("x"))
    return width, vocab_size


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return int(text)
