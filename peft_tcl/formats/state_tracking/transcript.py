"""The stateful format: a conversation as tagged lines of tokens, the same for training and for generation.

    User I need a bus to Ely.
    Call FindBus; to city: Ely
    Bot When do you leave?

API results stay out of that transcript. They would double its length, and a corpus's results can restate its gold
state. A reply to a result is worded from that result alone:

    API FindBus; OFFER; fare: $5
    Bot There is one for $5.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from transformers import PreTrainedTokenizerBase

from ...chat.prompts import token_ids
from ...chat.turns import CHARACTERS_A_TOKEN
from ...kernels.losses import IGNORE
from .state import Exchange, State, write_change, write_result

USER, CALL, RESULT, REPLY = TAGS = ("User", "Call", "API", "Bot")
LINES_THAT_FIT = 5  # the state and the reply before an exchange, and its own three
MIN_LENGTH = 64

TaggedLine = tuple[str, str, bool]  # the tag, the text, and whether the model learns to write it


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    labels: list[int]
    shortened: int = 0  # lines that lost their start

    def __add__(self, other: Tokens) -> Tokens:
        return Tokens(self.ids + other.ids, self.labels + other.labels, self.shortened + other.shortened)

    def __len__(self) -> int:
        return len(self.ids)


class Transcript:
    """Writes conversations as sequences of at most `max_length` tokens, the start token among them.

    Where the oldest turns have to go, a `Call` line with the whole state stands for them. A line longer than
    `line_tokens` loses its start.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, start_token_id: int, max_length: int) -> None:
        if max_length < MIN_LENGTH:
            raise ValueError(f"A dialogue needs {MIN_LENGTH} tokens or more, and has {max_length}. Raise max_length.")
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.line_tokens = (max_length - 1) // LINES_THAT_FIT
        self._start = Tokens([start_token_id], [IGNORE])
        self._tags = dict(zip(TAGS, token_ids(tokenizer, list(TAGS)), strict=True))

    def training_sequences(self, exchanges: Sequence[Exchange], replies: bool, first: int = 0) -> Iterator[Tokens]:
        """One sequence for the states and, with `replies`, one for the results; more where they do not fit.

        The exchanges before `first` are only read.
        """
        sequence = self._start
        for index in range(len(exchanges)):
            lines = _lines(exchanges, index, replies)
            block = self._encode([(tag, text, learned and index >= first) for tag, text, learned in lines])
            if len(sequence) + len(block) > self.max_length:
                yield sequence
                sequence = self._start + self._encode(_summary(exchanges, index))
            sequence += block
        yield sequence

        worded = [exchange for exchange in exchanges[first:] if replies and exchange.result and exchange.reply]
        # In any order, since each is the first and only one when the model generates.
        random.Random(len(sequence)).shuffle(worded)
        sequence = self._start
        for exchange in worded:
            result = write_result(exchange.state.intent, exchange.result)
            block = self._encode([(RESULT, result, False), (REPLY, exchange.reply, True)])
            if len(sequence) + len(block) > self.max_length:
                yield sequence
                sequence = self._start
            sequence += block
        if worded:
            yield sequence

    def call_prompt(self, history: Sequence[Exchange], user: str) -> tuple[list[int], int]:
        """The tokens before the change that `user` makes, and how many of the oldest exchanges they leave out."""
        return self._prompt(history, len(history), [(USER, user, False)], CALL)

    def user_prompt(self, history: Sequence[Exchange]) -> list[int]:
        """The tokens before the user's next words."""
        return self._prompt(history, len(history), [], USER)[0]

    def reply_sequence(self, history: Sequence[Exchange]) -> Tokens:
        """The last exchange's reply, after the prompt that it would be written from."""
        ids = self.reply_prompt(history)[: -len(self._tags[REPLY])]
        return Tokens(ids, [IGNORE] * len(ids)) + self._encode([(REPLY, history[-1].reply, True)])

    def reply_prompt(self, history: Sequence[Exchange]) -> list[int]:
        """The tokens before the reply of the last exchange."""
        last = history[-1]
        if last.result:
            result = self._encode([(RESULT, write_result(last.state.intent, last.result), False)])
            return (self._start + result).ids + self._tags[REPLY]
        return self._prompt(history, len(history) - 1, _lines(history, len(history) - 1)[:2], REPLY)[0]

    def _prompt(
        self, history: Sequence[Exchange], count: int, last: list[TaggedLine], tag: str
    ) -> tuple[list[int], int]:
        """As many of the first `count` exchanges as leave room for `last` and one more line, the latest first."""
        room = self.max_length - len(self._start) - self.line_tokens
        kept = [self._encode(last).ids]
        while count and sum(map(len, kept)) + len(block := self._encode(_lines(history, count - 1))) <= room:
            kept.append(block.ids)
            count -= 1
        while sum(map(len, kept)) + len(summary := self._encode(_summary(history, count))) > room:
            kept.pop()
            count += 1
        return [*self._start.ids, *summary.ids, *chain.from_iterable(reversed(kept)), *self._tags[tag]], count

    def _encode(self, lines: Sequence[TaggedLine]) -> Tokens:
        read = CHARACTERS_A_TOKEN * self.line_tokens  # of a line's end; the rest would be cut anyway
        texts = [f"{tag} {text[-read:]}\n" if text else f"{tag}\n" for tag, text, _ in lines]
        tokens = Tokens([], [])
        for (tag, _, learned), ids in zip(lines, token_ids(self.tokenizer, texts), strict=True):
            head = self._tags[tag]
            body = ids[len(head) :][-(self.line_tokens - len(head)) :]
            shortened = len(ids) > self.line_tokens
            labels = body if learned and not shortened else [IGNORE] * len(body)
            tokens += Tokens(head + body, [IGNORE] * len(head) + labels, shortened)
        return tokens


def _lines(exchanges: Sequence[Exchange], index: int, replies: bool = False) -> list[TaggedLine]:
    now = exchanges[index]
    before = exchanges[index - 1] if index else Exchange("", State(now.state.task))
    change = write_change(before.state, now.state, f"{before.reply} {now.user}")
    reply = [(REPLY, now.reply, replies and not now.result)] if now.reply else []
    return [(USER, now.user, False), (CALL, change, True), *reply]


def _summary(exchanges: Sequence[Exchange], count: int) -> list[TaggedLine]:
    """What stands for the first `count` exchanges."""
    if not count:
        return []
    last = exchanges[count - 1]
    intent = next((each.state.intent for each in reversed(exchanges[:count]) if each.state.intent), None)
    state = write_change(State(last.state.task), replace(last.state, intent=intent, requested=()))
    return [(CALL, state, False), *([(REPLY, last.reply, False)] if last.reply else [])]
