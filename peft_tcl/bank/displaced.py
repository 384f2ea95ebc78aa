"""What keeps a task from being lost when one bank takes the place of another, in a folder or in a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

from ..utils.shell import command_line
from .archive import Line, stamp_of
from .detached import DetachedBank
from .history import set_aside
from .loading import open_bank
from .manifest import Manifest
from .migrations.tasks import migrate
from .snapshot import Snapshot
from .tasks import Bank

logger = logging.getLogger(__name__)


@contextmanager
def overwriting(bank: Bank, folder: Path) -> Iterator[None]:
    """Around the writing of a bank's files in a folder whose lock is held. It stages the versions too.

    A deleted task's versions go only to a folder that has had the task, so that a new one has no trace of it.

    Raises:
        ValueError: This bank was read from the folder or written to it, and another writer has changed it since.
    """
    archive = bank.archive
    folder = folder.resolve()
    stamp = stamp_of(folder)
    names = set(bank.manifest.tasks)
    there = _saved_bank(folder) if stamp else None
    if there is not None and archive.stamps.get(folder) not in (None, stamp):
        command = command_line("tasks import", folder, "TASK", **{"from": "OTHER"})
        raise ValueError(
            f"Another writer has changed the bank in {folder} since this model read it, and saving there would undo "
            f"that. Save this one in another folder, and take its new tasks over with `{command}`."
        )
    if there is not None and archive.stamps.get(folder) is None:
        _take_over(bank, there, folder)
    names |= {*there.manifest.tasks, *there.archive.lines} if there else set()
    archive.write(folder, names)
    try:
        yield
    finally:
        archive.stamps[folder] = stamp_of(folder) if stamp_of(folder) != stamp else archive.stamps.get(folder)
    archive.sweep(folder, names & archive.lines.keys())


def _saved_bank(folder: Path) -> Bank | None:
    try:
        return open_bank(folder).bank
    except (ValueError, OSError):
        return None  # what is there does not load as it is


def _take_over(bank: Bank, there: Bank, folder: Path) -> None:
    """Keep the tasks of a bank that this one never read, as versions that came before its own."""
    archive = bank.archive
    dropped = [task for task in there.manifest.tasks if task not in bank.manifest.tasks]
    if there.why_inseparable():
        if dropped:
            logger.warning(f"The bank in {folder} is replaced by one without its tasks {dropped}.")
        return
    migrate(there)
    for name in _differing(there, bank):
        set_aside(there, name)
    archive.folders += there.archive.folders
    for name, line in there.archive.lines.items():
        archive.held |= {
            file: there.archive.held[file]
            for each in line.versions
            for file in each.files
            if file in there.archive.held
        }
        archive.put(name, archive.lines.get(name, Line(position=line.position)).after(line))
    if dropped:
        command = command_line("tasks rollback", folder, *dropped)
        logger.warning(
            f"The bank in {folder} is replaced by one without its tasks {dropped}. `{command}` restores them."
        )


def _differing(old: Bank, new: Bank) -> list[str]:
    """The finished tasks of `old` that `new` lacks or has otherwise."""
    shared = set() if new.why_inseparable() else set(new.manifest.tasks)
    return [
        name
        for name in old.manifest.tasks
        if name not in shared or Snapshot.of(old, name).digest != Snapshot.of(new, name).digest
    ]


def learned_tasks(bank: Bank) -> list[str]:
    """The finished tasks, and the open one if it has been trained. One that is yet to be loaded has no weights."""
    has_weights = not any(weight.is_meta for state in bank.states for weight in state.parameters())
    is_trained = bank.manifest.open_task is not None and has_weights and bank.open_task_is_trained()
    return bank.task_names if is_trained else bank.manifest.tasks


def make_way(bank: Bank, manifest: Manifest, weights: Mapping[str, torch.Tensor]) -> None:
    """Before a load into a model's bank: refuse one that would drop a task, and keep those that it changes."""
    dropped = [task for task in learned_tasks(bank) if task not in manifest.task_names]
    if dropped and not bank.archive.is_replaceable:
        raise ValueError(
            f"These weights would replace the model's bank, and drop its tasks {dropped}. Take their tasks with "
            "import_tasks, or load them onto a base model of their own."
        )
    if bank.manifest.tasks and not bank.why_inseparable():
        for name in _differing(bank, DetachedBank.of(bank.config, weights).bank):
            set_aside(bank, name)
