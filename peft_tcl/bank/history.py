"""Every change to a task makes a version. This records them, lists them, and goes back to one."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from ..utils.options import overridden
from .archive import KEPT_DELETED, Line, Version
from .manifest import MEMORY_DIGEST
from .snapshot import Snapshot
from .tasks import Bank

logger = logging.getLogger(__name__)


@dataclass
class Change:
    """What to record of the versions that a change makes. `corrections` has, by task, a new file of them."""

    kind: str
    data: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    corrections: dict[str, bytes] = field(default_factory=dict)


@contextmanager
def changing(bank: Bank, names: Iterable[str], change: Change) -> Iterator[Change]:
    """Around a change that may touch these tasks, or add some. One within another is part of that."""
    archive = bank.archive
    if archive.is_changing or bank.why_inseparable():
        yield change
        return
    known = set(bank.manifest.tasks)
    before = {name: set_aside(bank, name) for name in names if name in known}
    with overridden(archive, is_changing=True):
        yield change
    for name in bank.manifest.tasks:
        if name in before or name not in known:
            _record(bank, name, change, before.get(name))
    if before.keys() - set(bank.manifest.tasks):
        for name in deleted_tasks(bank)[:-KEPT_DELETED]:
            logger.warning(f"Only {KEPT_DELETED} deleted tasks are kept, so {name!r} can no longer be brought back.")
            archive.put(name, None)


def present(bank: Bank, name: str, snapshot: Snapshot | None = None) -> Version:
    """The version that a finished task has. Its line is put right, if that says otherwise."""
    archive = bank.archive
    digest = (snapshot or Snapshot.of(bank, name)).digest
    line = archive.lines.get(name)
    if line is None:  # it may have been renamed, in a save that left the versions behind
        other = next((task for task in deleted_tasks(bank) if archive.lines[task].head == digest), None)
        line = archive.lines.pop(other) if other else Line()
    if line.find(digest) is None:
        head = line.find(line.head)
        scores = bank.task_info(name).get("metrics", {})
        corrections = head.corrections if head else None
        line = line.with_head(Version(0, digest, "unknown", scores=scores, parent=line.head, corrections=corrections))
    archive.lines[name] = line = replace(line, head=digest, position=bank.index_of(name))
    return next(each for each in line.versions if each.digest == digest)


def set_aside(bank: Bank, name: str) -> Version:
    """Let a finished task's present version outlast whatever happens to the bank next."""
    snapshot = Snapshot.of(bank, name)
    version = present(bank, name, snapshot)
    bank.archive.held[version.file] = snapshot.to_bytes()
    bank.archive.put(name, bank.archive.lines[name])
    return version


def _record(bank: Bank, name: str, change: Change, before: Version | None) -> None:
    archive = bank.archive
    digest = Snapshot.of(bank, name).digest
    line = archive.lines.get(name, Line())
    corrections = before.corrections if before else None
    if before and before.digest == digest:
        return
    content = change.corrections.get(name)
    if content is not None:
        corrections = f"{hashlib.sha256(content).hexdigest()[:32]}.json" if content else None
        archive.held |= {corrections: content} if corrections else {}
    same = line.find(digest) if line.head == digest else None
    date = datetime.now(UTC).isoformat(timespec="seconds")
    parent = same.parent if same else line.head
    version = Version(0, digest, change.kind, date, change.data, change.scores, parent, corrections)
    archive.put(name, replace(line.with_head(version), position=bank.index_of(name)))


def deleted_tasks(bank: Bank) -> list[str]:
    """Those that still have versions, the last to go last."""
    finished = set(bank.manifest.tasks)
    return [name for name in bank.archive.lines if name not in finished]


def versioned_tasks(bank: Bank) -> list[str]:
    """The finished tasks and then the deleted ones, once any that was renamed without its line has that back."""
    bank.check_separable("keep versions of")
    for name in bank.manifest.tasks:
        if name not in bank.archive.lines:
            present(bank, name)
    return [*bank.manifest.tasks, *deleted_tasks(bank)]


def versions_of(bank: Bank, name: str) -> tuple[list[Version], Version | None]:
    """The versions that a task can have, oldest first, and the one that it has, unless it is deleted."""
    bank.check_separable("keep versions of")
    now = present(bank, name) if name in bank.manifest.tasks else None
    if not isinstance(name, str) or name not in bank.archive.lines:
        deleted = f", and can bring back {found}" if (found := deleted_tasks(bank)) else ""
        raise ValueError(f"Unknown task {name!r}. This bank has finished {bank.manifest.tasks}{deleted}.")
    return [each for each in bank.archive.lines[name].versions if each == now or bank.archive.has(each.file)], now


def corrections_of(bank: Bank, name: str) -> bytes | None:
    """The file of the corrections that a finished task has learned."""
    file = present(bank, name).corrections
    content = bank.archive.read(file) if file else None
    if file and not (content and file.startswith(hashlib.sha256(content).hexdigest()[:32])):
        logger.warning(f"The earlier corrections of {name!r} are missing or damaged, so it may unlearn them.")
        return None
    return content


def roll_back(bank: Bank, name: str, number: int | None = None) -> Version:
    """Give a task the version with this number. By default that is the one before, or a deleted task's last."""
    bank.check_all_finished()
    versions, now = versions_of(bank, name)
    line = bank.archive.lines[name]
    numbers = [each.number for each in versions]
    digest = now.parent if now else line.head
    wanted = next(
        (each for each in versions if each.number == number or (number is None and each.digest == digest)), None
    )
    if wanted is None:
        which = "no earlier version" if number is None else f"no version {number!r}"
        raise ValueError(f"Task {name!r} has {which} to go back to. Those that are kept have the numbers {numbers}.")
    if wanted != now:
        snapshot = Snapshot.from_bytes(bank.archive.read(wanted.file) or b"", wanted.digest)
        if snapshot is None:
            raise ValueError(f"Version {wanted.number} of {name!r} is damaged. Restore {wanted.file}, or pick another.")
        if now:
            set_aside(bank, name)
        snapshot.put_into(bank, name, line.position)
        bank.archive.put(name, replace(line, head=wanted.digest))
    return wanted


def delete(bank: Bank, name: str) -> None:
    bank.index_of(name)
    memory = bank.manifest.task_info.get(name, {}).get(MEMORY_DIGEST)
    with changing(bank, [name], Change("delete")):
        bank.delete_task(name)
    bank.archive.deleted_memories.update(filter(None, [memory]))


def rename(bank: Bank, old: str, new: str) -> None:
    """A task takes its versions along. They follow those of any deleted task that had the name."""
    archive = bank.archive
    is_versioned = old in bank.manifest.tasks and not bank.why_inseparable()
    if is_versioned:
        present(bank, old)
    bank.rename_task(old, new)
    if is_versioned:
        line = archive.lines.pop(old)
        archive.put(new, line.after(archive.lines.get(new, Line())))


def prune(bank: Bank, names: Iterable[str] | None = None, keep: int = 0) -> int:
    """Drop all but `keep` earlier versions of these tasks, or of all, and return how many went.

    A deleted task's last version counts as an earlier one.
    """
    removed = 0
    for name in versioned_tasks(bank) if names is None else names:
        (versions, now), line = versions_of(bank, name), bank.archive.lines[name]
        nearest = now.parent if now else line.head
        earlier = sorted((each for each in versions if each != now), key=lambda each: each.digest == nearest)
        dropped = earlier[: max(len(earlier) - keep, 0)]
        left = tuple(each for each in versions if each not in dropped)
        bank.archive.put(name, replace(line, versions=left) if left else None)
        removed += len(dropped)
    return removed
