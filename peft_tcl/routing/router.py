"""The steps of routing on one model: encode prompts, score them, choose their tasks, and answer."""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from accelerate import Accelerator
from torch import nn
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedTokenizerBase

from .._compat import cache_argument
from ..bank.manifest import DIALOGUE, STOCK_LORA
from ..chat.grammar import CallProcessor
from ..chat.offers import Offer
from ..chat.prompts import EncodedPrompt, Prompt, PromptFormat, context_length, prompt_with_tools
from ..chat.replies import AssistantMessage, FinishReason, Response, read_reply, why_ungrounded
from ..chat.syntax import Syntax
from ..chat.tools import Toolset
from ..kernels.losses import causal_lm
from .batching import Result, run_batches
from .choice import Rule, Scorers, Scores, by_loss, by_scorers, conversation_in, with_pins
from .confidence import Likelihoods, Step, of_calls, of_tokens, task_chances
from .evidence import Evidence, WordScores
from .generation import BannedTokens, default_new_tokens, generation_options, left_padded, safe_batches
from .pins import Pins
from .prefix_cache import PrefixCache
from .scoring import ScoredRow, completion_row, loss_sums, prompt_row, scoring_batches
from .shortlist import MARGIN, MAX_CANDIDATES
from .sketch import Sketches
from .tasks import Tasks, without_dropout
from .turns import UserTurn
from .viterbi import SWITCH_COST

logger = logging.getLogger(__name__)

CHAT_NEW_TOKENS = 256  # by default, where a reply may hold calls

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
            where no task matches.
        refusal: Why a call was withheld, if one was. The message then has it too, and no `tool_calls`.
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


