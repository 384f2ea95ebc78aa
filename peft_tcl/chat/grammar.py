"""Hold the calls in a reply to their tools' schemas, with llguidance. Text outside a call is left free."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from .messages import FunctionCall, Message
from .schemas import Schema, closed, loosened
from .syntax import ANY_ID, ID, CallSyntax, Syntax
from .template import any_of
from .tools import Toolset, said_pieces

_lock = threading.Lock()
_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, LLTokenizer] = WeakKeyDictionary()
TRIED_CALLS = 200  # of each tool's logged calls, against its grammar
_REMARKS = {"description", "title", "default", "examples"}  # keywords that rule no value out
_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", *_REMARKS}


def vocabulary(tokenizer: PreTrainedTokenizerBase) -> LLTokenizer:
    """The tokenizer as llguidance needs it. Building it takes about a second, so conversations share it."""
    with _lock:
        if tokenizer not in _vocabularies:
            try:
                _vocabularies[tokenizer] = from_tokenizer(tokenizer)
            except ValueError as error:
                raise ValueError(
                    f"Calls cannot be constrained with this tokenizer ({error!s:.120}). It takes a byte-level or "
                    "byte-fallback one. Pass constrained=False (--unconstrained)."
                ) from error
        return _vocabularies[tokenizer]


def quoted(text: str) -> str:
    """Text as a literal of a grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def allowed_tokens(matcher: LLMatcher, size: int) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
    if matcher.is_error():
        raise ValueError(f"The call cannot be constrained: {matcher.get_error():.300}. Pass constrained=False.")
    return np.unpackbits(bits, count=size, bitorder="little").astype(bool)


def call_grammar(calls: CallSyntax, special: Mapping[str, int], toolset: Toolset, history: Sequence[Message]) -> str:
    """The calls of a turn, from after their trigger up to their end token. No text spells a `special` token."""

    def literal(text: str) -> str:
        marked = any_of(set(special)).sub(lambda token: f"\0<[{special[token[0]]}]>\0", ID.sub(f"\0/{ANY_ID}/\0", text))
        return " ".join(part if index % 2 else quoted(part) for index, part in enumerate(marked.split("\0")) if part)

    schemas = {name: loosened(schema, toolset.loosened.get(name, 0)) for name, schema in toolset.schemas.items()}
    options = [
        f"{quoted(name)} {literal(calls.middle)} {_arguments(closed(schemas[name]), copied, calls.separators)}"
        for name, copied in toolset.called.items()
    ]
    more = f"({literal(calls.between)} call)*" if calls.between and toolset.parallel else ""
    lines = [
        f"start: {literal(calls.opening.removeprefix(calls.trigger))} call {more} {literal(calls.closing)}",
        f"call: {' | '.join(options)}",
    ]
    if any(toolset.called.values()):
        # A line break stays raw, so that no value can reach across one. The quotes belong to the terminal, because
        # llguidance's lexer would not give back a span's end.
        chunks = [piece if piece == "\n" else quoted(piece)[1:-1] for piece in said_pieces(history)]
        spans = json.dumps(
            {"substring_chunks": [each.replace("\\u007f", "\x7f") for each in chunks]}, ensure_ascii=False
        )
        lines += [f"SPAN: %regex {spans}", r'SAID: "\"" (SPAN & /[^\s]([^\n]*[^\s])?/) "\""']
    return "\n".join(lines)


