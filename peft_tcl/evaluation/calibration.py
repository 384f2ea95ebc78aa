"""Find from which confidence each task's answers are proved right, on examples that the bank has not learned."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TypedDict

from accelerate import Accelerator
from scipy.special import bdtr
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..bank.calibration import Calibration, store_calibrations
from ..bank.migrations.tasks import migrate
from ..bank.tasks import Bank, require_bank
from ..generation.generator import Generator
from ..overlap.places import first_day
from ..overlap.search import recorded_overlap, warn_of_unknown_data
from ..routing.router import Router
from .binomial import Trial, interval, more_needed, proved_threshold
from .prediction import Options, Row, cases_of, predict, without_labels
from .scores import conversation_of_row, expected_in, gist
from .validity import calibrations, dtype_of, lost_share

PRECISION = 0.95
RISK = 0.05
ROUNDING = 1e-4  # by which the same request's confidence may differ in another batch or engine


class Handover(TypedDict):
    """What a bank's thresholds make of test examples. Shares are in percent, and None if there is nothing to count."""

    due: int
    accepted: int
    local_share: float | None
    local_precision: float | None
    interval: tuple[float, float] | None


def calibrate(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    examples: Iterable[Row],
    *,
    precision: float = PRECISION,
    risk: float = RISK,
    tasks: Collection[str] | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = False,
) -> dict[str, Calibration]:
    """Give each task the lowest confidence threshold from which its answers are proved to have a precision.

    Each example is routed and answered as a request would be. A task with tools is judged on its calls, where one that
    was not due is wrong, and any other task on its exact replies. The guarantee is for each task, and for requests that
    are drawn like the examples. The thresholds are recorded in the bank, so save it afterwards.

    Where these examples prove nothing, a task keeps a threshold that came from more, unless they contradict it.

    Args:
        model: A model with a bank.
        tokenizer: The base model's tokenizer.
        examples: Held-out conversations or pairs, such as a `Dataset` from `read_examples`. They need no `task`.
        precision: The least share of right answers, among those that reach the threshold.
        risk: The chance that unlucky examples lead to a threshold with less precision.
        tasks: Calibrate only these, and leave the others as they are.
        accelerator, progress: As in `score_tasks`.

    Returns:
        What `calibrations` now gives.

    Raises:
        ValueError: The bank has learned these examples.

    Example:
        >>> held_out = [{"prompt": "Book a taxi for 2 in Paris", "completion": "Done."}]
        >>> calibrate(model, tokenizer, held_out)["weather"].needed
        59
    """
    check_targets(precision, risk)
    bank = require_bank(model)
    router = Router(model, tokenizer, accelerator=accelerator, progress=progress)
    examples = list(examples)
    tasks = bank.task_names if tasks is None else tasks
    _check_can_calibrate(router, bank, tasks, examples)
    migrate(bank)  # Saving would do it, and so change how the bank routes.
    _, new_tokens = Generator(router).options({})
    rows = predict(router, cases_of(without_labels(examples)), Options(new_tokens, matches=True))
    if not rows:
        raise ValueError("The examples have no assistant turn to check the bank against. Pass logs with answers.")

    earlier = calibrations(model)
    callers = callers_of(router)
    found = {}
    for task in tasks:
        trials = trials_of(rows, task, task in callers)
        measured = _calibration(rows, trials, task, task in callers, precision, risk)
        if measured.threshold is not None or not _outweighs(earlier.get(task), trials, precision, risk):
            since = first_day(row for row in rows if row.get("answered_by") == task)
            found[task] = replace(measured, lost=lost_share(bank, task), dtype=dtype_of(model), recorded_since=since)
    store_calibrations(bank, found)
    return calibrations(model)


def check_targets(precision: float, risk: float) -> None:
    if not 0.5 <= precision < 1:
        raise ValueError(f"The precision must be from 0.5 and below 1, which no examples can prove; got {precision}.")
    if not 0 < risk <= 0.5:
        raise ValueError(f"The risk must be above 0 and at most 0.5; got {risk}.")


def _check_can_calibrate(router: Router, bank: Bank, tasks: Collection[str], examples: Sequence[Row]) -> None:
    if router.tasks.single_model:
        raise ValueError("All tasks of this bank share one model, so it has no tasks to give thresholds to.")
    if bank.manifest.open_task is not None:
        raise ValueError(f"Task {bank.manifest.open_task!r} is still open. Call finish_task() first.")
    for task in tasks:
        bank.index_of(task)
    check_unlearned(bank, tasks, examples)
    warn_of_unknown_data(bank, tasks)


