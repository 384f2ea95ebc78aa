"""The metrics of an evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from datasets import Dataset
from transformers import Trainer, TrainerControl, TrainerState

from ..tuners.selection import use_task
from ..utils.options import overridden


class LossTotals:
    """Losses for each token of a whole dataset. `Trainer`'s mean of batch means varies with the batching."""

    def __init__(self) -> None:
        self.totals = torch.zeros(4, dtype=torch.float64)

    def add(self, sums: torch.Tensor) -> None:
        """Count some rows of `BatchLosses.sums`."""
        self.totals += sums.cpu().double().sum(0)

    def metrics(self, prefix: str) -> dict[str, float]:
        prompt_loss, prompt_tokens, completion_loss, completion_tokens = self.totals.tolist()
        metrics = {
            f"{prefix}_loss": (prompt_loss + completion_loss) / (prompt_tokens + completion_tokens),
            f"{prefix}_completion_loss": completion_loss / completion_tokens,
        }
        return metrics | ({f"{prefix}_prompt_loss": prompt_loss / prompt_tokens} if prompt_tokens else {})


def logged_evaluation(state: TrainerState, best_is_loaded: bool) -> dict[str, float] | None:
    """The log's entry for the weights that training ended with, if they were evaluated."""
    best = best_is_loaded and state.best_model_checkpoint
    step = int(best.rpartition("-")[2]) if best else state.global_step
    return next((each for each in reversed(state.log_history) if each["step"] == step and "eval_loss" in each), None)


@contextmanager
def unobserved(trainer: Trainer) -> Iterator[None]:
    """Keep evaluations from the log and the callbacks, so that they steer nothing."""
    with (
        overridden(trainer, control=TrainerControl()),
        overridden(trainer.state, log_history=[]),
        overridden(trainer.callback_handler, callbacks=[]),
    ):
        yield


def evaluate_named(
    trainer: Trainer, sets: Mapping[str, Dataset], evaluate: Callable[[Dataset], dict[str, float]], prefix: str
) -> dict[str, float]:
    """The metrics of several sets, each under its name, which the log and the callbacks get as one evaluation.

    A set that is named as a task runs under that task. The task's own set also gives the metrics without a name.
    """
    metrics: dict[str, float] = {}
    with unobserved(trainer):
        for name, dataset in sets.items():
            with use_task(trainer.model, name) if name in trainer.model.task_names else nullcontext():
                found = {key[5:]: value for key, value in evaluate(dataset).items() if key.startswith("eval_")}
            for start in [f"{prefix}_{name}", prefix] if dataset is trainer.eval_dataset else [f"{prefix}_{name}"]:
                metrics |= {f"{start}_{key}": value for key, value in found.items()}
    trainer.log(metrics)
    trainer.control = trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
    return metrics
