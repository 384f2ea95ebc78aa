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

from ...chat.messages import FunctionCall, Message
from ...chat.tools import Schema, Toolset, pieces

Value = str | int | float
Talk = Sequence[Message]


def variations(conversations: Sequence[Talk], toolset: Toolset, seed: int) -> Iterator[list[Message]]:
    """Distinct ones, of each conversation that ends in a call. All get their first before any gets its second."""
    random = Random(f"{seed}/variations")
    talks = [each for each in conversations if each and "tool_calls" in each[-1]]
    random.shuffle(talks)
    values: dict[str, dict[str, list[Value]]] = defaultdict(lambda: defaultdict(list))
    for talk in talks:
        for key, value in _said(talk).items():
            values[_call(talk)["name"]][key].append(value)
    names, schemas = (_call(talk)["name"] for talk in talks), toolset.schemas
    each = [_of(talk, schemas.get(name, {}), values[name], random) for talk, name in zip(talks, names, strict=True)]
    seen = {repr(talk[:-1]) for talk in conversations}
    for varied in filter(None, chain.from_iterable(zip_longest(*each))):
        is_whole = all(turn["content"].strip() for turn in varied if turn["role"] == "user")
        if is_whole and (request := repr(varied[:-1])) not in seen:
            seen.add(request)
            yield varied


def _of(talk: Talk, schema: Schema, values: Mapping[str, list[Value]], random: Random) -> Iterator[list[Message]]:
    """In turn with an argument less, with other values, and with an argument more. `values` are said in some talk."""
    said, arguments = _said(talk), _call(talk)["arguments"]
    optional = [key for key in said if key not in schema.get("required", ())]
    absent = [key for key in values if key not in arguments]
    others = {key: _others(said[key], values[key], schema.get("properties", {}).get(key)) for key in said}

    def swapped() -> list[Message]:
        varied = list(talk)
        for key in filter(others.get, others):
            varied = _replaced(varied, key, random.choice(others[key]))
        return varied

    less = (_replaced(talk, key, None) for key in random.sample(optional, len(optional)))
    more = (_added(talk, key, random.choice(values[key])) for key in random.sample(absent, len(absent)))
    return filter(None, chain.from_iterable(zip_longest(less, (swapped() for _ in range(4)), more)))


def _others(value: Value, said: Sequence[Value], schema: object) -> list[Value]:
    listed = schema.get("enum", ()) if isinstance(schema, dict) else ()
    return [each for each in (*said, *listed) if type(each) is type(value) and each not in (value, "")]


def _call(talk: Talk) -> FunctionCall:
    return talk[-1]["tool_calls"][-1]["function"]


def _said(talk: Talk) -> dict[str, Value]:
    """The arguments of the last call whose values stand in an earlier turn, in any case."""
    heard = _marked("\n".join(turn["content"] for turn in talk[:-1] if turn["role"] != "system"))
    return {
        key: value
        for key, value in _call(talk)["arguments"].items()
        if type(value) in (str, int, float) and str(value).strip() and _pattern(value).search(heard)
    }


def _replaced(talk: Talk, key: str, value: Value | None) -> list[Message]:
    """With another value for a said argument, or with none."""
    arguments = _call(talk)["arguments"]
    pattern = _pattern(arguments[key])

    def reworded(turn: Message) -> Message:
        text = pattern.sub(lambda found: "\0" if value is None else f"{found[1]}{value}\0", _marked(turn["content"]))
        return turn if turn["role"] == "system" else {**turn, "content": text.replace("\0", "")}

    kept = {name: each for name, each in arguments.items() if name != key}
    return [*map(reworded, talk[:-1]), _calling(talk[-1], kept if value is None else {**arguments, key: value})]


def _added(talk: Talk, key: str, value: Value) -> list[Message]:
    """With one more argument, whose value ends the user's last turn."""
    last = max((index for index, turn in enumerate(talk) if turn["role"] == "user"), default=None)
    turns: list[Message] = [
        {**turn, "content": f"{turn['content']} {value}."} if index == last else turn for index, turn in enumerate(talk)
    ]
    return [*turns[:-1], _calling(talk[-1], {**_call(talk)["arguments"], key: value})]


def _calling(reply: Message, arguments: dict[str, object]) -> Message:
    *first, last = reply["tool_calls"]
    return {**reply, "tool_calls": [*first, {**last, "function": {**last["function"], "arguments": arguments}}]}


def _marked(text: str) -> str:
    """With a mark around every word, so that a value is found only whole."""
    return "\0".join(["", *pieces(text), ""])


def _pattern(value: Value) -> re.Pattern[str]:
    return re.compile("((?:\0 )?)" + re.escape(_marked(str(value))), re.IGNORECASE)
