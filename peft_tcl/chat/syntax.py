"""How a template writes reasoning and calls, found by rendering examples, and how to read a reply back."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from .messages import FunctionCall, Message, ToolCall
from .notations import NOTATIONS, Notation
from .schemas import Schema
from .template import ANSWER, QUESTION, Template, call_id
from .tokens import SPLIT, tokenised

ID = re.compile(r"call\d{5}")  # where a template prints a call's id
ANY_ID = "[A-Za-z0-9]{9}"
_REASON, _RESULT, _NAME = "Reason", "Result", "some_tool"
_ARGUMENTS = {"a": "x", "b": [1, True]}
_ESCAPED_ARGUMENTS = {**_ARGUMENTS, "a": "x\\n"}  # which tell a notation with escapes from one without


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening NAME middle ARGUMENTS`, then `between NAME middle ARGUMENTS` for each other, then `closing`.

    `between` is None where a turn has one call at most. `trigger` is the start of `opening` that tells a call from
    text: anywhere in a reply if it `is_marker`, and else only at its start. The arguments are JSON, or else in
    `notation`, and their brackets are then part of the text around them.
    """

    opening: str
    middle: str
    between: str | None
    closing: str
    end_token_id: int
    separators: tuple[str, str]  # in the arguments' JSON, after an item and after a key
    trigger: str
    is_marker: bool
    notation: Notation | None = None
    follows_text: bool = True  # False if the template puts a turn's words after its calls

    def start_in(self, text: str) -> int | None:
        start = text.find(self.trigger)
        return start if start >= 0 and (self.is_marker or not text[:start].strip()) else None

    def parse(self, text: str, schemas: Mapping[str, Schema] | None = None) -> list[FunctionCall] | None:
        """The calls that are all of `text`, if it is that. `schemas` give the types that a notation does not show."""
        calls: list[FunctionCall] = []
        lead = self.opening
        position = 0
        while found := re.compile(f"{_loosely(lead)}([^\\n]+?){_loosely(self.middle)}").match(text, position):
            try:
                arguments, position = self._arguments(text, found.end(), (schemas or {}).get(found[1], {}))
            except (ValueError, RecursionError):
                return None
            calls.append({"name": found[1], "arguments": arguments})
            if re.compile(_loosely(self.closing)).fullmatch(text, position):
                return calls
            lead = self.between or self.opening
        return None

    def _arguments(self, text: str, start: int, schema: Schema) -> tuple[Any, int]:
        if self.notation is None:
            return json.JSONDecoder().raw_decode(text, start)
        return self.notation.read(text, start, schema)


