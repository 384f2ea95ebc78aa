"""How a call in JSON is likely to go on, by its tool's schema and the values in the conversation."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from os.path import commonprefix
from typing import NamedTuple

from ..chat.messages import Message
from ..chat.nesting import containers
from ..chat.schemas import Schema
from ..chat.syntax import CallSyntax
from ..chat.tools import Toolset

# Rough chances that a piece is what the model writes. Where the schema leaves no choice, it is 1.
NEXT_KEY = 0.8
NAMED_VALUE = 0.85
KNOWN_VALUE = 0.7
REST_OF_VALUE = 0.85
END_OF_VALUE = 0.6

# To the end of a word, less any "'s", or of a name.
_NAME_GOES_ON = r"(?:[\w&:/@+-]|'(?!s\b))*(?:\.\w+)*(?: (?:[A-Z][\w'&-]*|of(?= [A-Z])))*"
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_decode = json.JSONDecoder().raw_decode
_dumps = partial(json.dumps, ensure_ascii=False)


class Piece(NamedTuple):
    text: str
    chance: float


def _agree(first: str, second: str) -> bool:
    """Whether one is the start of the other."""
    return first.startswith(second) or second.startswith(first)


class CallDrafter:
    """For one reply."""

    def __init__(self, calls: CallSyntax, toolset: Toolset, history: Sequence[Message]) -> None:
        self._calls = calls
        self._schemas = {name: schema for name, schema in toolset.schemas.items() if name in toolset.called}
        self._history = history[::-1]
        self._enums: dict[int, list[str]] = {}  # as JSON, by the identity of the schema's list
        self._named_values: dict[int, str | None] = {}  # likewise

    def following(self, text: str) -> Iterator[Piece] | None:
        """What comes after a reply's `text`, as far as it can be guessed. None outside a call's top level."""
        _, is_call, call = text.rpartition(self._calls.trigger)
        opening = self._calls.opening.removeprefix(self._calls.trigger)
        heads = {name: f"{opening}{name}{self._calls.middle}{{" for name in self._schemas}
        names = [name for name, head in heads.items() if is_call and _agree(head, call)]
        if not names:
            return None
        head = heads[names[0]]
        given, tail = self._whole_pairs(call[len(head) :])
        _, _, value = tail.partition(self._calls.separators[1])
        if tail.startswith("}") or value.startswith(("{", "[")):
            return None
        shared = max(len(commonprefix([heads[name] for name in names])), len(call))  # noqa: RUF071, these are no paths
        start = [Piece(head[len(call) : shared], 1.0), Piece(head[shared:], 1 / len(names))]
        return chain(start, self._rest(names[0], given, tail))

    def _whole_pairs(self, text: str) -> tuple[list[str], str]:
        """The keys that have their values, and the text after those."""
        comma, colon = self._calls.separators
        keys: list[str] = []
        with suppress(ValueError, RecursionError):
            while True:
                key, end = _decode(text, len(comma) if keys else 0)
                _, end = _decode(text, end + len(colon))
                keys.append(str(key))
                text = text[end:]
        return keys, text

    def _rest(self, name: str, given: list[str], tail: str) -> Iterator[Piece]:
        """A task writes its arguments in the schema's order. It leaves out optional ones that it left out before."""
        comma, colon = self._calls.separators
        schema = self._schemas[name]
        properties = {key: each if isinstance(each, dict) else {} for key, each in schema.get("properties", {}).items()}
        required = schema.get("required", ())
        usual = {*required, *self._last_arguments.get(name, ())}
        keys = list(properties)
        left = keys[keys.index(given[-1]) + 1 :] if given and given[-1] in properties else keys
        lead = comma if given else ""
        chance = 1.0
        for key in left:
            opening = f"{lead}{_dumps(key)}{colon}"
            is_begun = len(tail) > len(lead) + 1 and _agree(opening, tail)
            chance = chance if key in required else NEXT_KEY
            if not (is_begun or (key in usual and opening.startswith(tail))):
                continue
            yield Piece(opening[len(tail) :], 1.0 if is_begun else chance)
            begun = tail[len(opening) :]
            if not begun and properties[key].get("type") == "string":
                begun = '"'
                yield Piece(begun, 1.0)
            value = self._rest_of_value(key, properties[key], begun)
            if value is None:
                return
            yield value
            tail = ""
            lead = comma
            chance = 1.0
        if not tail:
            yield Piece(f"}}{self._calls.closing}", chance)

    def _rest_of_value(self, key: str, schema: Schema, begun: str) -> Piece | None:
        own = [*self._values.get(key, ()), *([_dumps(schema["default"])] if "default" in schema else ())]
        listed = self._listed(schema.get("enum", ()))
        if begun in ("", '"'):
            named = self._named(schema.get("enum", ()))
            if named is not None:
                return Piece(_dumps(named)[len(begun) :], NAMED_VALUE)
            value = next((each for each in own if each.startswith(begun)), None)
            return None if value is None else Piece(value[len(begun) :], KNOWN_VALUE)
        fitting = [value for value in listed if value.startswith(begun)]
        if len(fitting) == 1:
            return Piece(fitting[0][len(begun) :], 1.0)
        others = (value for values in self._values.values() for value in values)
        for value in chain(own, fitting, others):
            if value.startswith(begun):
                return Piece(value[len(begun) :], REST_OF_VALUE)
        if not begun.startswith('"'):
            return None
        for text in self._texts:
            found = re.search(rf"(?<!\w){re.escape(begun[1:])}({_NAME_GOES_ON})", text)
            if found:
                return Piece(f'{found[1]}"', REST_OF_VALUE)
        return Piece('"', END_OF_VALUE)

    def _named(self, enum: Sequence[object]) -> str | None:
        """The first of its words that the last messages have, the latest message first."""
        if id(enum) not in self._named_values:
            words = {value.lower(): value for value in enum if isinstance(value, str) and value.isalpha()}
            self._named_values[id(enum)] = next((words[word] for word in self._last_words if word in words), None)
        return self._named_values[id(enum)]

    def _listed(self, enum: Sequence[object]) -> list[str]:
        if id(enum) not in self._enums:
            self._enums[id(enum)] = list(map(_dumps, enum))
        return self._enums[id(enum)]

    @cached_property
    def _texts(self) -> list[str]:
        """With numbers as a call has them."""
        return [_THOUSANDS.sub("", message["content"]) for message in self._history]

    @cached_property
    def _last_words(self) -> list[str]:
        texts = (message["content"] for message in self._history[:2] if message["role"] != "tool")
        return [word for text in texts for word in re.findall(r"\w+", text.lower())]

    @cached_property
    def _last_arguments(self) -> dict[str, dict[str, object]]:
        calls = (call["function"] for message in self._history[::-1] for call in message.get("tool_calls", ()))
        return {call["name"]: call["arguments"] for call in calls}

    @cached_property
    def _values(self) -> dict[str, list[str]]:
        """By key and as JSON, those of earlier calls and results. The latest message comes first."""
        values = defaultdict(list)
        for message in self._history:
            objects: list[object] = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            with suppress(ValueError, RecursionError):
                objects += containers(json.loads(message["content"])) if message["role"] == "tool" else ()
            for key, value in (pair for each in objects if isinstance(each, dict) for pair in each.items()):
                if not isinstance(value, dict | list):
                    values[key].append(_dumps(value))
        return values
