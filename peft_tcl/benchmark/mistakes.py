"""What went wrong in a run's last predictions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from ..dialogue.scorers import RULES
from ..evaluation.prediction import Row
from ..evaluation.scores import gist
from ..utils.grouping import grouped

SAMPLES = 6


def confusion(rows: Sequence[Row]) -> list[list[str | int | None]]:
    """`[task, routed task, count]` for each pair that occurs. The routed task is None where none matched."""
    pairs = Counter((row["task"], row["routed_task"]) for row in rows if "routed_task" in row)
    return [[*pair, count] for pair, count in pairs.items()]


def sample_errors(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """A few rows that were `misrouted`, and a few that ran under their own task but were `misanswered`."""
    rows = [_as_pair(row) if "expected" in row else row for row in rows]
    misrouted = [row for row in rows if row.get("routed_task", row["task"]) != row["task"]]
    answered = [(row, _reply(row)) for row in rows if row.get("routed_task", row["task"]) == row["task"]]
    wrong = [row for row, reply in answered if reply is not None and not _is_right(reply, row["completion"])]
    # A response can be good in other words than the reference's, so calls and labels are the better evidence.
    definite = [row for row in wrong if row.get("kind") != "response"]
    return {"misrouted": _across_tasks(misrouted), "misanswered": _across_tasks(definite or wrong)}


def _as_pair(turn: Row) -> Row:
    """A log's turn, with its messages as text. One in words counts as a response."""
    expected = gist(turn["expected"])
    texts = {"completion": expected} | {
        key: gist(turn[key]) for key in ("prediction", "routed_prediction") if key in turn
    }
    row = {key: turn[key] for key in ("task", "routed_task") if key in turn}
    row |= {"prompt": turn["request"], "kind": "call" if isinstance(expected, list) else "response"}
    return row | {key: text if isinstance(text, str) else " ".join(text) for key, text in texts.items()}


def _reply(row: Row) -> str | None:
    return row.get("routed_prediction", row.get("prediction"))


def _is_right(reply: str, completion: str) -> bool | None:
    _, whole_call = RULES["strict"].judge_calls(reply.strip(), completion.strip())
    return whole_call or reply.strip() == completion.strip()


def _across_tasks(rows: Sequence[Row]) -> list[Row]:
    """One row of each task in turn."""
    by_task = grouped((row["task"], row) for row in rows)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_task.values()))), SAMPLES))
