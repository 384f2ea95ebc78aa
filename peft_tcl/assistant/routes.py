"""The task of every turn of annotated dialogues, as an `Assistant` would choose it from their utterances alone."""

from __future__ import annotations

from collections.abc import Sequence

from ..formats.state_tracking.dialogues import Dialogue
from ..formats.state_tracking.state import one_line
from ..routing.choice import Rule
from ..routing.router import Router
from ..routing.turns import UserTurn
from ..routing.viterbi import SWITCH_COST
from .decoding import Decoder
from .rereading import contenders

THRESHOLD = 0.5  # by default, in a bank with stateful tasks. Chosen on SGD's validation dialogues.


def default_threshold(router: Router) -> float | None:
    """None unless the bank has stateful tasks, and a sketch for every task."""
    scorers = router.scorers
    return THRESHOLD if router.stateful and scorers and not scorers.leaves_tasks_unscored else None


def route_dialogues(
    decoder: Decoder, dialogues: Sequence[Dialogue], switch_cost: float = SWITCH_COST, threshold: float | None = None
) -> tuple[list[list[str | None]], list[list[frozenset[str]]]]:
    """The task of every turn, and its contenders."""
    rule = Rule(
        threshold=default_threshold(decoder.router) if threshold is None else threshold, switch_cost=switch_cost
    )
    routes = decoder.router.follow([_turns(dialogue) for dialogue in dialogues], rule)
    tasks = [[routed.task for routed in each] for each in routes]
    return tasks, [[contenders(routed.scores, switch_cost) for routed in each] for each in routes]


def _turns(dialogue: Dialogue) -> list[UserTurn]:
    turns = []
    reply = ""
    for user, system in dialogue.exchanges():
        turns.append(UserTurn(one_line(user.text), reply))
        reply = one_line(system.text)
    return turns
