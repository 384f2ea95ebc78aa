"""From its second epoch on, a stateful task reads its dialogues with substituted values."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from datasets import Dataset

from ..formats.state_tracking.state import Exchange
from ..formats.state_tracking.substitution import Substitution
from ..formats.state_tracking.transcript import Tokens, Transcript
from ..utils.grouping import grouped
from .examples import as_dataset

# A reply may state a fact about the old value, so a variant does not teach its replies. A task that learns replies
# therefore keeps this share of its dialogues as they are, in each epoch.
KEPT_FOR_REPLIES = 0.5

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Variants:
    """Other tellings of one task's dialogues."""

    transcript: Transcript
    dialogues: Sequence[Sequence[Exchange]]
    replies: bool

    @cached_property
    def _substitution(self) -> Substitution:
        return Substitution(self.dialogues)

    def are_among(self, examples: set[Ids]) -> bool:
        """Whether all of its dialogues are, so that its variants bring no value that the examples lack."""
        sequences = (each for exchanges in self.dialogues for each in self._sequences(exchanges))
        return all(tuple(each.ids) in examples for each in sequences if not each.shortened)

    def drawn(self, generator: random.Random) -> Iterator[tuple[Ids, Tokens]]:
        """The tokens of a sequence, and the one to read in its place."""
        for exchanges in self.dialogues:
            if self.replies and generator.random() < KEPT_FOR_REPLIES:
                continue
            retold = self._substitution.applied_to(exchanges, generator)
            if retold is exchanges:
                continue
            old = self._sequences(exchanges)
            new = self._sequences(retold)
            if len(old) == len(new) and not any(each.shortened for each in new):
                yield from zip((tuple(each.ids) for each in old), new, strict=True)

    def _sequences(self, exchanges: Sequence[Exchange]) -> list[Tokens]:
        return list(self.transcript.training_sequences(exchanges, replies=False))


def with_variants(examples: Dataset, tasks: Iterable[Variants], seed: int) -> Dataset:
    """As many examples, in the same order. Those that a strategy has added from elsewhere stay as they are."""
    rows = examples.to_list()
    present = {tuple(row["input_ids"]) for row in rows}
    generator = random.Random(seed)
    new = grouped(pair for task in tasks if task.are_among(present) for pair in task.drawn(generator))
    if not new:
        return examples
    for row in rows:
        unused = new.get(tuple(row["input_ids"]))
        if unused:
            sequence = unused.pop()
            row.update(input_ids=sequence.ids, labels=sequence.labels, length=len(sequence))
    return as_dataset(rows)
