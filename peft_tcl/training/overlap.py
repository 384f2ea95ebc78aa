"""Find training examples among those that a task is evaluated on.

A bank keeps no hash of one example, from which a guess at it could be confirmed. It keeps digests of whole blocks of
them, and so finds a block only among examples that have all of it.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from itertools import accumulate

from ..bank.tasks import Bank
from ..formats.state_tracking.dialogues import Dialogue, turns_to_json

logger = logging.getLogger(__name__)

DATA_BLOCKS = "data_blocks"  # a key of a task's info
SMALLEST_BLOCK = 16  # different examples
MOST_BLOCKS = 32  # of one training
KEPT_BLOCKS = 8 * MOST_BLOCKS  # of a task, with its updates
NOTABLE_SHARE = 0.05  # of an evaluation set. Logs repeat a few short requests by themselves.
_NOT_CONTENT = {"task", "place", "dialogue_id", "kind"}

Examples = Iterable[Mapping[str, object] | Dialogue]


def warn_of_overlap(task: str, train: Examples, evaluated: Examples) -> None:
    """With the training examples in hand, every one is found."""
    hashes = _hashes(evaluated)
    shared = set(hashes).intersection(_hashes(train))
    _warn(task, sum(each in shared for each in hashes), len(hashes))


def record_blocks(bank: Bank, task: str, train: Examples) -> None:
    """Keep digests of the examples as a whole, which is found in any order, and of runs of neighbours."""
    sums = _running_sums(list(dict.fromkeys(_hashes(train))))
    count = len(sums) - 1
    if count < SMALLEST_BLOCK:
        return
    size = max(SMALLEST_BLOCK, -(-count // MOST_BLOCKS))
    starts = [*range(0, count - size, size), count - size]
    blocks = {_digest(sums, start, size): size for start in starts} | {_digest(sums, 0, count): count}
    earlier = bank.task_info(task).get(DATA_BLOCKS, {})
    bank.record(task, {DATA_BLOCKS: dict(list((earlier | blocks).items())[-KEPT_BLOCKS:])})


def warn_of_recorded_overlap(bank: Bank, task: str, evaluated: Examples) -> None:
    blocks = bank.task_info(task).get(DATA_BLOCKS)
    if not blocks:
        return
    hashes = _hashes(evaluated)
    distinct = list(dict.fromkeys(hashes))
    sums = _running_sums(distinct)
    shared = set()
    for size in set(blocks.values()):
        for start in range(len(distinct) - size + 1):
            if _digest(sums, start, size) in blocks:
                shared.update(distinct[start : start + size])
    _warn(task, sum(each in shared for each in hashes), len(hashes))


def _warn(task: str, shared: int, total: int) -> None:
    if shared and shared >= NOTABLE_SHARE * total:
        logger.warning(
            f"Task {task!r} has {shared} of its {total} evaluation examples ({shared / total:.0%}) among its training "
            "examples, so its scores will look too good. Evaluate on examples that it has not learned."
        )


def _hashes(examples: Examples) -> list[int]:
    hashes = []
    for example in examples:
        if isinstance(example, Dialogue):
            example = {"turns": turns_to_json(example.turns)}
        content = {key: value for key, value in example.items() if key not in _NOT_CONTENT and value not in (None, "")}
        text = json.dumps(content, sort_keys=True, default=str)
        hashes.append(int.from_bytes(hashlib.sha256(text.encode()).digest()))
    return hashes


def _running_sums(hashes: list[int]) -> list[int]:
    return list(accumulate(hashes, initial=0))


def _digest(sums: list[int], start: int, size: int) -> str:
    """Of the sum of a block's hashes, which ignores their order. Two bare sums could be subtracted."""
    return hashlib.sha256(hex(sums[start + size] - sums[start]).encode()).hexdigest()[:16]
