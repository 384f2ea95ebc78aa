"""Add up what the scorers say of a text, in nats counted from the cost above which no task matches."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import PreTrainedTokenizerBase

from ..bank.manifest import DIALOGUE
from ..bank.prototypes import TaskPrototypes, encoders_of
from ..bank.tasks import Bank, cached_until_changed
from .clusters import whitening
from .ngrams import NgramSketches
from .prototypes import Prototypes, as_opening, as_texts, check_made_by, encoder_of, openings_of, scatter_of, turns_of

logger = logging.getLogger(__name__)

# Chosen on the validation data of CLINC150 and SGD.
MEANING_WEIGHT, WORDS_WEIGHT = 2.25, 0.45
KEPT = 0.95  # of a task's own requests, by the bank's threshold
UNUSUAL_WORDS = 0.13  # what a token costs more for each unit of closeness that its request lacks
NEW_USERS = 1.5  # what a request costs more if its writer is not in the logs
NATS_A_SCORE = 10.0  # about a request's tokens, so that scores by meaning are of the size of those by words
TEXTS_AT_A_TIME = 1024
# Answers that fit any task. A turn counts as one if its cosine with one of them reaches `ALIKE`.
FOLLOW_UPS = (
    *("Yes", "Yes please", "Yes, that's right", "No", "No thanks", "Okay", "Sure, go ahead", "Sounds good"),
    *("Thank you", "The first one", "The second one", "The last one", "That one", "Another one", "Tell me more"),
    *("What else?", "Try again", "Never mind", "Do it", "Why?", "Great", "Perfect", "Correct", "Sounds right"),
    *("That works for me", "That is fine", "Thanks, that's all"),
)
ALIKE = 0.65
# Those by meaning are fitted to CLINC150's validation requests by `benchmarks/routing_quality.py tuning`.
BY_MEANING, BY_WORDS = 4.0, 3.0  # what a score is worth in log-odds
NO_TASK = 0.75  # the score by meaning at which a request is as likely to belong to no task


@dataclass(frozen=True)
class Costs:
    """Of some texts under every task, `(texts, tasks)`: as an `opening` that brings it up, and as a `later` turn."""

    opening: torch.Tensor
    later: torch.Tensor
    is_follow_up: torch.Tensor  # (texts,)
    scales: torch.Tensor  # (texts,) the nats that make one unit of a score


class WordScores:
    """The sketches of a bank without prototypes. Its scores are in nats a token, and NaN for a task without one."""

    def __init__(self, sketches: NgramSketches, has_later_turns: Sequence[bool]) -> None:
        self.sketches = sketches
        self.has_later_turns = has_later_turns
        self.holds_task = any(has_later_turns)  # Words alone cannot tell an answer to a task of pairs from a request.
        self.leaves_tasks_unscored = len(sketches.tasks) < len(has_later_turns)
        (self.unseen_tokens,) = self._of_all_tasks(sketches.unseen_tokens[None])

    def costs(self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> Costs:
        costs = self._of_all_tasks(self.sketches.costs(tokenizer, prompts))
        lengths = torch.tensor([max(len(prompt), 1) for prompt in prompts])
        return Costs(costs, costs, torch.zeros(len(prompts), dtype=torch.bool), lengths)

    def reply_costs(self, tokenizer: PreTrainedTokenizerBase, replies: Sequence[Sequence[int]]) -> torch.Tensor:
        return torch.zeros(len(replies), len(self.has_later_turns))

    def _of_all_tasks(self, values: torch.Tensor) -> torch.Tensor:
        unscored = values.new_full((len(values), len(self.has_later_turns)), torch.nan)
        return unscored.index_copy_(1, self.sketches.tasks, values)


class ScoreFusion:
    """The scorers of a bank that has prototypes. All that it pools is worked out anew from the tasks' own parts."""

    holds_task = True
    leaves_tasks_unscored = False

    @torch.autocast("cpu", enabled=False)
    def __init__(self, bank: Bank) -> None:
        encoder = encoder_of(bank)
        names = bank.task_names
        stored = {bank.index_of(task): each for task, each in check_made_by(bank, encoder, names).items()}
        # Summed in an order that is not the tasks', so that theirs does not show even in the rounding.
        white = whitening(map(scatter_of, sorted(stored.values(), key=lambda each: each.variances.tolist())))
        self._turns = Prototypes(encoder, {task: turns_of(each) for task, each in stored.items()}, white)
        openings = {task: found for task, each in stored.items() if (found := openings_of(each))}
        self._openings = Prototypes(encoder, openings, white) if openings else None
        self.sketches = sketches = NgramSketches.of(bank)
        self._follow_ups = encoder.embed(FOLLOW_UPS)
        self._width = len(names)
        self.has_later_turns = [task in openings for task in range(len(names))]
        self._counts_replies = torch.tensor([DIALOGUE in bank.task_info(task) for task in names])

        self.unseen_tokens = torch.full((len(names),), torch.nan)
        expected = torch.zeros(len(names))
        if sketches is not None:
            self.unseen_tokens[sketches.tasks], expected[sketches.tasks] = sketches.unseen_tokens, sketches.own_costs()
        self._own_costs, self._own_shares = _own_costs(stored, expected)
        self._usual_meaning = -torch.cat([each.held_out[:, 0] for each in stored.values()]).median()
        self._limit = 0.0
        self._limit = self.cost_keeping(KEPT)
        lacking = [task for position, task in enumerate(names) if position not in stored]
        if lacking:
            logger.warning(
                f"Only words tell {lacking} from other tasks. Run `peft-tcl prototypes` to add their meaning."
            )

    @classmethod
    def of(cls, bank: Bank | None) -> ScoreFusion | None:
        """None unless some task has prototypes, and every other a sketch."""
        return None if bank is None or bank.config.router_encoder is None else _fusion_of(bank)

    def cost_keeping(self, share: float) -> float:
        """The cost that about this share of the tasks' own new requests stay under."""
        place = torch.searchsorted(self._own_shares, share).clamp(max=len(self._own_costs) - 1)
        return float(self._own_costs[place]) - self._limit

    @torch.autocast("cpu", enabled=False)
    def costs(self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> Costs:
        parts = []
        for first in range(0, len(prompts), TEXTS_AT_A_TIME):
            some = prompts[first : first + TEXTS_AT_A_TIME]
            later = opening = self._of_all_tasks(self._turns, tokenizer, some)
            if self._openings is not None:
                own = as_opening(later[:, self._openings.tasks], self._openings.costs(tokenizer, some))
                opening = later.index_copy(1, self._openings.tasks, own)
            words = WORDS_WEIGHT * self._of_all_tasks(self.sketches, tokenizer, some) if self.sketches else 0.0
            cosines = self._turns.encoder.embed(as_texts(tokenizer, some)) @ self._follow_ups.T
            costs = (self._sum(each, words) for each in (opening, later))
            parts.append((*costs, cosines.amax(1) >= ALIKE, torch.full((len(some),), NATS_A_SCORE)))
        return Costs(*map(torch.cat, zip(*parts, strict=True)))

    @torch.autocast("cpu", enabled=False)
    def reply_costs(self, tokenizer: PreTrainedTokenizerBase, replies: Sequence[Sequence[int]]) -> torch.Tensor:
        """`(replies, tasks)`. Words count only among the stateful tasks, since no other sketch has any of a reply."""
        costs = MEANING_WEIGHT * self._of_all_tasks(self._turns, tokenizer, replies)
        if replies and self.sketches and self._counts_replies.any():
            words = self._of_all_tasks(self.sketches, tokenizer, replies)[:, self._counts_replies]
            costs[:, self._counts_replies] += WORDS_WEIGHT * (words - words.amin(1, keepdim=True))
        return costs

    @torch.autocast("cpu", enabled=False)
    def closeness(self, points: torch.Tensor) -> torch.Tensor:
        """`(points, tasks)` for embeddings of opening requests, in a bank whose tasks all have prototypes."""
        found = self._turns.closeness(points)
        if self._openings is not None:
            found[:, self._openings.tasks] = as_opening(
                found[:, self._openings.tasks], self._openings.closeness(points)
            )
        return found

    def _sum(self, meaning: torch.Tensor, words: torch.Tensor | float) -> torch.Tensor:
        """Where a task without prototypes leads, a text loses nothing by being far from the other tasks."""
        total = MEANING_WEIGHT * meaning + words - self._limit
        too_far = MEANING_WEIGHT * (meaning.amin(1) - self._usual_meaning).clamp(min=0)
        return total - (too_far * ~torch.isin(total.argmin(1), self._turns.tasks))[:, None]

    def _of_all_tasks(
        self, scorer: Prototypes | NgramSketches, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """A task that the scorer does not know is level with its best, which leaves the choice to the other scorer."""
        costs = scorer.costs(tokenizer, prompts)
        return costs.amin(1, keepdim=True).repeat(1, self._width).index_copy_(1, scorer.tasks, costs)


@cached_until_changed
def _fusion_of(bank: Bank) -> ScoreFusion | None:
    described = encoders_of(bank.manifest)
    sketches = NgramSketches.of(bank)
    scored = {*map(bank.index_of, described), *(sketches.tasks.tolist() if sketches else ())}
    return ScoreFusion(bank) if described and len(scored) == len(bank.task_names) else None


def task_chances(scores: torch.Tensor, by_meaning: bool) -> torch.Tensor:
    """For each row of `(prompts, tasks)`, the chance that its least score is the right task's."""
    with_none = F.pad(scores, (0, 1), value=NO_TASK if by_meaning else torch.inf)
    return (-with_none * (BY_MEANING if by_meaning else BY_WORDS)).softmax(1)[:, :-1].amax(1)


def _own_costs(stored: dict[int, TaskPrototypes], token_costs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What the tasks' held-out requests would cost now, in order, and the share of them up to each.

    Their words are not kept. So each is given its task's expected cost for a token, and more if it is unusual.
    """
    costs = []
    shares = []
    for task, each in stored.items():
        closeness, tokens = each.held_out.T
        words = (
            tokens * (token_costs[task] + UNUSUAL_WORDS * (closeness.median() - closeness))
            if token_costs[task]
            else 0.0
        )
        costs.append(WORDS_WEIGHT * words - MEANING_WEIGHT * closeness + NEW_USERS)
        shares.append(torch.full_like(tokens, 1 / len(tokens) / len(stored), dtype=torch.float64))
    ordered, order = torch.cat(costs).sort()
    return ordered, torch.cat(shares)[order].cumsum(0)
