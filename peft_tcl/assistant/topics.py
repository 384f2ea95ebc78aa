"""The task of a turn in a bank of stateful tasks without prototypes: a Viterbi filter over the sketches' costs."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import torch
from transformers import PreTrainedTokenizerBase

from ..bank.tasks import Bank
from ..chat.prompts import token_ids
from ..routing.choice import NATS_A_SCORE
from ..routing.confidence import task_chances
from ..routing.conversations import SWITCH_COST
from ..routing.following import as_pinned
from ..routing.pins import NO_TASK, Pins
from ..routing.sketch import Sketches, add_to_sketch
from .state import Exchange

logger = logging.getLogger(__name__)

# Chosen on SGD's validation dialogues, with benchmarks/assistant.py.
NO_MATCH = 0.5  # nats for each token, above what all tasks pooled spend
# How often a sketch counts each. An opening is how a user brings a task up, at the start or on changing topic.
OPENING_WEIGHT, TURN_WEIGHT, REPLY_WEIGHT = 8, 2, 1


@dataclass(frozen=True)
class Topic:
    """The filter after a turn.

    Attributes:
        task: The turn's task, or None if none matches.
        margin: How many nats the next best task is behind.
        behind: That gap for every task. None until a turn has matched.
        chance: That the task is right.
        contenders: The tasks that the turn may yet prove to belong to.
        said: The user's turns so far, by which a correction knows a conversation.
    """

    task: str | None = None
    margin: float = math.inf
    behind: torch.Tensor | None = None
    chance: float = 0.0
    contenders: frozenset[str] = frozenset()
    said: tuple[str, ...] = ()


def add_dialogues_to_sketch(
    bank: Bank, task: str, tokenizer: PreTrainedTokenizerBase, dialogues: Iterable[Sequence[Exchange]]
) -> None:
    add_to_sketch(bank, task, tokenizer, (_weighted_turns(tokenizer, exchanges) for exchanges in dialogues))


def _weighted_turns(tokenizer: PreTrainedTokenizerBase, exchanges: Sequence[Exchange]) -> list[list[int]]:
    weighted = [
        pair
        for index, exchange in enumerate(exchanges)
        for pair in ((exchange.user, TURN_WEIGHT if index else OPENING_WEIGHT), (exchange.reply, REPLY_WEIGHT))
        if pair[0]
    ]
    tokens = _words(tokenizer, [text for text, _ in weighted])
    return [ids for ids, (_, weight) in zip(tokens, weighted, strict=True) for _ in range(weight)]


class TopicFilter:
    """Follows a conversation's task from the user's words alone.

    Each turn adds its cost under every task's sketch, and no task starts a turn more than `switch_cost` behind the
    best. So "yes, please" changes nothing, and a turn with that much evidence for another task moves there.
    A plain task has no conversation to stay in, and is left at no cost.
    """

    def __init__(
        self,
        bank: Bank,
        tokenizer: PreTrainedTokenizerBase,
        dialogue_tasks: Collection[str],
        switch_cost: float = SWITCH_COST,
        threshold: float | None = None,
    ) -> None:
        if not switch_cost >= 0:
            raise ValueError(f"switch_cost must be 0 or more; got {switch_cost}.")
        sketches = Sketches.of(bank)
        if sketches is None:
            raise ValueError("This bank has no sketches, which route a dialogue. Train it with train_dialogues.")
        self.sketches, self.tokenizer, self.switch_cost = sketches, tokenizer, switch_cost
        self.threshold = NO_MATCH if threshold is None else threshold
        self.names = [bank.task_names[position] for position in sketches.tasks.tolist()]
        self.dialogue_tasks, self.pins = set(dialogue_tasks), Pins.of(bank)
        self.places = {position: place for place, position in enumerate(sketches.tasks.tolist())}
        if unsketched := sorted({*bank.task_names} - {*self.names}):
            logger.warning(f"No turn will go to {unsketched}, which have no sketch. ContinualTrainer makes one.")

    def step(self, topic: Topic, text: str) -> Topic:
        return self._step(topic, self.sketches.costs(self.tokenizer, _words(self.tokenizer, [text]))[0], text)

    def follow(self, conversations: Sequence[Sequence[str]]) -> list[list[str | None]]:
        """The task of each turn of each conversation, as `step` gives it."""
        tokens = _words(self.tokenizer, [text for texts in conversations for text in texts])
        costs = iter(self.sketches.costs(self.tokenizer, tokens))
        followed = []
        for texts in conversations:
            topic = Topic()
            followed.append([(topic := self._step(topic, next(costs), text)).task for text in texts])
        return followed

    def _step(self, topic: Topic, costs: torch.Tensor, text: str) -> Topic:
        said = (*topic.said, text)
        pinned = self.pins.along(said)[-1] if self.pins else None
        current = None if topic.behind is None else int(topic.behind.argmin())
        totals = costs if topic.behind is None else costs + topic.behind.clamp(max=self.switch_cost)
        if pinned in self.places:
            current = self.places[pinned]
            totals, _ = as_pinned(totals, current, 0.0, math.inf)
        best = int(totals.argmin())
        behind = totals - totals[best]
        margin = float(behind.topk(2, largest=False).values[1]) if len(behind) > 1 else math.inf
        # Not for the current task: a bare name, as the answer to its question, looks like no task at all.
        score = math.inf if pinned == NO_TASK else -math.inf if best == current else self._score(text, best)
        if score > self.threshold:
            return Topic(None, margin, topic.behind, said=said)
        chance = float(task_chances(behind[None] / NATS_A_SCORE, by_meaning=False))
        holds = self.names[best] in self.dialogue_tasks
        return Topic(self.names[best], margin, behind if holds else None, chance, said=said)

    def _score(self, text: str, task: int) -> float:
        """A turn's mean cost for a token, with each word counting once: a rare name has many tokens, all unknown."""
        words = [word for word in _words(self.tokenizer, text.split()) if word]
        ids = [token for word in words for token in word]
        if not ids:
            return math.inf
        # A token's cost is that of its pair, less that of the pair's first token alone.
        pairs, firsts = [ids[:1], *map(list, pairwise(ids))], [[token] for token in ids[:-1]]
        costs = self.sketches.costs(self.tokenizer, pairs + firsts)[:, task]
        costs[1 : len(ids)] -= costs[len(ids) :]
        return fmean(float(word.mean()) for word in costs[: len(ids)].split([len(word) for word in words]))


def _words(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """With a space before it, a text's first word has the tokens that it would have anywhere else."""
    return token_ids(tokenizer, [f" {text}" for text in texts])
