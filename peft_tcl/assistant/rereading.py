"""Which earlier turns a task reads when the conversation moves to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..routing.score_fusion import NATS_A_SCORE

CLOSE = 0.75  # of the switch cost. A task that had to be brought up is further behind than that.


def contenders(scores: Mapping[str, float], switch_cost: float) -> frozenset[str]:
    """The tasks that a turn with these scores may yet prove to belong to."""
    limit = min(scores.values(), default=0.0) + CLOSE * switch_cost / NATS_A_SCORE
    return frozenset(task for task, score in scores.items() if score < limit)


def missed_turns(task: str, earlier: Sequence[Collection[str]], unread: int) -> range:
    """The latest of the `earlier` turns' positions, from `unread` on, at all of which `task` was a contender.

    Two services for hotels are told apart only after some turns. The one that wins then reads what went to the other.
    """
    first = len(earlier)
    while first > unread and task in earlier[first - 1]:
        first -= 1
    return range(first, len(earlier))
