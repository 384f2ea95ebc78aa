"""Guess a reply's next tokens: a call's by its schema, and others from the conversation and the sender's replies."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import takewhile

from ..chat.tokens import tokenised
from ..formats.chat import ChatFormat
from .call_drafts import CallDrafter, Piece
from .sequence import Owner, Plan

MAX_OWNERS = 1024  # whose replies are kept
REPLIES = 8  # of each
MATCHED = {6: 0.9, 3: 0.7, 2: 0.5, 1: 0.3}  # the rough chance that what followed so many tokens before follows again
DRAFTED_CHARACTERS = 1024  # for one pass, which is more than it can check
TOKEN_CHARACTERS = 4  # in a call, roughly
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
        self.begin([], 0.0)

    def begin(self, written: Sequence[int], pass_tokens: float) -> None:
        """`pass_tokens` is what another pass would cost this reply, in tokens."""
        self._written = written
        self._pass_tokens = pass_tokens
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

    def _takes(self, chance: float, tokens: float = 1) -> bool:
        """Right guesses save a pass, and wrong ones waste their tokens."""
        self._chance *= chance
        return self._chance * self._pass_tokens >= (1 - self._chance) * tokens

    def _drafted(self, ids: list[int]) -> list[int] | None:
        if self._drafter is None:
            return None
        text = self._syntax.decode(ids)
        pieces = self._drafter.following(text)
        if pieces is None:
            return None
        draft = ""
        for piece in _joined(pieces):
            if not self._takes(piece.chance, len(piece.text) / TOKEN_CHARACTERS):
                break
            draft += piece.text
        # A result's JSON may spell half of a character, which no tokenizer takes, or a token that the model lacks.
        draft = draft[:DRAFTED_CHARACTERS].encode(errors="ignore").decode()
        whole = (text + draft).rstrip(" ")
        tokens, [(_, written)] = tokenised(self._syntax.template.tokenizer, whole, [(0, min(len(text), len(whole)))])
        return list(takewhile(lambda token: token < self._vocab_size, tokens[written:]))

    def _looked_up(self, reply: str) -> int | None:
        if reply == START:
            return self._first_token()
        for size, chance in MATCHED.items():
            if size > len(reply):
                continue
            ending = reply[-size:]
            for text in self._texts:
                place = text.rfind(ending, 0, len(text) - 1)
                if place >= 0 and text[place + len(ending)] != START:
                    return ord(text[place + len(ending)]) if self._takes(chance) else None
        return None

    def _first_token(self) -> int | None:
        """The one that most of the sender's last replies began with."""
        firsts = [reply[0] for reply in self._texts[1].split(START) if reply]
        if not firsts:
            return None
        [(first, count)] = Counter(firsts).most_common(1)
        return ord(first) if self._takes(count / (len(firsts) + 1)) else None


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Each with the certain ones that follow it. It saves a pass only together with those."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and piece.chance == 1:
            joined[-1] = Piece(joined[-1].text + piece.text, joined[-1].chance)
        else:
            joined.append(piece)
    return joined


def _spelled(tokens: Iterable[int]) -> str:
    """A character for each token, so that strings' own searches can be used."""
    return "".join(map(chr, tokens))
