"""The steps of a correction.

Every token of a reply has a floor, the chance that the model should give it at least. A step finds the change that
would bring the tokens in hand to their floors if the model were linear, with the least effect on the rehearsed replies.
The corrections are in hand from the start, and so are the answers nearest to them: to bring those back after a step
undoes only part of its harm. Any other example that should have stayed joins them once it has fallen.

All of it goes by log-odds. The requests that a task writes are easier than real ones, and when one of them falls from
0.998 to 0.95, which cross-entropy would hardly notice, a real one beside it goes wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...generation.confidence import MIN_CONFIDENCE
from ..examples import Row
from .anchors import SURE, Anchor
from .kfac import KFAC
from .replies import CERTAIN, LIKELY, Replies, Score, decisive_tokens, reply_places

GOAL, ENOUGH = 0.85, 0.7  # for a corrected token: what a step aims at, and where it may stay
NEAR_GOAL, NEAR_ENOUGH = 0.8, 0.6  # the same where near answers pull the other way, which takes more steps
MAX_RISE = 4.0  # of a token's log-odds in one step
LEAST_PACE = 1 / 16  # of a full step
MAX_FALL = 2.0  # of a rehearsed token's log-odds, before it is brought back
SLACK, REHEARSED_SLACK = 0.02, 0.3  # so that a correction wins against a written example like it
# Near answers. A token is held up to these log-odds, and asked to rise a little, so that the first step counts it too.
NEAR_ODDS, NEAR_RISE, NEAR_FALL, NEAR_SLACK = 4.0, 0.1, 1.5, 0.03
NEAR_STEPS = 3  # that may follow for their sake, once the corrections are learned
IN_HAND, MAX_STEPS = 32, 32  # the most examples that join at a time, and the most steps for as many corrections
MAX_AIMS = 160  # the scores that one step takes into account
DOUBTFUL, UNDOUBTED = 0.3, 0.98
LEAST_CONFIDENCE = 5 * MIN_CONFIDENCE  # of a corrected call
SETTLED = 0.9999  # the chance from which a token's gradient is too small to be worth a pass


class _Aim(NamedTuple):
    score: Score
    rise: float
    slack: float


@dataclass(frozen=True, eq=False)
class _Demand:
    """For each token of a row's replies, the log-odds that a step aims at, and the least that it may stay at.

    Where the reply `is_avoided`, they are the odds against a token, and one token that meets them is enough.
    """

    row: Row
    goals: torch.Tensor
    floors: torch.Tensor
    slack: float
    is_correction: bool = False
    is_near: bool = False
    is_avoided: bool = False

    @classmethod
    def to_learn(cls, row: Row, goal: float, floor: float) -> _Demand:
        ones = torch.ones(len(reply_places(row)))
        return cls(row, _odds(ones * goal), _odds(ones * floor), SLACK, is_correction=True)

    @classmethod
    def to_keep(cls, anchor: Anchor) -> _Demand:
        odds = _given_odds(anchor)
        floors = (odds - MAX_FALL).where(odds.sigmoid() <= SURE, (odds - MAX_FALL).clamp(min=0))
        return cls(anchor.row, (odds + floors) / 2, floors, REHEARSED_SLACK, is_avoided=anchor.is_avoided)

    @classmethod
    def to_hold(cls, anchor: Anchor) -> _Demand:
        odds = _given_odds(anchor).clamp(max=NEAR_ODDS)
        floors = torch.maximum(odds - NEAR_FALL, odds / 2 - NEAR_RISE)
        return cls(anchor.row, odds + NEAR_RISE, floors, NEAR_SLACK, is_near=True, is_avoided=anchor.is_avoided)

    def _gaps(self, wanted: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
        if not self.is_avoided:
            return wanted + self._for_confidence(chances) - _odds(chances)
        gaps = wanted - _odds(1 - chances)
        return gaps.masked_fill(torch.arange(len(gaps)) != chances.argmin(), -torch.inf)

    def _for_confidence(self, chances: torch.Tensor) -> torch.Tensor:
        """Further log-odds for a corrected call with so many doubtful tokens that it would be withheld."""
        if not (self.is_correction and self.row.get("decisive")):
            return torch.zeros(1)
        decisive = decisive_tokens(self.row)
        doubtful = (chances[decisive] < UNDOUBTED).sum().clamp(min=1)
        return decisive * (_odds(LEAST_CONFIDENCE ** (1 / doubtful)) - self.floors).clamp(min=0)

    def shortfall(self, chances: torch.Tensor) -> float:
        return float(self._gaps(self.floors, chances).clamp(min=0).sum())

    def aims(self, chances: torch.Tensor, by_token: bool) -> list[_Aim]:
        """For the tokens that are below their goals, or else for the nearest: each alone, or their mean."""
        gaps = self._gaps(self.goals, chances).clamp(-4 * MAX_RISE, MAX_RISE)
        weights = gaps.clamp(min=0) if gaps.max() > 0 else F.one_hot(gaps.argmax(), len(gaps)).float()
        parts = torch.eye(len(gaps))[weights > 0] if by_token else [weights / weights.sum()]
        sign = -1 if self.is_avoided else 1
        return [_Aim(Score(self.row, sign * part), float(part @ gaps), self.slack) for part in parts]


def _odds(chances: torch.Tensor) -> torch.Tensor:
    return chances.clamp(1e-30, CERTAIN).logit()


def _given_odds(anchor: Anchor) -> torch.Tensor:
    """Of the decisive tokens that the task gave, and minus infinity for the others. Or those against the reply."""
    chances = anchor.chances
    if anchor.is_avoided:
        return _odds(1 - chances.min()).expand(len(chances))
    return _odds(chances).masked_fill(~(decisive_tokens(anchor.row) & (chances > LIKELY)), -torch.inf)


def fit(
    replies: Replies, new: Sequence[Row], earlier: Sequence[Row], rehearsed: Sequence[Anchor], near: Sequence[Anchor]
) -> int:
    """Change the open task, and return the number of steps. `earlier` are the corrections that it has had before."""
    kfac = KFAC(replies.model, replies.frozen_blocks)
    steps = 0
    goal, enough = (NEAR_GOAL, NEAR_ENOUGH) if near else (GOAL, ENOUGH)
    corrections = [_Demand.to_learn(row, goal, enough) for row in new]
    corrections += [_Demand.to_learn(row, goal, LIKELY) for row in earlier]
    held = [_Demand.to_hold(each) for each in near if _given_odds(each).isfinite().any()]
    written = [_Demand.to_keep(each) for each in rehearsed if _given_odds(each).isfinite().any()]
    in_hand = corrections[: min(len(new), IN_HAND)]
    limit = MAX_STEPS * math.ceil(len(new) / IN_HAND)
    with kfac.watching():
        taught = [*earlier, *new]
        _protect(replies, kfac, [*rehearsed, *near, *map(Anchor, taught, replies.chances(taught))])
        for look in range(limit):
            steps += _settle(replies, kfac, [*in_hand, *held], limit - steps)
            others = [each for each in (*corrections, *(() if look else written)) if each not in in_hand]
            if steps == limit or not (fallen := _fallen(replies, others)):
                break
            in_hand = [*fallen, *in_hand][: 2 * IN_HAND]
    replies.weights_changed()
    return steps


def _protect(replies: Replies, kfac: KFAC, anchors: Sequence[Anchor]) -> None:
    """Show `kfac` what the task is fairly sure of in these replies."""
    args = replies.encoder.args
    scores = []
    generator = torch.Generator().manual_seed(args.seed)
    wording = 1 / max(args.call_loss_weight, 1) ** 0.5
    for row, chances, is_avoided in anchors:
        if is_avoided:
            weights = F.one_hot(chances.argmin(), len(chances)).float()
        else:
            weights = torch.where(decisive_tokens(row), 1.0, wording) * (chances / DOUBTFUL).clamp(0.1, 1)
        if replies.is_by_token:
            scores += [Score(row, part) for part in weights.diag()[(weights > 0) & (chances < SETTLED)]]
        else:  # With random signs, no token's effect hides behind another's.
            scores.append(Score(row, weights * (2 * torch.randint(2, weights.shape, generator=generator) - 1)))
    for _, terms in replies.scores(scores):
        kfac.protect(terms)


def _settle(replies: Replies, kfac: KFAC, demands: Sequence[_Demand], limit: int) -> int:
    """Take a step, and more until no correction is below its floor. Returns their number.

    Steps get shorter whenever one has made matters worse, since the model is then far from linear.
    """
    pace = 1.0
    last = math.inf
    spare = NEAR_STEPS

    def look() -> tuple[list[torch.Tensor], float, bool]:
        """The chances, what the corrections lack, and whether that is the end."""
        chances = replies.chances([each.row for each in demands])
        short = [(each, gap) for each, now in zip(demands, chances, strict=True) if (gap := each.shortfall(now))]
        missing = sum(gap for each, gap in short if each.is_correction)
        is_held = not spare or not any(each.is_near for each, _ in short)
        return chances, missing, not missing and is_held

    for step in range(limit):
        chances, missing, is_done = look()
        if step and is_done and replies.is_by_token:
            replies.weights_changed()
            chances, missing, is_done = look()
        if step and is_done:
            return step
        if step and not missing:
            spare -= 1
        pace = max(pace / 2, LEAST_PACE) if missing > last else min(1.25 * pace, 1.0)
        last = missing or math.inf
        aims = [aim for each, now in zip(demands, chances, strict=True) for aim in each.aims(now, replies.is_by_token)]
        aims.sort(key=lambda aim: (aim.slack > SLACK, -aim.rise))
        _step(replies, kfac, aims[:MAX_AIMS], pace)
    return limit


def _step(replies: Replies, kfac: KFAC, aims: Sequence[_Aim], pace: float) -> None:
    passes = []
    order = []
    for indexes, terms in replies.scores([aim.score for aim in aims]):
        passes.append(kfac.gradients(terms))
        order += [aims[index] for index in indexes]
    kfac.step(passes, pace * torch.tensor([aim.rise for aim in order]), torch.tensor([aim.slack for aim in order]))
    if not replies.is_by_token:  # Else the histories, which a step hardly moves, are run again only at the end.
        replies.weights_changed()


def _fallen(replies: Replies, demands: Sequence[_Demand]) -> list[_Demand]:
    """Those below their floors, corrections first and then the lowest."""
    chances = replies.chances([each.row for each in demands])
    gaps = {each: each.shortfall(now) for each, now in zip(demands, chances, strict=True)}
    fallen = [each for each, gap in gaps.items() if gap > 0]
    return sorted(fallen, key=lambda each: (not each.is_correction, -gaps[each]))[:IN_HAND]
