"""Sketches: hashed counts of the tokens, and pairs of tokens, in each task's training prompts.

A sketch is a naive Bayes model of its task's prompts. What it has not seen it takes from the mean of all sketches,
and the less data it has, the more it takes: that is what keeps a small task from losing to large ones.
The hashing is part of the saved format; the smoothing is not. docs/routing.md gives the formulas.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedTokenizerBase

from ..bank.manifest import ENDINGS, Manifest
from ..bank.tasks import Bank

DISCOUNT = 0.75  # taken off every count, and shared out by the background
UNIFORM_SHARE = 0.3  # of the background, for what no task has seen
PAIR_WEIGHT = 0.5  # against 1 for single tokens
CELLS_AT_A_TIME = 1 << 21  # tasks times tokens
TASKS_AT_A_TIME = 32  # so that their rows are transposed within the cache
MAX_ENDINGS = 1000
_PRIME = 2**31 - 1
_MULTIPLIER = 1_103_515_245


def counters(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]], size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token of the prompts in turn: its counter and its pair's `(2, tokens)`, and its prompt `(tokens,)`."""
    ids, inverse = torch.tensor(list(chain.from_iterable(prompts)), dtype=torch.long).unique(return_inverse=True)
    current = token_keys(tokenizer, ids.tolist())[inverse]
    rows = torch.repeat_interleave(torch.tensor([len(prompt) for prompt in prompts]))
    previous = current.roll(1).masked_fill(rows.diff(prepend=rows.new_full((1,), -1)) != 0, 1)
    return torch.stack([current % (size // 2), pair_counters(previous, current, size)]), rows


def token_keys(tokenizer: PreTrainedTokenizerBase, ids: Iterable[int]) -> torch.Tensor:
    # "Hotel", " hotel" and "hotel" count as one. Byte-level and SentencePiece vocabularies mark a space differently.
    pieces = [(piece or "").lstrip("Ġ▁ ").lower() for piece in tokenizer.convert_ids_to_tokens(list(ids))]
    return torch.tensor([zlib.crc32(piece.encode()) % _PRIME for piece in pieces], dtype=torch.long)


def pair_counters(previous: torch.Tensor, current: torch.Tensor, size: int) -> torch.Tensor:
    """From the keys of two tokens. The key before a prompt's first token is 1."""
    return size // 2 + (previous * _MULTIPLIER + current) % _PRIME % (size // 2)


def add_to_sketch(
    bank: Bank, name: str, tokenizer: PreTrainedTokenizerBase, batches: Iterable[Sequence[Sequence[int]]]
) -> None:
    """Count prompts, given as their own tokens, into a finished task's sketch."""
    size, row = bank.config.sketch_size, bank.index_of(name)
    if size == 0:
        return
    counts, endings = bank.shared.sketch[row].cpu(), endings_of(bank, name)
    is_whole = bool(endings.any()) or not counts.any()  # an earlier release counted no endings
    for prompts in batches:
        index, rows = counters(tokenizer, prompts, size)
        counts = counts + torch.bincount(index.flatten(), minlength=size)
        endings += torch.bincount(index[:, rows.diff(append=rows.new_full((1,), -1)) != 0].flatten(), minlength=size)
    bank.shared.put_row("sketch", row, counts)
    kept = endings.argsort(descending=True, stable=True)[: min(MAX_ENDINGS, int(endings.count_nonzero()))]
    # This also makes a new manifest, by which `Sketches.of` knows of the change.
    bank.record(name, {ENDINGS: [kept.tolist(), endings[kept].tolist()]} if is_whole and len(kept) else {})


def endings_of(bank: Bank, name: str) -> torch.Tensor:
    """For each counter of a task's sketch, how many of its prompts ended with that token or pair."""
    endings = torch.zeros(bank.config.sketch_size, dtype=torch.long)
    if ENDINGS in (info := bank.manifest.task_info.get(name, {})):
        endings[info[ENDINGS][0]] = torch.tensor(info[ENDINGS][1])
    return endings


@dataclass(frozen=True)
class Sketches:
    """The sketches of a bank, ready to score. `tasks` are the positions of the tasks that have one."""

    manifest: Manifest
    tasks: torch.Tensor
    counts: torch.Tensor  # (counters, tasks), so that one token's counts lie together
    totals: torch.Tensor  # (tasks,) tokens counted
    unseen: torch.Tensor  # (2, 1, tasks) the probability left to the background, for tokens and for pairs
    background: torch.Tensor  # (counters,)

    @classmethod
    def of(cls, bank: Bank) -> Sketches | None:
        """None if no task has a sketch."""
        cached = _cache.get(bank)
        if cached is None or cached.manifest is not bank.manifest:
            stored = bank.shared.sketch.cpu()
            tasks = stored.any(dim=1).nonzero().flatten()
            if not len(tasks):
                return None
            size, half = stored.shape[1], stored.shape[1] // 2
            pooled = stored.new_zeros(size, dtype=torch.float32)
            counts, (totals, *distinct) = pooled.new_empty(size, len(tasks)), pooled.new_empty(3, len(tasks))
            for first in range(0, len(tasks), TASKS_AT_A_TIME):
                part = slice(first, first + TASKS_AT_A_TIME)
                rows = stored[tasks[part]].float()
                counts[:, part], totals[part] = rows.T, rows[:, :half].sum(1)
                distinct[0][part], distinct[1][part] = rows.view(-1, 2, half).count_nonzero(dim=2).T
                pooled += (rows / totals[part, None]).sum(0)
            unseen = DISCOUNT * torch.stack(distinct)[:, None] / totals
            background = (1 - UNIFORM_SHARE) * pooled / len(tasks) + UNIFORM_SHARE / half
            cached = _cache[bank] = cls(bank.manifest, tasks, counts, totals, unseen, background)
        return cached

    @property
    def unseen_tokens(self) -> torch.Tensor:
        """`(tasks,)`: the share of a new prompt's tokens that its own task is expected not to have seen."""
        return self.unseen[0, 0]

    def own_costs(self) -> torch.Tensor:
        """`(tasks,)`: what a new prompt's token should cost its own task, found by leaving out each counted one."""
        index, task = self.counts.nonzero().T
        counts, totals, is_pair = self.counts[index, task], self.totals[task], index >= len(self.counts) // 2
        background = self.background[index] - (1 - UNIFORM_SHARE) / len(self.tasks) / totals
        odds = (counts - 1 - DISCOUNT).clamp(min=0) / totals / background + self.unseen[is_pair.long(), 0, task]
        costs = -odds.log() * counts / totals * torch.where(is_pair, PAIR_WEIGHT, 1.0)
        return torch.zeros(len(self.tasks)).index_add_(0, task, costs)

    def costs(self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """`(prompts, tasks)`: nats that a task's sketch spends on the whole prompt, less what the background does."""
        index, rows = counters(tokenizer, prompts, len(self.counts))
        costs = torch.zeros(len(prompts), len(self.tasks), dtype=torch.float32)
        step = max(1, CELLS_AT_A_TIME // len(self.tasks))
        for part, part_rows in zip(index.split(step, dim=1), rows.split(step), strict=True):
            seen = (self.counts[part] - DISCOUNT).clamp_(min=0) / self.totals
            single, pair = (seen / self.background[part, None] + self.unseen).log_()
            costs.index_add_(0, part_rows, single + PAIR_WEIGHT * pair, alpha=-1)
        return costs


_cache: WeakKeyDictionary[Bank, Sketches] = WeakKeyDictionary()
