"""Sketches: hashed counts of the tokens, and pairs of tokens, in each task's training prompts.

A sketch is a naive Bayes model of its task's prompts. What it has not seen it takes from the mean of all sketches,
and the less data it has, the more it takes: that is what keeps a small task from losing to large ones.
It counts only what several conversations share, so that it cannot confirm one customer's name or number.
The hashing is part of the saved format; the smoothing is not.

A token's key is the CRC-32, modulo 2**31 - 1, of its vocabulary entry in lower case and without its leading space mark.
A pair's is `previous * 1103515245 + current` under the same modulus. Tokens count in the first half of a task's row
and pairs in the second. Of a task's N tokens, let R be too rare to count and the rest fill K counters. For a count c,

    p = (max(c - 0.75, 0) + (0.75 K + R) q) / N        q = 0.7 mean_over_tasks(c / N) + 0.3 / counters

and the cost is `-log(p / q)`, with pairs at half weight.
"""

from __future__ import annotations

import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from transformers import PreTrainedTokenizerBase

from ..bank.manifest import ENDINGS, UNCOUNTED
from ..bank.migrations.tasks import lacks_endings, shed_task
from ..bank.tasks import Bank, cached_until_changed
from ..privacy.sharing import LEAST_FOR_COUNTS, whole_conversations

DISCOUNT = 0.75  # taken off every count, and shared out by the background
UNIFORM_SHARE = 0.3  # of the background, for what no task has seen
PAIR_WEIGHT = 0.5  # against 1 for single tokens
CELLS_AT_A_TIME = 1 << 21  # tasks times tokens
TASKS_AT_A_TIME = 32  # so that their rows are transposed within the cache
CONVERSATIONS_AT_A_TIME = 2000
MAX_ENDINGS = 1000
_PRIME = 2**31 - 1
_MULTIPLIER = 1_103_515_245


def counters(
    tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]], size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token of the prompts in turn: its counter and its pair's `(2, tokens)`, and its prompt `(tokens,)`."""
    keys, rows = _keys(tokenizer, prompts)
    return _counters_of(keys, size), rows


