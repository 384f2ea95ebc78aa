"""Teach a bank its tasks, one after another."""

from .arguments import ContinualTrainingArguments
from .strategy import Strategy
from .trainer import ContinualTrainer

__all__ = ["ContinualTrainer", "ContinualTrainingArguments", "Strategy"]
