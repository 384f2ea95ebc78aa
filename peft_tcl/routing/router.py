"""The steps of routing on one model: encode prompts, score them, choose their tasks, and answer."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from ..bank.manifest import STOCK_LORA
from ..chat.grammar import CallProcessor
from ..chat.prompts import EncodedPrompt, Prompt, PromptFormat, context_length
from ..chat.replies import AssistantMessage, FinishReason, Response, read_reply
from ..chat.syntax import Syntax
from ..chat.tools import Toolset
from ..kernels.losses import causal_lm
from .batching import Result, run_batches
from .choice import Rule, Scores, by_meaning, by_words, with_pins
from .confidence import Likelihoods, Step, of_avoiding, of_tokens, task_chances
from .conversations import SWITCH_COST
from .evidence import Evidence
from .generation import default_new_tokens, generation_options, left_padded, safe_batches
from .pins import Pins
from .scoring import ScoredRow, completion_row, loss_sums, prompt_row, scoring_batches
from .shortlist import MARGIN, MAX_CANDIDATES
from .sketch import Sketches
from .tasks import Tasks, without_dropout

logger = logging.getLogger(__name__)

CHAT_NEW_TOKENS = 256  # by default, where a reply may hold calls

Fallback = Literal["base"] | None


@dataclass(frozen=True)
class RoutedOutput:
    """The router's answer to one prompt.

    Attributes:
        task: The task with the least score, or None if that score is above the threshold. Also None, with no
            scores, where all tasks share one model.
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
            where no task matches.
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
        self.model, self.tasks, self.tokenizer = causal_lm(model, "routing"), Tasks.of(model), tokenizer
        self.max_batch_tokens, self.accelerator, self.progress = max_batch_tokens, accelerator, progress
        self.format = PromptFormat.of(self.model, tokenizer)
        toolsets = {name: Toolset.of(self.tasks.bank, name) for name in self.tasks.names}
        self.toolsets = {name: each for name, each in toolsets.items() if each}  # of the tasks of conversations
        records = self.tasks.bank.manifest.task_info if self.tasks.bank else {}
        self.imported = {name for name, info in records.items() if STOCK_LORA in info}
        if self.toolsets and self.tasks.single_model:
            self.toolsets = dict.fromkeys(self.tasks.names, Toolset.union(self.toolsets.values()))

    @cached_property
    def syntax(self) -> Syntax:
        return self.format.syntax(self.tokenizer)

    @cached_property
    def renders_replies(self) -> bool:
        return self.format.renders_replies(self.tokenizer)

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
        context, places = context_length(self.model), [f"Prompt {row}" for row in range(len(rows))]
        limit = None if context is None else max(context - new_tokens, 1)
        fitted = self._encoded(rows, places, limit)
        if limit is not None and any(len(prompt.ids) > limit for prompt in fitted):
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

    def for_task(self, prompt: EncodedPrompt, task: str | None, new_tokens: int) -> EncodedPrompt:
        """A lone request with its markers guarded, if the task could take them for turns of a conversation."""
        if task not in self.toolsets or len(prompt.messages) != 1 or self.format.chat_template is not None:
            return prompt
        context = context_length(self.model)
        limit = None if context is None else max(context - new_tokens, 1)
        return self.format.encode_prompts(self.tokenizer, [prompt.messages], ["A prompt"], limit, as_chat=True)[0]

    def losses(self, prompts: Sequence[EncodedPrompt], wanted: torch.Tensor | None = None) -> torch.Tensor:
        """`(prompts, tasks)`: a prompt's mean loss for the pairs that are `wanted`, by default all, and else NaN."""
        self._check_routes()
        if wanted is None:
            wanted = torch.ones(len(prompts), len(self.tasks.names), dtype=torch.bool)
        tokens = {prompt: prompt_row(prompts[prompt]) for prompt in wanted.any(1).nonzero().flatten().tolist()}
        rows = [(*tokens[prompt], self.tasks.names[task]) for prompt, task in wanted.nonzero().tolist()]
        losses = torch.full(wanted.shape, torch.nan, dtype=torch.float32)
        losses[wanted] = losses.new_tensor([total / count for total, count in self._loss_sums(rows, "Routing")])
        return losses

    def completion_losses(
        self, prompts: Sequence[Prompt], completions: Sequence[str], tasks: Sequence[str]
    ) -> list[tuple[float, int]]:
        """Each completion's summed loss under the task named for it, and its tokens, of which the end token is one.

        One that leaves no room for its prompt is scored on the tokens that fill half of the context.
        """
        context, rows = context_length(self.model), []
        encoded = self.format.encode_completions(self.tokenizer, completions)
        for given, prompt, ids, task in zip(prompts, self.encode(prompts), encoded, tasks, strict=True):
            if context is not None and len(prompt.ids) + len(ids) > context:
                ids = ids if prompt.shortened(context - len(ids)) else ids[: context // 2]
                (prompt,) = self.format.encode_prompts(self.tokenizer, [given], ["A prompt"], context - len(ids))
            rows.append((*completion_row(prompt, ids), task))
        return self._loss_sums(rows, "Scoring")

    def _loss_sums(self, rows: Sequence[ScoredRow], label: str) -> list[tuple[float, int]]:
        batches = scoring_batches(rows, self.max_batch_tokens, self.model.device)
        return self._run(lambda batch: loss_sums(self.model, self.tasks, [rows[row] for row in batch]), batches, label)

    def _run(self, run: Callable[[list[int]], list[Result]], batches: list[list[int]], label: str) -> list[Result]:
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
            known = torch.full((len(prompts), len(self.tasks.names)), torch.nan, dtype=torch.float32)
        bank = None if exact else self.tasks.bank
        if evidence := Evidence.of(bank):
            return _outputs(self.tasks.names, by_meaning(self, evidence, prompts, rule, known), is_by_meaning=True)
        sketches = None if bank is None else Sketches.of(bank)
        found = with_pins(by_words(self, sketches, prompts, rule, known), Pins.of(bank), prompts, rule)
        return _outputs(self.tasks.names, found, is_by_meaning=False)

    def threshold_for(self, fallback: Fallback, threshold: float | None, exact: bool = False) -> float | None:
        """The threshold that was given or, if there is a `fallback`, the bank's own."""
        if fallback not in (None, "base"):
            raise ValueError(f"fallback must be 'base' or None; got {fallback!r}.")
        if fallback is None or threshold is not None:
            return threshold
        self.own_evidence(exact)
        return 0.0

    def own_evidence(self, exact: bool = False) -> Evidence:
        """For what needs the bank's own threshold."""
        self._check_routes()
        if exact or not (evidence := Evidence.of(self.tasks.bank)):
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

    def options(self, generate_kwargs: Mapping[str, object]) -> tuple[dict[str, Any], int]:
        """The keyword arguments for `generate`, and the most new tokens that they allow."""
        calls = self.syntax.calls if any(each.called for each in self.toolsets.values()) else None
        defaults = {"max_new_tokens": default_new_tokens(self.model, CHAT_NEW_TOKENS)} if self.toolsets else {}
        options = generation_options(
            self.model, self.format, generate_kwargs, defaults, calls.end_token_id if calls else None
        )
        return options, options["generation_config"].max_new_tokens

    def replies(
        self, requests: Sequence[tuple[EncodedPrompt, str]], options: dict[str, Any], batch_size: int
    ) -> list[list[str]]:
        """For each (prompt, task), its returned sequences as text."""
        return [[each.text for each in row] for row in self.responses(requests, options, batch_size)]

    def responses(
        self,
        requests: Sequence[tuple[EncodedPrompt, str | None]],
        options: dict[str, Any],
        batch_size: int,
        constrained: bool = True,
    ) -> list[list[Response]]:
        """For each (prompt, task), its returned sequences as messages. The task None is the base model."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1; got {batch_size}.")
        config = options["generation_config"]
        if config.stop_strings:
            options = {"tokenizer": self.tokenizer, **options}
        fitted = [self.for_task(*request, config.max_new_tokens) for request in requests]

        def run(batch: list[int]) -> list[list[Response]]:
            tasks = [requests[index][1] for index in batch]
            prompts = [fitted[index] for index in batch]
            inputs, toolsets = (
                left_padded(prompts, self.model.device),
                [self.toolsets.get(task or "") for task in tasks],
            )
            likelihoods = Likelihoods(len(batch), inputs["input_ids"].shape[1])
            processors = [*options.get("logits_processor", ()), likelihoods]
            if constrained and any(each and each.called for each in toolsets):
                histories = [prompt.messages for prompt in prompts]
                processors.append(CallProcessor(self.syntax, list(zip(histories, toolsets, strict=True))))
            with self.tasks.run_as(tasks):
                output = self.model.generate(
                    **inputs, **options | {"logits_processor": LogitsProcessorList(processors)}
                )
            sequences = getattr(output, "sequences", output)[:, inputs["input_ids"].shape[1] :]
            rows = zip(prompts, toolsets, sequences.view(len(batch), -1, sequences.shape[1]).tolist(), strict=True)
            return [
                [self._response(prompt, tools, ids, config, likelihoods, number) for ids in row]
                for number, (prompt, tools, row) in enumerate(rows)
            ]

        order = sorted(range(len(requests)), key=lambda index: -len(requests[index][0].ids))
        batches = [order[first : first + batch_size] for first in range(0, len(order), batch_size)]
        return self._run(run, safe_batches(self.model, batches, [len(each.ids) for each in fitted]), "Generating")

    def _response(
        self,
        prompt: EncodedPrompt,
        toolset: Toolset | None,
        ids: list[int],
        config: GenerationConfig,
        likelihoods: Likelihoods,
        row: int,
    ) -> Response:
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        end = next((index for index, token in enumerate(ids) if token in (*ends, config.pad_token_id)), None)
        is_cut = end is None and len(ids) >= config.max_new_tokens
        return self.read(
            prompt.ids, toolset, ids[:end], is_cut, likelihoods.along(row, ids if end is None else ids[: end + 1])
        )

    def read(
        self, prompt: Sequence[int], toolset: Toolset | None, ids: list[int], is_cut: bool, steps: Sequence[Step]
    ) -> Response:
        """The message in generated tokens, which lack the end token, and its likelihood."""
        if toolset is None and not self.renders_replies:
            response = Response.of_text(self.format.decode_completion(self.tokenizer, ids), is_cut)
        else:
            response = read_reply(self.syntax, toolset, prompt, ids, is_cut)
        if toolset and toolset.called and "tool_calls" not in response.message:
            # Text can be right in many wordings. What can go wrong here is that a call was due.
            return replace(response, likelihood=0.0 if response.failed_call else of_avoiding(steps, self.begins_call))
        return replace(response, likelihood=of_tokens(steps))

    @cached_property
    def begins_call(self) -> Callable[[int], bool]:
        trigger = self.syntax.calls.trigger.strip() if self.syntax.calls else ""

        @cache
        def begins_call(token: int) -> bool:
            text = self.syntax.decode([token]).strip()
            return bool(text and trigger) and (trigger.startswith(text) or text.startswith(trigger))

        return begins_call

    def answer(
        self, prompts: Sequence[Prompt], tasks: Sequence[str], batch_size: int = 32, **generation: object
    ) -> list[str]:
        """Reply to each prompt under the task named for it."""
        return [response.text for response in self.respond(prompts, tasks, batch_size, **generation)]

    def respond(
        self, prompts: Sequence[Prompt], tasks: Sequence[str | None], batch_size: int = 32, **generation: object
    ) -> list[Response]:
        options, new_tokens = self.options(generation)
        requests = list(zip(self.encode(prompts, new_tokens), tasks, strict=True))
        if not new_tokens:
            return [Response.of_text("", is_cut=True)] * len(requests)
        return [first for first, *_ in self.responses(requests, options, batch_size)]


def _outputs(names: list[str], found: Scores, is_by_meaning: bool) -> list[RoutedOutput]:
    scores, losses = found.scores, found.losses
    ranked = torch.cat([scores, torch.full_like(scores[:, :1], torch.inf)], dim=1).topk(2, largest=False).values
    run: list[dict[str, float]] = [{} for _ in scores]
    for (row, task), loss in zip(losses.isfinite().nonzero().tolist(), losses[losses.isfinite()].tolist(), strict=True):
        run[row][names[task]] = loss
    chances = task_chances(scores, is_by_meaning).tolist()
    rows = zip(scores.argmin(1).tolist(), ranked.tolist(), scores.tolist(), run, found.matched, chances, strict=True)
    return [
        RoutedOutput(
            task=names[task] if matched else None,
            text="",
            scores=dict(zip(names, row, strict=True)),
            margin=second - best,
            losses=row_losses,
            confidence=chance if matched else 0.0,
        )
        for task, (best, second), row, row_losses, matched, chance in rows
    ]