class Request(NamedTuple):
    """A prompt to answer under a task, or under the base model for None. By default a task has its own tools."""

    prompt: EncodedPrompt
    task: str | None
    offer: Offer | None = None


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
        self.stateful = {name for name, info in records.items() if DIALOGUE in info}
        self.learned_replies_only = self.imported | self.stateful
        if self.toolsets and self.tasks.single_model:
            self.toolsets = dict.fromkeys(self.tasks.names, Toolset.union(self.toolsets.values()))

    @cached_property
    def syntax(self) -> Syntax:
        return self.format.syntax(self.tokenizer)

    @cached_property
    def _base_syntax(self) -> Syntax:
        native = self.format.syntax(self.tokenizer, native=True)
        return self.syntax if native.calls == self.syntax.calls else native

    def syntax_of(self, task: str | None) -> Syntax:
        """The base and imported LoRAs write calls as the base's template does, whatever the tasks have learned."""
        is_foreign = task is None or (task in self.imported and task not in self.toolsets)
        return self._base_syntax if is_foreign else self.syntax

    @property
    def call_ends(self) -> list[int]:
        """The tokens that end a turn of calls."""
        return sorted({each.calls.end_token_id for each in (self.syntax, self._base_syntax) if each.calls})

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

    def own_offer(self, task: str | None) -> Offer | None:
        """The tools that a task of conversations has learned."""
        toolset = self.toolsets.get(task or "")
        return Offer.learned(toolset) if toolset else None

    def for_task(
        self, prompt: EncodedPrompt, task: str | None, new_tokens: int | None, offer: Offer | None = None
    ) -> EncodedPrompt:
        """The prompt as this task reads it: with any schemas of the `offer`, and its calls in that one's form.

        A lone request has its markers guarded, if the task could take them for turns of a conversation. The prompt
        is cut to leave room for `new_tokens`, unless that is None.
        """
        context, offer = context_length(self.model), offer or self.own_offer(task)
        limit = None if context is None or new_tokens is None else max(context - new_tokens, 1)
        if offer is None:
            return prompt
        messages = offer.shown(prompt.messages)
        if offer.listed:
            return prompt_with_tools(self.syntax_of(task), messages, offer.listed, limit)
        is_unguarded = len(messages) == 1 and self.format.chat_template is None
        if not is_unguarded and messages == list(prompt.messages):
            return prompt
        return self.format.encode_prompts(self.tokenizer, [messages], ["A prompt"], limit, as_chat=True)[0]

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
            known = self._no_losses(len(prompts))
        scorers = None if exact else self.scorers
        if scorers is not None:
            conversations = [conversation_in(prompt, self.tokenizer) for prompt in prompts]
            found = by_scorers(self, scorers, conversations, rule, known)
        else:
            found = by_loss(self, prompts, known)
            if pins := None if exact else Pins.of(self.tasks.bank):
                found = [with_pins(each, pins, prompt, rule) for each, prompt in zip(found, prompts, strict=True)]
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
        if evidence := Evidence.of(bank):
            return evidence
        sketches = None if bank is None else Sketches.of(bank)
        has_later_turns = [task in self.toolsets or task in self.stateful for task in self.tasks.names]
        return sketches and WordScores(sketches, has_later_turns)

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
        chance = float(task_chances(found.by_turn[turn][None], by_meaning=isinstance(scorers, Evidence)))
        return RoutedOutput(task, "", scores, second - best, losses, confidence=chance)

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

    def options(self, generate_kwargs: Mapping[str, object], has_tools: bool = False) -> tuple[dict[str, Any], int]:
        """The keyword arguments for `generate`, and the most new tokens that they allow.

        `has_tools` says that the caller has given some, which even a bank without any may call.
        """
        may_call = has_tools or any(each.called for each in self.toolsets.values())
        is_chat = has_tools or self.toolsets
        defaults = {"max_new_tokens": default_new_tokens(self.model, CHAT_NEW_TOKENS)} if is_chat else {}
        options = generation_options(
            self.model, self.format, generate_kwargs, defaults, self.call_ends if may_call else ()
        )
        return options, options["generation_config"].max_new_tokens

    def responses(
        self,
        requests: Sequence[Request | tuple[EncodedPrompt, str | None]],
        options: dict[str, Any],
        batch_size: int,
        constrained: bool = True,
        prefixes: PrefixCache | None = None,
    ) -> list[list[Response]]:
        """For each request, its returned sequences as messages. `prefixes` carries a conversation between calls."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1; got {batch_size}.")
        config = options["generation_config"]
        if config.stop_strings:
            options = {"tokenizer": self.tokenizer, **options}
        fitted = [self._fitted(Request(*request), config.max_new_tokens) for request in requests]
        if prefixes is None and any(each.prompt.preamble for each in fitted):
            prefixes = PrefixCache(self.model, self.tasks)
        if prefixes is not None and not prefixes.is_exact([each.task for each in fitted], options):
            prefixes = None

        if prefixes is None:
            order = sorted(range(len(fitted)), key=lambda index: -len(fitted[index].prompt.ids))
        else:  # Each prompt then follows the one that it has most in common with.
            order = sorted(range(len(fitted)), key=lambda index: (fitted[index].task or "", fitted[index].prompt.ids))
        groups: dict[bool, list[int]] = {}  # A batch is held to one syntax of calls.
        for index in order:
            is_apart = fitted[index].offer is not None and self.syntax_of(fitted[index].task) is not self.syntax
            groups.setdefault(is_apart, []).append(index)
        batches = [
            rows[first : first + batch_size] for rows in groups.values() for first in range(0, len(rows), batch_size)
        ]
        return self._run(
            lambda batch: self._generate([fitted[index] for index in batch], options, constrained, prefixes),
            safe_batches(self.model, batches, [len(each.prompt.ids) for each in fitted]),
            "Generating",
        )

    def _fitted(self, request: Request, new_tokens: int) -> Request:
        offer = request.offer or self.own_offer(request.task)
        return Request(self.for_task(request.prompt, request.task, new_tokens, offer), request.task, offer)

    def _generate(
        self, batch: Sequence[Request], options: dict[str, Any], constrained: bool, prefixes: PrefixCache | None
    ) -> list[list[Response]]:
        prompts, tasks = [each.prompt for each in batch], [each.task for each in batch]
        inputs = left_padded(prompts, self.model.device)
        width = inputs["input_ids"].shape[1]
        likelihoods = Likelihoods(len(batch), width)
        processors = LogitsProcessorList([*options.get("logits_processor", ()), likelihoods])
        toolsets = [each.offer.toolset if each.offer else None for each in batch]
        callers = [task for task, each in zip(tasks, toolsets, strict=True) if each and each.called]
        if constrained and callers and (syntax := self.syntax_of(callers[0])).calls:
            histories = [prompt.messages for prompt in prompts]
            processors.append(CallProcessor(syntax, list(zip(histories, toolsets, strict=True))))
        if any(banned := [self.banned(each.task, each.offer) for each in batch]):
            processors.append(BannedTokens(banned))
        options = options | {"logits_processor": processors}
        if prefixes is not None:
            cache = prefixes.filled(prompts, tasks)
            options |= cache_argument(self.model, cache)
        with self.tasks.run_as(tasks):
            output = self.model.generate(**inputs, **options)
        sequences = getattr(output, "sequences", output)
        if prefixes is not None and len(batch) == 1:
            prefixes.keep(tasks[0], sequences[0].tolist(), cache)
        rows = sequences[:, width:].view(len(batch), -1, sequences.shape[1] - width).tolist()
        return [
            [self._response(request, ids, options["generation_config"], likelihoods, number) for ids in row]
            for number, (request, row) in enumerate(zip(batch, rows, strict=True))
        ]

    def _response(
        self, request: Request, ids: list[int], config: GenerationConfig, likelihoods: Likelihoods, row: int
    ) -> Response:
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        end = next((index for index, token in enumerate(ids) if token in (*ends, config.pad_token_id)), None)
        is_cut = end is None and len(ids) >= config.max_new_tokens
        steps = likelihoods.along(row, ids if end is None else ids[: end + 1])
        return self.read(request, ids[:end], is_cut, steps)

    def read(self, request: Request, ids: list[int], is_cut: bool, steps: Sequence[Step]) -> Response:
        """The message in generated tokens, which lack the end token, and its likelihood."""
        prompt, task, offer = request
        if offer is None and not self.renders_replies:
            response = Response.of_text(self.format.decode_completion(self.tokenizer, ids), is_cut)
        else:
            response = read_reply(self.syntax_of(task), offer.toolset if offer else None, prompt.ids, ids, is_cut)
        if offer is not None and "tool_calls" in response.message:
            if reason := why_ungrounded(response, offer.toolset, prompt.messages):
                return replace(offer.returned(response).withheld(reason), likelihood=0.0, ids=())
            likelihood = of_calls(self.syntax_of(task), prompt.messages, response, steps)
            return replace(offer.returned(response), likelihood=likelihood)
        return replace(response, likelihood=0.0 if response.failed_call else of_tokens(steps))

    def banned(self, task: str | None, offer: Offer | None) -> list[int]:
        """The tokens that would begin a call, for a task that has learned some and may make none."""
        has_learned = bool(self.toolsets.get(task or "", Toolset()).called)
        return self._call_starts if has_learned and not (offer and offer.toolset.called) else []

    @cached_property
    def _call_starts(self) -> list[int]:
        if self.syntax.calls is None:
            return []
        trigger = self.syntax.calls.trigger.strip()
        near = [token for piece, token in self.tokenizer.get_vocab().items() if trigger[:1] in piece]
        texts = {token: self.syntax.decode([token]).strip() for token in near}
        return [token for token, text in texts.items() if text and trigger[: len(text)] == text[: len(trigger)]]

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
