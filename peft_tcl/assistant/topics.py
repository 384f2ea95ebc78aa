"""What the sketch of a stateful task counts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from transformers import PreTrainedTokenizerBase

from ..bank.tasks import Bank
from ..chat.prompts import token_ids
from ..routing.sketch import add_to_sketch
from .state import Exchange

# How often a sketch counts each. An opening is how a user brings a task up, at the start or on changing topic.
OPENING_WEIGHT, TURN_WEIGHT, REPLY_WEIGHT = 8, 2, 1


def add_dialogues_to_sketch(
    bank: Bank, task: str, tokenizer: PreTrainedTokenizerBase, dialogues: Iterable[Sequence[Exchange]]
) -> None:
    add_to_sketch(bank, task, tokenizer, (_weighted_turns(tokenizer, exchanges) for exchanges in dialogues))


def _weighted_turns(tokenizer: PreTrainedTokenizerBase, exchanges: Sequence[Exchange]) -> list[list[int]]:
    weighted = [
        pair
        for index, exchange in enumerate(exchanges)
        for pair in ((exchange.user, TURN_WEIGHT if index else OPENING_WEIGHT), (exchange.reply, REPLY_WEIGHT))
        if pair[0]
    ]
    tokens = _words(tokenizer, [text for text, _ in weighted])
    return [ids for ids, (_, weight) in zip(tokens, weighted, strict=True) for _ in range(weight)]


def _words(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """With a space before it, a text's first word has the tokens that it would have anywhere else."""
    return token_ids(tokenizer, [f" {text}" for text in texts])
