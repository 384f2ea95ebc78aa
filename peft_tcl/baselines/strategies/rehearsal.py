"""The baselines that keep examples of old tasks: replay and A-GEM.

A-GEM projects the gradient before AdamW rescales it, so the update itself can still oppose the kept examples.
"""

from __future__ import annotations

import math

import torch
from datasets import Dataset, concatenate_datasets
from transformers import TrainerControl, TrainerState, TrainingArguments

from ...training import Strategy
from ...training.examples import Row, as_dataset
from ...training.memory import at_random
from ...training.strategy import Learner
from ..full import FullBank
from .arguments import checked_bank
from .gradients import dot, sampled_gradient


def with_rows(dataset: Dataset, rows: list[Row]) -> Dataset:
    return concatenate_datasets([dataset, as_dataset(rows)]) if rows else dataset


class _Rehearsal(Strategy):
    """Keeps a random `per_task` examples of each task, or even shares of `memory_size` if that is set."""

    options = ("memory_size", "memory_in_bank")
    per_task: int

    def attach(self, trainer: Learner) -> None:
        self.bank = checked_bank(self, trainer, FullBank, "FullWeightsConfig")
        self.trainer = trainer

    def begin_task(self, trainer: Learner, name: str, update: bool) -> None:
        super().begin_task(trainer, name, update)
        self.memory = trainer.memory.recall()
        self.old = [row for rows in self.memory.values() for row in rows]

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        super().end_task(trainer, name, dataset)
        pools = {**self.memory, name: self.memory.get(name, []) + dataset.to_list()}
        total = trainer.args.memory_size
        kept = {}
        for position, (task, pool) in enumerate(pools.items()):
            quota = self.per_task if total is None else math.ceil((total - position) / len(pools))
            kept[task] = at_random(pool, quota, trainer.args.seed, task)
        trainer.memory.keep(kept)


class Replay(_Rehearsal):
    """Shuffle the kept examples in among each new task's."""

    per_task = 50

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        return with_rows(dataset, self.old)


class AGEM(_Rehearsal):
    """Where a step's gradient opposes that of a batch of kept examples, take the opposing part away."""

    per_task = 100

    @torch.no_grad()
    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not self.old:
            return
        weights = [weight for weight in self.bank.weights if weight.grad is not None]
        seed = f"{args.seed}/agem/{self.bank.manifest.open_task}/{state.global_step}"
        reference = sampled_gradient(self.trainer, self.old, weights, seed)
        gradient = [weight.grad for weight in weights if weight.grad is not None]
        agreement = dot(gradient, reference)
        # Decided on the device, which the step then does not have to wait for.
        conflicts = agreement.isfinite() & (agreement < 0)
        share = agreement / dot(reference, reference)
        for part, direction in zip(gradient, reference, strict=True):
            part.sub_(direction.mul_(share.to(part.device)).where(conflicts.to(part.device), 0))
