"""Score every task, by meaning where the bank has prototypes and else by words. Losses settle close calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from transformers import PreTrainedTokenizerBase

from ..chat.prompts import EncodedPrompt, Prompt, PromptFormat
from ..chat.tokens import token_ids
from ..chat.tools import Toolset
from .conversations import SWITCH_COST, conversation_costs
from .evidence import Evidence
from .following import Step, as_pinned, follow
from .pins import Pins
from .shortlist import MARGIN, MAX_CANDIDATES, combine, shortlist
from .sketch import Sketches
from .tasks import Tasks
from .turns import Turn, is_bare, is_short, turns_in, user_turns

NATS_A_SCORE = 10.0  # about a request's tokens, so that scores by meaning are of the size of those by words
LOSS_WEIGHT = 1.0  # of the model's mean loss against such a score. Chosen on CLINC150's validation data.


class Judge(Protocol):
    """What a choice needs of the router."""

    tasks: Tasks
    tokenizer: PreTrainedTokenizerBase
    format: PromptFormat
    toolsets: dict[str, Toolset]
    imported: set[str]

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
    """`(prompts, tasks)`: the `scores`, and the model's `losses`, which are NaN where it was not run."""

    scores: torch.Tensor
    losses: torch.Tensor
    matched: list[bool]


def by_words(
    judge: Judge, sketches: Sketches | None, prompts: Sequence[EncodedPrompt], rule: Rule, known: torch.Tensor
) -> Scores:
    """Without sketches, the model is run for every task. `known` has losses from before, and NaN elsewhere."""
    costs, lengths = torch.full_like(known, torch.nan), [sum(prompt.own) for prompt in prompts]
    wanted = costs.isnan()
    in_hand: list[int | None] = [None] * len(prompts)
    if sketches is not None:
        if judge.toolsets:
            # A task of pairs has no conversation to stay in.
            tasks = sketches.tasks.tolist()
            holds = [rule.switch_cost if judge.tasks.names[task] in judge.toolsets else 0.0 for task in tasks]
            own, lengths, leaders = conversation_costs(sketches, judge.tokenizer, prompts, holds)
            in_hand = [tasks[each] if each is not None and holds[each] else None for each in leaders]
            costs[:, sketches.tasks], prompts = own, [prompt.last_turn_only() for prompt in prompts]
        else:
            costs[:, sketches.tasks] = sketches.costs(judge.tokenizer, [prompt.own_ids for prompt in prompts])
        if rule.threshold is not None and costs.isnan().any():
            raise ValueError("A threshold would turn away all prompts of the tasks without a sketch. Route with exact.")
        wanted = _close_calls(judge, costs, rule, sketches)
    scores = losses = _losses(judge, prompts, wanted, known)
    if sketches is not None:
        unseen = torch.full_like(known[0], torch.nan).index_copy(0, sketches.tasks, sketches.unseen_tokens)
        scores = combine(costs / torch.tensor(lengths)[:, None], losses, unseen)
    # The task in hand is exempt from the threshold: a bare name, as an answer, looks like no task at all.
    rows = zip(scores.amin(1).tolist(), scores.argmin(1).tolist(), in_hand, strict=True)
    return Scores(scores, losses, [_passes(best, rule) or task == held for best, task, held in rows])


def with_pins(found: Scores, pins: Pins | None, prompts: Sequence[EncodedPrompt], rule: Rule) -> Scores:
    """Scores by words, once corrections have had their say on each prompt's last turn."""
    scores, matched = found.scores.clone(), list(found.matched)
    limit = torch.inf if rule.threshold is None else rule.threshold * NATS_A_SCORE
    for row, prompt in enumerate(prompts):
        if pins and (turns := user_turns(prompt.messages)) and (task := pins.along(turns)[-1]) is not None:
            costs = scores[row] * NATS_A_SCORE
            totals, match = as_pinned(costs, task, float(costs.min()), limit)
            scores[row], matched[row] = (totals - totals.min() + match) / NATS_A_SCORE, match <= limit
    return Scores(scores, found.losses, matched)


def by_meaning(
    judge: Judge, evidence: Evidence, prompts: Sequence[EncodedPrompt], rule: Rule, known: torch.Tensor
) -> Scores:
    """Each prompt is a conversation, of one turn or more. The losses are those of its first."""
    tokenizer = judge.tokenizer
    conversations = [turns_in(each.messages) or [Turn(tokenizer.decode(each.own_ids))] for each in prompts]
    steps, losses = steps_of(judge, evidence, conversations, rule, known)
    scores = torch.stack([deque(scores_along(evidence, each, rule), maxlen=1)[0] for each in steps])
    return Scores(scores, losses, [_passes(best, rule) for best in scores.amin(1).tolist()])


