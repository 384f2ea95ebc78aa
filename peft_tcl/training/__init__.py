"""Teach a bank its tasks, one after another."""

from functools import partial

from .._aliases import moved_module
from .arguments import ContinualTrainingArguments
from .correction.task import CorrectionReport
from .strategy import Strategy
from .trainer import ContinualTrainer

__all__ = ["ContinualTrainer", "ContinualTrainingArguments", "CorrectionReport", "Strategy"]

__getattr__ = partial(moved_module, __name__)
