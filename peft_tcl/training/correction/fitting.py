"""The steps of a correction.

Every token of a reply has a floor, the chance that the model should give it at least. That of a corrected token is
`GOAL`, and that of a rehearsed one is the chance that it had before. A token pulls only while it is below its floor,
so the steps do no more than they must.

A rehearsed token's pull goes by its log-odds. The requests that a task writes are easier than real ones, and when one
of them falls from 0.998 to 0.95, which cross-entropy would hardly notice, a real one beside it goes wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from peft import PeftModel

from ...routing.batching import by_length
from ...routing.scoring import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from ...routing.tasks import without_dropout
from ..arguments import ContinualTrainingArguments
from ..examples import Row, collate
from ..objective import BatchLosses

# Chosen on CLINC150's validation data.
LEARNING_RATE = 5e-4
STEPS, MAX_STEPS = 24, 72  # for up to `CORRECTIONS_A_STEP` corrections. It goes on while one is not learned.
CORRECTIONS_A_STEP, EARLIER_A_STEP, REHEARSED_A_STEP = 8, 8, 16
GOAL = 0.8
PULL, MAX_FALL = 0.25, 4.0  # for each unit of log-odds that a rehearsed token has lost, and the most that count
DOUBTFUL, LIKELY, SURE, CERTAIN = 0.3, 0.5, 0.6, 0.998


@dataclass(frozen=True)
class Replies:
    """Runs rows under the task in force, and gives the chances of their replies' tokens."""

    model: PeftModel
    args: ContinualTrainingArguments

    def losses(self, rows: Sequence[Row]) -> Iterator[dict[int, torch.Tensor]]:
        """By row, for one pass of the model at a time."""
        device = self.model.device
        for some in self._batches([row["length"] for row in rows]):
            batch = {key: each.to(device) for key, each in collate([rows[row] for row in some]).items()}
            with without_dropout(self.model), self.autocast():
                found = BatchLosses.of(self.model, batch, self.args.fused_loss, with_prompt=False)
            parts = found.losses[found.completion].split(found.completion.sum(1).tolist())
            yield dict(zip(some, parts, strict=True))

    def _batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """A CPU's time goes by the token, and a GPU's by the pass."""
        if self.model.device.type == "cpu" or not lengths:
            return by_length(lengths, CPU_BATCH_TOKENS, len(lengths))
        tokens = GPU_BATCH_TOKENS // 4 if torch.is_grad_enabled() else GPU_BATCH_TOKENS
        size, order = (
            max(self.args.train_batch_size, tokens // max(lengths)),
            sorted(range(len(lengths)), key=lengths.__getitem__),
        )
        return [order[first : first + size] for first in range(0, len(order), size)]

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=bool(self.args.bf16))

    @torch.no_grad()
    def chances(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        found = {row: losses for some in self.losses(rows) for row, losses in some.items()}
        return [(-found[row]).exp().cpu() for row in range(len(rows))]

    @torch.no_grad()
    def are_given(self, rows: Sequence[Row]) -> list[bool]:
        """Whether greedy decoding gives each row's replies."""
        return [
            bool(chances.min() > LIKELY) or (bool(chances.min() > 0.02) and self._is_greedy(row))
            for row, chances in zip(rows, self.chances(rows), strict=True)
        ]

    def _is_greedy(self, row: Row) -> bool:
        with without_dropout(self.model):
            logits = self.model(input_ids=torch.tensor([row["input_ids"]], device=self.model.device)).logits[0]
        places = reply_places(row)
        return logits[[place - 1 for place in places]].argmax(1).tolist() == [row["labels"][place] for place in places]


def reply_places(row: Row) -> list[int]:
    return [place for place in range(max(row["prompt_length"], 1), row["length"]) if row["labels"][place] >= 0]


def decisive_tokens(row: Row) -> torch.Tensor:
    """Of a row's reply tokens, those that make its answer: in a task with tools, not the wording of its text."""
    marks = row.get("decisive")
    return torch.tensor([marks[place] if marks else True for place in reply_places(row)])


def have_changed(rows: Sequence[Row], before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> list[bool]:
    """Of the answers that the model gave, whether it now doubts a token that it was sure of."""
    parts = (
        (old[decisive], new[decisive])
        for old, new, decisive in zip(before, after, map(decisive_tokens, rows), strict=True)
    )
    return [bool(((old > SURE) & ~(new > LIKELY)).any()) for old, new in parts if old.max() > SURE]


class _Pool:
    """Rows to correct, or with their `floors` to rehearse. Those that were last furthest below are drawn most often."""

    def __init__(self, rows: Sequence[Row], size: int, floors: Sequence[torch.Tensor] | None = None) -> None:
        self.rows, self.floors, self.size = rows, floors, min(size, len(rows))
        self.shortfall, self.least = torch.ones(len(rows)), torch.zeros(len(rows))

    def draw(self, generator: torch.Generator) -> list[int]:
        return torch.multinomial(self.shortfall + 0.05, self.size, generator=generator).tolist() if self.size else []

    def pull(self, row: int, losses: torch.Tensor, wording_weight: float) -> torch.Tensor:
        """A term whose gradient raises each token's log-odds in proportion to its gap."""
        chances = (-losses.detach()).exp().cpu().clamp(1e-6, CERTAIN)
        if self.floors is None:
            gaps = (GOAL - chances).clamp(min=0)
        else:
            floors = self.floors[row].clamp(1e-6, CERTAIN)
            weights = PULL * torch.where(decisive_tokens(self.rows[row]), 1.0, wording_weight) * (floors > DOUBTFUL)
            gaps = weights * (floors.logit() - chances.logit()).clamp(0, MAX_FALL)
        self.shortfall[row], self.least[row] = gaps.max().nan_to_num(), chances.min()
        return (losses * (gaps / (1 - chances)).to(losses.device)).sum()


def fit(
    replies: Replies, new: Sequence[Row], earlier: Sequence[Row], rehearsed: Sequence[Row], learning_rate: float
) -> int:
    """Train the open task, and return the number of steps. `earlier` are the corrections that it has had before."""
    is_chat = any(row.get("decisive") for row in (*new, *rehearsed))
    pools = [
        _Pool(new, CORRECTIONS_A_STEP),
        _Pool(earlier, EARLIER_A_STEP // (1 + is_chat)),
        _Pool(rehearsed, REHEARSED_A_STEP // (1 + is_chat), replies.chances(rehearsed)),
    ]
    weights = [weight for weight in replies.model.parameters() if weight.requires_grad]
    optimizer, generator = (
        torch.optim.Adam(weights, betas=(0.7, 0.99)),
        torch.Generator().manual_seed(replies.args.seed),
    )
    rounds, wording = max(len(new) / CORRECTIONS_A_STEP, 1) ** 0.5, 1 / max(replies.args.call_loss_weight, 1)
    steps = step = 0
    while step < steps or (step < MAX_STEPS * rounds and _is_wanting(pools[0], pools[1])):
        steps = max(steps, round(STEPS * rounds), step + 4 * (step == steps))
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 4, max(1 - step / steps, 0.3))
        drawn = [(pool, row) for pool in pools for row in pool.draw(generator)]
        for some in replies.losses([pool.rows[row] for pool, row in drawn]):
            pulls = [drawn[index][0].pull(drawn[index][1], losses, wording) for index, losses in some.items()]
            if not (total := torch.stack(pulls).sum()).isfinite():
                raise FloatingPointError("The correction diverged and was not stored. Lower the learning rate.")
            total.backward()
        torch.nn.utils.clip_grad_norm_(weights, 10.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
    return step


def _is_wanting(new: _Pool, earlier: _Pool) -> bool:
    """Whether a correction was in doubt when last seen. Of many earlier ones, not all need have been seen."""
    return bool((new.least <= SURE).any() or ((earlier.least > 0) & (earlier.least <= LIKELY)).any())