def tasks_along(
    judge: Judge, evidence: Evidence, conversations: Sequence[Sequence[Turn]], rule: Rule
) -> list[list[str | None]]:
    """The task of every turn, as `by_meaning` gives it for the conversation up to that turn."""
    names = judge.tasks.names
    steps, _ = steps_of(judge, evidence, conversations, rule, torch.full((len(conversations), len(names)), torch.nan))
    along = (scores_along(evidence, each, rule) for each in steps)
    return [[names[int(row.argmin())] if _passes(float(row.min()), rule) else None for row in each] for each in along]


def scores_along(evidence: Evidence, steps: Sequence[Step], rule: Rule) -> Iterator[torch.Tensor]:
    limit = torch.inf if rule.threshold is None else rule.threshold * NATS_A_SCORE
    return (costs / NATS_A_SCORE for costs in follow(steps, evidence.has_later_turns, rule.switch_cost, limit))


def steps_of(
    judge: Judge, evidence: Evidence, conversations: Sequence[Sequence[Turn]], rule: Rule, known: torch.Tensor
) -> tuple[list[list[Step]], torch.Tensor]:
    """The evidence of every turn, and the model's losses on each first turn that was a close call."""
    tokenizer, turns = judge.tokenizer, [turn for each in conversations for turn in each]
    endings = (turn.ending for each in conversations for turn in each[1:] if turn.ending)
    said = {text: row for row, text in enumerate(dict.fromkeys([*(turn.text for turn in turns), *endings]))}
    replies = {text: row for row, text in enumerate(dict.fromkeys(turn.before for turn in turns if turn.before))}
    costs = evidence.costs(tokenizer, token_ids(tokenizer, [*said], judge.format.is_bare))
    reply_costs = evidence.reply_costs(tokenizer, token_ids(tokenizer, [*replies]))
    callers = _callers(judge.tasks.names, judge.toolsets) if any(turn.called for turn in turns) else {}
    is_follow_up = costs.is_follow_up.tolist()

    def of_text(text: str) -> Step:
        row, lengths = said[text], (is_short(text), is_bare(text))
        return Step(costs.opening[row], costs.later[row], None, None, *lengths, is_follow_up[row])

    def step(place: int, turn: Turn) -> Step:
        return replace(
            of_text(turn.text),
            reply=reply_costs[replies[turn.before]] if turn.before else None,
            ending=of_text(turn.ending) if place and turn.ending else None,
            was_asked=turn.was_asked,
            callers=callers.get(turn.called or "", ()),
        )

    steps = [[step(place, turn) for place, turn in enumerate(each)] for each in conversations]
    if pins := Pins.of(judge.tasks.bank):
        for own, each in zip(steps, conversations, strict=True):
            pinned = pins.along([turn.text for turn in each])
            own[:] = [replace(one, pinned=task) for one, task in zip(own, pinned, strict=True)]
    # A first turn is run by itself, so that neither system text nor the turns that follow can change its task.
    rows = [row for row, each in enumerate(conversations) if each]
    if not rows:
        return steps, known
    first = torch.stack([steps[row][0].opening for row in rows])
    wanted = _close_calls(judge, first, rule, evidence.sketches)
    close, losses = wanted.any(1), torch.full_like(known, torch.nan)
    rows = torch.tensor(rows)[close].tolist()
    lone = judge.encode([conversations[row][0].text for row in rows], quietly=True)
    losses[rows] = _losses(judge, lone, wanted[close], known[rows])
    settled = combine(first[close], losses[rows], evidence.unseen_tokens, LOSS_WEIGHT * NATS_A_SCORE)
    for row, opening in zip(rows, settled, strict=True):
        steps[row][0] = replace(steps[row][0], opening=opening)
    return steps, losses


def _close_calls(judge: Judge, costs: torch.Tensor, rule: Rule, sketches: Sketches | None) -> torch.Tensor:
    """A stock LoRA may have learned its replies alone, so its loss on a request is no evidence."""
    wanted = shortlist(costs, rule.shortlist_margin, rule.max_candidates)
    if sketches is not None and rule.max_candidates > 1 and len(blank := sketches.blank_tasks):  # which may all tie
        close = shortlist(costs, rule.shortlist_margin, costs.shape[1])
        wanted[:, blank] = close[:, blank]
    if judge.imported:
        wanted &= costs.isnan().any(1, keepdim=True) | torch.tensor(
            [n not in judge.imported for n in judge.tasks.names]
        )
    return wanted & (wanted.sum(1, keepdim=True) > 1)


def _callers(names: Sequence[str], toolsets: Mapping[str, Toolset]) -> dict[str, list[int]]:
    callers: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        for tool in toolsets[name].called if name in toolsets else ():
            callers.setdefault(tool, []).append(position)
    return callers


def _losses(judge: Judge, prompts: Sequence[EncodedPrompt], wanted: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    known = known.masked_fill(~wanted, torch.nan)
    losses = judge.losses(prompts, wanted & known.isnan()).where(known.isnan(), known)
    if not losses[wanted].isfinite().all():
        raise FloatingPointError("The model's loss on a prompt is not finite. If it is in fp16, use bf16 or fp32.")
    return losses


def _passes(best: float, rule: Rule) -> bool:
    return rule.threshold is None or not best > rule.threshold