@dataclass(frozen=True)
class Syntax:
    """A reply is any reasoning between the two texts of `reasoning`, then `answer` and its text, then any calls."""

    template: Template
    answer: str
    reasoning: tuple[str, str] | None
    calls: CallSyntax | None  # None if the template has no calls, or none that can be read

    @classmethod
    def of(cls, template: Template) -> Syntax:
        answer = _written(template, {"role": "assistant", "content": ANSWER}).rpartition(ANSWER)[0]
        thought = _written(template, {"role": "assistant", "content": ANSWER, "reasoning_content": _REASON})
        text_only = cls(template, answer, _reasoning(thought.rpartition(ANSWER)[0], answer), None)
        try:
            calls = text_only._call_syntax()
            if calls and calls.notation and not text_only.reasoning:  # Gemma 4's shows it only before a call
                thought = _written(template, {**_calling(1), "reasoning_content": _REASON})
                return cls(template, answer, _reasoning(thought.partition(calls.trigger)[0], answer), calls)
            return replace(text_only, calls=calls)
        except ValueError:
            return text_only

    def _call_syntax(self) -> CallSyntax | None:
        template = self.template
        sample, notation, separators, dumped = self._sample()
        one = _calling(1, sample)
        result: Message = {"role": "tool", "content": _RESULT, "tool_call_id": call_id(0), "name": _NAME}
        text = self.split(_written(template, one))[1]
        found = re.fullmatch(f"(.+?){_NAME}(.+?){re.escape(dumped)}(.*)", text, re.DOTALL)
        ends = [token for token in template.added if token.strip() and text.endswith(token)]
        if (
            not found
            or not ends
            or text.count(_NAME) > 1
            or _RESULT not in template.render([QUESTION, one, result]).text
        ):
            return None
        opening = found[1].lstrip()
        middle = found[2]
        end = max(ends, key=len)
        try:
            two = _written(template, _calling(2, sample)).partition(dumped)[2]
        except ValueError:
            two = ""
        between = two.partition(_NAME)[0] if _NAME in two else None
        marker = template.markers.match(opening)
        trigger = marker[0] if marker else re.sub(r"\W*$", "", opening)
        closing = found[3].removesuffix(end)
        calls = CallSyntax(opening, middle, between, closing, template.added[end], separators, trigger, bool(marker))
        if notation is None:
            return calls
        with_text = _written(template, {**one, "content": ANSWER})
        return replace(calls, notation=notation, follows_text=ANSWER not in with_text.partition(_NAME)[2])

    def _sample(self) -> tuple[dict[str, Any], Notation | None, tuple[str, str], str]:
        """Some arguments, with the notation, the separators and the text that the template gives them."""
        text = _written(self.template, _calling(1))
        for separators in ((", ", ": "), (",", ":")):
            dumped = json.dumps(_ARGUMENTS, separators=separators)
            if dumped in text:
                return _ARGUMENTS, None, separators, dumped
        text = _written(self.template, _calling(1, _ESCAPED_ARGUMENTS)).partition(_NAME)[2]
        for notation in NOTATIONS:
            start = text.find(f"{notation.before_key}a{notation.after_key}")
            with suppress(ValueError):
                arguments, end = notation.read(text, start, {}) if start >= 0 else ({}, 0)
                if arguments == _ESCAPED_ARGUMENTS:
                    # Reading stops before the space that ends the last value.
                    end += len(notation.after_value) - len(notation.after_value.rstrip())
                    return arguments, notation, (", ", ": "), text[start:end]
        raise ValueError("the template writes calls in no known notation.")

    def call_opening(self) -> list[int]:
        """The first tokens of a reply that is a call, up to the one that shows it to be."""
        assert self.calls is not None
        head = self.template.head
        text = head + self.template.completion(_calling(1))
        ids, [(start, _)] = tokenised(self.template.tokenizer, text, [(len(head), len(text))])
        begun = (ids[start:end] for end in range(start + 1, len(ids)))
        return next(each for each in begun if self.calls.start_in(self.split(self.decode(each))[1]) is not None)

    def decode(self, ids: Sequence[int]) -> str:
        """Generated tokens as text, with those special tokens that are part of this syntax."""
        template = self.template
        calls = self.calls
        parts = [self.answer, *(self.reasoning or ())]
        parts += [calls.opening, calls.middle, calls.between or "", calls.closing] if calls else []
        parts += calls.notation.quotes if calls and calls.notation else ()
        wanted = {template.added[token] for token in template.special_tokens.findall("".join(parts))}
        kept = [token for token in ids if token in wanted or token not in template.special_ids]
        return template.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def split(self, text: str) -> tuple[str, str]:
        """A reply's reasoning, and the rest of it. While the reasoning is open, there is no rest."""
        if self.reasoning and text.lstrip().startswith(self.reasoning[0]):
            thought, closed, rest = text.lstrip().removeprefix(self.reasoning[0]).partition(self.reasoning[1])
            if closed or self.reasoning[0] or self.reasoning[1] in self.answer:
                return thought.strip(), rest.lstrip("\n").removeprefix(self.answer)
        return "", text.removeprefix(self.answer)


def _written(template: Template, reply: Message) -> str:
    return template.completion(reply).replace(SPLIT, "")


def _reasoning(thought: str, answer: str) -> tuple[str, str] | None:
    """What opens and closes the reasoning in the start of a reply, if that has any."""
    before, found, after = thought.partition(_REASON)
    closing = after.removesuffix(answer).strip() or after.strip()
    return (before.strip(), closing) if found and closing else None


def _calling(count: int, arguments: dict[str, Any] = _ARGUMENTS) -> Message:
    function: FunctionCall = {"name": _NAME, "arguments": arguments}
    calls: list[ToolCall] = [{"id": call_id(index), "type": "function", "function": function} for index in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _loosely(text: str) -> str:
    """A pattern for a part of the syntax, with any id and any spacing."""
    return r"\s*" + ANY_ID.join(r"\s*".join(map(re.escape, part.split())) for part in ID.split(text)) + r"\s*"
