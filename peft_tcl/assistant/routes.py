"""The task of every turn of annotated dialogues, as an `Assistant` would choose it from their utterances alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..bank.tasks import require_bank
from ..dialogue.records import Dialogue
from ..routing.choice import Rule, scores_along, steps_of
from ..routing.evidence import Evidence
from ..routing.turns import Turn
from .decoding import Decoder
from .rereading import contenders
from .state import one_line
from .topics import NO_MATCH, SWITCH_COST, TopicFilter


def route_dialogues(
    decoder: Decoder, dialogues: Sequence[Dialogue], switch_cost: float = SWITCH_COST, threshold: float | None = None
) -> tuple[list[list[str | None]], list[list[frozenset[str]]]]:
    """The task of every turn, and its contenders."""
    bank, conversations = require_bank(decoder.router.model), list(map(_turns, dialogues))
    if (evidence := Evidence.of(bank)) is None:
        topics = TopicFilter(bank, decoder.tokenizer, decoder.schemas, switch_cost, threshold)
        followed = topics.follow([[turn.text for turn in turns] for turns in conversations])
        return followed, [[frozenset()] * len(turns) for turns in conversations]
    names, limit = decoder.router.tasks.names, NO_MATCH if threshold is None else threshold
    rule = Rule(threshold=limit, switch_cost=switch_cost)
    unknown = torch.full((len(conversations), len(names)), torch.nan)
    steps, _ = steps_of(decoder.router, evidence, conversations, rule, unknown)
    scores = [
        [dict(zip(names, row.tolist(), strict=True)) for row in scores_along(evidence, each, rule)] for each in steps
    ]
    tasks = [[None if min(row.values()) > limit else min(row, key=row.__getitem__) for row in each] for each in scores]
    return tasks, [[contenders(row, switch_cost) for row in each] for each in scores]


def _turns(dialogue: Dialogue) -> list[Turn]:
    spoken = [(one_line(user.text), one_line(system.text)) for user, system in dialogue.exchanges()]
    return [Turn(user, spoken[index - 1][1] if index else "") for index, (user, _) in enumerate(spoken)]
