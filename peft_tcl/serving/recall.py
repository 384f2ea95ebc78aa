"""What the local engine keeps of finished replies: prefixes to reuse, and tokens to guess from.

None passes between tasks, or between senders: reuse shows in `usage` and in the time taken. Only the bank's own
schemas serve everyone.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ..routing.packing import Past
from .editions import Edition
from .sender import EVERYONE
from .writing import Plan

MAX_PREFIXES = 256
MAX_OWNERS = 1024  # whose replies are kept
REPLIES = 8  # of one task and sender, that are guessed from
MATCHED = (6, 3, 2, 1)  # tokens, in the order tried
START = chr(0x10FFFF)  # of a reply

Owner = tuple[str | None, str]  # a task, and a sender's scope


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that strings' own searches can be used."""
    return "".join(map(chr, tokens))


def _owner(plan: Plan) -> Owner:
    return plan.task, plan.sender.scope


@dataclass(frozen=True, eq=False)
class _Prefix:
    owner: Owner
    tokens: str
    past: Past
    bytes: int


class Recall:
    """It holds for one edition, and starts afresh with the next."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._edition: Callable[[], Edition | None] = lambda: None
        self._prefixes: list[_Prefix] = []  # the last used comes last
        self._replies: dict[Owner, deque[str]] = {}  # the last added to comes last

    def past_for(self, plan: Plan) -> Past:
        """As much of the prompt as was computed before. Its last token is left, since that gives the first logits."""
        if self._edition() is not plan.edition:
            self._edition, self._prefixes = weakref.ref(plan.edition), []
            self._replies.clear()
        wanted = _spelled(plan.prompt.ids[:-1])
        own = [each for each in reversed(self._prefixes) if each.owner in (_owner(plan), (plan.task, EVERYONE))]
        shared = {each: len(os.path.commonprefix([each.tokens, wanted])) for each in own}  # noqa: RUF071
        if not any(shared.values()):
            return Past()
        best = max(shared, key=shared.__getitem__)
        return best.past.head(shared[best])

    def keep(self, plan: Plan, written: Sequence[int], past: Past) -> None:
        if self._edition() is not plan.edition:
            return
        public = plan.prompt.ids[: plan.public_tokens]
        if 0 < len(public) <= past.length and plan.sender.scope != EVERYONE:
            self._keep_public((plan.task, EVERYONE), _spelled(public), past)
        if not plan.sender.may_return:
            return
        owner = _owner(plan)
        replies = self._replies.pop(owner, deque(maxlen=REPLIES))
        replies.append(START + _spelled(written))
        self._replies[owner] = replies
        if len(self._replies) > MAX_OWNERS:
            del self._replies[next(iter(self._replies))]
        self._add(_Prefix(owner, _spelled([*plan.prompt.ids, *written][: past.length]), past, past.bytes))

    def _keep_public(self, owner: Owner, tokens: str, past: Past) -> None:
        known = (each.past for each in self._prefixes if (each.owner, each.tokens) == (owner, tokens))
        head = next(known, None) or past.head(len(tokens))
        self._add(_Prefix(owner, tokens, head, head.bytes))

    def _add(self, new: _Prefix) -> None:
        if not new.tokens or new.bytes > self._max_bytes:
            return
        others = [each for each in self._prefixes if each.owner != new.owner or not new.tokens.startswith(each.tokens)]
        self._prefixes = [*others, new][-MAX_PREFIXES:]
        while sum(each.bytes for each in self._prefixes) > self._max_bytes:
            self._prefixes.pop(0)

    def following(self, plan: Plan, written: Sequence[int]) -> Callable[[list[int]], int | None]:
        """Given some more tokens, what came after the reply's end before: in the conversation, or in own replies."""
        texts = "".join(self._replies.get(_owner(plan), ())), _spelled(plan.prompt.ids)
        reply = START + _spelled(written)

        def after(more: list[int]) -> int | None:
            ending = (reply + _spelled(more))[-MATCHED[0] :]
            for end in (ending[-size:] for size in MATCHED):
                for text in reversed(texts):
                    if (place := text.rfind(end, 0, len(text) - 1)) >= 0 and text[place + len(end)] != START:
                        return ord(text[place + len(end)])
            return None

        return after
