"""Text to tokens, such that what a user wrote can never be one of the format's markers."""

from __future__ import annotations

import copy
import re
import threading
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from .messages import Message

SPLIT = "\ufdd0"  # a noncharacter. No token reaches across it, and it has none itself.
_TOKENIZING = threading.Lock()  # `split_special_tokens` is a switch on the tokenizer, which threads share
_copies: WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, PreTrainedTokenizerBase]] = WeakKeyDictionary()

Span = tuple[int, int]  # the start and end of some characters, or of some tokens


@dataclass(frozen=True)
class EncodedPrompt:
    """Every token before the completion. `own` marks the prompt's own, as against those that the format adds.

    Of a conversation it also has the `messages`, the tokens of the user's `last_turn`, and whether it `is_cut`.
    If it lists tools, its `preamble` counts the tokens before the user first speaks, which other requests share.
    """

    ids: list[int]
    own: list[bool]
    messages: Sequence[Message] = field(default=(), compare=False)
    last_turn: Span | None = field(default=None, compare=False)
    is_cut: bool = field(default=False, compare=False)
    preamble: int = field(default=0, compare=False)

    @property
    def own_ids(self) -> list[int]:
        return [token for token, own in zip(self.ids, self.own, strict=True) if own]

    def shortened(self, limit: int) -> EncodedPrompt | None:
        """At most `limit` tokens, cut from the start of the prompt's own. None if none of those would be left."""
        excess = len(self.ids) - limit
        if excess <= 0:
            return self
        head = self.own.index(True) if any(self.own) else len(self.own)
        rest = slice(head + excess, None)
        if not any(self.own[rest]):
            return None
        ids = self.ids[:head] + self.ids[rest]
        own = self.own[:head] + self.own[rest]
        return EncodedPrompt(ids, own, self.messages, is_cut=True)


def _own_copy(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A fast tokenizer keeps each call's truncation and padding as switches, which its owner's other threads also set.

    The copy is made again when tokens are added, or the way in which text is split has changed.
    """
    if not tokenizer.is_fast:
        return tokenizer
    core = tokenizer.backend_tokenizer
    state = len(tokenizer), tokenizer.all_special_tokens, str(core.normalizer), str(core.pre_tokenizer)
    if tokenizer not in _copies or _copies[tokenizer][0] != state:
        _copies[tokenizer] = state, copy.deepcopy(tokenizer)
    return _copies[tokenizer][1]


def token_ids(tokenizer: PreTrainedTokenizerBase, texts: list[str], special: bool = False) -> list[list[int]]:
    """Each text's tokens, with none added. Without `special`, text that spells a special token stays text."""
    if not texts:
        return []
    options = {"add_special_tokens": False, "split_special_tokens": not special, "return_attention_mask": False}
    with _TOKENIZING:
        return _own_copy(tokenizer)(texts, verbose=False, **options)["input_ids"]


def guarded(text: str, markers: re.Pattern[str]) -> str:
    """Text in which each marker gets a token for every character, which the format's own markers never have."""
    return markers.sub(lambda marker: SPLIT.join(marker[0]), text)


def tokenised(
    tokenizer: PreTrainedTokenizerBase, text: str, spans: Sequence[Span] = ()
) -> tuple[list[int], list[Span]]:
    """The tokens of rendered text, special ones included, and for each span of characters the tokens that touch it."""
    cuts = {0, len(text), *(edge for found in re.finditer(SPLIT, text) for edge in found.span())}
    if not tokenizer.is_fast:  # it gives no offsets, so a span has to be a part of its own
        cuts.update(edge for span in spans for edge in span)
    parts = [(start, end) for start, end in pairwise(sorted(cuts)) if text[start] != SPLIT]
    if not parts:
        return [], [(0, 0) for _ in spans]
    options = {"add_special_tokens": False, "split_special_tokens": False, "return_offsets_mapping": tokenizer.is_fast}
    with _TOKENIZING:
        encoded = _own_copy(tokenizer)([text[start:end] for start, end in parts], verbose=False, **options)
    ids = []
    starts = []
    ends = []
    for index, (start, end) in enumerate(parts):
        own = encoded["input_ids"][index]
        offsets = encoded["offset_mapping"][index] if tokenizer.is_fast else [(0, end - start)] * len(own)
        ids += own
        starts += [start + min(first, last - 1) for first, last in offsets]  # a space's offsets may be trimmed away
        ends += [start + last for _, last in offsets]
    return ids, [(bisect_left(ends, start + 1), bisect_left(starts, end)) for start, end in spans]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens both begin with."""
    limit = min(len(first), len(second))
    return next((index for index in range(limit) if first[index] != second[index]), limit)
