"""The examples that a method keeps of its old tasks, and how they are chosen."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from ..bank.manifest import MEMORY_DIGEST, MEMORY_EXAMPLES
from ..bank.tasks import Bank
from ..utils.files import write_whole
from ..utils.seeds import sampled
from .examples import Row

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

FOLDER = "memory"
DIGEST, EXAMPLES = MEMORY_DIGEST, MEMORY_EXAMPLES  # keys of a task's info

# So that a model keeps its memory when it moves on to another trainer.
_held: WeakKeyDictionary[Bank, dict[str, str]] = WeakKeyDictionary()


class Memory:
    """Examples by task. They are the user's data, so they lie with the run's checkpoints and not in the bank.

    Each task's examples are one file, named by its hash, and the bank records only that hash. So whichever save or
    checkpoint of the bank is loaded finds the memory that it had. With `in_bank` the bank holds the examples too.
    """

    def __init__(self, bank: Bank, run_folder: str | Path, in_bank: bool = False, writes: bool = True) -> None:
        self.bank = bank
        self.folder = Path(run_folder, FOLDER)
        self.in_bank = in_bank
        self.writes = writes

    def recall(self) -> dict[str, list[Row]]:
        """The examples of the finished tasks that have some, in order. Any that cannot be found get a warning."""
        manifest = self.bank.manifest
        held = _held.setdefault(self.bank, {})
        found = {}
        lost = []
        for task in manifest.tasks:
            info = manifest.task_info.get(task, {})
            digest = info.get(DIGEST)
            if digest is None:
                continue
            text = held.get(digest) or (json.dumps(info[EXAMPLES]) if EXAMPLES in info else _read(self.folder, digest))
            if _digest(text) == digest:
                found[task] = json.loads(held.setdefault(digest, text))
            else:
                lost.append(task)
        if lost:
            logger.warning(
                f"The memory of {lost} is not in {self.folder}, so training goes on without it. Copy that folder from "
                "the run that learned them, or keep the memory in the bank from the start."
            )
        return found

    def keep(self, examples: Mapping[str, Sequence[Row]]) -> None:
        """Make these the whole memory."""
        self.forget_deleted()
        task_info = {}
        held = {}
        for task, old in self.bank.manifest.task_info.items():
            task_info[task] = {key: value for key, value in old.items() if key not in (DIGEST, EXAMPLES)}
        for task, rows in examples.items():
            text = json.dumps(list(rows))
            digest = _digest(text)
            held[digest] = text
            self._write(digest, text)
            in_bank = {EXAMPLES: json.loads(text)} if self.in_bank else {}
            task_info[task] = {**task_info.get(task, {}), DIGEST: digest, **in_bank}
        _held[self.bank] = held
        self.bank.update(task_info=task_info)

    def fetch(self, folders: Sequence[Path]) -> None:
        """Copy the bank's examples to this memory, from the bank itself or from whichever of `folders` has them."""
        task_info = dict(self.bank.manifest.task_info)
        for task, info in task_info.items():
            digest = info.get(DIGEST)
            if digest is None:
                continue
            texts = [json.dumps(info.get(EXAMPLES)), *(_read(folder, digest) for folder in (self.folder, *folders))]
            text = next((text for text in texts if _digest(text) == digest), None)
            if text:
                _held.setdefault(self.bank, {})[digest] = text
                self._write(digest, text)
                task_info[task] = {**info, EXAMPLES: json.loads(text)} if self.in_bank else info
        self.bank.update(task_info=task_info)

    def forget_deleted(self, others: Sequence[Path] = ()) -> None:
        """Remove the examples of deleted tasks, here and in `others`, with any earlier choice that has one of them."""
        deleted = self.bank.archive.deleted_memories
        held = _held.setdefault(self.bank, {})
        in_use = {info.get(DIGEST) for info in self.bank.manifest.task_info.values()}
        for folder in (self.folder, *others) if self.writes and deleted else ():
            rows = {row for digest in deleted for row in _rows(held.get(digest) or _read(folder, digest))}
            for path in folder.glob("*.json"):
                if path.stem not in in_use and rows & _rows(_read(folder, path.stem), path.stem):
                    path.unlink()
        for digest in deleted - in_use:
            held.pop(digest, None)
        deleted.clear()

    def _write(self, digest: str, text: str) -> None:
        if self.writes and _read(self.folder, digest) != text:
            write_whole(self.folder / f"{digest}.json", text)


def _read(folder: Path, digest: str) -> str:
    path = folder / f"{digest}.json"
    return path.read_text("ascii", "replace") if digest.isalnum() and path.is_file() else ""


def _rows(text: str, digest: str | None = None) -> set[tuple[int, ...]]:
    """The tokens of each example in a file, unless it is not the one with this digest."""
    with suppress(ValueError, KeyError, TypeError):
        return {tuple(row["input_ids"]) for row in json.loads(text)} if digest in (None, _digest(text)) else set()
    return set()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def at_random(rows: Sequence[Item], count: int, seed: int, task: str) -> list[Item]:
    """The `count` of a task's rows that a run with this seed keeps; all, if there are no more."""
    return sampled(rows, count, f"{seed}/memory/{task}")
