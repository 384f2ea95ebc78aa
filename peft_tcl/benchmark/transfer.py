"""Summaries of a score matrix, `scores[after_task][on_task]`, whose rows and columns follow the order of learning.

A cell that was not measured is `None`, NaN, or past the end of its row. Each function averages over the tasks whose
cells were measured, and returns `None` if there are none, as when one task alone has no earlier task to forget.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

__all__ = ["average", "backward_transfer", "forgetting", "forward_transfer"]

ScoreMatrix = Sequence[Sequence[float | None]]


def average(scores: ScoreMatrix) -> float | None:
    """The score over all tasks once all are learned.

    Args:
        scores: The matrix `R`, as `scores[after_task][on_task]`, with None where nothing was measured.

    Returns:
        The mean of the last row, or None if it has no score.

    Example:
        >>> average([[80, None], [70, 90]])
        80.0
    """
    last = _last_row(scores)
    return _mean(_cell(scores, last, task) for task in range(len(scores[last])))


def backward_transfer(scores: ScoreMatrix) -> float | None:
    """The last score minus the score just after learning, `R[T][i] - R[i][i]`, averaged over all tasks but the last.

    This is the definition of Lopez-Paz and Ranzato (2017), and Eq. 4 of the MetaLTDS paper. It is negative where
    scores fell, which for an error rate is an improvement.

    Args:
        scores: As in `average`.

    Returns:
        The mean, or None if no task has both scores.

    Example:
        >>> backward_transfer([[80, None], [70, 90]])
        -10.0
    """
    last = _last_row(scores)
    return _mean(_cell(scores, last, task) - _cell(scores, task, task) for task in range(last))


def forgetting(scores: ScoreMatrix, *, higher_is_better: bool = True) -> float | None:
    """How much worse the last score is than the best earlier one, averaged over all tasks but the last.

    This is the definition of Chaudhry et al. (2018), with the best score taken from the time that the task is learned.

    Args:
        scores: As in `average`.
        higher_is_better: Pass False for an error rate such as EER.

    Returns:
        The mean, which is positive where tasks were forgotten, or None if no task has both scores.

    Example:
        >>> forgetting([[80, None, None], [85, 90, None], [70, 90, 60]])
        7.5
    """
    last = _last_row(scores)
    drops = []
    for task in range(last):
        final = _cell(scores, last, task)
        earlier = [_cell(scores, after, task) for after in range(task, last)]
        changes = [score - final if higher_is_better else final - score for score in earlier]
        drops.append(max(_measured(changes), default=math.nan))
    return _mean(drops)


def forward_transfer(scores: ScoreMatrix) -> float | None:
    """The score on each task just before it is learned, `R[i-1][i]`, averaged over all tasks but the first.

    This is Eq. 4 of the MetaLTDS paper. Unlike in Lopez-Paz and Ranzato (2017), no baseline is subtracted.

    Args:
        scores: As in `average`.

    Returns:
        The mean, or None if no task was scored before it was learned.

    Example:
        >>> forward_transfer([[80, 20], [70, 90]])
        20.0
    """
    return _mean(_cell(scores, task - 1, task) for task in range(1, _last_row(scores) + 1))


def _last_row(scores: ScoreMatrix) -> int:
    if len(scores) == 0:
        raise ValueError("The score matrix has no rows. Pass one row of scores for each task learned.")
    return len(scores) - 1


def _cell(scores: ScoreMatrix, after_task: int, on_task: int) -> float:
    score = scores[after_task][on_task] if on_task < len(scores[after_task]) else None
    return math.nan if score is None else float(score)


def _measured(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]


def _mean(values: Iterable[float]) -> float | None:
    measured = _measured(values)
    return fmean(measured) if measured else None