def _keys(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """As `counters`, before many keys fall into one counter. A pair's key is `_PRIME` or more, and a token's less."""
    ids, inverse = torch.tensor(list(chain.from_iterable(prompts)), dtype=torch.long).unique(return_inverse=True)
    current = token_keys(tokenizer, ids.tolist())[inverse]
    rows = torch.repeat_interleave(torch.tensor([len(prompt) for prompt in prompts], dtype=torch.long))
    previous = current.roll(1).masked_fill(rows.diff(prepend=rows.new_full((1,), -1)) != 0, 1)
    return torch.stack([current, _pair_keys(previous, current)]), rows


def _pair_keys(previous: torch.Tensor, current: torch.Tensor) -> torch.Tensor:
    return _PRIME + (previous * _MULTIPLIER + current) % _PRIME


def _counters_of(keys: torch.Tensor, size: int) -> torch.Tensor:
    return keys // _PRIME * (size // 2) + keys % _PRIME % (size // 2)


def token_keys(tokenizer: PreTrainedTokenizerBase, ids: Iterable[int]) -> torch.Tensor:
    # "Hotel", " hotel" and "hotel" count as one. Byte-level and SentencePiece vocabularies mark a space differently.
    pieces = [(piece or "").lstrip("Ġ▁ ").lower() for piece in tokenizer.convert_ids_to_tokens(list(ids))]
    return torch.tensor([zlib.crc32(piece.encode()) % _PRIME for piece in pieces], dtype=torch.long)


def pair_counters(previous: torch.Tensor, current: torch.Tensor, size: int) -> torch.Tensor:
    """From the keys of two tokens. The key before a prompt's first token is 1."""
    return _counters_of(_pair_keys(previous, current), size)


def add_to_sketch(
    bank: Bank, name: str, tokenizer: PreTrainedTokenizerBase, conversations: Iterable[Sequence[Sequence[int]]]
) -> None:
    """Count conversations, each given as the tokens of its turns, into a finished task's sketch."""
    size = bank.config.sketch_size
    row = bank.index_of(name)
    if size == 0:
        return
    shed_task(bank, name)
    counts = bank.shared.sketch[row].cpu()
    endings = endings_of(bank, name)
    is_whole = not lacks_endings(counts, bank.task_info(name))
    keys, (found, found_last, having) = _tally(tokenizer, list(conversations))
    index = _counters_of(keys, size)
    is_shared = (having >= LEAST_FOR_COUNTS) | (counts[index] > 0)
    bank.shared.put_row("sketch", row, counts.long().index_add(0, index[is_shared], found[is_shared]))
    endings.index_add_(0, index[is_shared], found_last[is_shared])
    kept = endings.argsort(descending=True, stable=True)[: min(MAX_ENDINGS, int(endings.count_nonzero()))]
    rare = [found[~is_shared & (keys // _PRIME == half)] for half in (0, 1)]  # tokens, and pairs
    uncounted = torch.tensor([[int(each.sum()) for each in rare], [len(each) for each in rare]])
    info = {UNCOUNTED: (uncounted + torch.tensor(_uncounted(bank, name))).tolist()}
    # This also makes a new manifest, by which `NgramSketches.of` knows of the change.
    bank.record(name, info | ({ENDINGS: [kept.tolist(), endings[kept].tolist()]} if is_whole and len(kept) else {}))


def _uncounted(bank: Bank, name: str) -> list[list[int]]:
    """What a task's sketch leaves out: how many tokens and pairs, and how many different ones of each."""
    return bank.manifest.task_info.get(name, {}).get(UNCOUNTED, [[0, 0], [0, 0]])


def _tally(
    tokenizer: PreTrainedTokenizerBase, conversations: Sequence[Sequence[Sequence[int]]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys that occur, and `(3, keys)`: how often each does, how often it ends a turn, and in how many different
    conversations."""
    whole = whole_conversations([array("i", chain.from_iterable(turns)).tobytes() for turns in conversations])
    is_different = torch.tensor(whole, dtype=torch.long) == torch.arange(len(whole))
    keys = torch.zeros(0, dtype=torch.long)
    tally = torch.zeros(3, 0, dtype=torch.long)
    for first in range(0, len(conversations), CONVERSATIONS_AT_A_TIME):
        part = slice(first, first + CONVERSATIONS_AT_A_TIME)
        events = list(_events(tokenizer, conversations[part], is_different[part]))
        keys, places = torch.cat([keys, *events]).unique(return_inverse=True)
        old_places, *new_places = places.split([tally.shape[1], *map(len, events)])
        new = torch.stack([torch.bincount(each, minlength=len(keys)) for each in new_places])
        tally = new.index_add(1, old_places, tally)
    return keys, tally


def _events(
    tokenizer: PreTrainedTokenizerBase, conversations: Sequence[Sequence[Sequence[int]]], is_different: torch.Tensor
) -> Iterator[torch.Tensor]:
    """For each of `_tally`'s rows, the keys that add 1 to it."""
    keys, turns = _keys(tokenizer, list(chain.from_iterable(conversations)))
    yield keys.flatten()
    yield keys[:, turns.diff(append=turns.new_full((1,), -1)) != 0].flatten()
    owners = torch.repeat_interleave(torch.tensor([len(each) for each in conversations]))[turns]
    yield (keys + 2 * _PRIME * owners)[:, is_different[owners]].unique() % (2 * _PRIME)


def endings_of(bank: Bank, name: str) -> torch.Tensor:
    """For each counter of a task's sketch, how many of its prompts ended with that token or pair."""
    endings = torch.zeros(bank.config.sketch_size, dtype=torch.long)
    if ENDINGS in (info := bank.manifest.task_info.get(name, {})):
        endings[info[ENDINGS][0]] = torch.tensor(info[ENDINGS][1])
    return endings


@dataclass(frozen=True)
class NgramSketches:
    """The sketches of a bank, ready to score. `tasks` are the positions of the tasks that have one."""

    tasks: torch.Tensor
    counts: torch.Tensor  # (counters, tasks), so that one token's counts lie together
    totals: torch.Tensor  # (tasks,) tokens counted
    unseen: torch.Tensor  # (2, 1, tasks) the probability left to the background, for tokens and for pairs
    background: torch.Tensor  # (counters,)
    uncounted: torch.Tensor  # (2, tasks) the share of the tokens, and of the pairs, that were too rare to count
    unseen_tokens: torch.Tensor  # (tasks,) the share of a new prompt's tokens that its task is not expected to have had

    @staticmethod
    @cached_until_changed
    def of(bank: Bank) -> NgramSketches | None:
        """None if no task has a sketch."""
        stored = bank.shared.sketch.cpu()
        size = stored.shape[1]
        half = stored.shape[1] // 2
        rare = [_uncounted(bank, task) for task in bank.manifest.tasks]
        rare_counts, rare_keys = torch.tensor(rare, dtype=torch.float32).view(-1, 2, 2).permute(1, 2, 0)
        tasks = (stored.any(dim=1) | (rare_counts[0] > 0)).nonzero().flatten()
        if not len(tasks):
            return None
        rare_counts = rare_counts[:, tasks]
        rare_keys = rare_keys[:, tasks]
        pooled = stored.new_zeros(size, dtype=torch.float32)
        counts, totals, distinct = (pooled.new_empty(*rows, len(tasks)) for rows in ([size], [], [2]))
        for first in range(0, len(tasks), TASKS_AT_A_TIME):
            part = slice(first, first + TASKS_AT_A_TIME)
            rows = stored[tasks[part]].float()
            counts[:, part], totals[part] = rows.T, rows[:, :half].sum(1) + rare_counts[0, part]
            distinct[:, part] = rows.view(-1, 2, half).count_nonzero(dim=2).T
            pooled += (rows / totals[part, None]).sum(0)
        unseen = (DISCOUNT * distinct + rare_counts)[:, None] / totals
        background = ((1 - UNIFORM_SHARE) * pooled / len(tasks)) + UNIFORM_SHARE / half
        unseen_tokens = DISCOUNT * (distinct[0] + rare_keys[0]) / totals
        return NgramSketches(tasks, counts, totals, unseen, background, rare_counts / totals, unseen_tokens)

    @property
    def blank_tasks(self) -> torch.Tensor:
        """The positions of those whose conversations shared no word, so that any prompt costs them nothing."""
        return self.tasks[self.uncounted[0] == 1]

    def own_costs(self) -> torch.Tensor:
        """`(tasks,)`: what a new prompt's token should cost its own task, found by leaving out each counted one."""
        index, task = self.counts.nonzero().T
        counts = self.counts[index, task]
        totals = self.totals[task]
        is_pair = index >= len(self.counts) // 2
        background = self.background[index] - (1 - UNIFORM_SHARE) / len(self.tasks) / totals
        would_go = (counts <= LEAST_FOR_COUNTS) & (self.uncounted[is_pair.long(), task] > 0)
        others = (counts - 1 - DISCOUNT).clamp(min=0).masked_fill(would_go, 0.0)
        odds = others / totals / background + self.unseen[is_pair.long(), 0, task]
        costs = -odds.log() * counts / totals * torch.where(is_pair, PAIR_WEIGHT, 1.0)
        single, pair = -self.unseen[:, 0].log() * self.uncounted
        return (single + PAIR_WEIGHT * pair).index_add_(0, task, costs)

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
