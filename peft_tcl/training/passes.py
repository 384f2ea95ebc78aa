"""Passes of the model outside `Trainer`'s loop, with each example under its own task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from peft import PeftModel
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import GradientCheckpointingLayer
from transformers.utils import ModelOutput

from .._compat import is_reentrant
from ..routing.batching import run_batches
from ..tuners.selection import use_task
from ..utils.seeds import seeded
from .arguments import ContinualTrainingArguments
from .batches import fitting_size
from .examples import Batch, Row, collate

Example = tuple[str, Row]  # with its task


class Runner(Protocol):
    """What such a pass needs of the trainer."""

    model: PeftModel
    args: ContinualTrainingArguments
    accelerator: Accelerator

    def loss_sums(self, model: nn.Module, batch: Batch, with_outputs: bool) -> tuple[torch.Tensor, ModelOutput]: ...


def loss_sums(trainer: Runner, examples: Sequence[Example], with_logits: bool = False) -> torch.Tensor:
    """`(examples, 4)`: the prompt's summed loss and its tokens, then the completion's. It can be differentiated."""
    tasks, rows = zip(*examples, strict=True)
    with use_task(trainer.model, tasks):
        return trainer.loss_sums(trainer.model, send_to_device(collate(rows), trainer.args.device), with_logits)[0]


@torch.no_grad()
def measure(trainer: Runner, task: str, rows: Sequence[Row], seed: int = 0) -> torch.Tensor:
    """`loss_sums` of any number of rows. Processes share them, and get what one alone would, under dropout too."""

    def run(batch: list[int]) -> list[list[float]]:
        with seeded(seed * len(rows) + batch[0]):
            return loss_sums(trainer, [(task, rows[index]) for index in batch]).tolist()

    lengths = [row["length"] for row in rows]
    order = sorted(range(len(rows)), key=lengths.__getitem__)
    size = fitting_size(trainer.args, trainer.args.eval_batch_size, max(lengths, default=0))
    batches = [order[first : first + size] for first in range(0, len(order), size)]
    return torch.tensor(run_batches(run, batches, trainer.accelerator, None, trainer.model), dtype=torch.float64)


@contextmanager
def differentiable(model: nn.Module, twice: bool = False) -> Iterator[None]:
    """Forward passes that `torch.autograd.grad` can follow, `twice` if need be.

    Activation checkpointing stays on where it allows that. Fused attention has no second derivative.
    """
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    paused = [block for block in blocks if block.gradient_checkpointing and (twice or is_reentrant(block))]
    for block in paused:
        block.gradient_checkpointing = False
    try:
        with sdpa_kernel(SDPBackend.MATH) if twice else nullcontext():
            yield
    finally:
        for block in paused:
            block.gradient_checkpointing = True
