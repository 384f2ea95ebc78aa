"""Find training examples among those that tasks are tested on.

A bank keeps no hash of one example. It keeps digests of blocks of them, and how far it has read each file of a record.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..bank.tasks import Bank
from ..chat.tools import Toolset
from ..utils.grouping import grouped
from .blocks import MOST_BLOCKS, blocks_of, in_blocks
from .fingerprints import HOLDOUT, Example, Fingerprint, fingerprint
from .places import RecordLine

logger = logging.getLogger(__name__)

DATA_BLOCKS, RECORD_LINES = "data_blocks", "record_lines"  # keys of a task's info
KEPT_BLOCKS = 32 * MOST_BLOCKS  # of a task, with its updates
SHARES = [step / 20 for step in range(11)]  # that training may have held out, and that then lie between a block's rows
NOTABLE_SHARE = 0.05  # of an evaluation set. Logs repeat a few short requests by themselves.

Hashing = Callable[[Iterable[Fingerprint]], list[int]]


class Overlap(NamedTuple):
    """How many examples a task is known to have learned, and of how many. Or the same for its calls."""

    learned: int
    total: int


class _Match(NamedTuple):
    examples: Sequence[Fingerprint]
    hashes: Hashing
    found: set[int]


def record_learned(bank: Bank, task: str, train: Iterable[Example]) -> None:
    """Keep what `recorded_overlap` needs."""
    examples = list(map(fingerprint, train))
    info = bank.task_info(task)
    blocks = blocks_of(each.whole for each in examples) | blocks_of(call for each in examples for _, call in each.calls)
    if blocks:
        earlier = info.get(DATA_BLOCKS, {})
        bank.record(task, {DATA_BLOCKS: dict(list((earlier | blocks).items())[-KEPT_BLOCKS:])})
    last_lines = dict(info.get(RECORD_LINES, {}))
    for line in filter(None, (each.line for each in examples)):
        last_lines[_file_digest(line)] = max(line.number, last_lines.get(_file_digest(line), 0))
    if last_lines:
        bank.record(task, {RECORD_LINES: last_lines})


def recorded_overlap(bank: Bank, tasks: Iterable[str], evaluated: Iterable[Example]) -> dict[str, Overlap]:
    """For each of the tasks that is known to have learned some of the examples."""
    tasks = [task for task in tasks if _has_digests(bank, task)]
    examples = list(map(fingerprint, evaluated)) if tasks else []
    overlaps = {task: _by_lines(bank, task, examples) or _by_blocks(bank, task, examples) for task in tasks}
    return {task: overlap for task, overlap in overlaps.items() if overlap}


def tasks_with_held_out(bank: Bank, whole: Iterable[Example], share: float) -> set[str]:
    """Those that have, in an earlier run, learned rows that `share` now holds out. Only the whole data has blocks."""
    examples = list(map(fingerprint, whole))
    return {
        task
        for task in bank.task_names
        for match in _matches(bank, task, examples)
        if match.found.difference(match.hashes(each for each in match.examples if each.rank >= share))
    }


def warn_of_overlap(task: str, train: Iterable[Example], evaluated: Iterable[Example]) -> None:
    """With the training examples in hand, every one is found."""
    hashes = _wholes(map(fingerprint, evaluated))
    shared = set(hashes).intersection(_wholes(map(fingerprint, train)))
    _warn(task, Overlap(sum(each in shared for each in hashes), len(hashes)))


def warn_of_recorded_overlap(bank: Bank, tasks: Iterable[str], evaluated: Iterable[Example]) -> None:
    for task, overlap in recorded_overlap(bank, tasks, evaluated).items():
        _warn(task, overlap)


def warn_of_unknown_data(bank: Bank, tasks: Iterable[str]) -> None:
    """Of the tasks for which `recorded_overlap` finds nothing whatever it is given, such as imported ones."""
    unknown = [task for task in tasks if not _has_digests(bank, task)]
    if unknown:
        logger.warning(
            f"The bank has no digests of what {', '.join(map(repr, unknown))} learned, so even the whole training data "
            "would go unnoticed. Make sure that these examples are others."
        )


def _has_digests(bank: Bank, task: str) -> bool:
    return not bank.task_info(task).keys().isdisjoint((DATA_BLOCKS, RECORD_LINES))


def _by_lines(bank: Bank, task: str, examples: Sequence[Fingerprint]) -> Overlap | None:
    """A record is read as a sample, which has no block."""
    last_lines = bank.task_info(task).get(RECORD_LINES, {})
    lines = filter(None, (each.line for each in examples)) if last_lines else ()
    learned = sum(line.number <= last_lines.get(_file_digest(line), 0) for line in lines)
    return Overlap(learned, len(examples)) if learned else None


def _by_blocks(bank: Bank, task: str, examples: Sequence[Fingerprint]) -> Overlap | None:
    overlaps = []
    for match in _matches(bank, task, examples):
        hashes = match.hashes(match.examples)
        overlaps.append(Overlap(sum(each in match.found for each in hashes), len(hashes)))
    return max(overlaps, key=lambda each: each.learned, default=None)


def _matches(bank: Bank, task: str, examples: Sequence[Fingerprint]) -> Iterator[_Match]:
    """Each way to pick and to hash the examples, under which some lie in the task's blocks."""
    blocks = bank.task_info(task).get(DATA_BLOCKS)
    if not blocks:
        return
    others = set(bank.task_names) - {task}
    own = [each for each in examples if each.task not in others]
    by_label = list(grouped((each.task, each) for each in own).values())
    groups = [own, *by_label] if len(by_label) > 1 else [own]
    ways: list[tuple[Sequence[Fingerprint], Hashing]] = [(group, _wholes) for group in groups]
    if any(each.literal != each.whole for each in own):
        ways.append((own, _literals))
    toolset = Toolset.of(bank, task)
    if toolset:  # Its tools tell its calls, whatever their label is.
        calls = partial(_calls, tools=toolset.called)
        ways += [(group, calls) for group in ([own, examples] if len(own) < len(examples) else [own])]
    for group, hashes in ways:
        parts = [[each for each in group if each.rank >= share] for share in SHARES]
        parts.append(sorted(group, key=lambda each: -each.rank))  # Under any other share, the learned ones come first.
        parts.append([each for each in group if each.literal_rank >= HOLDOUT])
        found = set().union(*(in_blocks(hashes(part), blocks) for part in parts))
        if found:
            yield _Match(group, hashes, found)


def _wholes(examples: Iterable[Fingerprint]) -> list[int]:
    return [each.whole for each in examples]


def _literals(examples: Iterable[Fingerprint]) -> list[int]:
    return [each.literal for each in examples]


def _calls(examples: Iterable[Fingerprint], tools: Container[str]) -> list[int]:
    return [call for each in examples for names, call in each.calls if any(name in tools for name in names)]


def _file_digest(line: RecordLine) -> str:
    """The name would tell the day."""
    return hashlib.sha256(line.file.encode()).hexdigest()[:16]


def _warn(task: str, overlap: Overlap) -> None:
    learned, total = overlap
    if learned and learned >= NOTABLE_SHARE * total:
        logger.warning(
            f"Task {task!r} has {learned} of its {total} evaluation examples ({learned / total:.0%}) among its "
            "training examples, so its scores will look too good. Evaluate on examples that it has not learned."
        )
