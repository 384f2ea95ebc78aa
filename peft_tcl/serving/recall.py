"""What the local engine keeps of finished replies: prefixes to reuse, and tokens to guess from. None passes tasks."""

from __future__ import annotations

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..routing.packing import Past
from .editions import Edition
from .writing import Plan

MAX_PREFIXES = 256
REPLIES = 8  # of each task
MATCHED = (6, 3, 2, 1)  # tokens, in the order tried
START = chr(0x10FFFF)  # of a reply


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that strings' own searches can be used."""
    return "".join(map(chr, tokens))


@dataclass(frozen=True, eq=False)
class _Prefix:
    task: str | None
    tokens: str
    past: Past
    bytes: int


class Recall:
    """It holds for one edition, and starts afresh with the next."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._edition: Callable[[], Edition | None] = lambda: None
        self._prefixes: list[_Prefix] = []  # the last used comes last
        self._replies: dict[str | None, deque[str]] = defaultdict(lambda: deque(maxlen=REPLIES))

    def past_for(self, plan: Plan) -> Past:
        """As much of the prompt as was computed before. Its last token is left, since that gives the first logits."""
        if self._edition() is not plan.edition:
            self._edition, self._prefixes = weakref.ref(plan.edition), []
            self._replies.clear()
        wanted = _spelled(plan.prompt.ids[:-1])
        own = [each for each in reversed(self._prefixes) if each.task == plan.task]
        shared = {each: len(os.path.commonprefix([each.tokens, wanted])) for each in own}  # noqa: RUF071
        if not any(shared.values()):
            return Past()
        best = max(shared, key=shared.__getitem__)
        return best.past.head(shared[best])

    def keep(self, plan: Plan, written: Sequence[int], past: Past) -> None:
        if self._edition() is not plan.edition:
            return
        self._replies[plan.task].append(START + _spelled(written))
        tokens = _spelled([*plan.prompt.ids, *written][: past.length])
        if tokens and past.bytes <= self._max_bytes:
            others = [each for each in self._prefixes if each.task != plan.task or not tokens.startswith(each.tokens)]
            self._prefixes = [*others, _Prefix(plan.task, tokens, past, past.bytes)][-MAX_PREFIXES:]
            while sum(each.bytes for each in self._prefixes) > self._max_bytes:
                self._prefixes.pop(0)

    def following(self, plan: Plan, written: Sequence[int]) -> Callable[[list[int]], int | None]:
        """Given some more tokens, what came after the reply's end before: in the conversation, or in other replies."""
        texts, reply = ("".join(self._replies[plan.task]), _spelled(plan.prompt.ids)), START + _spelled(written)

        def after(more: list[int]) -> int | None:
            ending = (reply + _spelled(more))[-MATCHED[0] :]
            for end in (ending[-size:] for size in MATCHED):
                for text in reversed(texts):
                    if (place := text.rfind(end, 0, len(text) - 1)) >= 0 and text[place + len(end)] != START:
                        return ord(text[place + len(end)])
            return None

        return after
