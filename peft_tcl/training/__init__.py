"""Teach a bank its tasks, one after another."""

from .arguments import ContinualTrainingArguments
from .correction.task import CorrectionReport
from .strategy import Strategy
from .trainer import ContinualTrainer

__all__ = ["ContinualTrainer", "ContinualTrainingArguments", "CorrectionReport", "Strategy"]
