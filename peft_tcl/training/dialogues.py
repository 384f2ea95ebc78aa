"""Annotated dialogues as a task's examples."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..bank.tasks import Bank
from ..chat.notes import Notes
from ..chat.tokens import token_ids
from ..formats.state_tracking.state import Exchange
from ..formats.state_tracking.transcript import Transcript
from ..kernels.losses import IGNORE
from ..routing.ngrams import add_to_sketch

# How often a sketch counts each. An opening is how a user brings a task up, at the start or on changing topic.
OPENING_WEIGHT = 8
TURN_WEIGHT = 2
REPLY_WEIGHT = 1


def token_dataset(
    transcript: Transcript, dialogues: Sequence[Sequence[Exchange]], replies: bool, notes: Notes, what: str
) -> Dataset:
    """Sequences that are all completion, since a stateful task does not learn the user's words."""
    sequences = [each for exchanges in dialogues for each in transcript.training_sequences(exchanges, replies)]
    rows = [
        {"input_ids": each.ids, "labels": each.labels, "completion_mask": [1] * len(each)}
        for each in sequences
        if any(label != IGNORE for label in each.labels)
    ]
    long = sum(each.shortened for each in sequences)
    if long:
        notes.add(f"{what}: {long} lines are over {transcript.line_tokens} tokens, and lost their start", "")
    return Dataset.from_list(rows)


def add_dialogues_to_sketch(
    bank: Bank, task: str, tokenizer: PreTrainedTokenizerBase, dialogues: Iterable[Sequence[Exchange]]
) -> None:
    add_to_sketch(bank, task, tokenizer, (_weighted_turns(tokenizer, exchanges) for exchanges in dialogues))


def _weighted_turns(tokenizer: PreTrainedTokenizerBase, exchanges: Sequence[Exchange]) -> list[list[int]]:
    weighted = []
    for index, exchange in enumerate(exchanges):
        weighted += [(exchange.user, TURN_WEIGHT if index else OPENING_WEIGHT), (exchange.reply, REPLY_WEIGHT)]
    weighted = [(text, weight) for text, weight in weighted if text]
    # With a space before it, a text's first word has the tokens that it would have anywhere else.
    tokens = token_ids(tokenizer, [f" {text}" for text, _ in weighted])
    return [ids for ids, (_, weight) in zip(tokens, weighted, strict=True) for _ in range(weight)]
