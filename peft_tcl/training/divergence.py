"""Tell a run that has diverged from one that has only learned little."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from accelerate.utils import send_to_device
from datasets import Dataset

from ..routing.tasks import without_dropout
from ..utils.seeds import sampled, seeded
from .evaluation import LossTotals
from .strategy import Learner

ROWS = 8
MAX_RISE = 1.0  # in nats a token
LEAST_PROMPT_WEIGHT = 0.1  # below which a sound run may get worse at its prompts


@dataclass(frozen=True)
class Probe:
    """A few of a task's training examples, and their losses before its first step."""

    trainer: Learner
    dataset: Dataset
    before: dict[str, float]

    @classmethod
    def of(cls, trainer: Learner, dataset: Dataset) -> Probe:
        dataset = dataset.select(sampled(range(len(dataset)), ROWS, "probe"))
        return cls(trainer, dataset, _losses(trainer, dataset))

    def check(self, task: str, metrics: dict[str, float]) -> None:
        """Raise FloatingPointError if training has made the model clearly worse at the very examples that it saw."""
        weights = (weight for weight in self.trainer.model.parameters() if weight.requires_grad)
        if not (math.isfinite(metrics.get("eval_loss", 0)) and all(weight.isfinite().all() for weight in weights)):
            raise FloatingPointError(f"Task {task!r} diverged and was not stored. Lower the learning rate.")
        if getattr(self.trainer, "compute_loss_func", None):  # which need not want these losses to fall
            return
        after = _losses(self.trainer, self.dataset)
        weighs_prompts = self.trainer.args.prompt_loss_weight >= LEAST_PROMPT_WEIGHT
        for part in ("completion", "prompt")[: 1 + weighs_prompts]:
            was, now = (losses.get(f"_{part}_loss", 0.0) for losses in (self.before, after))
            if math.isfinite(was) and not now <= was + MAX_RISE:
                raise FloatingPointError(
                    f"Task {task!r} diverged and was not stored: the loss on its own {part}s rose from {was:.2f} to "
                    f"{now:.2f}. Lower the learning rate."
                )


@torch.no_grad()
def _losses(trainer: Learner, dataset: Dataset) -> dict[str, float]:
    if not (rows := dataset.to_list()):
        return {}
    totals, size, model = LossTotals(), trainer.args.per_device_train_batch_size, trainer.model
    with seeded(0), without_dropout(model):
        for first in range(0, len(rows), size):
            batch = send_to_device(trainer.data_collator(rows[first : first + size]), trainer.args.device)
            totals.add(trainer.loss_sums(model, batch, False)[0])
    agreed = trainer.accelerator.reduce(totals.totals.float().to(trainer.args.device), "mean")
    totals.totals = agreed.cpu()  # so that all processes stop, or none
    return totals.metrics("")
