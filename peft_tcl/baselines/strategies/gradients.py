"""Gradients outside `Trainer`'s loop. They leave each weight's `grad` alone, and all processes get the same."""

from __future__ import annotations

import random
from collections.abc import Sequence

import torch
from accelerate.utils import send_to_device

from ...training.examples import Row, collate
from ...training.passes import differentiable
from ...training.strategy import Learner
from ...utils.seeds import seeded


def loss_gradient(trainer: Learner, rows: Sequence[Row], weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The gradient of the training loss, summed over the tokens of one batch, on this process."""
    batch = send_to_device(collate(rows), trainer.args.device)
    with torch.enable_grad(), differentiable(trainer.model):
        prompt, _, completion, _ = trainer.loss_sums(trainer.model, batch, False)[0].sum(0)
        loss = completion + trainer.args.prompt_loss_weight * prompt
    return list(torch.autograd.grad(loss, weights, materialize_grads=True))


def over_processes(trainer: Learner, parts: list[torch.Tensor]) -> list[torch.Tensor]:
    return trainer.accelerator.reduce(parts, "sum") if trainer.args.world_size > 1 else parts


def sampled_gradient(
    trainer: Learner, pool: Sequence[Row], weights: Sequence[torch.Tensor], seed: str
) -> list[torch.Tensor]:
    """The gradient of the loss for each token, on as many random rows as one of the trainer's steps takes."""
    args = trainer.args
    draws = random.Random(seed)
    size = args.train_batch_size
    rows = draws.sample(pool, min(len(pool), size * args.gradient_accumulation_steps * args.world_size))
    rows.sort(key=lambda row: row["length"])
    dropout_seed = draws.getrandbits(31)
    total: list[torch.Tensor] = []
    for first in range(args.process_index * size, len(rows), size * args.world_size):
        with seeded(dropout_seed + first):
            parts = loss_gradient(trainer, rows[first : first + size], weights)
        total = [so_far.add_(part) for so_far, part in zip(total, parts, strict=True)] if total else parts
    tokens = sum(label >= 0 for row in rows for label in row["labels"][1:])
    return [part.div_(tokens) for part in over_processes(trainer, total or [torch.zeros_like(w) for w in weights])]


def dot(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> torch.Tensor:
    products = [(a.flatten() @ b.flatten()).to(first[0].device) for a, b in zip(first, second, strict=True)]
    return torch.stack(products).sum()
