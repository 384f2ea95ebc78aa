"""Write the next line of many conversations, each of which remembers what it has read.

There is no padding, and a line leaves the batch when it ends. That saves most of a CPU's work. A GPU is better served
by `generate`, since attention here takes a call for each conversation.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedTokenizerBase

from ..chat.tokens import shared_length
from ..routing.packing import Feed, Past, forward
from ..routing.router import Router
from .grammar import GrammarProcessor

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


@dataclass
class Line:
    """What is to follow a `prompt`, in at most `limit` tokens."""

    task: str
    prompt: list[int]
    limit: int
    grammar: str | None
    reading: Reading

    @property
    def written(self) -> list[int]:
        return self.reading.tokens[len(self.prompt) :]


def write_lines(
    router: Router, tokenizer: PreTrainedTokenizerBase, lines: Sequence[Line], ends: Collection[int]
) -> None:
    """Choose greedily until each line has a line break, one of the tokens that `ends` it, or reaches its limit."""
    waiting: list[tuple[Line, Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None]] = []
    for line in lines:
        line.reading.turn_to(line.prompt)
        waiting.append((line, GrammarProcessor(tokenizer, [line.grammar]) if line.grammar else None))
    while waiting:
        feeds, room = [], PASS_TOKENS
        for line, _ in waiting:
            if room > 0:
                feeds.append(Feed(line.reading.past, line.reading.tokens[line.reading.past.length :], line.task, 1))
                room -= len(feeds[-1].tokens)
        fed, waiting = waiting[: len(feeds)], waiting[len(feeds) :]
        for (line, constrain), logits in zip(fed, forward(router, feeds), strict=True):
            tokens = line.reading.tokens
            tokens.append(int((constrain(torch.tensor([tokens[-1:]]), logits) if constrain else logits).argmax()))
            if not (tokens[-1] in ends or "\n" in tokenizer.decode(tokens[-1:]) or len(line.written) == line.limit):
                waiting.append((line, constrain))
