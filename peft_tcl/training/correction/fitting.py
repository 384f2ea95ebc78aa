"""The steps of a correction.

Every token of a reply has a floor, the chance that the model should give it at least. A step finds the change that
would bring the tokens in hand to their floors if the model were linear, with the least effect on the rehearsed replies.
The corrections are in hand from the start, and so are their variations: to bring those back after a step undoes only
part of its harm. Any other example that should have stayed joins them once it has fallen.

All of it goes by log-odds. The requests that a task writes are easier than real ones, and when one of them falls from
0.998 to 0.95, which cross-entropy would hardly notice, a real one beside it goes wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from peft import PeftModel

from ...routing.batching import by_length
from ...routing.scoring import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from ...routing.tasks import without_dropout
from ..arguments import ContinualTrainingArguments
from ..batches import fitting_size
from ..examples import Row, collate
from ..objective import BatchLosses
from .steering import Steering

GOAL, ENOUGH = 0.85, 0.7  # for a corrected token: what a step aims at, and where it may stay
VARIED_GOAL, VARIED_ENOUGH = 0.75, 0.6  # the same where variations pull the other way, which takes more steps
MAX_RISE = 4.0  # of a token's log-odds in one step
LEAST_PACE = 1 / 16  # of a full step
MAX_FALL = 2.0  # of a rehearsed token's log-odds, before it is brought back
SLACK, REHEARSED_SLACK = 0.02, 0.3  # so that a correction wins against a written example like it
# Variations. A token is held up to these log-odds, and asked to rise a little, so that the first step counts it too.
VARIED_ODDS, VARIED_RISE, VARIED_SLACK, VARIED_IN_HAND = 3.0, 0.1, 0.03, 16  # Chosen on SGD's validation data.
IN_HAND, MAX_STEPS = 32, 32  # the most examples that join at a time, and the most steps for as many corrections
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
        size = max(fitting_size(self.args, self.args.train_batch_size, max(lengths)), tokens // max(lengths))
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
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


@dataclass(frozen=True, eq=False)
class _Demand:
    """For each token of a row's replies, the log-odds that a step aims at, and the least that it may stay at."""

    row: Row
    goals: torch.Tensor
    floors: torch.Tensor
    slack: float
    is_correction: bool = False

    @classmethod
    def to_learn(cls, row: Row, goal: float, floor: float) -> _Demand:
        ones = torch.ones(len(reply_places(row)))
        return cls(row, _odds(ones * goal), _odds(ones * floor), SLACK, is_correction=True)

    @classmethod
    def to_keep(cls, row: Row, chances: torch.Tensor) -> _Demand:
        odds = _given_odds(row, chances)
        floors = (odds - MAX_FALL).where(chances <= SURE, (odds - MAX_FALL).clamp(min=0))
        return cls(row, (odds + floors) / 2, floors, REHEARSED_SLACK)

    @classmethod
    def to_hold(cls, row: Row, chances: torch.Tensor) -> _Demand:
        """For a variation. Its reply is a guess, so only the tokens that the task agrees with count."""
        odds = _given_odds(row, chances).clamp(max=VARIED_ODDS)
        return cls(row, odds + VARIED_RISE, odds, VARIED_SLACK)

    def shortfall(self, chances: torch.Tensor) -> float:
        return float((self.floors - _odds(chances)).clamp(min=0).sum())

    def score(self, losses: torch.Tensor) -> tuple[torch.Tensor, float]:
        """The mean log-odds of the tokens that are below their goals, or else of the nearest, and the rise it needs."""
        chances = _chances(losses)
        gaps = (self.goals - _odds(chances)).clamp(-4 * MAX_RISE, MAX_RISE)
        weights = gaps.clamp(min=0) if gaps.max() > 0 else (gaps == gaps.max()).float()
        weights = weights / weights.sum()
        return _odds_along(losses, weights), float(weights @ gaps)


def _chances(losses: torch.Tensor) -> torch.Tensor:
    return (-losses.detach()).exp().cpu()


def _odds(chances: torch.Tensor) -> torch.Tensor:
    return chances.clamp(1e-30, CERTAIN).logit()


