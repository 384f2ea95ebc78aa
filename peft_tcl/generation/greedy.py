"""Greedy replies to many related prompts, such as every turn of a log, with no padding.

Under `generate` a batch runs until its longest reply ends, and copies its cache at each token. Here a reply leaves when
it ends, and each prompt takes over what it shares with the one before it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from ..chat.tokens import shared_length
from ..routing.router import Router
from .decoding import Processor
from .dense import DenseDecoder
from .feeds import Feed, Past
from .packing import forward


@dataclass
class GreedyReply:
    prompt: list[int]
    task: str | None
    processors: Sequence[Processor]
    written: list[int] = field(default_factory=list)

    def feed(self, past: Past) -> Feed:
        return Feed(past, [*self.prompt, *self.written][past.length :], self.task, 1)

    def take(self, logits: torch.Tensor) -> None:
        written = torch.tensor([self.written], dtype=torch.long)
        for processor in self.processors:
            logits = processor(written, logits)
        self.written.append(int(logits.argmax()))


@torch.inference_mode()
def write_greedily(
    router: Router, decoder: DenseDecoder, replies: Sequence[GreedyReply], ends: Collection[int], limit: int, most: int
) -> None:
    """Each reply gets up to `limit` tokens, and at `most` so many are under way. Sort them by task and prompt."""
    waiting = deque(replies)
    running: list[tuple[GreedyReply, Past]] = []
    last = GreedyReply([], None, ())
    last_past = Past()
    while waiting or running:
        if waiting and len(running) < most:  # One joins a pass, so that the one before it has been read.
            reply = waiting.popleft()
            last_past = last_past.head(shared_length(last.prompt, reply.prompt[:-1]) if reply.task == last.task else 0)
            last = reply
            running.append((reply, last_past))
        found = forward(router, [reply.feed(past) for reply, past in running], decoder)
        for (reply, _), logits in zip(running, found, strict=True):
            reply.take(logits)
        running = [(each, past) for each, past in running if each.written[-1] not in ends and len(each.written) < limit]
