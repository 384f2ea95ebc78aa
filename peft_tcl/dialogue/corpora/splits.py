"""Dividing dialogues into training, validation and test sets."""

import logging
from collections.abc import Iterable, Sequence
from typing import TypeVar

from ...formats.state_tracking.dialogues import Dialogue
from ...utils.seeds import seeded_permutation
from ..names import SPLITS

logger = logging.getLogger(__name__)

T = TypeVar("T")
Splits = dict[str, list[Dialogue]]


def shuffled(items: Sequence[T], seed: str) -> list[T]:
    return [items[index] for index in seeded_permutation(len(items), seed)]


def cut_by_position(groups: Iterable[Sequence[Dialogue]], train_end: float, validation_end: float) -> Splits:
    """Cut each group at these two shares of its length, rounded down, and pool the parts."""
    splits: Splits = {split: [] for split in SPLITS}
    for group in groups:
        first = int(len(group) * train_end)
        second = int(len(group) * validation_end)
        for split, part in zip(SPLITS, (group[:first], group[first:second], group[second:]), strict=True):
            splits[split].extend(part)
    return splits


def drop_unseen_intents(splits: Splits) -> Splits:
    """Drop each validation and test dialogue that uses an intent absent from all the training data.

    A task with no training dialogues, as in a partial corpus, would lose everything, so it is left as it is.
    """
    seen = set().union(*map(_intents, splits["train"]))
    trained = {dialogue.task for dialogue in splits["train"]}
    kept = {}
    for split, dialogues in splits.items():
        kept[split] = [one for one in dialogues if one.task not in trained or _intents(one) <= seen]
        dropped = len(dialogues) - len(kept[split])
        if dropped:
            logger.info("Dropped %d of %d %s dialogues: their intent is never trained.", dropped, len(dialogues), split)
    return kept


def _intents(dialogue: Dialogue) -> set[str]:
    return {call.name for turn in dialogue.turns if turn.speaker == "USER" for call in turn.calls}
