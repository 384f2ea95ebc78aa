"""An argument that is left open takes the value that the stopped run had, whatever the default is today."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from transformers import TrainingArguments

from ...bank.tasks import Bank
from ...utils.options import overridden
from .progress import Progress

logger = logging.getLogger(__name__)

# Whose None leaves the choice to the trainer.
OPEN_ARGUMENTS = ("learning_rate", "max_length", "schemas_in_prompt", "replace_identifiers", "screen_calls")


def inherited(saved: Mapping[str, object], ours: Mapping[str, object]) -> dict[str, object]:
    """The `saved` values of the arguments that are open in `ours`."""
    return {name: saved[name] for name in OPEN_ARGUMENTS if ours.get(name) is None and saved.get(name) is not None}


@contextmanager
def stopped_settings_in_force(bank: Bank, args: TrainingArguments, tasks: Collection[str]) -> Iterator[None]:
    """Around a call that resumes these tasks. One that names no task of the stopped run inherits nothing."""
    progress, _ = Progress.of_run(bank, args, resume=True)
    lessons = [*progress.to_replay, *progress.pending] if progress.has_results() else []
    lesson = next((each for each in lessons if each.task in tasks), None)
    values = {} if lesson is None else inherited(progress.settings[lesson.settings], vars(args))
    if values:
        listed = ", ".join(f"{name}={value}" for name, value in values.items())
        logger.info(f"Going on with the stopped run's {listed}.")
    with overridden(args, **values):
        yield
