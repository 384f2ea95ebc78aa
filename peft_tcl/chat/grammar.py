"""Hold the calls in a reply to their tools' schemas, with llguidance. Text outside a call is left free."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase

from .budget import spend
from .cache_scope import current_scope
from .messages import FunctionCall, Message
from .notations import Notation
from .rules import Copied, Rules, quoted
from .schemas import Schema, closed, loosened
from .subschemas import DEFINITIONS, reachable
from .syntax import ANY_ID, ID, CallSyntax, Syntax
from .tools import Toolset, said_pieces

_lock = threading.Lock()
_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, LLTokenizer] = WeakKeyDictionary()
TRIED_CALLS = 200  # of each tool's logged calls, against its grammar
LOOSEST = 2  # the level of `loosened` that takes any object
# Each argument is compiled by itself, with a copy of the definitions. These bound the sums over the arguments.
MAX_COMPILED_PARTS = 10_000
MAX_GRAMMAR_CHARACTERS = 4_000_000
ANY_ORDER = 64  # the most arguments that `Rules` writes once each. Past that, each optional one repeats all later ones.
_SEPARATORS = (", ", ": ")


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


def allowed_tokens(matcher: LLMatcher, size: int) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]  # The parser's state follows.
        raise ValueError(f"The reply cannot be constrained: {cause:.300}. Simplify its schema.")
    return np.unpackbits(bits, count=size, bitorder="little").astype(bool)


def call_grammar(calls: CallSyntax, special: Mapping[str, int], toolset: Toolset, history: Sequence[Message]) -> str:
    """The calls of a turn, from after their trigger up to their end token. No text spells a `special` token.

    A schema that llguidance cannot hold is loosened until it can.
    """
    said = said_pieces(history) if any(toolset.called.values()) else []
    rules = Rules(calls.notation, calls.separators, special, said)

    def literal(text: str) -> str:
        return f" /{ANY_ID}/ ".join(map(rules.markup, ID.split(text)))

    schemas = toolset.schemas
    options = []
    for name, copied in toolset.called.items():
        least = toolset.loosened.get(name, 0)
        level = _level(json.dumps(schemas[name]), tuple(copied), calls.notation, least, current_scope())
        arguments = rules.arguments(closed(loosened(schemas[name], level)), copied)
        options.append(f"{quoted(name)} {literal(calls.middle)} {arguments}")
    more = f"({literal(calls.between)} call)*" if calls.between and toolset.parallel else ""
    start = f"start: {literal(calls.opening.removeprefix(calls.trigger))} call {more} {literal(calls.closing)}"
    return "\n".join([start, f"call: {' | '.join(options)}", *rules.lines])


@lru_cache(maxsize=256)
def _level(schema: str, copied: tuple[str, ...], notation: Notation | None, least: int, scope: str) -> int:
    """The first level of `loosened`, from `least` on, at which llguidance can hold a schema, given as JSON."""
    for level in range(least, LOOSEST):
        if _matcher_of_letters(loosened(json.loads(schema), level), dict.fromkeys(copied, ()), notation):
            return level
    return LOOSEST


def _matcher_of_letters(schema: Schema, copied: Copied, notation: Notation | None) -> LLMatcher | None:
    """A matcher for the arguments alone, byte by byte, if one can be built."""
    rules = Rules(notation, _SEPARATORS, {}, ["said"])
    schema = closed(schema)
    if _is_too_large(schema):
        return None
    try:
        start = f"start: {rules.arguments(schema, copied)}"
    except RecursionError:
        return None
    grammar = "\n".join([start, *rules.lines])
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        return None
    spend(len(grammar) // 20)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()
    return None if matcher.is_error() else matcher


def _is_too_large(schema: Schema) -> bool:
    """For a grammar, before the memory is spent on writing one."""
    arguments = schema.get("properties", {})
    optional = arguments.keys() - set(schema.get("required", ()))
    copies = 1 if len(arguments) <= ANY_ORDER else 1 + len(optional) // 2
    definitions = json.dumps([schema.get(keyword) for keyword in DEFINITIONS])
    characters = len(json.dumps(arguments)) + len(arguments) * len(definitions)
    counts = accumulate(copies * len(reachable(argument, schema)) for argument in arguments.values())
    return copies * characters > MAX_GRAMMAR_CHARACTERS or any(count > MAX_COMPILED_PARTS for count in counts)


def decodable(toolset: Toolset, calls: Mapping[str, Sequence[dict[str, Any]]], note: Callable[[str], None]) -> Toolset:
    """The toolset with each tool's schema loosened until decoding can write the valid ones among its logged `calls`."""
    levels = dict(toolset.loosened)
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
        for level in range(levels.get(name, 0), LOOSEST + 1):
            matcher = _matcher_of_letters(loosened(schema, level), {}, None)
            if matcher and all(matcher.validate_tokens(list(text.encode())) == len(text.encode()) for text in texts):
                break
        if level > levels.get(name, 0):
            left_out = "its patterns and formats" if level == 1 else "its schema"
            note(
                f"decoding cannot hold {name!r} to {left_out}, so a call is checked against that only once it is whole"
            )
            levels[name] = level
    return replace(toolset, loosened=levels)


def begun_call(
    syntax: Syntax,
    history: Sequence[Message],
    toolset: Toolset | None,
    ids: Sequence[int],
    prepared: LLMatcher | None = None,
) -> LLMatcher | None:
    """A matcher for the rest of the calls, if the reply's tokens so far have begun one.

    `prepared` is the result of `call_matcher`, if that is at hand.
    """
    if toolset is None or not toolset.called or (calls := syntax.calls) is None:
        return None
    text = syntax.split(syntax.decode(ids))[1]
    start = calls.start_in(text)
    if start is None:
        return None
    matcher = prepared.deep_copy() if prepared else call_matcher(syntax, history, toolset)
    # The trigger's last token may reach past it. If it has gone wrong there already, the reply will be text.
    matcher.consume_tokens(vocabulary(syntax.template.tokenizer).greedy_tokenize(text[start + len(calls.trigger) :]))
    return matcher


def call_matcher(syntax: Syntax, history: Sequence[Message], toolset: Toolset) -> LLMatcher:
    """A matcher for the calls of a turn, from after their trigger."""
    assert syntax.calls is not None
    tokens = vocabulary(syntax.template.tokenizer)
    special = {token: index for token, index in syntax.template.added.items() if tokens.is_special_token(index)}
    matcher = LLMatcher(tokens, call_grammar(syntax.calls, special, toolset, history), log_level=0)
    allowed_tokens(matcher, 1)  # which raises if the grammar cannot be built
    return matcher
