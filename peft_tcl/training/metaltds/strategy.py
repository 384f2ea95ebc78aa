"""MetaLTDS (Xu et al., AAAI 2023) as a strategy: learn masks, run the meta stage, and refresh the memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import TrainerControl, TrainerState, TrainingArguments

from ...bank.tasks import require_bank
from ...tuners.masked.weights import MAX_EMBEDDING, MAX_SLOPE, MaskedBank
from ..examples import Row
from ..memory import at_random
from ..passes import measure
from ..strategy import Learner, Strategy
from .arguments import MetaLTDSArguments
from .stage import MetaStage

logger = logging.getLogger(__name__)

DEFAULT_MEMORY_SIZE = 200
DEFAULT_META_SHARE = 0.1  # of a task's steps; a meta step costs six batches
UNCERTAINTY_DROPOUT = 0.1  # in the adapter, since many base models have none


def annealed_slope(step: int, steps_in_epoch: int) -> float:
    """From `1 / 400` at an epoch's first step to 400 at its last."""
    progress = step % steps_in_epoch / (steps_in_epoch - 1) if steps_in_epoch > 1 else 1.0
    return 1 / MAX_SLOPE + (MAX_SLOPE - 1 / MAX_SLOPE) * progress


def evenly_spaced(rows: Sequence[Row], uncertainty: Sequence[float], count: int) -> list[Row]:
    """The paper's Algorithm 2: `count` rows at even steps through the order of uncertainty; all, if there are no more.

    Its steps count from 1, which puts the last one past the end. Here they count from 0.
    """
    order = sorted(range(len(rows)), key=uncertainty.__getitem__)
    count = min(count, len(rows))
    return [rows[order[step * len(rows) // count]] for step in range(count)]


class MetaLTDS(Strategy):
    """The trainer's strategy for a model with `MaskedAdapterConfig`.

    The memory and the meta stage cover the tasks of the newest adapter, since no later task changes an earlier one.
    """

    arguments = MetaLTDSArguments
    options = (
        *("memory_size", "memory_in_bank", "memory_sampling", "uncertainty_passes", "sparsity_weight", "meta_steps"),
        *("meta_learning_rate", "meta_inner_learning_rate", "meta_directions", "meta_second_order"),
    )
    bank: MaskedBank

    def attach(self, trainer: Learner) -> None:
        bank = require_bank(trainer.model)
        if not isinstance(bank, MaskedBank):
            raise ValueError("MetaLTDS needs masks. Wrap the model with get_peft_model(model, MaskedAdapterConfig()).")
        self.bank = bank

    def on_step_begin(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        train_dataloader: DataLoader,
        **kwargs: object,
    ) -> None:
        steps_in_epoch = math.ceil(len(train_dataloader) / args.gradient_accumulation_steps)
        self.bank.slope = annealed_slope(state.global_step, steps_in_epoch)

    @torch.no_grad()
    def on_optimizer_step(self, *args: object, **kwargs: object) -> None:
        self.bank.slope = None
        for block in self.bank.blocks if self.bank.config.masks else ():
            block.gate_embedding.clamp_(-MAX_EMBEDDING, MAX_EMBEDDING)

    def penalty(self, trainer: Learner) -> torch.Tensor | None:
        return trainer.args.sparsity_weight * self.bank.newly_claimed_share() if self.bank.config.masks else None

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> dict[str, float]:
        super().end_task(trainer, name, dataset)
        args = trainer.args
        rows = dataset.to_list()
        metrics = {}
        if args.meta_steps == 0:
            return {}
        tasks = self.bank.tasks_in(self.bank.adapter_of(name))
        recalled = trainer.memory.recall()
        memory = {task: recalled[task] for task in tasks if recalled.get(task)}
        unguarded = [task for task in tasks[:-1] if task not in memory]
        if unguarded:
            logger.warning(f"{name!r} gets no meta stage: it would change {unguarded}, of which there is no memory.")
        elif memory:
            validation = None if trainer.eval_dataset is None else trainer.eval_dataset.to_list()
            steps = args.meta_steps or math.ceil(DEFAULT_META_SHARE * trainer.state.global_step)
            metrics = MetaStage(trainer, name, rows, validation, memory).run(steps)
        if metrics:
            verdict = "kept" if metrics["meta_kept"] else "undone"
            before = metrics["meta_before_loss"]
            after = metrics["meta_after_loss"]
            logger.info(f"The meta stage took the held-out loss from {before:.4f} to {after:.4f}, and is {verdict}.")
        if metrics.get("meta_kept") and trainer.eval_dataset is not None:
            metrics |= trainer.evaluate()

        quota = (args.memory_size or DEFAULT_MEMORY_SIZE) // len(tasks)
        pools = {**memory, name: rows}
        trainer.memory.keep({task: self._choose(trainer, task, pool, quota) for task, pool in pools.items()})
        return metrics

    def _choose(self, trainer: Learner, task: str, rows: Sequence[Row], quota: int) -> list[Row]:
        if trainer.args.memory_sampling == "random":
            return at_random(rows, quota, trainer.args.seed, task)
        return evenly_spaced(rows, self.uncertainty(trainer, task, rows), quota)

    def uncertainty(self, trainer: Learner, task: str, rows: Sequence[Row]) -> list[float]:
        """The paper's Eq. 2: one less the completion's perplexity, averaged over passes with dropout."""
        args = trainer.args
        trainer.model.train()
        self.bank.dropout = UNCERTAINTY_DROPOUT
        try:
            passes = [measure(trainer, task, rows, args.seed + index) for index in range(args.uncertainty_passes)]
        finally:
            self.bank.dropout = 0.0
            trainer.model.eval()
        sums = torch.stack(passes)
        return (1 - (sums[..., 2] / sums[..., 3]).exp().mean(0)).tolist()
