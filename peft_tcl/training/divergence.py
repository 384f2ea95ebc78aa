"""Tell a run that has diverged from one that has only learned little."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from peft import PeftModel

from ..routing.tasks import without_dropout
from ..utils.seeds import sampled, seeded
from .evaluation import LossTotals
from .strategy import Learner

ROWS = 8
MAX_RISE = 1.0  # in nats a token
LEAST_PROMPT_WEIGHT = 0.1  # below which a sound run may get worse at its prompts


class LossWatch:
    """Notes the first step whose loss is not finite. Its counts stay on the device, so no step has to wait for it.

    Gradients that overflow in fp16 leave the loss finite, and only skip their step.
    """

    def __init__(self) -> None:
        self._total: torch.Tensor | float = 0.0
        self._steps_since: torch.Tensor | int = 0  # which ended with a total that is not finite
        self._last_step = 0

    def add(self, loss: torch.Tensor, ends_step: int | None) -> None:
        """Count a batch's loss. `ends_step` is the step's number, if this is the last batch that it accumulates."""
        self._total = total = loss.float() + self._total
        if ends_step is not None:
            self._steps_since = total.isfinite().logical_not().long() + self._steps_since
            self._last_step = ends_step

    def check(self, model: PeftModel) -> None:
        """Raise FloatingPointError on every process, if any has had such a step. All of them have to ask."""
        steps, total = max(gather_object([(int(self._steps_since), float(self._total))]))
        if steps:
            raise FloatingPointError(
                f"Task {model.open_task!r} diverged: its loss is {total} at step {self._last_step - steps + 1}. "
                "Lower the learning rate, or use bf16 in place of fp16."
            )


def check_weights(model: PeftModel) -> None:
    """Raise FloatingPointError if a step has spoiled the weights, which only the next step's loss would show."""
    if not all(weight.isfinite().all() for weight in model.parameters() if weight.requires_grad):
        raise FloatingPointError(f"Task {model.open_task!r} diverged and was not stored. Lower the learning rate.")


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
        check_weights(self.trainer.model)
        if not math.isfinite(metrics.get("eval_loss", 0)):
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
    rows = dataset.to_list()
    if not rows:
        return {}
    totals = LossTotals()
    size = trainer.args.per_device_train_batch_size
    model = trainer.model
    with seeded(0), without_dropout(model):
        for first in range(0, len(rows), size):
            batch = send_to_device(trainer.data_collator(rows[first : first + size]), trainer.args.device)
            totals.add(trainer.loss_sums(model, batch, False)[0])
    agreed = trainer.accelerator.reduce(totals.totals.float().to(trainer.args.device), "mean")
    totals.totals = agreed.cpu()  # so that all processes stop, or none
    return totals.metrics("")
