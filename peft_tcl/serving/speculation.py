"""Guess a reply's next tokens from its conversation, and from the same sender's earlier replies under the same task."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence

from .sequence import Owner, Plan

MAX_OWNERS = 1024  # whose replies are kept
REPLIES = 8  # of each
MATCHED = (6, 3, 2, 1)  # tokens, in the order tried
START = chr(0x10FFFF)  # of a reply


class NgramSpeculator:
    """It holds for one loaded bank."""

    def __init__(self) -> None:
        self._replies: dict[Owner, deque[str]] = {}  # the last added to comes last

    def keep(self, plan: Plan, written: Sequence[int]) -> None:
        replies = self._replies.pop(plan.owner, deque(maxlen=REPLIES))
        replies.append(START + _spelled(written))
        self._replies[plan.owner] = replies
        if len(self._replies) > MAX_OWNERS:
            del self._replies[next(iter(self._replies))]

    def following(self, plan: Plan, written: Sequence[int]) -> Callable[[list[int]], int | None]:
        """Given some more tokens, what came after the reply's end before."""
        texts = [_spelled(plan.prompt.ids), "".join(self._replies.get(plan.owner, ()))]
        reply = START + _spelled(written)

        def after(more: list[int]) -> int | None:
            longest = (reply + _spelled(more))[-MATCHED[0] :]
            for ending in (longest[-size:] for size in MATCHED):
                for text in texts:
                    place = text.rfind(ending, 0, len(text) - 1)
                    if place >= 0 and text[place + len(ending)] != START:
                        return ord(text[place + len(ending)])
            return None

        return after


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that strings' own searches can be used."""
    return "".join(map(chr, tokens))
