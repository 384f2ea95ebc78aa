"""Guess a reply's next tokens: a call's by its schema, and others from the conversation and the sender's replies."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ..chat.tokens import tokenised
from ..formats.chat import ChatFormat
from .call_drafts import CallDrafter
from .sequence import Owner, Plan

MAX_OWNERS = 1024  # whose replies are kept
REPLIES = 8  # of each
MATCHED = {6: 0.9, 3: 0.7, 2: 0.5, 1: 0.3}  # the rough chance that what followed so many tokens before follows again
DRAFTED_CHARACTERS = 1024  # for one pass, which is more than it can check
START = chr(0x10FFFF)  # of a reply


class EarlierReplies:
    """The last of each sender under each task. It holds for one loaded bank."""

    def __init__(self) -> None:
        self._replies: dict[Owner, deque[str]] = {}  # the last added to comes last

    def keep(self, plan: Plan, written: Sequence[int]) -> None:
        replies = self._replies.pop(plan.owner, deque(maxlen=REPLIES))
        replies.append(START + _spelled(written))
        self._replies[plan.owner] = replies
        if len(self._replies) > MAX_OWNERS:
            del self._replies[next(iter(self._replies))]

    def of(self, plan: Plan) -> str:
        return "".join(self._replies.get(plan.owner, ()))


class Speculator:
    """For one reply. Each pass calls `begin`, and then `following` for each token that it might add."""

    def __init__(self, plan: Plan, earlier: EarlierReplies) -> None:
        self._texts = [_spelled(plan.prompt.ids), earlier.of(plan)]
        self._drafter = None
        if isinstance(plan.format, ChatFormat) and (calls := plan.format.syntax.calls) and not calls.notation:
            self._syntax = plan.format.syntax
            self._vocab_size = plan.served.router.model.config.get_text_config().vocab_size
            self._drafter = CallDrafter(calls, plan.format.offer.toolset, plan.prompt.messages)
        self.begin([], 1.0)

    def begin(self, written: Sequence[int], floor: float) -> None:
        """Guessing ends before the chance that all guesses are right falls below `floor`."""
        self._written = written
        self._floor = floor
        self._chance = 1.0
        self._draft: list[int] | None = None  # from the end of what is written

    def following(self, more: list[int]) -> int | None:
        """The guess at what comes after some more tokens."""
        if self._draft is None or self._draft[: len(more)] != more:
            drafted = self._drafted([*self._written, *more])
            self._draft = None if drafted is None else [*more, *drafted]
        if self._draft is None:
            return self._looked_up(START + _spelled([*self._written, *more]))
        return self._draft[len(more)] if len(self._draft) > len(more) else None

    def _takes(self, chance: float) -> bool:
        self._chance *= chance
        return self._chance >= self._floor

    def _drafted(self, ids: list[int]) -> list[int] | None:
        if self._drafter is None:
            return None
        text = self._syntax.decode(ids)
        pieces = self._drafter.following(text)
        if pieces is None:
            return None
        draft = ""
        for piece in pieces:
            if not self._takes(piece.chance):
                break
            draft += piece.text
        # A result's JSON may spell half of a character, which no tokenizer takes, or a token that the model lacks.
        draft = draft[:DRAFTED_CHARACTERS].encode(errors="ignore").decode()
        whole = (text + draft).rstrip(" ")
        tokens, [(_, written)] = tokenised(self._syntax.template.tokenizer, whole, [(0, min(len(text), len(whole)))])
        return list(takewhile(lambda token: token < self._vocab_size, tokens[written:]))

    def _looked_up(self, reply: str) -> int | None:
        for size, chance in MATCHED.items():
            ending = reply[-size:]
            for text in self._texts:
                place = text.rfind(ending, 0, len(text) - 1)
                if place >= 0 and text[place + len(ending)] != START:
                    return ord(text[place + len(ending)]) if self._takes(chance) else None
        return None


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that strings' own searches can be used."""
    return "".join(map(chr, tokens))
