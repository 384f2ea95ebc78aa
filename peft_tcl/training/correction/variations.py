"""Conversations that differ from a correction only in an argument of its call, and in the words that say it.

The cheapest way to learn a missing argument is to add it to every call. The same conversation without those words,
and without the argument, rules that out. No request that a task writes for itself comes as close.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from random import Random
from typing import TypeGuard

from ...chat.messages import FunctionCall, Message
from ...chat.schemas import Schema
from ...chat.tools import Toolset, pieces

Value = str | int | float
Talk = Sequence[Message]
SPEAKERS = ("user", "assistant")  # whose words are varied
SHORT = 3  # characters, up to which a value is easily another word too, as "on", "US" and 2 are


def variations(conversations: Sequence[Talk], toolset: Toolset, seed: int) -> Iterator[list[Message]]:
    """Distinct ones, of each conversation that ends in a call. All get their first before any gets its second."""
    random = Random(f"{seed}/variations")
    talks = [each for each in conversations if each and "tool_calls" in each[-1]]
    random.shuffle(talks)
    values: dict[str, dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for talk in talks:
        for key, value in _said(talk).items():
            values[_call(talk)["name"]][key].append(value)
    names = (_call(talk)["name"] for talk in talks)
    schemas = toolset.schemas
    each = [_of(talk, schemas.get(name, {}), values[name], random) for talk, name in zip(talks, names, strict=True)]
    seen = {repr(talk[:-1]) for talk in conversations}
    for varied in filter(None, chain.from_iterable(zip_longest(*each))):
        is_whole = all(turn["content"].strip() for turn in varied if turn["role"] == "user")
        if is_whole and (request := repr(varied[:-1])) not in seen:
            seen.add(request)
            yield varied


def _of(talk: Talk, schema: Schema, values: Mapping[str, list[Value]], random: Random) -> Iterator[list[Message]]:
    """In turn with an argument less, with other values, and with an argument more. `values` are said in some talk."""
    said = _said(talk)
    arguments = _call(talk)["arguments"]
    optional = [key for key in said if key not in schema.get("required", ())]
    # Words at the end of the user's turn would bear on every call that follows it.
    is_only_call = len(talk) > 1 and talk[-2]["role"] == "user" and len(talk[-1]["tool_calls"]) == 1
    absent = [key for key in values if key not in arguments and is_only_call]
    listed = {key: [*values[key], *_listed(schema.get("properties", {}).get(key))] for key in said}
    others = {
        key: [each for each in listed[key] if type(each) is type(value) and each not in (value, "")]
        for key, value in said.items()
    }

    def swapped() -> list[Message]:
        return _replaced(talk, {key: random.choice(each) for key, each in others.items() if each})

    less = (_replaced(talk, {key: None}) for key in random.sample(optional, len(optional)))
    more = (_added(talk, key, random.choice(values[key])) for key in random.sample(absent, len(absent)))
    swaps = (swapped() for _ in range(4) if any(others.values()))
    return filter(None, chain.from_iterable(zip_longest(less, swaps, more)))


def _listed(schema: object) -> list[Value]:
    if not isinstance(schema, dict):
        return []
    return [*schema.get("enum", ()), *chain.from_iterable(map(_listed, schema.get("anyOf", ())))]


def _call(talk: Talk) -> FunctionCall:
    return talk[-1]["tool_calls"][-1]["function"]


def _said(talk: Talk) -> dict[str, Value]:
    """The arguments of the last call that can change alone, with their words.

    Such a value stands in an earlier turn, once in a turn if it is short. It is no part of another argument of any
    call, nor is one a part of it.
    """
    heard = [_marked(turn["content"]) for turn in talk[:-1] if turn["role"] in SPEAKERS]
    *earlier, last = (call["function"]["arguments"] for turn in talk for call in turn.get("tool_calls", ()))

    def stands_alone(key: str, value: Value) -> bool:
        pattern = re.compile(_pattern(value))
        most = max((len(pattern.findall(text)) for text in heard), default=0)
        others = list(_values([earlier, {**last, key: None}]))
        pairs = (pair for other in others for pair in ((value, other), (other, value)))
        is_shared = any(re.search(_pattern(part), _marked(str(whole))) for part, whole in pairs)
        return (most == 1 if len(str(value)) <= SHORT else most > 0) and not is_shared

    return {key: value for key, value in last.items() if _is_value(value) and stands_alone(key, value)}


def _is_value(value: object) -> TypeGuard[Value]:
    return type(value) in (str, int, float) and bool(str(value).strip())


def _values(part: object) -> Iterator[Value]:
    if isinstance(part, dict | list):
        yield from chain.from_iterable(map(_values, part.values() if isinstance(part, dict) else part))
    elif _is_value(part):
        yield part


def _replaced(talk: Talk, changes: Mapping[str, Value | None]) -> list[Message]:
    """With other values for said arguments, or with none. One pass, so that no new value is taken for an old one."""
    arguments = _call(talk)["arguments"]
    new = list(changes.values())
    pattern = re.compile(f"((?:\0 )?)(?:{'|'.join(f'({_pattern(arguments[key])})' for key in changes)})")

    def words(found: re.Match[str]) -> str:
        value = next(each for each, old in zip(new, found.groups()[1:], strict=True) if old)
        return "" if value is None else f"{found[1]}{value}"

    def reworded(turn: Message) -> Message:
        if turn["role"] not in SPEAKERS:
            return turn
        return {**turn, "content": pattern.sub(words, _marked(turn["content"])).replace("\0", "")}

    kept = {key: each for key, each in {**arguments, **changes}.items() if each is not None or key not in changes}
    return [*map(reworded, talk[:-1]), _calling(talk[-1], kept)]


def _added(talk: Talk, key: str, value: Value) -> list[Message]:
    """With one more argument, whose value ends the user's last turn."""
    asking: Message = {**talk[-2], "content": f"{talk[-2]['content']} {value}."}
    return [*talk[:-2], asking, _calling(talk[-1], {**_call(talk)["arguments"], key: value})]


def _calling(reply: Message, arguments: dict[str, object]) -> Message:
    *first, last = reply["tool_calls"]
    return {**reply, "tool_calls": [*first, {**last, "function": {**last["function"], "arguments": arguments}}]}


def _marked(text: str) -> str:
    """With a mark around every word, so that a value is found only whole."""
    return "\0".join(["", *pieces(text), ""])


def _pattern(value: Value) -> str:
    """For marked text. It finds no part of a time, date or fraction, and a code such as "US" only in capitals."""
    text = str(value)
    flag = "" if len(text) <= SHORT and text.isupper() else "i"
    return rf"(?<!\d\0[-:./,])(?{flag}:{re.escape(_marked(text)[:-1])})(?=\0)(?!\0[-:./,]\0\d)"
