"""Answers that a change should leave alone, and the chances of their tokens, by which they are held and watched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..examples import Row
from .replies import LIKELY, Replies, Tokens, decisive_tokens, row_of

HELD_OUT = 3  # One in so many made-up requests is not rehearsed, and measures the damage.
SURE = 0.6
UNFIT, POSSIBLE = 0.05, 0.3  # for a corrected text as another request's reply: its chance before, and one that is harm


@dataclass(frozen=True)
class Answer:
    """What the task says to one request.

    Attributes:
        source: Where the request comes from, in words. Made-up requests of one source are counted together.
        row: The prompt, with the task's present schemas, and the reply or its start.
        call_opening: If the reply is text in a task with tools, the tokens that would have begun a call. Then only
            the choice not to call counts, and the wording does not.
        unwanted: The start of a corrected text that must not become this request's reply.
        is_near: Whether the request is a correction's but for a few words.
        is_real: Whether the user has given it.
        end: The token that ends the reply, if it is known only as tokens.
    """

    source: str
    request: str
    row: Row
    call_opening: Tokens | None = None
    unwanted: Tokens | None = None
    is_near: bool = False
    is_real: bool = False
    end: int | None = None

    def with_row(self, row: Row) -> Answer:
        return replace(self, row=row)

    @property
    def prompt(self) -> Tokens:
        return self.row["input_ids"][: self.row["prompt_length"]]

    def prompt_in(self, relisted: Callable[[Row], Row]) -> Tokens:
        """The prompt with other schemas."""
        return relisted(row_of(self.prompt, []))["input_ids"]


@dataclass
class Examples:
    """The answers that a change is fitted to keep, and others by which it is judged."""

    rehearsed: list[Answer] = field(default_factory=list)
    held_out: list[Answer] = field(default_factory=list)

    def __add__(self, other: Examples) -> Examples:
        return Examples(self.rehearsed + other.rehearsed, self.held_out + other.held_out)


class Anchor(NamedTuple):
    """A reply that the task should go on giving, or go on avoiding, with its tokens' chances before the change."""

    row: Row
    chances: torch.Tensor
    is_avoided: bool = False

    @property
    def is_sure(self) -> bool:
        if self.is_avoided:
            return bool(self.chances.min() < 1 - SURE)
        return bool((self.chances[decisive_tokens(self.row)] > SURE).any())

    def has_moved(self, now: torch.Tensor) -> bool:
        """Whether the task now doubts a token that it was sure of, or may give the reply that it avoided."""
        if self.is_avoided:
            return bool(now.min() > POSSIBLE)
        return bool((decisive_tokens(self.row) & (self.chances > SURE) & ~(now > LIKELY)).any())


def wording_of(replies: Replies, answers: Sequence[Answer], relisted: Callable[[Row], Row]) -> list[Anchor]:
    """For replies in words, where only the choice not to call counts. A step spares them, though none has a floor."""
    texts = [answer.row for answer in answers if answer.call_opening and not answer.is_near]
    rows = [relisted({**row, "decisive": [False] * row["length"]}) for row in texts]
    return list(map(Anchor, rows, replies.chances(rows)))


def anchors_of(replies: Replies, answers: Sequence[Answer], relisted: Callable[[Row], Row]) -> list[list[Anchor]]:
    """By answer, with the chances under the task as it is. `relisted` gives a row the schemas that it will have."""
    wanted = []  # each with its answer, whether it is avoided, and the chance that it must be below
    for number, answer in enumerate(answers):
        if answer.call_opening is None:
            wanted.append((number, answer.row, False, torch.inf))
        else:
            wanted.append((number, row_of(answer.prompt, answer.call_opening), True, LIKELY))
        if answer.unwanted:
            wanted.append((number, row_of(answer.prompt, answer.unwanted), True, UNFIT))
    found: list[list[Anchor]] = [[] for _ in answers]
    all_chances = replies.chances([row for _, row, _, _ in wanted])
    for (number, row, is_avoided, limit), chances in zip(wanted, all_chances, strict=True):
        if chances.min() < limit:
            found[number].append(Anchor(relisted(row), chances, is_avoided))
    return found
