"""The points at which a continual-learning method joins the trainer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import torch
from datasets import Dataset
from transformers import DataCollator, PreTrainedTokenizerBase, TrainerCallback, TrainerState

from ..bank.config import BankConfig
from .arguments import ContinualTrainingArguments
from .memory import Memory
from .passes import Runner
from .starts import start_from_data


class Learner(Runner, Protocol):
    """What a strategy may use of the `ContinualTrainer` that calls it."""

    state: TrainerState
    processing_class: PreTrainedTokenizerBase | None
    data_collator: DataCollator
    eval_dataset: Dataset | None
    memory: Memory
    strategy: Strategy

    def evaluate(self) -> dict[str, float]: ...


class Strategy(TrainerCallback):
    """A continual-learning method. This base is the method of TCL and AdapterCL: one new adapter for each task.

    A strategy is also a `TrainerCallback`, so a method that edits gradients or follows the steps overrides
    `on_pre_optimizer_step`, `on_step_begin` and the like. Datasets reach it tokenised, with the columns
    `input_ids`, `labels`, `prompt_length` and `length`.

    Every hook gets the `trainer`, and most get the task's `name` and its `dataset`. Whatever a strategy gathers during
    training must live in the bank or in an `ExportableState` to survive a resume.

    Example:
        >>> class StayClose(Strategy):  # pulls the open task toward its start
        ...     def penalty(self, trainer):
        ...         deltas = [weight for name, weight in trainer.model.named_parameters() if name.endswith(".delta")]
        ...         return 1e-4 * sum(delta.square().sum() for delta in deltas)
        >>> trainer = ContinualTrainer(model, args, processing_class=tokenizer, strategy=StayClose())
        >>> output = trainer.train_task("homes", homes)
    """

    arguments = ContinualTrainingArguments  # the class of its settings, whose defaults fill in those it is not given
    options: tuple[str, ...] = ()  # the training arguments that it reads, and a plain run does not

    def attach(self, trainer: Learner) -> None:
        """Called once, by the trainer that gets this strategy. Raise here if its model does not suit the method."""

    def preview(self, trainer: Learner, datasets: Mapping[str, Dataset]) -> None:
        """See the training sets of all the tasks that one call is about to learn. Only joint training may use it."""

    def begin_task(self, trainer: Learner, name: str, update: bool) -> None:
        """Make the task's weights trainable. The optimiser is built after this."""
        trainer.model.add_task(name, update=update)

    def read_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        """See the open task's own examples before its first step. The hypernetwork reads its start from them."""
        start_from_data(trainer, name, dataset)

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        """The examples to train on: the task's own, unless the method adds some. With none, no step is taken."""
        return dataset

    def penalty(self, trainer: Learner) -> torch.Tensor | None:
        """A term for the training loss. It counts once for each optimiser step, whatever the accumulation."""
        return None

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> dict[str, float] | None:
        """Close the task, after its best checkpoint is restored, and return any metrics to add to the run's.

        `dataset` has the task's own examples only, and `trainer.eval_dataset` is its validation set or None.
        """
        trainer.model.finish_task()
        return None


DEFAULT_STRATEGIES: dict[type[BankConfig], type[Strategy]] = {}  # of the tuners that `Strategy` itself cannot train


def default_strategy(tuner: type[BankConfig]) -> type[Strategy]:
    return next((strategy for kind, strategy in DEFAULT_STRATEGIES.items() if issubclass(tuner, kind)), Strategy)
