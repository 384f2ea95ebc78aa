"""The ways other than JSON in which chat templates write a call's arguments, and how to read them.

Transformers' `parse_response` takes a description of the reply that few tokenizers have, and its readers give
Python's `False` as text, so these are read here.
"""

from __future__ import annotations

import ast
import json
import re
from dataclasses import dataclass
from typing import Any

from .messages import MAX_NAME
from .schemas import Schema, fits
from .subschemas import applied

CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"{'|'.join(CONSTANTS)}|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"""((?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt])|\\(?:'|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})""")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Notation:
    """Arguments are `before_key KEY after_key VALUE after_value`, with a `separator` between two.

    A value is a literal of Python or of JSON, whichever the model writes, except as the other fields say.

    Attributes:
        quotes: What may stand around an argument that is text. With none, only its schema tells it from a literal.
        escapes: Whether a backslash in such an argument begins an escape.
        is_uniform: Whether nested objects are written as the arguments are: with sorted, bare keys, and those quotes.
    """

    before_key: str
    after_key: str
    after_value: str
    separator: str
    quotes: tuple[str, ...] = ()
    escapes: bool = False
    is_uniform: bool = False

    def read(self, text: str, start: int, schema: Schema) -> tuple[dict[str, Any], int]:
        """The arguments that begin at `start`, and where they end. Raises `ValueError` for a malformed one."""
        reader = _Reader(self, text, start)
        return reader.arguments(schema), reader.position


NOTATIONS = (
    Notation("<parameter=", ">\n", "\n</parameter>\n", ""),  # Qwen3.5, Qwen3-Coder, Nemotron 3
    Notation("", ":", "", ",", ('<|"|>',), is_uniform=True),  # Gemma 4
    Notation("", "=", "", ", ", ("'", '"'), escapes=True),  # LFM2.5, Olmo 3
    Notation("", "=", "", ", ", ("'", '"')),  # the first LFM2.5
)


class _Reader:
    def __init__(self, notation: Notation, text: str, position: int) -> None:
        self.notation = notation
        self.text = text
        self.position = position

    def arguments(self, schema: Schema) -> dict[str, Any]:
        notation = self.notation
        before = re.escape(notation.before_key)
        after = re.escape(notation.after_key.strip())
        letter = r"[^\n]" if before else rf"[^\n{after},(){{}}]"
        arguments: dict[str, Any] = {}
        while key := self._take(rf",?\s*+{before}({letter}{{1,{MAX_NAME}}}?)\s*+{after}"):
            arguments[key[1]] = self._value(is_argument=True) if notation.quotes else self._untyped(key[1], schema)
        return arguments

    def _untyped(self, key: str, schema: Schema) -> object:
        """A literal where the schema takes that, and else the text as it stands."""
        end = self.notation.after_value.strip()
        stop = self.text.index(end, self.position)
        text = self.text[self.position : stop].removeprefix("\n").removesuffix("\n")
        self.position = stop + len(end)
        inner = _Reader(self.notation, text.rstrip(), 0)
        try:
            value = inner._value()
        except ValueError:
            return text
        if inner.position < len(inner.text) or isinstance(value, str):
            return text
        parts = applied(schema, schema)
        listed = [part["properties"][key] for part in parts if key in part.get("properties", ())]
        allowed = listed or [schema.get("additionalProperties", True)]
        return value if any(fits(part, value, schema) for part in allowed) else text

    def _value(self, is_argument: bool = False) -> object:
        text = self._string(is_argument)
        if text is not None:
            return text
        if self._take(r"\["):
            items: list[object] = []
            while not self._is_at_end(r"\]", bool(items)):
                items.append(self._value())
            return items
        if self._take(r"\{"):
            members: dict[str, object] = {}
            while not self._is_at_end(r"\}", bool(members)):
                key = self._key()
                members[key] = self._value()
            return members
        scalar = self._expect(_SCALAR.pattern)[0]
        return CONSTANTS[scalar] if scalar in CONSTANTS else json.loads(scalar)

    def _is_at_end(self, bracket: str, has_items: bool) -> bool:
        if self._take(rf",?\s*{bracket}"):
            return True
        if has_items:
            self._expect(",")
        return False

    def _key(self) -> str:
        key = self._string()
        if key is None:
            key = self._expect(r"[^:{}]+")[0]
        self._expect(":")
        return key

    def _string(self, is_argument: bool = False) -> str | None:
        notation = self.notation
        if notation.is_uniform:
            quote = re.escape(notation.quotes[0])
            found = self._take(f"{quote}(.*?){quote}")
            return found[1] if found else None
        if is_argument and not notation.escapes:  # so a quote ends it only before the next argument or the call's end
            found = self._take(r"""(['"])(.*?)\1(?=\s*(?:,\s*[^\s=,]+=|\)(?:\]|,\s*[^\s(]+\(|\s*[\n<])))""")
            return found[2] if found else None
        found = self._take(r"""(['"])((?:(?!\1)[^\\]|\\.)*)\1""")
        return _ESCAPE.sub(_unescaped, found[2]) if found else None

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Pass over any space and what matches, if it does."""
        space = _SPACE.match(self.text, self.position)
        found = re.compile(pattern, re.DOTALL).match(self.text, space.end() if space else self.position)
        if found:
            self.position = found.end()
        return found

    def _expect(self, pattern: str) -> re.Match[str]:
        found = self._take(pattern)
        if found is None:
            raise ValueError(f"A call's arguments are malformed at character {self.position}.")
        return found


def _unescaped(escape: re.Match[str]) -> str:
    read = json.loads if escape[1] else ast.literal_eval
    return str(read(f'"{escape[0]}"'))
