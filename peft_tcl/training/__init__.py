"""Teach a bank its tasks, one after another."""

from .arguments import ContinualTrainingArguments
from .correction.task import CorrectionReport
from .metaltds import MetaLTDSArguments
from .strategy import Strategy
from .trainer import ContinualTrainer

__all__ = ["ContinualTrainer", "ContinualTrainingArguments", "CorrectionReport", "MetaLTDSArguments", "Strategy"]
