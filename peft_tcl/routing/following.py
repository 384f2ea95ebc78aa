"""Follow a conversation's task from turn to turn: a Viterbi filter, in which a change of task has a price."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from .pins import NO_TASK

# Chosen on validation data with benchmarks/routing_scorers.py. These three are shares of the switch cost.
LIGHT_HOLD = 0.2  # to leave a task of single requests, or a mere guess
UNASKED = 0.85  # to leave a task that is not waiting for an answer
COMING_BACK = 0.75  # to go to a task that the conversation has been in
REPLY_WEIGHT = 0.4
# The rest are in nats.
CLAIM = 7.0  # the most that a short turn, or an ending, may cost a new task, beyond any cost of the turn before
SLACK, SLACK_AFTER_QUESTION = 5.0, 10.0  # how much worse than an opening a later turn may match
LEAST_LEAD = 4.0  # of a task that stays whatever the costs
PINNED_LEAD, NO_MATCH = 20.0, 1000.0  # of a task that a correction named, and the cost where it named none


@dataclass(frozen=True)
class Step:
    """What one of the user's turns says of every task.

    Attributes:
        opening, later: Its costs, as `Costs` has them.
        reply: Those of the assistant's words before it, if there were any.
        ending: What it says after its first sentence, which often only closes the old subject.
        is_short: It may be a name or a number, which says nothing of the task that asked for it.
        is_bare: It is a word or two.
        is_follow_up: It is an answer that fits any task.
        was_asked: The words before it were a question.
        callers: The tasks that have the tool which was called in answer to it.
        pinned: The task that a correction has given it to, or `NO_TASK`.
    """

    opening: torch.Tensor
    later: torch.Tensor
    reply: torch.Tensor | None = None
    ending: Step | None = None
    is_short: bool = False
    is_bare: bool = False
    is_follow_up: bool = False
    was_asked: bool = False
    callers: Sequence[int] = ()
    pinned: int | None = None


def follow(
    steps: Iterable[Step], has_later_turns: Sequence[bool], switch_cost: float, limit: float = torch.inf
) -> Iterator[torch.Tensor]:
    """Every task's cost after each step. The least is the turn's task, and says how well the turn matches at all.

    A turn whose least cost is above `limit` matches no task, and leaves the one in hand as it was.
    """
    behind: torch.Tensor | None = None
    visited, is_firm, fit = torch.zeros(len(has_later_turns), dtype=torch.bool), False, 0.0
    for step in steps:
        if behind is None:
            totals, match = step.opening, float(step.opening.min())
        else:
            is_answer = step.is_short and (step.is_bare or step.was_asked) and bool(visited[behind.argmin()])
            share = (1 if step.was_asked else UNASKED) if is_firm or is_answer else LIGHT_HOLD
            holds = switch_cost * share * torch.where(visited, COMING_BACK, 1.0)
            totals, match = _next(step, behind, visited, holds, fit)
        if step.pinned is not None:
            totals, match = as_pinned(totals, step.pinned, match, limit)
        if step.callers:
            totals, match = _led_by(totals, min(step.callers, key=totals.__getitem__)), min(match, limit, 0.0)
        yield totals - totals.min() + match
        if match <= limit:
            leader = int(totals.argmin())
            is_firm = has_later_turns[leader] and (match <= 0 or bool(visited[leader]))
            visited[leader] |= match <= 0
            behind, fit = totals - totals[leader], match


def _next(
    step: Step, behind: torch.Tensor, visited: torch.Tensor, holds: torch.Tensor, fit: float
) -> tuple[torch.Tensor, float]:
    """The totals after a turn that follows another, and how well it matches. `fit` is how well that one did."""
    in_hand = int(behind.argmin())
    if step.is_follow_up:
        return _led_by(behind, in_hand), fit
    if step.reply is not None:
        behind = behind + REPLY_WEIGHT * step.reply
        behind = behind - behind.min()
    entering, claim = _entering(step, visited), CLAIM + max(fit, 0.0)
    totals = (behind + step.later).minimum(holds + entering)
    if step.ending is not None and not step.ending.is_follow_up:
        own = _entering(step.ending, visited)
        by_ending = holds + own - step.ending.later[in_hand] + step.later[in_hand]
        totals, entering = totals.minimum(by_ending.where(own <= claim, torch.inf)), entering.minimum(own)
    if not step.is_short:
        best = min(float(step.later[in_hand]), float(entering.min()))
        return totals, best - (SLACK_AFTER_QUESTION if step.was_asked else SLACK)
    leader = int(totals.argmin())
    if leader == in_hand or entering[leader] > claim:
        led, opening = _led_by(totals, in_hand), float(step.opening[in_hand])
        if step.is_bare or step.was_asked:
            return led, min(fit, opening)
        return led, min(opening, float(step.later[in_hand])) - CLAIM
    return totals, float(entering[leader]) - CLAIM


def _entering(step: Step, visited: torch.Tensor) -> torch.Tensor:
    """A task is brought up as its conversations open, but may be taken up again in any way that they go on."""
    return step.opening if step.is_short else step.opening.minimum(step.later).where(visited, step.opening)


def as_pinned(totals: torch.Tensor, task: int, match: float, limit: float) -> tuple[torch.Tensor, float]:
    """The totals of a pinned turn, and how well it matches."""
    if task == NO_TASK:
        return totals, NO_MATCH
    return _led_by(totals, task, PINNED_LEAD), min(match, limit - LEAST_LEAD, -LEAST_LEAD)


def _led_by(totals: torch.Tensor, task: int, lead: float = LEAST_LEAD) -> torch.Tensor:
    led = (totals - totals[task]).clamp(min=lead)
    led[task] = 0.0
    return led
