"""The steps of routing on one model: encode prompts, score them, and choose their tasks."""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..bank.manifest import DIALOGUE, STOCK_LORA
from ..chat.prompts import EncodedPrompt, Prompt, PromptFormat, context_length
from ..chat.replies import AssistantMessage, FinishReason
from ..chat.tools import Toolset
from ..kernels.losses import causal_lm
from .batching import Result, run_batches
from .choice import Rule, Scorers, Scores, by_loss, by_scorers, conversation_in, with_overrides
from .ngrams import NgramSketches
from .overrides import Overrides
from .score_fusion import ScoreFusion, WordScores, task_chances
from .scoring import ScoredRow, completion_row, loss_sums, prompt_row, scoring_batches
from .shortlist import MARGIN, MAX_CANDIDATES
from .tasks import Tasks, without_dropout
from .turns import UserTurn, user_turns
from .viterbi import SWITCH_COST

logger = logging.getLogger(__name__)

Fallback = Literal["base"] | None


@dataclass(frozen=True)
class RoutedOutput:
    """The router's answer to one prompt.

    Attributes:
        task: The task with the least score, or None if that score is above the threshold. Also None, with no
            scores, where all tasks share one model. Also None where the base model answers for a tool that no task
            knows.
        text: The reply. Empty if nothing was generated.
        scores: Every task's cost; lower is better. With prototypes, 0 is the bank's own threshold. With sketches
            alone it is in nats a token, counted from the cost under all tasks pooled. Otherwise it is the model's loss.
        margin: The gap between the best two scores; infinite if there is one task.
        losses: The model's mean token loss, for the tasks that it was run for. Often empty.
        texts: All returned sequences, of which `text` is the first.
        message: The reply as OpenAI's assistant message, with any `tool_calls`, whose arguments are JSON text. It can
            be appended to the conversation. None if nothing was generated.
        finish_reason: `"stop"`, `"length"` if the reply ran out of tokens, or `"tool_calls"`.
        confidence: From 0 to 1, the chance that the task is right, and the reply too if one was generated. It is 0
            where no task matches. For a call it covers the choice to call, the tool and the arguments. It leaves out
            any words before the call, and arguments in the model's own prose, of a sentence or six words or more.
        refusal: Why a call was withheld, if one was. The message then has it too, and no `tool_calls`.

    Example:
        >>> (out,) = route_by_loss(model, tokenizer, ["Will it rain in Rome?"], max_new_tokens=0)
        >>> out.task, sorted(out.scores)
        ('weather', ['rides', 'weather'])
    """

    task: str | None
    text: str
    scores: dict[str, float]
    margin: float
    losses: dict[str, float]
    texts: list[str] = field(default_factory=list)
    message: AssistantMessage | None = None
    finish_reason: FinishReason | None = None
    confidence: float = field(default=0.0, compare=False)  # its last digits depend on the batch
    refusal: str | None = field(default=None, compare=False)


