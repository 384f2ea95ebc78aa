"""Score every task for some prompts. The scorers give each turn its costs, and the model's loss settles close calls."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from transformers import PreTrainedTokenizerBase

from ..chat.prompts import EncodedPrompt, Prompt, PromptFormat
from ..chat.tokens import token_ids
from ..chat.tools import Toolset
from .overrides import Overrides
from .score_fusion import NATS_A_SCORE, ScoreFusion, WordScores
from .shortlist import MARGIN, MAX_CANDIDATES, MODEL_WEIGHT, combine, shortlist
from .tasks import Tasks
from .turns import UserTurn, is_bare, is_short, turns_in, user_turns
from .viterbi import SWITCH_COST, Observation, ViterbiFilter, overridden_costs

Scorers = ScoreFusion | WordScores


class Judge(Protocol):
    """What a choice needs of the router."""

    tasks: Tasks
    tokenizer: PreTrainedTokenizerBase
    format: PromptFormat
    toolsets: dict[str, Toolset]
    learned_replies_only: set[str]

    def encode(self, prompts: Sequence[Prompt], new_tokens: int = 0, quietly: bool = False) -> list[EncodedPrompt]: ...

    def losses(self, prompts: Sequence[EncodedPrompt], wanted: torch.Tensor | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class Rule:
    """The options of a choice, as `route_by_loss` and `Assistant` describe them."""

    max_candidates: int = MAX_CANDIDATES
    shortlist_margin: float = MARGIN
    threshold: float | None = None
    switch_cost: float = SWITCH_COST

    def __post_init__(self) -> None:
        if self.max_candidates < 1 or not self.shortlist_margin >= 0:
            raise ValueError(
                "max_candidates must be at least 1, and shortlist_margin at least 0; "
                f"got {self.max_candidates} and {self.shortlist_margin}."
            )
        if not self.switch_cost >= 0:
            raise ValueError(f"switch_cost must be 0 or more; got {self.switch_cost}.")


@dataclass(frozen=True)
class Scores:
    """For one conversation: every task's score after each of the user's turns, and the model's loss on the first.

    The losses are NaN for the tasks that the model was not run for.
    """

    by_turn: list[torch.Tensor]
    losses: torch.Tensor


def by_loss(judge: Judge, prompts: Sequence[EncodedPrompt], known: torch.Tensor) -> list[Scores]:
    """The paper's rule: the model's loss on each whole prompt. `known` has losses from before, and NaN elsewhere."""
    losses = _losses(judge, prompts, torch.ones_like(known, dtype=torch.bool), known)
    return [Scores([row], row) for row in losses]


def with_overrides(found: Scores, pins: Overrides, prompt: EncodedPrompt, rule: Rule) -> Scores:
    """Scores by loss, once corrections have had their say on the prompt's last turn."""
    turns = user_turns(prompt.messages)
    task = pins.along(turns)[-1] if turns else None
    if task is None:
        return found
    limit = torch.inf if rule.threshold is None else rule.threshold * NATS_A_SCORE
    costs = found.by_turn[-1] * NATS_A_SCORE
    totals, match = overridden_costs(costs, task, float(costs.min()), limit)
    return replace(found, by_turn=[(totals - totals.min() + match) / NATS_A_SCORE])


def by_scorers(
    judge: Judge, scorers: Scorers, conversations: Sequence[Sequence[UserTurn]], rule: Rule, known: torch.Tensor
) -> list[Scores]:
    """Follow each conversation from its first turn. `known` has losses on the first turns from before."""
    texts = list(dict.fromkeys(text for turns in conversations for text in _texts_of(turns)))
    observed = _observe_texts(judge, scorers, texts)
    first_texts = [turns[0].text for turns in conversations]
    openings, losses = _settled(judge, scorers, first_texts, observed, rule, known)
    if scorers.leaves_tasks_unscored:  # Then only the model can speak for those, at any turn.
        if rule.threshold is not None:
            raise ValueError("A threshold would turn away all prompts of the tasks without a sketch. Route with exact.")
        later_texts = list(dict.fromkeys(text for turns in conversations for text in _texts_of(turns)[1:]))
        unknown = torch.full((len(later_texts), known.shape[1]), torch.nan)
        observed |= zip(later_texts, _settled(judge, scorers, later_texts, observed, rule, unknown)[0], strict=True)

    replies = list(dict.fromkeys(turn.before for turns in conversations for turn in turns if turn.before))
    reply_costs = scorers.reply_costs(judge.tokenizer, token_ids(judge.tokenizer, replies))
    costs_of_reply = dict(zip(replies, reply_costs, strict=True))
    callers = _callers(judge.tasks.names, judge.toolsets, (turn for turns in conversations for turn in turns))
    pins = Overrides.of(judge.tasks.bank)
    switch_cost = rule.switch_cost if scorers.holds_task else 0.0

    found = []
    for turns, opening, own_losses in zip(conversations, openings, losses, strict=True):
        overrides = pins.along([turn.text for turn in turns]) if pins else [None] * len(turns)
        viterbi = ViterbiFilter(scorers.has_later_turns, switch_cost, rule.threshold)
        scores = []
        for place, (turn, override) in enumerate(zip(turns, overrides, strict=True)):
            observation = replace(
                observed[turn.text] if place else opening,
                reply=costs_of_reply.get(turn.before),
                ending=observed[turn.ending] if place and turn.ending else None,
                is_short=turn.is_short,
                was_asked=turn.was_asked,
                callers=callers.get(turn.called or "", ()),
                override=override,
            )
            scores.append(viterbi.step(observation))
        found.append(Scores(scores, own_losses))
    return found