def _arguments(schema: Schema, copied: Mapping[str, Sequence[str]], separators: tuple[str, str]) -> str:
    """An object as llguidance would write it, but that its `copied` properties take only what was said."""
    style = {"whitespace_flexible": False, "item_separator": separators[0], "key_separator": separators[1]}
    shared = {"x-guidance": style | {"lenient": True, "coerce_one_of": True}}
    refers_to_root = re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
    if not copied or refers_to_root or set(schema) - _OBJECT or schema.get("additionalProperties") is not False:
        return f"%json {json.dumps(schema | shared)}"
    shared |= {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    items = []
    for key, part in schema["properties"].items():
        part = part if isinstance(part, dict) else {}
        if key in copied and "string" in (types := _free_types(part)) and types <= {"string", "null"}:
            known = [*copied[key], *[None] * ("null" in types)]
            value = " | ".join(["SAID", *(quoted(json.dumps(each, ensure_ascii=False)) for each in known)])
        else:
            value = f"%json {json.dumps(part | shared)}"
        name = json.dumps(key, ensure_ascii=False) + separators[1]
        items.append((f"{quoted(name)} ({value})", key in schema.get("required", ())))
    # Any property up to the first required one may come first, and has no comma before it.
    later = [f"({quoted(separators[0])} {item}){'' if is_required else '?'}" for item, is_required in items]
    needed = [index for index, (_, is_required) in enumerate(items) if is_required]
    firsts = [
        " ".join([item, *later[index + 1 :]])
        for index, (item, _) in enumerate(items[: min(needed, default=len(items)) + 1])
    ]
    return f'"{{" ({" | ".join(firsts)}){"" if needed else "?"} "}}"' if items else '"{}"'


def _free_types(schema: object) -> set[str]:
    """The types of a schema that says no more of a value than that, and else `{"?"}`."""
    if not isinstance(schema, dict):
        return {"?"}
    said = {key: value for key, value in schema.items() if key not in _REMARKS and (key, value) != ("minLength", 1)}
    if said.keys() == {"anyOf"}:
        return {kind for branch in said["anyOf"] for kind in _free_types(branch)}
    return {"?"} if said.keys() != {"type"} else {said["type"]} if isinstance(said["type"], str) else {*said["type"]}


def decodable(toolset: Toolset, calls: Mapping[str, Sequence[dict[str, Any]]], note: Callable[[str], None]) -> Toolset:
    """The toolset with each tool's schema loosened until decoding can write the valid ones among its logged `calls`."""
    levels, letters = dict(toolset.loosened), LLTokenizer("byte")
    for name, logged in calls.items():
        schema = toolset.schemas[name]
        functions: list[FunctionCall] = [{"name": name, "arguments": each} for each in logged[:TRIED_CALLS]]
        valid = [function for function in functions if not toolset.fault_of(function, is_closed=True)]
        message: Message = {"role": "assistant", "content": ""}
        message["tool_calls"] = [{"id": "", "type": "function", "function": function} for function in valid]
        texts = [
            json.dumps(call["function"]["arguments"], ensure_ascii=False)
            for call in toolset.ordered(message)["tool_calls"]
        ]
        for level in range(levels.get(name, 0), 3):
            grammar = f"start: {_arguments(closed(loosened(schema, level)), {}, (', ', ': '))}"
            matcher = LLMatcher(letters, grammar, log_level=0)
            if not matcher.is_error() and all(
                matcher.validate_tokens(list(text.encode())) == len(text.encode()) for text in texts
            ):
                break
        if level > levels.get(name, 0):
            left_out = "its patterns and formats" if level == 1 else "its schema"
            note(
                f"decoding cannot hold {name!r} to {left_out}, so a call is checked against that only once it is whole"
            )
            levels[name] = level
    return replace(toolset, loosened=levels)


class CallProcessor(LogitsProcessor):
    """For one `generate` call: once a row begins a call, it can only finish valid ones. Beams are followed too.

    Args:
        requests: For each prompt, its conversation and its task's tools.
    """

    def __init__(self, syntax: Syntax, requests: Sequence[tuple[Sequence[Message], Toolset | None]]) -> None:
        assert syntax.calls is not None
        self.syntax, self.calls, self.requests = syntax, syntax.calls, requests
        self.vocabulary = vocabulary(syntax.template.tokenizer)
        self.prompt_length: int | None = None
        self.matchers: dict[tuple[int, ...], LLMatcher] = {}  # by the prompt's number and the tokens so far

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.prompt_length = self.prompt_length or input_ids.shape[1]
        allowed, matchers = np.ones(scores.shape, dtype=bool), {}
        for row, tokens in enumerate(input_ids[:, self.prompt_length :].tolist()):
            key = (row * len(self.requests) // len(input_ids), *tokens)
            if self.calls.end_token_id in tokens or (matcher := self._matcher(key)) is None:
                continue
            matchers[key] = matcher
            if not matcher.is_error():
                allowed[row] = allowed_tokens(matcher, scores.shape[1])
                allowed[row, self.vocabulary.eos_token] = False
                allowed[row, self.calls.end_token_id] = matcher.is_accepting()
        self.matchers = matchers
        return scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)

    def _matcher(self, key: tuple[int, ...]) -> LLMatcher | None:
        if key[:-1] in self.matchers:
            matcher = self.matchers[key[:-1]].deep_copy()
            matcher.consume_token(key[-1])
            return matcher
        return begun_call(self.syntax, *self.requests[key[0]], key[1:])


def begun_call(
    syntax: Syntax, history: Sequence[Message], toolset: Toolset | None, ids: Sequence[int]
) -> LLMatcher | None:
    """A matcher for the rest of the calls, if the reply's tokens so far have begun one."""
    if toolset is None or not toolset.called or (calls := syntax.calls) is None:
        return None
    text = syntax.split(syntax.decode(ids))[1]
    if (start := calls.start_in(text)) is None:
        return None
    tokens = vocabulary(syntax.template.tokenizer)
    special = {token: index for token, index in syntax.template.added.items() if tokens.is_special_token(index)}
    matcher = LLMatcher(tokens, call_grammar(calls, special, toolset, history), log_level=0)
    allowed_tokens(matcher, 1)  # which raises if the grammar cannot be built
    # The trigger's last token may reach past it. If it has gone wrong there already, the reply will be text.
    matcher.consume_tokens(tokens.greedy_tokenize(text[start + len(calls.trigger) :]))
    return matcher
