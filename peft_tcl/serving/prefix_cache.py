"""The keys and values that the local engine keeps of finished replies, for later prompts that begin alike.

None passes between tasks, or between senders: reuse shows in `usage` and in the time taken. Only the bank's own
schemas serve everyone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..chat.tokens import shared_length
from ..generation.packing import Past
from .sender import EVERYONE
from .sequence import Owner, Plan

MAX_PREFIXES = 256


@dataclass(frozen=True, eq=False)
class _Prefix:
    owner: Owner
    tokens: list[int]
    past: Past
    bytes: int


class PrefixCache:
    """It holds for one loaded bank."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._prefixes: list[_Prefix] = []  # the last used comes last

    def past_for(self, plan: Plan) -> Past:
        """As much of the prompt as was computed before. Its last token is left, since that gives the first logits."""
        wanted = plan.prompt.ids[:-1]
        own = [each for each in reversed(self._prefixes) if each.owner in (plan.owner, (plan.task, EVERYONE))]
        shared = {each: shared_length(each.tokens, wanted) for each in own}
        if not any(shared.values()):
            return Past()
        best = max(shared, key=shared.__getitem__)
        return best.past.head(shared[best])

    def keep(self, plan: Plan, written: Sequence[int], past: Past) -> None:
        public = plan.prompt.ids[: plan.public_tokens]
        if 0 < len(public) <= past.length and plan.sender.scope != EVERYONE:
            self._keep_public((plan.task, EVERYONE), public, past)
        if plan.sender.may_return:
            self._add(_Prefix(plan.owner, [*plan.prompt.ids, *written][: past.length], past, past.bytes))

    def _keep_public(self, owner: Owner, tokens: list[int], past: Past) -> None:
        known = (each.past for each in self._prefixes if (each.owner, each.tokens) == (owner, tokens))
        head = next(known, None) or past.head(len(tokens))
        self._add(_Prefix(owner, tokens, head, head.bytes))

    def _add(self, new: _Prefix) -> None:
        if not new.tokens or new.bytes > self._max_bytes:
            return

        def is_covered(old: _Prefix) -> bool:
            return old.owner == new.owner and new.tokens[: len(old.tokens)] == old.tokens

        self._prefixes = [*(each for each in self._prefixes if not is_covered(each)), new][-MAX_PREFIXES:]
        while sum(each.bytes for each in self._prefixes) > self._max_bytes:
            self._prefixes.pop(0)
