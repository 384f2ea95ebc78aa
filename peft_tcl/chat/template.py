"""Render messages through a chat template, keeping track of whose text is where."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from .messages import Message, Tool
from .sources import markers_in, with_listing
from .tokens import SPLIT, EncodedPrompt, Span, guarded, tokenised

# Noncharacters that stand around a message's text while it is rendered.
_USER, _OTHER, _END = "\ufdd1", "\ufdd2", "\ufdd3"
_MARKS = re.compile(f"[{_USER}{_OTHER}{_END}]")
_RESERVED = re.compile(f"[{SPLIT}{_USER}{_OTHER}{_END}]")
QUESTION: Message = {"role": "user", "content": "Question"}
ANSWER = "Answer"
_TOOL: Tool = {"type": "function", "function": {"name": "a_tool", "parameters": {"type": "object", "properties": {}}}}


def call_id(position: int) -> str:
    """What a template sees as the id of a turn's call. Mistral's prints it, and a random one could not be learned."""
    return f"call{position:05d}"


@dataclass(frozen=True)
class Rendered:
    """`own` has the spans of the messages' text, and `first_turn` and `last_turn` those of the user's."""

    text: str
    own: list[Span]
    first_turn: Span | None
    last_turn: Span | None


class Template:
    """A chat template on its tokenizer. Whatever a message holds, it never renders as a marker of a role or a call."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, source: str, start_token_id: int, end_token_id: int) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.start_token_id = start_token_id
        self.added = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        self.special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special_ids = {self.added[token] for token in self.special}
        self._end_token = tokenizer.convert_ids_to_tokens(end_token_id)
        own = {token for token in self.added if len(token.strip()) > 2 and token in source}
        self.markers = any_of({*self.special, *own, *markers_in(source)})
        self.special_tokens = any_of(self.special)
        self._tools: list[Tool] | None = None

    def listing(self, tools: list[Tool]) -> Template:
        """The template with these schemas in its prompts."""
        return self._with(self.listing_source, tools) if tools else self

    @cached_property
    def listing_source(self) -> str:
        """The source, with a place for schemas if it has none."""
        has_place = _TOOL["function"]["name"] in self._with(self.source, [_TOOL]).render([QUESTION]).text
        return self.source if has_place else with_listing(self.source)

    def _with(self, source: str, tools: list[Tool]) -> Template:
        other = copy.copy(self)
        for name in ("head", "_example"):  # which were cached without these tools
            vars(other).pop(name, None)
        other.source = source
        # Many templates fail on a tool that has no description.
        functions = [{"name": "", "description": "", **tool["function"]} for tool in tools]
        other._tools = self._guarded([{"type": "function", "function": function} for function in functions])
        return other

    def render(self, messages: Sequence[Message], as_prompt: bool = True) -> Rendered:
        """With `as_prompt`, the text ends where the assistant's next turn begins. Else that turn is the last."""
        ids: dict[str, str] = {}
        turns = [self._prepared(message, ids) for message in messages]
        try:
            marked: str = self.tokenizer.apply_chat_template(
                turns, self._tools, chat_template=self.source, tokenize=False, add_generation_prompt=as_prompt
            )
        except (TemplateError, TypeError) as error:
            others = [message for message in messages if message["role"] != "system"]
            is_system = 0 < len(others) < len(messages) and bool(self.render(others, as_prompt))
            fix = "Move the system text into the first user turn" if is_system else "Change those turns"
            raise ValueError(f"the model's chat template refuses it ({error}). {fix}, or use another model.") from None
        own = []
        users = []
        opened = None
        for count, mark in enumerate(_MARKS.finditer(marked)):
            if mark[0] != _END:
                opened = mark[0], mark.start() - count
            elif opened:
                own.append((opened[1], mark.start() - count))
                users += own[-1:] if opened[0] == _USER else []
                opened = None
        return Rendered(_MARKS.sub("", marked), own, min(users, default=None), max(users, default=None))

    def _prepared(self, message: Message, ids: dict[str, str]) -> dict[str, object]:
        role = message["role"]
        turn: dict[str, Any] = self._guarded({key: value for key, value in message.items() if key != "weight"})
        if role == "assistant":  # whose own markup, such as `<think>`, is the template's to read
            turn["content"] = guarded(_RESERVED.sub("", message["content"]), self.special_tokens)
        if role != "tool" and (text := turn["content"].strip()):  # inside the spaces, which a template may trim
            turn["content"] = turn["content"].replace(text, f"{_USER if role == 'user' else _OTHER}{text}{_END}", 1)
        for position, call in enumerate(turn.get("tool_calls", ())):
            ids[call["id"]] = call["id"] = call_id(position)
        if "tool_call_id" in turn:
            turn["tool_call_id"] = ids.get(turn["tool_call_id"], call_id(0))
        return turn

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._guarded, value))
        return guarded(_RESERVED.sub("", value), self.markers) if isinstance(value, str) else value

    def prompt(self, messages: Sequence[Message]) -> EncodedPrompt:
        rendered = self.render(messages)
        turns = [rendered.first_turn or (0, 0), rendered.last_turn or (0, 0)]
        ids, (first_turn, last_turn, *spans) = self.tokens(rendered.text, [*turns, *rendered.own])
        own = [False] * len(ids)
        for start, end in spans:
            own[start:end] = [True] * (end - start)
        preamble = first_turn[0] if self._tools else 0
        return EncodedPrompt(ids, own, messages, last_turn if rendered.last_turn else None, preamble=preamble)

    def tokens(self, text: str, spans: Sequence[Span] = ()) -> tuple[list[int], list[Span]]:
        """`tokenised`, after a start token if the template puts nothing first: a first token cannot be scored."""
        ids, found = tokenised(self.tokenizer, text, spans)
        if self._puts_text_first:
            return [self.start_token_id, *ids], [(start + 1, end + 1) for start, end in found]
        return ids, found

    @cached_property
    def alternates(self) -> bool:
        """Whether the template refuses two turns of one speaker in a row."""
        try:
            self.render([QUESTION, QUESTION])
        except ValueError:
            return True
        return False

    @cached_property
    def _puts_text_first(self) -> bool:
        return self.render([QUESTION]).text.lstrip().startswith(QUESTION["content"])

    def turn(self, history: Sequence[Message], reply: Message) -> tuple[Rendered, str]:
        """The prompt that `history` gives, and what the model has to write after it for `reply`, with its end token."""
        prompt = self.render(history)
        whole = self.render([*history, reply], as_prompt=False).text
        if whole.startswith(prompt.text):
            return prompt, self._closed(whole[len(prompt.text) :])
        # The template renders the history otherwise once the reply follows, as Mistral's moves the system text.
        return prompt, self.completion(reply)

    def completion(self, reply: Message) -> str:
        """What the model has to write for `reply`, after any prompt."""
        whole = self.render([QUESTION, reply], as_prompt=False).text
        if whole.startswith(self.head):
            return self._closed(whole[len(self.head) :])
        if "reasoning_content" not in reply:
            raise ValueError("the model's chat template renders this reply as no continuation of its own prompt.")
        plain = reply.copy()  # the prompt has closed the reasoning, as under `enable_thinking=False`
        del plain["reasoning_content"]
        return self.completion(plain)

    @cached_property
    def _example(self) -> str:
        return self.render([QUESTION, {"role": "assistant", "content": ANSWER}], as_prompt=False).text

    @cached_property
    def head(self) -> str:
        """What the prompt of a one-turn example and the whole example both start with."""
        return os.path.commonprefix([self.render([QUESTION]).text, self._example])  # noqa: RUF071

    @property
    def overhang(self) -> int:
        """The characters at the end of a prompt whose tokens a finished turn lacks, as an open `<think>`."""
        prompt = self.render([QUESTION]).text
        ids, whole = (tokenised(self.tokenizer, text)[0] for text in (prompt, self._example))
        shared = next((index for index, (a, b) in enumerate(zip(ids, whole, strict=False)) if a != b), len(ids))
        text = self.tokenizer.decode(ids[shared:], clean_up_tokenization_spaces=False)
        is_after_question = prompt.rpartition(QUESTION["content"])[2].endswith(text)
        return len(text) if is_after_question else 0

    @cached_property
    def closing(self) -> tuple[str, str]:
        """The token with which the template ends the assistant's turn, if it has one, and the text after that."""
        closing = self._example.rpartition(ANSWER)[2]
        end = any_of({token for token in self.added if token.strip()}).match(closing.lstrip(SPLIT).lstrip())
        return (end[0], closing.partition(end[0])[2]) if end else ("", closing)

    def _closed(self, text: str) -> str:
        end, rest = self.closing
        return text.removesuffix(rest) + ("" if end else self._end_token)


def any_of(texts: set[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` that is there."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