def check_unlearned(bank: Bank, tasks: Collection[str], examples: Sequence[Row]) -> None:
    """However small a part of the examples they are, since they may be all that go to their task."""
    for task, overlap in recorded_overlap(bank, tasks, examples).items():
        raise ValueError(
            f"Task {task!r} was trained on at least {overlap.learned} of these examples, so they can prove nothing. "
            "Use conversations that it has not learned, or let `train --precision` hold some out."
        )


def callers_of(router: Router) -> set[str]:
    """The tasks that are judged on their calls alone."""
    return {task for task, toolset in router.toolsets.items() if toolset.called} | set(router.stateful)


def trials_of(rows: Sequence[Row], task: str, calls_only: bool) -> list[Trial]:
    """One for each answer that the task gave."""
    trials = []
    for number, row in enumerate(rows):
        if row.get("answered_by") == task and _is_answer(row, calls_only):
            is_right = gist(row["routed_prediction"]) == expected_in(row)
            is_matched = _is_tried(row, calls_only)
            trials.append(Trial(is_right, conversation_of_row(row, number), row["confidence"], is_matched))
    return trials


def _is_answer(row: Row, calls_only: bool) -> bool:
    found = gist(row["routed_prediction"])
    return isinstance(found, list) if calls_only else bool(found)


def _is_tried(row: Row, calls_only: bool) -> bool:
    return not calls_only or row.get("is_matched", True)


def _is_taken_over(row: Row, calls_only: bool, threshold: float | None) -> bool:
    is_sure = threshold is not None and row["confidence"] >= threshold
    return is_sure and _is_answer(row, calls_only) and _is_tried(row, calls_only)


def _is_due(row: Row, calls_only: bool) -> bool:
    return not calls_only or isinstance(expected_in(row), list)


def _calibration(
    rows: Sequence[Row], trials: Sequence[Trial], task: str, calls_only: bool, precision: float, risk: float
) -> Calibration:
    threshold = proved_threshold(trials, precision, risk)
    if threshold is None:
        needed = more_needed(trials, precision, risk)
        return Calibration(None, precision, risk, len(trials), needed=needed)
    accepted = [each for each in trials if each.is_matched and each.confidence >= threshold]
    right = sum(each.is_right for each in accepted)
    due = [row for row in rows if row.get("answered_by") == task and _is_due(row, calls_only)]
    coverage = fmean(_is_taken_over(row, calls_only, threshold) for row in due) if due else 0.0
    passed = (row for row in rows if row.get("answered_by") == task and row["confidence"] >= threshold)
    speaks_first = calls_only and any(_is_answer(row, True) and row["routed_prediction"]["content"] for row in passed)
    counts = (len(trials), len(accepted), right)
    return Calibration(threshold * (1 - ROUNDING), precision, risk, *counts, coverage, speaks_first=speaks_first)


def _outweighs(earlier: Calibration | None, trials: Sequence[Trial], precision: float, risk: float) -> bool:
    """Whether to keep the earlier calibration. The logs of a new domain have few requests of the old ones."""
    if earlier is None or earlier.threshold is None or earlier.precision < precision or earlier.risk > risk:
        return False
    accepted = [each.is_right for each in trials if earlier.accepts(each.confidence)]
    is_contradicted = bdtr(sum(accepted), len(accepted), precision) < risk
    return earlier.answers > len(trials) and not is_contradicted


def handover(rows: Sequence[Row], valid: Mapping[str, Calibration], callers: set[str]) -> Handover:
    """Of the requests that are due an answer, the share that gets an accepted one; and how many of those are right.

    Of a bank with tools only the calls count, since a server answers nothing else.
    """
    calls_only = bool(callers)
    accepted = []
    answered = []
    for number, row in enumerate(rows):
        task = row.get("answered_by") or ""
        is_accepted = task in valid and _is_taken_over(row, calls_only, valid[task].threshold)
        if is_accepted:
            is_right = gist(row["routed_prediction"]) == expected_in(row)
            accepted.append(Trial(is_right, conversation_of_row(row, number)))
        if _is_due(row, calls_only):
            answered.append(is_accepted)
    share = 100 * fmean(answered) if answered else None
    found = Handover(due=len(answered), accepted=len(accepted), local_share=share, local_precision=None, interval=None)
    if accepted:
        low, high = interval(accepted)
        found["local_precision"] = 100 * fmean(each.is_right for each in accepted)
        found["interval"] = (100 * low, 100 * high)
    return found
