"""Smaller batches for long examples. A user who sets `max_length` has sized the batches, and keeps them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from datasets import Dataset
from transformers import Trainer

from .._compat import train_batch_size
from ..utils.options import overridden
from .arguments import ContinualTrainingArguments

logger = logging.getLogger(__name__)

BATCH_TOKENS = 8192  # with padding


def longest_in(dataset: Dataset) -> int:
    """The tokens in the longest of some encoded examples."""
    return max(dataset["length"][:], default=0)


def fitting_size(args: ContinualTrainingArguments, size: int, longest: int) -> int:
    """`size`, or as many rows of `longest` tokens as a batch has room for, and at least one."""
    if args.max_length is not None:
        return size
    return max(1, min(size, BATCH_TOKENS // max(longest, 1)))


@contextmanager
def fitting_batches(trainer: Trainer, dataset: Dataset) -> Iterator[None]:
    """Split each training batch into equal parts that fit, and accumulate them, so a step has the same examples."""
    args = trainer.args
    asked = args.per_device_train_batch_size
    longest = longest_in(dataset)
    size = max(each for each in range(1, fitting_size(args, asked, longest) + 1) if asked % each == 0)
    if size == asked:
        yield
        return
    accumulated = args.gradient_accumulation_steps * asked // size
    logger.info(f"Examples have up to {longest} tokens, so each step accumulates {accumulated} batches of {size}.")
    with (
        overridden(args, per_device_train_batch_size=size, gradient_accumulation_steps=accumulated),
        train_batch_size(trainer, size),
    ):
        yield


@contextmanager
def for_evaluation(args: ContinualTrainingArguments, dataset: Dataset) -> Iterator[None]:
    """Around the making of a loader. `Trainer` would apply `group_by_length` too, and return predictions shuffled."""
    size = fitting_size(args, args.per_device_eval_batch_size, longest_in(dataset))
    with overridden(args, per_device_eval_batch_size=size, train_sampling_strategy="sequential"):
        yield
