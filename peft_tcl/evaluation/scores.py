"""From the rows of `predict` to each task's metrics."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from statistics import fmean

from ..chat.messages import checked_messages
from ..dialogue.scoring import TaskScores, routing_accuracy, score_column
from ..utils.grouping import grouped
from .coverage import Outcome
from .prediction import Row


def score_by_task(rows: Sequence[Row], scorer: str | None = None) -> dict[str, TaskScores]:
    """For each task: `examples`, and under `known` and `routed` the metrics that its rows allow.

    `exact_match` is over all replies. Of a log's turns, `exact_calls` is over those that have calls, and asks for the
    same tools with the same arguments in any order; `needless_calls` is over the others. A `scorer` adds the dialogue
    metrics. All are percentages, but for `completion_loss`, which is in nats for each token.
    """
    scores = {}
    for task, own in grouped((row["task"], row) for row in rows).items():
        known = _metrics(own, "prediction", scorer)
        routed = _metrics(own, "routed_prediction", scorer)
        if "completion_nats" in own[0]:
            nats = sum(row["completion_nats"] for row in own)
            known["completion_loss"] = nats / sum(row["completion_tokens"] for row in own)
        if "routed_task" in own[0]:
            routed["routing_accuracy"] = routing_accuracy([task] * len(own), [row["routed_task"] for row in own])
        scores[task] = TaskScores(examples=len(own), known=known, routed=routed)
    return scores


def average_over_tasks(scores: Mapping[str, TaskScores]) -> dict[str, dict[str, float]]:
    """`known` and `routed` of `score_by_task`, each metric averaged over the tasks that have it."""
    averages = {}
    for setting in ("known", "routed"):
        values = grouped(pair for task in scores.values() for pair in task[setting].items())
        averages[setting] = {metric: fmean(each) for metric, each in values.items()}
    return averages


def outcomes_of(rows: Sequence[Row]) -> list[Outcome]:
    """Of the routed rows. Where a task's log has calls, only the bank's calls are ranked."""
    callers = {row["task"] for row in rows if isinstance(_expected(row), list)}
    outcomes = []
    for row in rows:
        if "confidence" not in row:
            continue
        task = row.get("routed_task", row["task"])
        was_answered = "routed_prediction" in row
        found = gist(row["routed_prediction"]) if was_answered else _expected(row)
        is_right = task == row["task"] and found == _expected(row)
        is_ranked = not (task in callers and was_answered and isinstance(found, str))
        request = row["request"] if "expected" in row else row["prompt"]
        outcomes.append(Outcome(request, row["task"], task, row["confidence"], is_right, is_ranked))
    return outcomes


def gist(reply: str | Mapping[str, object] | None) -> str | list[str]:
    """What counts of a completion or a message: its calls if it has any, and else its text."""
    if not isinstance(reply, Mapping):
        return (reply or "").strip()
    (message,) = checked_messages([reply])
    calls = sorted(json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ()))
    return calls or message["content"].strip()


def _expected(row: Row) -> str | list[str]:
    return gist(row["expected"] if "expected" in row else row["completion"])


def _metrics(rows: Sequence[Row], column: str, scorer: str | None) -> dict[str, float]:
    if column not in rows[0]:
        return {}
    pairs = [(_expected(row), gist(row[column])) for row in rows]
    outcomes = {"exact_match": [expected == found for expected, found in pairs]}
    if "expected" in rows[0]:
        outcomes["exact_calls"] = [expected == found for expected, found in pairs if isinstance(expected, list)]
        outcomes["needless_calls"] = [isinstance(found, list) for expected, found in pairs if isinstance(expected, str)]
    metrics = {name: 100 * fmean(each) for name, each in outcomes.items() if each}
    return metrics if scorer is None else metrics | score_column(rows, column, scorer)