def _given_odds(row: Row, chances: torch.Tensor) -> torch.Tensor:
    """Of the decisive tokens that the task gives, and minus infinity for the others."""
    return _odds(chances).masked_fill(~(decisive_tokens(row) & (chances > LIKELY)), -torch.inf)


def _odds_along(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """A term with the gradient of the tokens' weighted log-odds, but for those that are all but certain."""
    return -(losses * (weights / (1 - _chances(losses).clamp(max=CERTAIN))).to(losses.device)).sum()


def fit(
    replies: Replies, new: Sequence[Row], earlier: Sequence[Row], rehearsed: Sequence[Row], varied: Sequence[Row]
) -> int:
    """Change the open task, and return the number of steps. `earlier` are the corrections that it has had before."""
    steering, steps = Steering(replies.model), 0
    goal, enough = (VARIED_GOAL, VARIED_ENOUGH) if varied else (GOAL, ENOUGH)
    corrections = [_Demand.to_learn(row, goal, enough) for row in new]
    corrections += [_Demand.to_learn(row, goal, LIKELY) for row in earlier]
    in_hand, limit = corrections[: min(len(new), IN_HAND)], MAX_STEPS * math.ceil(len(new) / IN_HAND)
    with steering.watching():
        chances = _protect(replies, steering, [*rehearsed, *varied, *earlier, *new])
        written = [_Demand.to_keep(row, each) for row, each in zip(rehearsed, chances, strict=False)]
        in_hand += map(_Demand.to_hold, varied[:VARIED_IN_HAND], chances[len(rehearsed) :])
        for look in range(limit):
            steps += _settle(replies, steering, in_hand, limit - steps)
            others = [each for each in (*corrections, *(() if look else written)) if each not in in_hand]
            if steps == limit or not (fallen := _fallen(replies, others)):
                break
            in_hand = [*fallen, *in_hand][: 2 * IN_HAND]
    return steps


def _protect(replies: Replies, steering: Steering, rows: Sequence[Row]) -> list[torch.Tensor]:
    """Show `steering` what the task is fairly sure of in these rows, and return their tokens' chances."""
    found, generator = {}, torch.Generator().manual_seed(replies.args.seed)
    wording = 1 / max(replies.args.call_loss_weight, 1) ** 0.5
    for some in replies.losses(rows):
        scores = []
        for row, losses in some.items():
            found[row] = _chances(losses)
            # With random signs, no token's effect hides behind another's.
            signs = 2 * torch.randint(2, found[row].shape, generator=generator) - 1
            weights = torch.where(decisive_tokens(rows[row]), 1.0, wording) * (found[row] / DOUBTFUL).clamp(0.1, 1)
            scores.append(_odds_along(losses, signs * weights))
        steering.protect(torch.stack(scores))
    return [found[row] for row in range(len(rows))]


def _settle(replies: Replies, steering: Steering, demands: Sequence[_Demand], limit: int) -> int:
    """Take a step, and more until no correction is below its floor. Returns their number.

    Steps get shorter whenever one has made matters worse, since the model is then far from linear.
    """
    pace, last = 1.0, math.inf
    for step in range(limit):
        rises: list[float] = []
        passes, slack, missing = [], [], 0.0
        for some in replies.losses([each.row for each in demands]):
            pairs = [(demands[row], losses) for row, losses in some.items()]
            scores, needed = zip(*(demand.score(losses) for demand, losses in pairs), strict=True)
            passes.append(steering.gradients(torch.stack(scores)))
            rises += needed
            slack += [demand.slack for demand, _ in pairs]
            missing += sum(demand.shortfall(_chances(losses)) for demand, losses in pairs if demand.is_correction)
        if step and missing == 0:
            return step
        pace, last = max(pace / 2, LEAST_PACE) if missing > last else min(1.25 * pace, 1.0), missing or math.inf
        steering.step(passes, pace * torch.tensor(rises), torch.tensor(slack))
    return limit


def _fallen(replies: Replies, demands: Sequence[_Demand]) -> list[_Demand]:
    """Those below their floors, corrections first and then the lowest."""
    chances = replies.chances([each.row for each in demands])
    found = [(each.shortfall(now), each) for each, now in zip(demands, chances, strict=True)]
    return [each for gap, each in sorted(found, key=lambda pair: (not pair[1].is_correction, -pair[0])) if gap > 0][
        :IN_HAND
    ]