def conversation_in(prompt: EncodedPrompt, tokenizer: PreTrainedTokenizerBase) -> list[UserTurn]:
    """A prompt in which no user speaks counts as one turn."""
    return turns_in(prompt.messages) or [UserTurn(tokenizer.decode(prompt.own_ids))]


def _texts_of(turns: Sequence[UserTurn]) -> list[str]:
    return [*(turn.text for turn in turns), *(turn.ending for turn in turns[1:] if turn.ending)]


def _observe_texts(judge: Judge, scorers: Scorers, texts: list[str]) -> dict[str, Observation]:
    """What each text says by itself."""
    costs = scorers.costs(judge.tokenizer, token_ids(judge.tokenizer, texts, judge.format.is_bare))
    rows = zip(texts, costs.opening, costs.later, costs.scales.tolist(), costs.is_follow_up.tolist(), strict=True)
    return {
        text: Observation(opening, later, scale, is_short=is_short(text), is_bare=is_bare(text), is_follow_up=follows)
        for text, opening, later, scale, follows in rows
    }


def _settled(
    judge: Judge,
    scorers: Scorers,
    texts: Sequence[str],
    observed: Mapping[str, Observation],
    rule: Rule,
    known: torch.Tensor,
) -> tuple[list[Observation], torch.Tensor]:
    """The texts' observations with the model's losses added where the call is close, and those losses.

    Each text is run by itself, so that neither system text nor the turns that follow can change its task.
    """
    observations = [observed[text] for text in texts]
    losses = torch.full_like(known, torch.nan)
    if not texts:
        return observations, losses
    wanted = _close_calls(judge, torch.stack([each.opening for each in observations]), rule, scorers)
    rows = wanted.any(1).nonzero().flatten().tolist()
    prompts = judge.encode([texts[row] for row in rows], quietly=True)
    losses[rows] = _losses(judge, prompts, wanted[rows], known[rows])
    for row in rows:
        own = observations[row]
        (costs,) = combine(own.opening[None], losses[row, None], scorers.unseen_tokens, MODEL_WEIGHT * own.scale)
        observations[row] = replace(own, opening=costs, later=costs)
    return observations, losses


def _close_calls(judge: Judge, costs: torch.Tensor, rule: Rule, scorers: Scorers) -> torch.Tensor:
    """`(texts, tasks)`: the pairs to run the model for."""
    wanted = shortlist(costs, rule.shortlist_margin, rule.max_candidates)
    blank = [] if scorers.sketches is None else scorers.sketches.blank_tasks.tolist()
    if blank and rule.max_candidates > 1:  # These may all tie.
        wanted[:, blank] = shortlist(costs, rule.shortlist_margin, costs.shape[1])[:, blank]
    if judge.learned_replies_only:  # Their loss on a request is no evidence, unless there is no other.
        has_learned_requests = torch.tensor([name not in judge.learned_replies_only for name in judge.tasks.names])
        wanted &= has_learned_requests | costs.isnan().any(1, keepdim=True)
    return wanted & (wanted.sum(1, keepdim=True) > 1)


def _callers(names: Sequence[str], toolsets: Mapping[str, Toolset], turns: Iterable[UserTurn]) -> dict[str, list[int]]:
    """For each tool that the turns have called, the positions of the tasks that have learned it."""
    return {
        tool: [position for position, name in enumerate(names) if name in toolsets and tool in toolsets[name].called]
        for tool in {turn.called for turn in turns if turn.called}
    }


def _losses(judge: Judge, prompts: Sequence[EncodedPrompt], wanted: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    known = known.masked_fill(~wanted, torch.nan)
    losses = judge.losses(prompts, wanted & known.isnan()).where(known.isnan(), known)
    if not losses[wanted].isfinite().all():
        raise FloatingPointError("The model's loss on a prompt is not finite. If it is in fp16, use bf16 or fp32.")
    return losses
