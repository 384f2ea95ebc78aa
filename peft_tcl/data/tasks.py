"""Name tasks, and group examples by them."""

import logging
import secrets
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from peft_tcl.chat.layouts import fold

logger = logging.getLogger(__name__)


def split_by_task(dataset: Dataset) -> dict[str, Dataset]:
    """Split a dataset by its `task` column. Tasks come in order of first appearance, and rows keep their order.

    Args:
        dataset: Examples with a `task` column, such as those of `read_examples`.

    Returns:
        Each task's examples. Where conversations and prompts are mixed, a task of one kind comes without the other
        kind's empty columns.

    Example:
        >>> tasks = split_by_task(Dataset.from_dict({"task": ["taxi", "hotel", "taxi"], "prompt": ["a", "b", "c"]}))
        >>> {name: list(rows["prompt"]) for name, rows in tasks.items()}
        {'taxi': ['a', 'c'], 'hotel': ['b']}
    """
    if "task" not in dataset.column_names:
        raise ValueError(f"Cannot split by task: the dataset has no 'task' column, only {dataset.column_names}.")
    tasks = _column(dataset, "task")
    names = pc.unique(tasks)
    codes = pc.index_in(tasks, names).to_numpy()
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]) if len(names) else []
    is_mixed = {"messages", "prompt"} <= {*dataset.column_names}
    filled = {name: _column(dataset, name).is_valid().to_numpy() for name in dataset.column_names if is_mixed}
    parts = {}
    for task, rows in zip(names.to_pylist(), groups, strict=True):
        empty = [name for name, flags in filled.items() if name != "task" and not flags[rows].any()]
        part = dataset.remove_columns(empty) if empty else dataset
        parts[task] = part.select(rows.tolist(), new_fingerprint=secrets.token_hex(8))  # Hashing the rows is slow.
    return parts


def warn_of_similar_tasks(new: Iterable[str], known: Iterable[str], source: str) -> None:
    """Log a warning for each of the `new` tasks, from `source`, that is a `known` one but for case or punctuation."""
    known = list(known)
    spellings = {_spelling(task): task for task in known}
    for task in new:
        if task not in known and _spelling(task) in spellings:
            _warn(source, task, spellings[_spelling(task)])


def warn_of_twin_tasks(places: Mapping[str, str]) -> None:
    """Do the same among the tasks of one source, each given with the place where it first appears."""
    spellings: dict[str, str] = {}
    for task, place in places.items():
        earlier = spellings.setdefault(_spelling(task), task)
        if earlier != task:
            _warn(place, task, earlier)


def _spelling(task: str) -> str:
    return fold(unicodedata.normalize("NFKC", task)).rstrip(".")


def _warn(where: str, task: str, other: str) -> None:
    logger.warning("%s: %r is a different task from %r. If they are one, spell them alike.", where, task, other)


def _column(dataset: Dataset, name: str) -> pa.ChunkedArray:
    return dataset.select_columns(name).with_format("arrow")[:][name]
