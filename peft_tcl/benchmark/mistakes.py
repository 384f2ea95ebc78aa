"""What went wrong in a run's last predictions."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import Any

from ..dialogue import parse_calls
from .evaluation import Row

SAMPLES = 6


def confusion(rows: Sequence[Row]) -> list[list[Any]]:
    """`[task, routed task, count]` for each pair that occurs. The routed task is None where none matched."""
    pairs = Counter((row["task"], row["routed_task"]) for row in rows if "routed_task" in row)
    return [[*pair, count] for pair, count in pairs.items()]


def sample_errors(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """A few rows that were `misrouted`, and a few that ran under their own task but were `misanswered`."""
    misrouted = [row for row in rows if row.get("routed_task", row["task"]) != row["task"]]
    answered = [row for row in rows if row.get("routed_task", row["task"]) == row["task"] and _reply(row) is not None]
    wrong = [row for row in answered if not _is_right(row)]
    # A response can be good in other words than the reference's, so calls and labels are the better evidence.
    definite = [row for row in wrong if row.get("kind") != "response"]
    return {"misrouted": _across_tasks(misrouted), "misanswered": _across_tasks(definite or wrong)}


def _reply(row: Row) -> Any:
    return row.get("routed_prediction", row.get("prediction"))


def _is_right(row: Row) -> bool:
    completion, prediction = row["completion"].strip(), _reply(row).strip()
    return completion == prediction or (bool(calls := _unordered(completion)) and calls == _unordered(prediction))


def _unordered(text: str) -> set[Any]:
    return {(call.name, frozenset(call.slots)) for call in parse_calls(text) or ()}


def _across_tasks(rows: Sequence[Row]) -> list[Row]:
    """One row of each task in turn."""
    by_task = defaultdict(list)
    for row in rows:
        by_task[row["task"]].append(row)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_task.values()))), SAMPLES))
