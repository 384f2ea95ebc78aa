"""What handing the least confident requests to a person would gain, and which tasks are taken for which."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypedDict

from ..utils.grouping import grouped

SHARES = (100, 95, 90, 80, 70, 50)
EXAMPLES = 2


@dataclass(frozen=True)
class Outcome:
    """One routed request. It `is_right` if its task is, and its reply too if one was generated.

    It `is_ranked` by its confidence, unless its reply is words of a task with tools, which no log can check.
    """

    text: str
    task: str
    routed_task: str | None
    confidence: float
    is_right: bool
    is_ranked: bool = True


class Coverage(TypedDict):
    answered: float
    least_confidence: float
    accuracy: float


class Confusion(TypedDict):
    task: str
    routed_task: str | None
    count: int
    examples: list[str]


def coverage(outcomes: Sequence[Outcome]) -> list[Coverage]:
    """For some floors on the confidence: the requests that reach it, and how many of those are right, in percent."""
    outcomes = [each for each in outcomes if each.is_ranked]
    ranked = sorted((each.confidence for each in outcomes), reverse=True)
    floors = dict.fromkeys(ranked[math.ceil(share * len(ranked) / 100) - 1] for share in SHARES if ranked)
    kept = {floor: [each.is_right for each in outcomes if each.confidence >= floor] for floor in floors}
    return [
        Coverage(answered=100 * len(own) / len(outcomes), least_confidence=floor, accuracy=100 * fmean(own))
        for floor, own in kept.items()
    ]


def confusions(outcomes: Sequence[Outcome]) -> list[Confusion]:
    """Each task with another that got its requests, or with None for no match. The most frequent come first."""
    pairs = grouped(((each.task, each.routed_task), each.text) for each in outcomes if each.routed_task != each.task)
    return [
        Confusion(task=task, routed_task=routed, count=len(texts), examples=list(dict.fromkeys(texts))[:EXAMPLES])
        for (task, routed), texts in sorted(pairs.items(), key=lambda pair: -len(pair[1]))
    ]
