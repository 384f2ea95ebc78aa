"""From the rows of `predict` to each task's metrics."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean

from ..chat.messages import checked_messages
from ..dialogue.scoring import TaskScores, routing_accuracy, score_column
from ..utils.grouping import grouped
from .binomial import Trial, interval
from .coverage import Outcome
from .prediction import Row

LOWER_IS_BETTER = ("eer", "needless_calls", "completion_loss")
NO_TASK = "(no task)"  # where the examples go that have no label and match no task
ALL = ""  # All tasks together. No task has a blank name.


def score_by_task(rows: Sequence[Row], scorer: str | None = None) -> dict[str, TaskScores]:
    """For each task: `examples`, and under `known` and `routed` the metrics that its rows allow.

    `exact_match` is over all replies. Of a log's turns, `exact_calls` is over those that have calls, and asks for the
    same tools with the same arguments in any order; `needless_calls` is over the others. A `scorer` adds the dialogue
    metrics. All are percentages, but for `completion_loss`, which is in nats for each token.
    """
    scores = {}
    for task, own in grouped((task_of(row), row) for row in rows).items():
        known = _metrics(own, "prediction", scorer)
        routed = _metrics(own, "routed_prediction", scorer)
        pairs = [row for row in own if "completion_nats" in row]
        if pairs:
            nats = sum(row["completion_nats"] for row in pairs)
            known["completion_loss"] = nats / sum(row["completion_tokens"] for row in pairs)
        if "routed_task" in own[0] and own[0]["task"] is not None:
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
    callers = {task_of(row) for row in rows if isinstance(expected_in(row), list)}
    outcomes = []
    for row in rows:
        if "confidence" not in row:
            continue
        task = row.get("routed_task", row["task"])
        own_task = row["task"] or task
        was_answered = "routed_prediction" in row
        found = gist(row["routed_prediction"]) if was_answered else expected_in(row)
        is_right = task == own_task and found == expected_in(row)
        is_ranked = not (task in callers and was_answered and isinstance(found, str))
        request = row["request"] if "expected" in row else row["prompt"]
        outcomes.append(Outcome(request, own_task, task, row["confidence"], is_right, is_ranked))
    return outcomes


def gist(reply: str | Mapping[str, object] | None) -> str | list[str]:
    """What counts of a completion or a message: its calls if it has any, and else its text."""
    if not isinstance(reply, Mapping):
        return (reply or "").strip()
    (message,) = checked_messages([reply])
    calls = sorted(json.dumps(call["function"], sort_keys=True) for call in message.get("tool_calls", ()))
    return calls or message["content"].strip()


def expected_in(row: Row) -> str | list[str]:
    return gist(row["expected"] if "expected" in row else row["completion"])


def task_of(row: Row) -> str:
    """The task that a row is scored with: its label or, if it has none, where it was routed."""
    return row["task"] or row.get("routed_task") or NO_TASK


def conversation_of_row(row: Row, number: int) -> Hashable:
    """What the rows of one conversation share."""
    return row.get("dialogue_id") or row.get("place") or number


def column_of(rows: Sequence[Row]) -> str:
    """That of the answers which a user would get."""
    return "routed_prediction" if "routed_prediction" in rows[0] else "prediction"


def verdicts(row: Row, column: str) -> dict[str, bool]:
    """For each metric that counts this row, whether it does well there."""
    found = {}
    if column in row:
        expected = expected_in(row)
        answer = gist(row[column])
        found["exact_match"] = answer == expected
        if isinstance(expected, list):
            found["exact_calls"] = answer == expected
        elif "expected" in row:
            found["needless_calls"] = not isinstance(answer, list)
    return found


def trials_by_task(
    rows: Sequence[Row], column: str, tasks: Sequence[str] | None = None
) -> dict[str, dict[str, list[Trial]]]:
    """For each task, and then for `ALL`, each metric's trials. `tasks` has the one that each row counts for."""
    by_task: dict[str, dict[str, list[Trial]]] = {}
    pooled: dict[str, list[Trial]] = {}
    for number, (row, task) in enumerate(zip(rows, tasks or map(task_of, rows), strict=True)):
        found = verdicts(row, column)
        if "routed_task" in row and row["task"] is not None:
            found["routing_accuracy"] = row["routed_task"] == row["task"]
        own = by_task.setdefault(task, {})
        for metric, is_right in found.items():
            trial = Trial(is_right, conversation_of_row(row, number))
            own.setdefault(metric, []).append(trial)
            pooled.setdefault(metric, []).append(trial)
    return by_task | {ALL: pooled}


def intervals_by_task(rows: Sequence[Row], column: str) -> dict[str, dict[str, tuple[float, float]]]:
    """The 95% confidence intervals, in percent, of the metrics that count rows."""
    intervals: dict[str, dict[str, tuple[float, float]]] = {}
    for task, own in trials_by_task(rows, column).items():
        for metric, trials in own.items() if task != ALL else ():
            low, high = interval(trials)
            bounds = (1 - high, 1 - low) if metric in LOWER_IS_BETTER else (low, high)
            intervals.setdefault(task, {})[metric] = (100 * bounds[0], 100 * bounds[1])
    return intervals


def _metrics(rows: Sequence[Row], column: str, scorer: str | None) -> dict[str, float]:
    if column not in rows[0]:
        return {}
    by_metric = grouped(pair for row in rows for pair in verdicts(row, column).items())
    metrics: dict[str, float] = {
        metric: 100 * fmean(is_right != (metric in LOWER_IS_BETTER) for is_right in by_metric[metric])
        for metric in ("exact_match", "exact_calls", "needless_calls")
        if metric in by_metric
    }
    return metrics if scorer is None else metrics | score_column(rows, column, scorer)
