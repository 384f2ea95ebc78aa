"""What counts of right and wrong answers prove. Answers of one conversation tend to go together, and count for less."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv

from ..utils.grouping import grouped

FIRST_SHARE = 0.25  # of the answers, which the strictest threshold that is tried lets through
GROWTH = 1.1  # from the answers that one threshold lets through, to those of the next
MOST_NEEDED = 20_000


class Trial(NamedTuple):
    is_right: bool
    conversation: Hashable
    confidence: float = 1.0
    is_matched: bool = True  # Otherwise a server with an upstream would not have tried it.


def effective_size(trials: Sequence[Trial]) -> float:
    """How many independent trials would say as much, by their design effect. It is at most their number.

    A few errors cannot show whether errors go together. So this supposes one more conversation that is all wrong,
    and until errors show otherwise, a conversation counts as one trial.
    """
    groups = grouped((each.conversation, each.is_right) for each in trials).values()
    sizes = np.array([len(group) for group in groups])
    rights = np.array([sum(group) for group in groups])
    share = rights.sum() / len(trials)
    usual_size = np.square(sizes).sum() / len(trials)
    spread = np.square(rights - share * sizes).sum() + usual_size**2
    independent_spread = len(trials) * share * (1 - share) + usual_size
    return float(len(trials) / max(spread / independent_spread, 1))


def lower_bound(trials: Sequence[Trial], risk: float) -> float:
    """The true share of right trials is below this only with the chance `risk`: the Clopper-Pearson bound."""
    size = effective_size(trials)
    right = size * sum(each.is_right for each in trials) / len(trials)
    return float(betaincinv(right, size - right + 1, risk)) if right else 0.0


def interval(trials: Sequence[Trial]) -> tuple[float, float]:
    """A 95% confidence interval for the share of right trials."""
    flipped = [each._replace(is_right=not each.is_right) for each in trials]
    return lower_bound(trials, 0.025), 1 - lower_bound(flipped, 0.025)


def chance_of_losing(before: Sequence[Trial], after: Sequence[Trial]) -> float:
    """That a system as good as the first would lose so many of the conversations where they differ: a sign test."""
    changes = ((old.conversation, new.is_right - old.is_right) for old, new in zip(before, after, strict=True))
    totals = [sum(own) for own in grouped(changes).values()]
    won = sum(total > 0 for total in totals)
    lost = sum(total < 0 for total in totals)
    return float(bdtr(won, won + lost, 0.5))


def fewest_trials(precision: float, risk: float) -> int:
    """So many prove the precision if all are right."""
    return math.ceil(math.log(risk) / math.log(precision))


def proved_threshold(trials: Sequence[Trial], precision: float, risk: float) -> float | None:
    """The lowest confidence from which the trials are proved to have this precision. None if there is none.

    Thresholds are tried from the strictest down, and the first that fails ends the search. So all the tries together
    have the risk of one, which is called fixed-sequence testing. The first lets a quarter of the trials through, since
    with fewer a single wrong answer would end the search by chance.

    A threshold must pass on the matched trials, which a server answers, and on all, which a program may answer.
    """
    ranked = sorted((each for each in trials if each.is_matched), key=lambda each: -each.confidence)
    count = _first_count(ranked, fewest_trials(precision, risk))
    proved = None
    while count <= len(ranked):
        threshold = ranked[count - 1].confidence
        accepted = [each for each in ranked if each.confidence >= threshold]
        unmatched = [each for each in trials if not each.is_matched and each.confidence >= threshold]
        if min(lower_bound(accepted, risk), lower_bound([*accepted, *unmatched], risk)) < precision:
            break
        proved = threshold
        if len(accepted) == len(ranked):
            break
        count = min(math.ceil(GROWTH * len(accepted)), len(ranked))
    return proved


def _first_count(ranked: Sequence[Trial], fewest: int) -> int:
    """The fewest of the best trials that could pass if all were right. It must not depend on whether they are."""
    sizes: Counter[Hashable] = Counter()
    squares = 0
    for count, trial in enumerate(ranked, 1):
        squares += 2 * sizes[trial.conversation] + 1
        sizes[trial.conversation] += 1
        if count >= FIRST_SHARE * len(ranked) and count**2 >= fewest * squares:
            return count
    return len(ranked) + 1


def more_needed(trials: Sequence[Trial], precision: float, risk: float) -> int | None:
    """About how many more trials like these would prove a threshold. None if their best part is too often wrong."""
    matched = [each for each in trials if each.is_matched]
    if not matched:
        return fewest_trials(precision, risk)
    of_matched = _more_needed(matched, precision, risk)
    of_all = _more_needed(trials, precision, risk)
    if of_matched is None or of_all is None:
        return None
    return max(math.ceil(of_matched * len(trials) / len(matched)), of_all)


def _more_needed(trials: Sequence[Trial], precision: float, risk: float) -> int | None:
    worth = effective_size([each._replace(is_right=True) for each in trials]) / len(trials)
    fewest = math.ceil(fewest_trials(precision, risk) / worth)
    ranked = sorted(trials, key=lambda each: -each.confidence)
    total = max(fewest, len(ranked) + 1)
    while total <= MOST_NEEDED + len(ranked):
        first_try = max(fewest, math.ceil(FIRST_SHARE * total))
        best = ranked[: math.ceil(first_try * len(ranked) / total)]
        size = first_try * effective_size(best) / len(best)
        right = size * sum(each.is_right for each in best) / len(best)
        if right and betaincinv(right, size - right + 1, risk) >= precision:
            return total - len(ranked)
        total = math.ceil(GROWTH * total)
    return None
