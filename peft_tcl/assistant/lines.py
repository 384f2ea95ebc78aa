"""Write the next line of many conversations, each of which remembers what it has read.

There is no padding, and a line leaves the batch when it ends. That saves most of a CPU's work. A GPU is better served
by `generate`, since attention here takes a call for each conversation.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from llguidance import LLMatcher

from ..chat.tokens import shared_length
from ..generation.constraints import ends_line, token_mask
from ..generation.feeds import Feed, Past
from ..generation.generator import Continuation
from ..generation.packing import forward
from ..routing.router import Router

PASS_TOKENS = 2048  # about the most in one pass


@dataclass
class Reading:
    """One conversation under one task. `past` has the keys and values of the first of its `tokens`."""

    tokens: list[int] = field(default_factory=list)
    past: Past = field(default_factory=Past)

    def turn_to(self, prompt: list[int]) -> None:
        """Keep as much as the prompt begins with."""
        self.past.length = min(self.past.length, shared_length(self.tokens, prompt[:-1]))
        self.tokens = list(prompt)


def write_lines(
    router: Router, lines: Sequence[Continuation], readings: Sequence[Reading], ends: Collection[int]
) -> list[list[int]]:
    """Choose greedily until each line has a line break, one of the tokens that `ends` it, or reaches its limit."""
    waiting = list(zip(lines, readings, strict=True))
    for line, reading in waiting:
        reading.turn_to(line.prompt.ids)
    while waiting:
        feeds = []
        room = PASS_TOKENS
        for line, reading in waiting:
            if room > 0:
                feeds.append(Feed(reading.past, reading.tokens[reading.past.length :], line.task, 1))
                room -= len(feeds[-1].tokens)
        fed = waiting[: len(feeds)]
        waiting = waiting[len(feeds) :]
        for (line, reading), (logits,) in zip(fed, forward(router, feeds), strict=True):
            token = _next_token(router, line.constraint.begin(()), logits)
            reading.tokens.append(token)
            is_full = len(reading.tokens) - len(line.prompt.ids) == line.line_tokens
            if not (token in ends or ends_line(router.tokenizer, token) or is_full):
                waiting.append((line, reading))
    return [reading.tokens[len(line.prompt.ids) :] for line, reading in zip(lines, readings, strict=True)]


def _next_token(router: Router, matcher: LLMatcher | None, logits: torch.Tensor) -> int:
    if matcher is None:
        return int(logits.argmax())
    allowed = token_mask(matcher, router.tokenizer, len(logits), router.format.end_token_id)
    token = int(logits.masked_fill(~torch.from_numpy(allowed), -torch.inf).argmax())
    matcher.consume_token(token)
    return token
