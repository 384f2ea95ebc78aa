"""The task of every turn of annotated dialogues, as an `Assistant` would choose it from their utterances alone."""

from __future__ import annotations

from collections.abc import Sequence

from ..dialogue.records import Dialogue
from ..routing.choice import Rule
from ..routing.turns import UserTurn
from ..routing.viterbi import SWITCH_COST
from .decoding import Decoder
from .rereading import contenders
from .state import one_line

THRESHOLD = 0.5  # by default, in a bank with stateful tasks. Chosen on SGD's validation dialogues.


def route_dialogues(
    decoder: Decoder, dialogues: Sequence[Dialogue], switch_cost: float = SWITCH_COST, threshold: float | None = None
) -> tuple[list[list[str | None]], list[list[frozenset[str]]]]:
    """The task of every turn, and its contenders."""
    rule = Rule(threshold=THRESHOLD if threshold is None else threshold, switch_cost=switch_cost)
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
