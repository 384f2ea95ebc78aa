"""Join a stopped run's finished tasks with a bank that has been changed since, so that neither is lost."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...bank.history import Change, changing
from ...bank.moving import copy_tasks
from ...bank.tasks import Bank

logger = logging.getLogger(__name__)


@dataclass
class Lesson:
    """One task's training. `data` and `settings` are hashes, and `folder` has its checkpoints."""

    task: str
    update: bool
    data: str
    settings: str
    folder: str | None = None
    output: list[Any] = field(default_factory=list)  # its `TrainOutput`, once it is finished


def count_learned(bank: Bank, done: Sequence[Lesson]) -> int:
    """How many of a run's lessons the bank has had, up to the last one whose result it still has."""
    return max((number for number, lesson in enumerate(done, 1) if _has_result(bank, lesson)), default=0)


def _has_result(bank: Bank, lesson: Lesson) -> bool:
    """A result is known by its training loss, which no correction and no new name changes."""
    loss = lesson.output[2].get("train_loss")
    if loss is None:  # the task took no step of its own
        return not lesson.update and lesson.task in bank.manifest.tasks
    return loss in _losses(bank)


def _losses(bank: Bank) -> set[float]:
    return {info.get("metrics", {}).get("train_loss") for info in bank.manifest.task_info.values()} - {None}


def is_unrelated(bank: Bank, saved: Bank, lacking: Sequence[Lesson]) -> bool:
    """Whether a bank has tasks of its own where the run's `saved` one has others, or has nothing in common with it."""
    tasks = set(bank.manifest.tasks)
    if any(not lesson.update and lesson.task in tasks for lesson in lacking):
        return True
    return bool(tasks) and not tasks & set(saved.manifest.tasks) and not _losses(bank) & _losses(saved)


def take_new_tasks(bank: Bank, saved: Bank, lacking: Sequence[Lesson]) -> list[Lesson]:
    """Copy the tasks that these lessons added from the run's `saved` bank, and return the lessons that this settles.

    An update cannot be copied, since it would replace whatever has changed in its task.
    """
    names = [lesson.task for lesson in lacking if not lesson.update and lesson.task in saved.manifest.tasks]
    if not names:
        return []
    try:
        with changing(bank, (), Change("train")):
            copy_tasks(bank, saved, names, memory=True)
    except ValueError as error:
        logger.info(f"The run's tasks {names} will be learned again. {error}")
        return []
    return [lesson for lesson in lacking if lesson.task in names]
