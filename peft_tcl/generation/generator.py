"""Answer prompts under their tasks, with Transformers' `generate`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from transformers import GenerationConfig

from .._compat import cache_argument
from ..chat.offers import Offer
from ..chat.prompts import EncodedPrompt, Prompt, context_length
from ..chat.replies import Response
from ..chat.syntax import Syntax
from ..chat.tools import Toolset
from ..formats.base import TaskFormat
from ..formats.chat import ChatFormat
from ..formats.likelihood import Step
from ..formats.pairs import PairFormat
from ..formats.state_tracking.format import StateTrackingFormat
from ..formats.state_tracking.schema import Schema
from ..formats.state_tracking.transcript import Transcript
from ..routing.router import Router
from ..utils.grouping import grouped
from .confidence import Likelihoods
from .constraints import Constraint, GrammarProcessor, ends_line, without_tokens
from .decoding import Processor, generate, safe_batches
from .dense import DenseDecoder
from .greedy import GreedyReply, write_greedily
from .options import CHAT_NEW_TOKENS, default_new_tokens, generation_options
from .prefix_cache import PrefixCache

RUN_BATCHES = 16  # whose replies join and leave the same passes, in one process


class Request(NamedTuple):
    """A prompt to answer under a task, or under the base model for None. By default a task has its own tools."""

    prompt: EncodedPrompt
    task: str | None
    offer: Offer | None = None


class Continuation(NamedTuple):
    """A prompt as its task reads it, and the rules for what follows.

    Attributes:
        read: Makes the result from the tokens before the end token, whether they were cut short, and their chances.
        line_tokens: As in `TaskFormat`.
    """

    prompt: EncodedPrompt
    task: str | None
    read: Callable[[list[int], bool, Sequence[Step]], Any]
    constraint: Constraint
    line_tokens: int | None
    banned: Sequence[int] = ()


class Generator:
    """Knows each task's format, and generates under it. It holds for as long as its router does.

    With a `decoder` it serves one thread, and decodes greedily whatever the options, as the server does by default.
    """

    def __init__(self, router: Router, decoder: DenseDecoder | None = None) -> None:
        self.router = router
        self._decoder = decoder
        self.model = router.model
        self.tokenizer = router.tokenizer
        self._own_offers: dict[str | None, Offer | None] = {}

    @cached_property
    def syntax(self) -> Syntax:
        return self.router.format.syntax(self.tokenizer)

    @cached_property
    def _base_syntax(self) -> Syntax:
        native = self.router.format.syntax(self.tokenizer, native=True)
        return self.syntax if native.calls == self.syntax.calls else native

    def syntax_of(self, task: str | None) -> Syntax:
        """The base and imported LoRAs write calls as the base's template does, whatever the tasks have learned."""
        is_foreign = task is None or (task in self.router.imported and task not in self.router.toolsets)
        return self._base_syntax if is_foreign else self.syntax

    @cached_property
    def _renders_replies(self) -> bool:
        return self.router.format.renders_replies(self.tokenizer)

    @cached_property
    def state_formats(self) -> dict[str, StateTrackingFormat]:
        """Those of the stateful tasks, with all their intents."""
        formats = {}
        tokens = self.router.format
        for task in self.router.tasks.names:
            schema = Schema.of(self.router.tasks.bank, task)
            if schema:
                transcript = Transcript(self.tokenizer, tokens.start_token_id, schema.max_length)
                formats[task] = StateTrackingFormat(task, schema, transcript, tokens.end_token_id, schema.slots)
        return formats

    def own_offer(self, task: str | None) -> Offer | None:
        """The tools or the intents that a task has learned. None for a task of pairs."""
        if task not in self._own_offers:
            offer = None
            if task in self.router.toolsets:
                offer = Offer.learned(self.router.toolsets[task])
            elif task in self.router.stateful:
                offer = Offer(Toolset(called={intent: {} for intent in self.state_formats[task].intents}))
            self._own_offers[task] = offer
        return self._own_offers[task]

    def format_of(self, task: str | None, offer: Offer | None) -> TaskFormat:
        """How the task answers if it may call what is on `offer`."""
        if task in self.router.stateful:
            return replace(self.state_formats[task], intents=offer.toolset.called if offer else ())
        if offer is not None:
            return ChatFormat(self.router.format, self.syntax_of(task), offer)
        return PairFormat(self.router.format, self.tokenizer, self.syntax_of(task) if self._renders_replies else None)

    def for_task(
        self, prompt: EncodedPrompt, task: str | None, new_tokens: int | None, offer: Offer | None = None
    ) -> EncodedPrompt:
        """The prompt as this task reads it. It is cut to leave room for `new_tokens`, unless that is None."""
        context = context_length(self.model)
        limit = None if context is None or new_tokens is None else max(context - new_tokens, 1)
        return self.format_of(task, offer or self.own_offer(task)).encode(prompt, limit)

    def banned(self, task: str | None, offer: Offer | None) -> list[int]:
        """The tokens that would begin a call, for a task that has learned some and may make none."""
        has_learned = bool(self.router.toolsets.get(task or "", Toolset()).called)
        may_call = offer is not None and bool(offer.toolset.called)
        return self._call_starts if has_learned and not may_call else []

    @cached_property
    def _call_starts(self) -> list[int]:
        if self.syntax.calls is None:
            return []
        trigger = self.syntax.calls.trigger.strip()
        near = [token for piece, token in self.tokenizer.get_vocab().items() if trigger[:1] in piece]
        texts = {token: self.syntax.decode([token]).strip() for token in near}
        return [token for token, text in texts.items() if text and trigger[: len(text)] == text[: len(trigger)]]

    def options(self, generate_kwargs: Mapping[str, object], has_tools: bool = False) -> tuple[dict[str, Any], int]:
        """The keyword arguments for `generate`, and the most new tokens that they allow.

        `has_tools` says that the caller has given some, which even a bank without any may call.
        """
        toolsets = self.router.toolsets
        defaults = {}
        if has_tools or toolsets:
            defaults["max_new_tokens"] = default_new_tokens(self.model, CHAT_NEW_TOKENS)
        call_ends = []
        if has_tools or any(each.called for each in toolsets.values()):
            call_ends = sorted({each.calls.end_token_id for each in (self.syntax, self._base_syntax) if each.calls})
        options = generation_options(self.model, self.router.format, generate_kwargs, defaults, call_ends)
        return options, options["generation_config"].max_new_tokens

    def respond(
        self, prompts: Sequence[Prompt], tasks: Sequence[str | None], batch_size: int = 32, **generation: object
    ) -> list[Response]:
        """Reply to each prompt under the task named for it."""
        options, new_tokens = self.options(generation)
        encoded = self.router.encode(prompts, new_tokens)
        requests = [Request(prompt, task) for prompt, task in zip(encoded, tasks, strict=True)]
        if not new_tokens:
            return [Response.of_text("", is_cut=True)] * len(requests)
        return [first for first, *_ in self.responses(requests, options, batch_size)]

    def answer(self, prompts: Sequence[Prompt], tasks: Sequence[str], **generation: Any) -> list[str]:
        """The texts of `respond`."""
        return [response.text for response in self.respond(prompts, tasks, **generation)]

    def responses(
        self,
        requests: Sequence[Request],
        options: dict[str, Any],
        batch_size: int,
        constrained: bool = True,
        prefixes: PrefixCache | None = None,
    ) -> list[list[Response]]:
        """For each request, its returned sequences as messages. `prefixes` carries a conversation between calls."""
        new_tokens = options["generation_config"].max_new_tokens
        rows = [self._row(request, new_tokens, constrained) for request in requests]
        return self.write(rows, options, batch_size, prefixes)

    def _row(self, request: Request, new_tokens: int, constrained: bool) -> Continuation:
        prompt, task, offer = request
        offer = offer or self.own_offer(task)
        fitted = self.for_task(prompt, task, new_tokens, offer)
        form = self.format_of(task, offer)
        constraint = Constraint(lambda ids: form.constrain(fitted, ids) if constrained else None, form.end_token_id)
        return Continuation(
            fitted, task, partial(form.read, fitted), constraint, form.line_tokens, self.banned(task, offer)
        )

    def write(
        self,
        rows: Sequence[Continuation],
        options: dict[str, Any],
        batch_size: int,
        prefixes: PrefixCache | None = None,
    ) -> list[list[Any]]:
        """For each row, what it reads in each of its returned sequences."""
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1; got {batch_size}.")
        if self._decoder and not any(row.line_tokens for row in rows):
            order = _by_prefix(rows)
            size = RUN_BATCHES * batch_size
            return self.router.run_batches(
                lambda run: self._write_greedily([rows[index] for index in run], options, batch_size),
                [order[first : first + size] for first in range(0, len(order), size)],
                "Generating",
            )
        if options["generation_config"].stop_strings:
            options = {"tokenizer": self.tokenizer, **options}
        if prefixes is None and any(row.prompt.preamble for row in rows):
            prefixes = PrefixCache(self.model, self.router.tasks)
        if prefixes is not None and not prefixes.is_exact([row.task for row in rows], options):
            prefixes = None

        if prefixes is None:
            order = sorted(range(len(rows)), key=lambda index: -len(rows[index].prompt.ids))
        else:
            order = _by_prefix(rows)
        groups = grouped((rows[index].line_tokens, index) for index in order).values()
        batches = [group[first : first + batch_size] for group in groups for first in range(0, len(group), batch_size)]
        return self.router.run_batches(
            lambda batch: self._generate([rows[index] for index in batch], options, prefixes),
            safe_batches(self.model, batches, [len(row.prompt.ids) for row in rows]),
            "Generating",
        )

    def _processors(self, batch: Sequence[Continuation], likelihoods: Likelihoods) -> list[Processor]:
        processors: list[Processor] = [likelihoods, GrammarProcessor(self.tokenizer, [row.constraint for row in batch])]
        if any(row.banned for row in batch):
            processors.append(partial(without_tokens, [row.banned for row in batch]))
        return processors

    def _write_greedily(self, rows: Sequence[Continuation], options: dict[str, Any], most: int) -> list[list[Any]]:
        assert self._decoder is not None
        config = options["generation_config"]
        noted = [(row, Likelihoods(1)) for row in rows]
        replies = [GreedyReply(row.prompt.ids, row.task, self._processors([row], notes)) for row, notes in noted]
        write_greedily(self.router, self._decoder, replies, _ends(config), config.max_new_tokens, most)
        return [[_read(row, own.written, config, notes, 0)] for (row, notes), own in zip(noted, replies, strict=True)]

    def _generate(
        self, batch: Sequence[Continuation], options: dict[str, Any], prefixes: PrefixCache | None
    ) -> list[list[Any]]:
        prompts = [row.prompt for row in batch]
        tasks = [row.task for row in batch]
        likelihoods = Likelihoods(len(batch))
        processors = self._processors(batch, likelihoods)
        config = copy.deepcopy(options["generation_config"])
        config.max_new_tokens = min(config.max_new_tokens, batch[0].line_tokens or config.max_new_tokens)
        is_enough = self._has_line if batch[0].line_tokens else None
        options = options | {"generation_config": config}
        if prefixes is not None:
            cache = prefixes.filled(prompts, tasks)
            options |= cache_argument(self.model, cache)
        with self.router.tasks.run_as(tasks):
            written = generate(self.model, [prompt.ids for prompt in prompts], options, processors, is_enough)
        if prefixes is not None and len(batch) == 1:
            prefixes.keep(tasks[0], prompts[0].ids + written[0], cache)
        count = len(written) // len(batch)
        return [
            [_read(row, ids, config, likelihoods, number) for ids in written[number * count : (number + 1) * count]]
            for number, row in enumerate(batch)
        ]

    def _has_line(self, row: int, tokens: list[int]) -> bool:
        return ends_line(self.tokenizer, tokens[-1])


def _by_prefix(rows: Sequence[Continuation]) -> list[int]:
    """An order in which each prompt follows the one that it has most in common with."""
    return sorted(range(len(rows)), key=lambda index: (rows[index].task or "", rows[index].prompt.ids))


def _ends(config: GenerationConfig) -> set[int]:
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    return {*ends, config.pad_token_id}


def _read(row: Continuation, ids: list[int], config: GenerationConfig, likelihoods: Likelihoods, number: int) -> Any:
    ends = _ends(config)
    end = next((index for index, token in enumerate(ids) if token in ends), None)
    is_cut = end is None and len(ids) >= config.max_new_tokens
    return row.read(ids[:end], is_cut, likelihoods.along(number, ids if end is None else ids[: end + 1]))
