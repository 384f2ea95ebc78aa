"""Whether a bank may be released: its scores against limits, and its answers against those of the bank in service."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

from .binomial import chance_of_losing
from .calibration import Handover
from .prediction import Row
from .scores import ALL, LOWER_IS_BETTER, column_of, task_of, trials_by_task, verdicts

MAX_DROP = 5.0  # in points
LEVEL = 0.05  # A loss that chance gives less often than this is real.


class Comparison(TypedDict):
    """One metric of one task under two banks. `won` and `lost` count the examples that only one of them gets right."""

    task: str
    metric: str
    baseline: float
    candidate: float
    won: int
    lost: int
    p_value: float
    is_worse: bool


def compare(candidate: Sequence[Row], baseline: Sequence[Row], max_drop: float = MAX_DROP) -> list[Comparison]:
    """For two banks' predictions of the same examples. Each task is judged alone, so that a new one hides no loss.

    The candidate is worse where it loses more often than chance explains, or by over `max_drop` points.
    """
    if any(row.get("kind") == "api" for row in candidate):  # Dialogues are judged on their calls.
        candidate = [row for row in candidate if row.get("kind") in ("api", "", None)]
        baseline = [row for row in baseline if row.get("kind") in ("api", "", None)]
    baseline = [{**old, "task": new["task"]} for new, old in zip(candidate, baseline, strict=True)]
    tasks = [_task_judged(new, old) for new, old in zip(candidate, baseline, strict=True)]
    with_pairs = {task for task, row in zip(tasks, candidate, strict=True) if "expected" not in row}
    ours = trials_by_task(candidate, column_of(candidate), tasks)
    theirs = trials_by_task(baseline, column_of(baseline), tasks)
    comparisons = []
    for task in ours if len(ours) > 2 else ours.keys() - {ALL}:
        metrics = [metric for metric in ours[task] if metric in theirs[task]]
        if "exact_calls" in metrics and task not in with_pairs:
            metrics.remove("exact_match")  # It counts the wording of replies too, which no log can check.
        for metric in metrics:
            before = theirs[task][metric]
            after = ours[task][metric]
            won = sum(new.is_right and not old.is_right for old, new in zip(before, after, strict=True))
            lost = sum(old.is_right and not new.is_right for old, new in zip(before, after, strict=True))
            p_value = chance_of_losing(before, after)
            shares = [100 * sum(each.is_right for each in trials) / len(trials) for trials in (before, after)]
            if metric in LOWER_IS_BETTER:
                shares = [100 - share for share in shares]
            comparisons.append(
                Comparison(
                    task=task,
                    metric=metric,
                    baseline=shares[0],
                    candidate=shares[1],
                    won=won,
                    lost=lost,
                    p_value=p_value,
                    is_worse=lost > won and (p_value < LEVEL or 100 * (lost - won) / len(after) > max_drop),
                )
            )
    if not comparisons:
        raise ValueError("The two banks give no answers or routes that can be compared. Leave --max-new-tokens 0 out.")
    return comparisons


def _task_judged(new: Row, old: Row) -> str:
    """With no label, an answer that was lost counts where it used to be right, and not with the task that took it."""
    metric = "exact_calls" if "expected" in new else "exact_match"
    was_right = verdicts(old, column_of([old])).get(metric)
    is_lost = was_right and not verdicts(new, column_of([new])).get(metric)
    return task_of(old if is_lost and old.get("answered_by") else new)


def broken_promise(handed: Handover, precision: float) -> list[str]:
    """A reason not to release, if the examples show the accepted answers to have less than the calibrated precision."""
    if handed["interval"] is None or handed["interval"][1] >= 100 * precision:
        return []
    return [f"Its thresholds promise a precision of {100 * precision:g}, and give {handed['local_precision']:.1f}."]


def faults(
    scores: Mapping[str, float | None],
    floors: Mapping[str, float],
    ceilings: Mapping[str, float],
    comparisons: Sequence[Comparison] = (),
) -> list[str]:
    """A sentence for each reason not to release. A limit on a score that was not measured is one."""
    found = []
    for metric in {**floors, **ceilings}:
        score = scores.get(metric)
        if score is None or math.isnan(score):
            found.append(f"{metric} has a limit, and these examples give no such score for this bank.")
        elif score < floors.get(metric, score):
            found.append(f"{metric} is {score:.4g}, and should be at least {floors[metric]:g}.")
        elif score > ceilings.get(metric, score):
            found.append(f"{metric} is {score:.4g}, and should be at most {ceilings[metric]:g}.")
    for each in comparisons:
        if each["is_worse"]:
            where = "Over all tasks" if each["task"] == ALL else f"In {each['task']!r}"
            found.append(f"{where}, {each['metric']} goes from {each['baseline']:.1f} to {each['candidate']:.1f}.")
    return found