class Router:
    """A model, its tasks and its prompt format, for the length of one call. The arguments are `score_tasks`'s."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        max_batch_tokens: int | None = None,
        accelerator: Accelerator | None = None,
        progress: bool = False,
    ) -> None:
        self.model = causal_lm(model, "routing")
        self.tasks = Tasks.of(model)
        self.tokenizer = tokenizer
        self.max_batch_tokens = max_batch_tokens
        self.accelerator = accelerator
        self.progress = progress
        self.format = PromptFormat.of(self.model, tokenizer)
        toolsets = {name: Toolset.of(self.tasks.bank, name) for name in self.tasks.names}
        self.toolsets = {name: each for name, each in toolsets.items() if each}  # of the tasks of conversations
        records = self.tasks.bank.manifest.task_info if self.tasks.bank else {}
        self.imported = {name for name, info in records.items() if STOCK_LORA in info}
        self.stateful = {name for name, info in records.items() if DIALOGUE in info}
        self.learned_replies_only = self.imported | self.stateful
        if self.toolsets and self.tasks.single_model:
            self.toolsets = dict.fromkeys(self.tasks.names, Toolset.union(self.toolsets.values()))

    def encode(
        self, prompts: Prompt | Iterable[Prompt], new_tokens: int = 0, quietly: bool = False
    ) -> list[EncodedPrompt]:
        """Tokenise one prompt or many, cutting the oldest text of any that leaves no room for `new_tokens`."""
        if isinstance(prompts, Mapping) or hasattr(prompts, "columns"):
            raise ValueError(f"prompts is a {type(prompts).__name__}. Pass a list of strings or of conversations.")
        rows: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)  # prompts, or one's messages
        if rows and all(
            (isinstance(message, Mapping) and "role" in message) or hasattr(message, "role") for message in rows
        ):
            rows = [rows]
        context = context_length(self.model)
        places = [f"Prompt {row}" for row in range(len(rows))]
        limit = None if context is None else max(context - new_tokens, 1)
        fitted = self._encoded(rows, places, limit)
        keeps_own_length = self.stateful.issuperset(self.tasks.names)  # as a transcript does
        if limit is not None and not keeps_own_length and any(len(prompt.ids) > limit for prompt in fitted):
            raise ValueError(f"{new_tokens} new tokens leave no room for a prompt in {context}. Lower max_new_tokens.")
        if not quietly and (count := sum(prompt.is_cut for prompt in fitted)):
            logger.warning(f"{count} of {len(fitted)} prompts are too long for {context} tokens, and lost their start.")
        return fitted

    def _encoded(self, rows: Sequence[Prompt], places: Sequence[str], limit: int | None) -> list[EncodedPrompt]:
        """In a bank with conversations, a lone request is left as its tasks of pairs have learned it."""
        if not self.toolsets:
            return self.format.encode_prompts(self.tokenizer, rows, places, limit)
        return [
            self.format.encode_prompts(
                self.tokenizer, [row], [where], limit, isinstance(row, list | tuple) and len(row) > 1
            )[0]
            for row, where in zip(rows, places, strict=True)
        ]

    def losses(self, prompts: Sequence[EncodedPrompt], wanted: torch.Tensor | None = None) -> torch.Tensor:
        """`(prompts, tasks)`: a prompt's mean loss for the pairs that are `wanted`, by default all, and else NaN."""
        self._check_routes()
        if wanted is None:
            wanted = torch.ones(len(prompts), len(self.tasks.names), dtype=torch.bool)
        tokens = {prompt: prompt_row(prompts[prompt]) for prompt in wanted.any(1).nonzero().flatten().tolist()}
        rows = [(*tokens[prompt], self.tasks.names[task]) for prompt, task in wanted.nonzero().tolist()]
        losses = torch.full(wanted.shape, torch.nan, dtype=torch.float32)
        losses[wanted] = losses.new_tensor([total / count for total, count in self.loss_sums(rows, "Routing")])
        return losses

    def completion_losses(
        self, prompts: Sequence[Prompt], completions: Sequence[str], tasks: Sequence[str]
    ) -> list[tuple[float, int]]:
        """Each completion's summed loss under the task named for it, and its tokens, of which the end token is one.

        One that leaves no room for its prompt is scored on the tokens that fill half of the context.
        """
        context = context_length(self.model)
        rows = []
        encoded = self.format.encode_completions(self.tokenizer, completions)
        for given, prompt, ids, task in zip(prompts, self.encode(prompts), encoded, tasks, strict=True):
            if context is not None and len(prompt.ids) + len(ids) > context:
                ids = ids if prompt.shortened(context - len(ids)) else ids[: context // 2]
                (prompt,) = self.format.encode_prompts(self.tokenizer, [given], ["A prompt"], context - len(ids))
            rows.append((*completion_row(prompt, ids), task))
        return self.loss_sums(rows, "Scoring")

    def loss_sums(self, rows: Sequence[ScoredRow], label: str) -> list[tuple[float, int]]:
        """Each row's summed loss, and the tokens that it covers."""
        batches = scoring_batches(rows, self.max_batch_tokens, self.model.device)
        return self.run_batches(
            lambda batch: loss_sums(self.model, self.tasks, [rows[row] for row in batch]), batches, label
        )

    def run_batches(
        self, run: Callable[[list[int]], list[Result]], batches: list[list[int]], label: str
    ) -> list[Result]:
        """With no gradients and no dropout, shared out between the processes."""
        with torch.no_grad(), without_dropout(self.model):
            return run_batches(run, batches, self.accelerator, label if self.progress else None, self.model)

    def choose(
        self,
        prompts: Sequence[EncodedPrompt],
        exact: bool = False,
        max_candidates: int = MAX_CANDIDATES,
        shortlist_margin: float = MARGIN,
        threshold: float | None = None,
        known: torch.Tensor | None = None,
        switch_cost: float = SWITCH_COST,
    ) -> list[RoutedOutput]:
        """Route without answering. `known` has losses from before and NaN elsewhere; only the gaps are run."""
        rule = Rule(max_candidates, shortlist_margin, threshold, switch_cost)
        if threshold is not None:
            self._check_routes()
        if self.tasks.single_model or not prompts:
            return [RoutedOutput(None, "", {}, torch.inf, {}, confidence=1.0) for _ in prompts]
        if known is None:
            known = self._no_losses(len(prompts))
        scorers = None if exact else self.scorers
        if scorers is not None:
            conversations = [conversation_in(prompt, self.tokenizer) for prompt in prompts]
            found = by_scorers(self, scorers, conversations, rule, known)
        else:
            has_only_pairs = self.tasks.bank is not None and not self.toolsets
            scored = [self._last_request(prompt) for prompt in prompts] if has_only_pairs and not exact else prompts
            found = by_loss(self, scored, known)
            pins = None if exact else Overrides.of(self.tasks.bank)
            if pins:
                found = [with_overrides(each, pins, prompt, rule) for each, prompt in zip(found, prompts, strict=True)]
        return [self._output(each, -1, rule, scorers) for each in found]

    def follow(self, conversations: Sequence[Sequence[UserTurn]], rule: Rule) -> list[list[RoutedOutput]]:
        """The route of every turn, as `choose` gives it for the conversation up to that turn."""
        scorers = self.scorers
        if scorers is None:
            raise ValueError("This bank has no sketches, which route a dialogue. Train it with train_dialogues.")
        spoken = [turns for turns in conversations if turns]
        found = by_scorers(self, scorers, spoken, rule, self._no_losses(len(spoken))) if spoken else []
        routes = ([self._output(each, turn, rule, scorers) for turn in range(len(each.by_turn))] for each in found)
        return [next(routes) if turns else [] for turns in conversations]

    @property
    def scorers(self) -> Scorers | None:
        """What routes without the model: prototypes and sketches, or sketches alone."""
        bank = self.tasks.bank
        evidence = ScoreFusion.of(bank)
        if evidence:
            return evidence
        sketches = None if bank is None else NgramSketches.of(bank)
        has_later_turns = [task in self.toolsets or task in self.stateful for task in self.tasks.names]
        return None if sketches is None else WordScores(sketches, has_later_turns)

    def _last_request(self, prompt: EncodedPrompt) -> EncodedPrompt:
        """Tasks of pairs have learned single requests, so earlier turns would only hide a change of task."""
        turns = user_turns(prompt.messages)
        return self.encode(turns[-1], quietly=True)[0] if turns and len(prompt.messages) > 1 else prompt

    def _no_losses(self, rows: int) -> torch.Tensor:
        return torch.full((rows, len(self.tasks.names)), torch.nan, dtype=torch.float32)

    def _output(self, found: Scores, turn: int, rule: Rule, scorers: Scorers | None) -> RoutedOutput:
        names = self.tasks.names
        scores = dict(zip(names, found.by_turn[turn].tolist(), strict=True))
        losses = {name: loss for name, loss in zip(names, found.losses.tolist(), strict=True) if math.isfinite(loss)}
        best, second = heapq.nsmallest(2, [*scores.values(), math.inf])
        if rule.threshold is not None and best > rule.threshold:
            return RoutedOutput(None, "", scores, second - best, losses)
        task = min(scores, key=scores.__getitem__)
        chance = float(task_chances(found.by_turn[turn][None], by_meaning=isinstance(scorers, ScoreFusion)))
        return RoutedOutput(task, "", scores, second - best, losses, confidence=chance)

    def threshold_for(self, fallback: Fallback, threshold: float | None, exact: bool = False) -> float | None:
        """The threshold that was given or, if there is a `fallback`, the bank's own."""
        if fallback not in (None, "base"):
            raise ValueError(f"fallback must be 'base' or None; got {fallback!r}.")
        if fallback is None or threshold is not None:
            return threshold
        self.own_evidence(exact)
        return 0.0

    def own_evidence(self, exact: bool = False) -> ScoreFusion:
        """For what needs the bank's own threshold."""
        self._check_routes()
        if exact or not (evidence := ScoreFusion.of(self.tasks.bank)):
            raise ValueError(
                "Only routing by meaning has a threshold of its own, so it takes prototypes (`peft-tcl prototypes`) "
                "and no `exact`. Otherwise pass a threshold, which calibrate_threshold finds from validation prompts."
            )
        return evidence

    def _check_routes(self) -> None:
        if self.tasks.single_model:
            raise ValueError(
                "All tasks of this bank share one model, so they have no scores to compare or to hold to a threshold. "
                "Generate without one."
            )
