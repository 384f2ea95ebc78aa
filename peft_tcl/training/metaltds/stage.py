"""MetaLTDS's second stage: balanced meta learning on the weights that an adapter's tasks have claimed.

It takes inner steps on the new task, and lowers `beta * its loss + (1 - beta) * the loss on kept examples`, with beta
one over the adapter's number of tasks. As in the paper's code, it is first-order by default and covers only the newest
adapter. Two things are ours: Adam takes the outer step, and the result is dropped if it raises the held-out loss.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean

import torch

from ...bank.tasks import require_bank
from ...kernels.losses import IGNORE
from ...tuners.masked.weights import MaskedBank, claimed_weights
from ...utils.seeds import sampled, seeded
from ..examples import Row
from ..passes import Example, differentiable, loss_sums, measure
from ..strategy import Learner
from .gradient import MetaGradient, Term, Weights

HELD_OUT_EVERY = 4  # of a task's memory, which is sorted by uncertainty, so both parts span it
MAX_JUDGED = 256  # examples of the current task


class MetaStage:
    """Algorithm 1 for the task `name`, which is finished, and the earlier tasks of its adapter, given by `memory`."""

    def __init__(
        self,
        trainer: Learner,
        name: str,
        train: Sequence[Row],
        validation: Sequence[Row] | None,
        memory: Mapping[str, Sequence[Row]],
    ) -> None:
        bank = require_bank(trainer.model)
        assert isinstance(bank, MaskedBank)
        self.trainer = trainer
        self.args = trainer.args
        self.bank = bank
        self.adapter = bank.adapter_of(name)
        self.random = random.Random(f"{self.args.seed}/meta/{name}")
        self.balance = 1 / (len(memory) + 1)
        if validation is None:
            train, validation = _split(train)
        parts = {task: _split(rows) for task, rows in memory.items()}
        self.current = [(name, row) for row in train]
        self.old = [(task, row) for task, (rows, _) in parts.items() for row in rows]
        self.judged = {task: held_out for task, (_, held_out) in parts.items()}
        self.judged[name] = sampled(validation, MAX_JUDGED, name)

    def run(self, steps: int) -> dict[str, float]:
        """Take the steps, and store their result unless the held-out loss has risen."""
        if not (self.current and self.old):
            return {}
        blocks = self.bank.blocks
        args = self.args
        accelerator = self.trainer.accelerator
        weights = [block.adapters[self.adapter].clone() for block in blocks]
        size = self.bank.config.bottleneck_size
        gradient = MetaGradient(
            [claimed_weights(self.bank.claimed_units(block, self.adapter), size) for block in blocks],
            args.meta_inner_learning_rate,
            args.meta_second_order,
            1.0 if accelerator.scaler is None else accelerator.scaler.get_scale(),
            partial(accelerator.reduce, reduction="sum"),
        )
        before = self.held_out_loss(weights)
        optimizer = torch.optim.Adam(weights, args.meta_learning_rate)  # no decay, so a zero gradient moves nothing
        self.trainer.model.train()
        for _ in range(steps):
            supports = [self.batch(self.current, 1.0) for _ in range(args.meta_directions)]
            query = [*self.batch(self.current, self.balance), *self.batch(self.old, 1 - self.balance)]
            for weight, part in zip(weights, gradient(weights, supports, query), strict=True):
                weight.grad = part
            norm = torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm or torch.inf)
            if norm.isfinite():  # fp16 can overflow
                optimizer.step()
        after = self.held_out_loss(weights)
        if after <= before:
            for block, weight in zip(blocks, weights, strict=True):
                block.put_row("adapters", self.adapter, weight)
        return {"meta_before_loss": before, "meta_after_loss": after, "meta_kept": float(after <= before)}

    def batch(self, pool: Sequence[Example], weight: float) -> list[Term]:
        """`weight` times the mean token loss of a random batch, as this process's terms. All draw the same batch."""
        args = self.args
        size = args.train_batch_size
        rank = args.process_index
        drawn = self.random.sample(pool, min(len(pool), size * args.gradient_accumulation_steps * args.world_size))
        drawn.sort(key=lambda example: example[1]["length"])
        tokens = sum(label != IGNORE for _, row in drawn for label in row["labels"][1:])
        ours = range(rank * size, len(drawn), size * args.world_size)
        seed = self.random.getrandbits(31)
        return [partial(self._term, drawn[first : first + size], seed + first, weight / tokens) for first in ours]

    def _term(
        self, examples: Sequence[Example], seed: int, scale: float, weights: Weights, twice: bool
    ) -> torch.Tensor:
        # The seed gives both passes over a support the same dropout. The fused loss has no second derivative.
        with self.bank.trying(weights), seeded(seed), differentiable(self.trainer.model, twice):
            prompt, _, completion, _ = loss_sums(self.trainer, examples, with_logits=twice).sum(0)
        return scale * (completion + self.args.prompt_loss_weight * prompt)

    def held_out_loss(self, weights: Weights) -> float:
        """The mean over tasks of the training loss for each token, on examples that this stage does not train on."""
        self.trainer.model.eval()
        with self.bank.trying(weights):
            sums = [measure(self.trainer, task, rows).sum(0).tolist() for task, rows in self.judged.items() if rows]
        weight = self.args.prompt_loss_weight
        return fmean((weight * prompt + completion) / (weight * m + n) for prompt, m, completion, n in sums)


def _split(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Rows to train on, and rows to judge by. A single row is judged by, so that no task changes unwatched."""
    held_out = range(min(1, len(rows) - 1), len(rows), HELD_OUT_EVERY) if rows else range(0)
    return [row for index, row in enumerate(rows) if index not in held_out], [rows[index] for index in held_out]
