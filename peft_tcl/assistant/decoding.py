"""Generate the next line of many conversations at once: the change to the state, or the reply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from llguidance import LLMatcher
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..chat.grammar import vocabulary
from ..chat.prompts import EncodedPrompt
from ..formats.state_tracking.state import Exchange, State
from ..generation.constraints import Constraint
from ..generation.generator import Continuation, Generator
from ..routing.router import Router
from .lines import Reading, write_lines

MAX_NEW_TOKENS = 128

OnText = Callable[[str], object]  # takes a reply in pieces, as they are generated


@dataclass(frozen=True)
class Tracked:
    """`change` is what the model wrote. It is `valid` if it parses and the state fits the schema."""

    state: State
    change: str
    valid: bool
    cut_short: bool
    dropped_turns: int


class Decoder:
    """A model and its dialogue tasks. It holds nothing of any conversation."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        constrained: bool = True,
        max_new_tokens: int = MAX_NEW_TOKENS,
        batch_size: int = 32,
        accelerator: Accelerator | None = None,
    ) -> None:
        if max_new_tokens < 1 or batch_size < 1:
            raise ValueError(f"max_new_tokens and batch_size must be 1 or more; got {max_new_tokens} and {batch_size}.")
        self.router = Router(model, tokenizer, accelerator=accelerator)
        self.generator = Generator(self.router)
        self.tokenizer = tokenizer
        self.constrained = constrained
        self.max_new_tokens = max_new_tokens
        self.batch_size = batch_size
        self.formats = self.generator.state_formats
        self.schemas = {task: each.schema for task, each in self.formats.items()}
        self.transcripts = {task: each.transcript for task, each in self.formats.items()}
        if constrained and self.schemas:
            vocabulary(tokenizer)

    def track(
        self, turns: Sequence[tuple[str, Sequence[Exchange], str]], readings: Sequence[Reading] = ()
    ) -> list[Tracked]:
        """For each (task, its exchanges so far, the user's text), the next state.

        A change that the task's format does not accept leaves the slots as they were, and calls nothing.
        `readings`, one for each turn, need a model that is `packed`.
        """
        lines = []
        dropped = []
        for task, history, user in turns:
            ids, first = self.transcripts[task].call_prompt(history, user)
            matcher = self.formats[task].matcher_for(history, user) if self.constrained else None
            lines.append(self._line(task, ids, matcher))
            dropped.append(first)
        tracked = []
        for (task, history, user), ids, first in zip(turns, self._write(lines, readings), dropped, strict=True):
            text = self.formats[task].decode(ids)
            state = self.formats[task].state_after(history, text, self.constrained)
            if state is not None and self.formats[task].unsaid_identifiers(state, history, [user]):
                state = None
            valid = state is not None and self.schemas[task].fits(state)
            unchanged = State(task, None, history[-1].state.slots if history else {})
            change, line_break, _ = text.partition("\n")
            tracked.append(Tracked(state or unchanged, change.strip(), valid, not line_break, first))
        return tracked

    def word(
        self, histories: Sequence[Sequence[Exchange]], on_text: OnText | None = None, readings: Sequence[Reading] = ()
    ) -> list[str]:
        """The reply for the last exchange of each history. `on_text` follows that of a single history."""
        formats = [self.formats[history[-1].state.task] for history in histories]
        pairs = zip(formats, histories, strict=True)
        lines = [self._line(form.task, form.transcript.reply_prompt(history)) for form, history in pairs]
        streamer = Streamer(formats[0].reply_in, on_text) if on_text else None
        written = self._write(lines, readings, streamer)
        return [form.reply_in(ids) for form, ids in zip(formats, written, strict=True)]

    def _line(self, task: str, prompt: list[int], matcher: LLMatcher | None = None) -> Continuation:
        """A line is constrained from its first token, or not at all."""
        constraint = Constraint(lambda written: None if written else matcher, self.router.format.end_token_id)
        limit = min(self.max_new_tokens, self.formats[task].line_tokens)
        return Continuation(EncodedPrompt(prompt, []), task, lambda ids, *_: ids, constraint, limit)

    def _write(
        self, lines: Sequence[Continuation], readings: Sequence[Reading], streamer: Streamer | None = None
    ) -> list[list[int]]:
        """The tokens of each line, with its line break if the model got that far."""
        options, _ = self.generator.options({"max_new_tokens": self.max_new_tokens, "streamer": streamer})
        if readings:
            return write_lines(self.router, lines, readings, options["generation_config"].eos_token_id)
        return [ids for (ids,) in self.generator.write(lines, options, self.batch_size)]


class Streamer:
    """A streamer for `generate`, whose pieces add up to exactly what `decode` makes of all the new tokens."""

    def __init__(self, decode: Callable[[list[int]], str], on_text: OnText) -> None:
        self.decode = decode
        self.on_text = on_text
        self.ids: list[int] | None = None  # until the prompt has passed
        self.sent = 0

    def put(self, tokens: torch.Tensor) -> None:
        self.ids = [] if self.ids is None else self.ids + tokens.flatten().tolist()
        self.send(self.decode(self.ids).rstrip("\ufffd").rstrip())  # a character can span several tokens

    def end(self) -> None:
        self.send(self.decode(self.ids or []))

    def send(self, text: str) -> None:
        """Pass on what is new of the whole text so far."""
        if len(text) > self.sent:
            piece = text[self.sent :]
            self.sent = len(text)
            self.on_text(piece)
