"""Follow a conversation's task from turn to turn: a Viterbi filter, in which a change of task has a cost.

All costs are in nats, and lower is better. Each API routes through this one filter.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .overrides import NO_TASK

# All were chosen on validation data, with `benchmarks/routing_quality.py conversations`.
SWITCH_COST = 16.0
# Shares of the switch cost.
LIGHT_HOLD = 0.2  # to leave a task of single requests, or a mere guess
UNASKED = 0.85  # to leave a task that is not waiting for an answer
COMING_BACK = 0.75  # to go to a task that the conversation has been in

REPLY_WEIGHT = 0.4
CLAIM = 7.0  # the most that a short turn, or an ending, may cost a new task, beyond any cost of the turn before
SLACK = 5.0  # how much worse than an opening a later turn may match
SLACK_AFTER_QUESTION = 10.0
LEAST_LEAD = 4.0  # of a task that stays whatever the costs
OVERRIDE_LEAD = 20.0  # of a task that a correction named
NO_MATCH = 1000.0  # the cost of a turn that a correction gave to no task


@dataclass(frozen=True)
class Observation:
    """What one of the user's turns says of every task.

    Attributes:
        opening: Its costs as a request that brings a task up.
        later: Its costs as a later turn of a task's conversation.
        scale: The nats that make one unit of its scores.
        reply: The costs of the assistant's words before it, if there were any.
        ending: What it says after its first sentence, which often only closes the old subject.
        is_short: It may be a name or a number, which says nothing of the task that asked for it.
        is_bare: It is a word or two.
        is_follow_up: It is an answer that fits any task.
        was_asked: The words before it were a question.
        callers: The tasks that have the tool which was called in answer to it.
        override: The task that a correction has given it to, or `NO_TASK`.
    """

    opening: torch.Tensor
    later: torch.Tensor
    scale: float
    reply: torch.Tensor | None = None
    ending: Observation | None = None
    is_short: bool = False
    is_bare: bool = False
    is_follow_up: bool = False
    was_asked: bool = False
    callers: Sequence[int] = ()
    override: int | None = None

    @property
    def is_answer(self) -> bool:
        return self.is_short and (self.is_bare or self.was_asked)


class ViterbiFilter:
    """The state of one conversation.

    Args:
        has_later_turns: For each task, whether it learned conversations and not only single requests.
        switch_cost: What it costs to leave the current task.
        threshold: A turn whose best score is above this matches no task, and leaves the current one as it was.
    """

    def __init__(self, has_later_turns: Sequence[bool], switch_cost: float, threshold: float | None) -> None:
        self._has_later_turns = has_later_turns
        self._switch_cost = switch_cost
        self._threshold = torch.inf if threshold is None else threshold
        self._lags: torch.Tensor | None = None  # how far each task is behind the current one
        self._visited = torch.zeros(len(has_later_turns), dtype=torch.bool)
        self._is_firm = False  # whether the current task is more than a guess, and holds conversations
        self._last_score = 0.0

    def step(self, turn: Observation) -> torch.Tensor:
        """Every task's score after this turn. The least is the turn's task, and says how well it matches at all."""
        limit = self._threshold * turn.scale
        if self._lags is None:
            totals = turn.opening
            match = float(totals.min())
        else:
            totals, match = self._transition(turn, self._lags)
        if turn.override is not None:
            totals, match = overridden_costs(totals, turn.override, match, limit)
        if turn.callers:
            caller = min(turn.callers, key=totals.__getitem__)
            totals = _led_by(totals, caller)
            match = min(match, limit, 0.0)

        lags = totals - totals.min()
        if match <= limit:
            task = int(totals.argmin())
            self._visited[task] |= match <= 0
            self._is_firm = self._has_later_turns[task] and bool(self._visited[task])
            self._lags = lags
            self._last_score = match / turn.scale
        return (lags + match) / turn.scale

    def _switch_costs(self, turn: Observation, current: int) -> torch.Tensor:
        """For each task, the cost of leaving the current one for it."""
        if self._is_firm or (turn.is_answer and self._visited[current]):
            share = 1.0 if turn.was_asked else UNASKED
        else:
            share = LIGHT_HOLD
        return self._switch_cost * share * torch.where(self._visited, COMING_BACK, 1.0)

    def _entry_costs(self, turn: Observation) -> torch.Tensor:
        """A task is brought up as its conversations open, but may be taken up again in any way that they go on."""
        if turn.is_short:
            return turn.opening
        return torch.where(self._visited, turn.opening.minimum(turn.later), turn.opening)

    def _transition(self, turn: Observation, lags: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Each task's total after a turn that follows another, and how well the turn matches."""
        current = int(lags.argmin())
        last_match = self._last_score * turn.scale
        if turn.is_follow_up:
            return _led_by(lags, current), last_match
        if turn.reply is not None:
            lags = lags + REPLY_WEIGHT * turn.reply
            lags = lags - lags.min()

        switch_costs = self._switch_costs(turn, current)
        entry_costs = self._entry_costs(turn)
        totals = torch.minimum(lags + turn.later, switch_costs + entry_costs)
        highest_entry = CLAIM + max(last_match, 0.0)
        if turn.ending is not None and not turn.ending.is_follow_up:
            ending_costs = self._entry_costs(turn.ending)
            by_ending = switch_costs + ending_costs - turn.ending.later[current] + turn.later[current]
            totals = totals.minimum(by_ending.where(ending_costs <= highest_entry, torch.inf))
            entry_costs = entry_costs.minimum(ending_costs)

        if not turn.is_short:
            slack = SLACK_AFTER_QUESTION if turn.was_asked else SLACK
            return totals, min(float(turn.later[current]), float(entry_costs.min())) - slack
        leader = int(totals.argmin())
        if leader != current and entry_costs[leader] <= highest_entry:
            return totals, float(entry_costs[leader]) - CLAIM
        opening = float(turn.opening[current])
        if turn.is_answer:
            return _led_by(totals, current), min(last_match, opening)
        return _led_by(totals, current), min(opening, float(turn.later[current])) - CLAIM


def overridden_costs(totals: torch.Tensor, task: int, match: float, limit: float) -> tuple[torch.Tensor, float]:
    """The totals of a turn that a correction has given to `task`, and how well it matches."""
    if task == NO_TASK:
        return totals, NO_MATCH
    return _led_by(totals, task, OVERRIDE_LEAD), min(match, limit - LEAST_LEAD, -LEAST_LEAD)


def _led_by(totals: torch.Tensor, task: int, lead: float = LEAST_LEAD) -> torch.Tensor:
    lags = (totals - totals[task]).clamp(min=lead)
    lags[task] = 0.0
    return lags
