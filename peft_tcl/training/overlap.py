"""Find training examples among those that a task is evaluated on.

A bank keeps no hash of one example, from which a guess at it could be confirmed. It keeps digests of whole blocks of
them, and so finds a block only among examples that have all of it.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate

from ..bank.tasks import Bank
from ..chat.notes import Notes
from ..chat.records import conversation_of
from ..chat.tools import Toolset
from ..formats.state_tracking.dialogues import Dialogue, turns_to_json
from ..routing.turns import user_turns

logger = logging.getLogger(__name__)

DATA_BLOCKS = "data_blocks"  # a key of a task's info
SMALLEST_BLOCK = 16  # different examples
MOST_BLOCKS = 32  # of one training
KEPT_BLOCKS = 16 * MOST_BLOCKS  # of a task, with its updates
NOTABLE_SHARE = 0.05  # of an evaluation set. Logs repeat a few short requests by themselves.
HOLDOUT = 0.2  # the share of conversations that is kept out of training, to calibrate on
_NOT_CONTENT = {"task", "place", "dialogue_id", "kind"}

Examples = Iterable[Mapping[str, object] | Dialogue]
Hashing = Callable[[Examples], list[int]]


def is_held_out(row: Mapping[str, object], share: float) -> bool:
    """It goes by the conversation alone, so that copies stay together and a later run learns none that this kept."""
    conversation = row.get("dialogue_id") or row.get("messages") or row.get("prompt")
    return _hash(conversation) < share * 2**256


def warn_of_overlap(task: str, train: Examples, evaluated: Examples) -> None:
    """With the training examples in hand, every one is found."""
    hashes = _hashes(evaluated)
    shared = set(hashes).intersection(_hashes(train))
    _warn(task, sum(each in shared for each in hashes), len(hashes))


def record_blocks(bank: Bank, task: str, train: Examples) -> None:
    """Keep digests of the examples, and of their calls, which are found however the conversations are cut into rows."""
    blocks = _blocks(_hashes(train)) | _blocks(_call_hashes(train))
    if blocks:
        earlier = bank.task_info(task).get(DATA_BLOCKS, {})
        bank.record(task, {DATA_BLOCKS: dict(list((earlier | blocks).items())[-KEPT_BLOCKS:])})


def _blocks(hashes: list[int]) -> dict[str, int]:
    """The digests of the whole, which is found in any order, and of runs of neighbours, with their sizes."""
    sums = _running_sums(list(dict.fromkeys(hashes)))
    count = len(sums) - 1
    if count < SMALLEST_BLOCK:
        return {}
    size = max(SMALLEST_BLOCK, -(-count // MOST_BLOCKS))
    starts = [*range(0, count - size, size), count - size]
    return {_digest(sums, start, size): size for start in starts} | {_digest(sums, 0, count): count}


def warn_of_recorded_overlap(bank: Bank, task: str, evaluated: Examples) -> None:
    _warn(task, *recorded_overlap(bank, task, evaluated))


def recorded_overlap(bank: Bank, task: str, evaluated: Examples) -> tuple[int, int]:
    """How many of the examples the task is known to have learned, and of how many. Or the same for its calls."""
    for hashed, examples, found in _found(bank, task, evaluated):
        hashes = hashed(examples)
        return sum(each in found for each in hashes), len(hashes)
    return 0, 0


def has_learned_held_out(bank: Bank, task: str, examples: Examples, share: float) -> bool:
    """Whether an earlier run has learned rows that `share` now holds out. Only the whole data shows its blocks."""
    for hashed, own, found in _found(bank, task, examples):
        rest = [each for each in own if not _is_kept_out(each, share)]
        if found.difference(hashed(rest)):
            return True
    return False


def _found(bank: Bank, task: str, evaluated: Examples) -> Iterator[tuple[Hashing, Examples, set[int]]]:
    """Each way to hash the examples, with those that it is given, under which some hashes lie in the task's blocks."""
    blocks = bank.task_info(task).get(DATA_BLOCKS)
    if not blocks:
        return
    others = set(bank.task_names) - {task}
    own = [each for each in evaluated if (each.task if isinstance(each, Dialogue) else each.get("task")) not in others]
    toolset = Toolset.of(bank, task)
    ways: list[Hashing] = [_hashes]
    if toolset:
        ways.append(partial(_call_hashes, tools=toolset.called))
    for examples in (own, [each for each in own if not _is_kept_out(each, HOLDOUT)]):
        for hashed in ways:
            found = _in_blocks(hashed(examples), blocks)
            if found:
                yield hashed, examples, found


def _is_kept_out(example: Mapping[str, object] | Dialogue, share: float) -> bool:
    return not isinstance(example, Dialogue) and is_held_out(example, share)


def _in_blocks(hashes: list[int], blocks: Mapping[str, int]) -> set[int]:
    distinct = list(dict.fromkeys(hashes))
    sums = _running_sums(distinct)
    shared = set()
    for size in set(blocks.values()):
        for start in range(len(distinct) - size + 1):
            if _digest(sums, start, size) in blocks:
                shared.update(distinct[start : start + size])
    return shared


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
        hashes.append(_hash(content))
    return hashes


def _call_hashes(examples: Examples, tools: Container[str] | None = None) -> list[int]:
    """One for each turn to be learned that calls one of the tools, from its calls and the user's words before it."""
    hashes = []
    for example in examples:
        if isinstance(example, Dialogue) or not example.get("messages"):
            continue
        try:
            messages = conversation_of(example, Notes(), "").messages
        except ValueError:
            continue
        for index, message in enumerate(messages):
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if message.get("weight", 1) and any(tools is None or call["name"] in tools for call in calls):
                hashes.append(_hash([user_turns(messages[:index]), calls]))
    return hashes


def _hash(content: object) -> int:
    text = json.dumps(content, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


def _running_sums(hashes: list[int]) -> list[int]:
    return list(accumulate(hashes, initial=0))


def _digest(sums: list[int], start: int, size: int) -> str:
    """Of the sum of a block's hashes, which ignores their order. Two bare sums could be subtracted."""
    return hashlib.sha256(hex(sums[start + size] - sums[start]).encode()).hexdigest()[:16]
