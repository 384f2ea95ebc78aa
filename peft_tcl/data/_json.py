"""Rows of JSON and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from peft_tcl.data._rows import MAX_RECORD_CHARACTERS, Block, Broken, Item, Row, check_unfinished
from peft_tcl.data._text import NOT_UTF8, decoded, is_damaged, positions

_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.
_ARRAY_OF_ROWS = re.compile(r'\[\s*(?:\]|\Z|\{(?!\s*"role"\s*:\s*"\w+"\s*,\s*"content"))')
_MAX_KEYS = 200
_DECISIVE = {"task", "prompt", "completion", "messages"}


class _Number(str):
    """A number as it was typed."""


# Objects come as tuples of pairs, because a dict would hide a repeated key.
_DECODER = json.JSONDecoder(
    parse_int=_Number,
    parse_float=_Number,
    parse_constant=lambda name: None if name == "NaN" else name,  # A bare NaN is pandas' missing value.
    object_pairs_hook=tuple,
)


class Value(NamedTuple):
    """A value at the top of a file or of its outer array, with objects as tuples of pairs and numbers as text."""

    place: str
    parsed: object
    text: str


class Scanner:
    """Takes values from blocks of lines, one after another or from arrays. One may span any number of blocks."""

    def __init__(self, source: str, line: int = 1) -> None:
        self.source, self.line = source, line
        self._rest = ""  # An unfinished value, which starts on `line`.
        self._tried = 0  # Its length when it was last parsed.
        self._in_array = self._after_item = False

    @property
    def is_between_values(self) -> bool:
        return not self._rest and not self._in_array

    def all_values(self, blocks: Iterable[bytes]) -> Iterator[Value | Broken]:
        for block in blocks:
            yield from self.values(block)
        yield from self.values(b"", is_last=True)

    def values(self, block: bytes, is_last: bool = False) -> Iterator[Value | Broken]:
        """Yield the values that this block completes. Raises where it is unclear at which line the next one starts."""
        text = self._rest = self._rest + decoded(block)
        # Or one huge value would be parsed once for each block.
        if len(text) < min(2 * self._tried, MAX_RECORD_CHARACTERS) and not is_last:
            return
        position, counted, end_of_text = 0, 0, len(text.rstrip())
        may_be_damaged = is_damaged(text)
        while (position := _skip(text, position)) < len(text):
            self.line += text.count("\n", counted, position)
            counted = position
            if self._is_punctuation(text, position):
                position += 1
                continue
            place = f"line {self.line}"
            try:
                if self._after_item:
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
                parsed, end = _decode(text, position)
            except json.JSONDecodeError as error:
                if error.pos >= end_of_text and not is_last:
                    break
                cause = _invalid(text, position, error, self.line)
                end = text.find("\n", position) + 1 or len(text)
                if self._in_array or text[position:end].strip() == "{":
                    raise ValueError(f"{self.source}, {place}: {cause}") from None
                yield Broken(place, cause)
            else:
                self._after_item = self._in_array
                is_sound = not (may_be_damaged and is_damaged(text[position:end]))
                yield Value(place, parsed, text[position:end]) if is_sound else Broken(place, NOT_UTF8)
            position = end
        if is_last and self._in_array:
            raise ValueError(f"{self.source}, line {self.line - 1}: not valid JSON (no ']' ends the list). Add it.")
        self.line += text.count("\n", counted, position)
        self._rest = text[position:]
        self._tried = len(self._rest)
        check_unfinished(self._tried, self.source, self.line)

    def _is_punctuation(self, text: str, position: int) -> bool:
        """Step into or out of the outer array, or over a comma in it."""
        if not self._in_array:
            self._in_array = text[position] == "[" and _ARRAY_OF_ROWS.match(text, position) is not None
            return self._in_array
        if text[position] == "]" or (text[position] == "," and self._after_item):
            self._in_array, self._after_item = text[position] == ",", False
            return True
        return False


def json_items(blocks: Iterable[bytes], source: str) -> Iterator[Item]:
    """Yield the objects of a text. Once their keys are known, a block with one on each line is parsed in one call."""
    scanner = Scanner(source)
    keys: dict[str, bool] = {}  # Whether each has held only text.
    for block in blocks:
        if scanner.is_between_values and (whole := _whole_block(block, keys, source, scanner.line)):
            scanner.line += len(whole.numbers)
            yield whole
            continue
        for value in scanner.values(block):
            if isinstance(value, Value) and isinstance(value.parsed, tuple) and len(keys) <= _MAX_KEYS:
                for key, cell in value.parsed:
                    keys[key] = keys.get(key, True) and (cell is None or type(cell) is str)
            yield _row(value)
    yield from map(_row, scanner.values(b"", is_last=True))


def object_of(value: Value) -> tuple[tuple[str, object], ...]:
    """The keys and values of an object. Raises for any other value."""
    if not isinstance(value.parsed, tuple):
        raise ValueError(
            f'expected an object, such as {{"prompt": "..."}}, but found {value.text[:40].splitlines()[0]!r}. '
            "Write each example as one object."
        )
    return value.parsed


def _row(value: Value | Broken) -> Row | Broken:
    if isinstance(value, Broken):
        return value
    try:
        if isinstance(value.parsed, list) and value.parsed and isinstance(value.parsed[0], tuple):
            return Row(value.place, ("messages",), [json.loads(value.text)])
        pairs = object_of(value)
        header, cells = zip(*pairs, strict=True) if pairs else ((), ())
        if any(isinstance(cell, tuple | list) for cell in cells):  # Within these, a number is a number.
            typed = json.loads(value.text)
            cells = tuple(typed[key] if isinstance(cell, tuple | list) else cell for key, cell in pairs)
    except (ValueError, RecursionError) as error:
        return Broken(value.place, str(error))
    return Row(value.place, header, cells)


def _whole_block(block: bytes, keys: dict[str, bool], source: str, line: int) -> Block | None:
    """The block, if each of its lines is an object with no other keys than these, and none of them twice."""
    if not 0 < len(keys) <= _MAX_KEYS:
        return None
    header = tuple(keys)
    names = [f"field{index}" for index in range(len(header))]
    fields = [(name, str | None if keys[key] else msgspec.Raw, None) for name, key in zip(names, header, strict=True)]
    try:
        record = msgspec.defstruct(
            "Record", fields, rename=dict(zip(names, header, strict=True)), forbid_unknown_fields=True, gc=False
        )
        records: list[Any] = msgspec.json.Decoder(record).decode_lines(block)
        pa.array([block]).cast(pa.string())  # Checks the UTF-8 of what was not parsed.
    except (ValueError, RecursionError):
        return None
    data = np.frombuffer(block, np.uint8)
    if len(records) != len(positions(data, "\n")):
        return None
    cells = [list(map(attrgetter(name), records)) for name in names]
    if _may_repeat_a_key(
        block, {key: len(records) - values.count(None) for key, values in zip(header, cells, strict=True)}
    ):
        return None

    def column(index: int) -> pa.Array:
        if keys[header[index]]:
            return pa.array(cells[index], pa.string())
        texts = [None if raw is None or (text := bytes(raw)) == b"null" else text for raw in cells[index]]
        return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.binary()).view(pa.string()))

    rows = partial(map, _row, Scanner(source, line).all_values([block]))
    return Block(header, column, "line", np.arange(line, line + len(records)), rows)


def _may_repeat_a_key(block: bytes, counts: dict[str, int]) -> bool:
    """Tell whether a key that makes the example is spelled more often than it has a value. msgspec keeps the last."""
    data = np.frombuffer(block, np.uint8)
    if np.count_nonzero(data[positions(data, ":") - 1] <= ord('"')) <= sum(counts.values()):
        return False  # Every key ends in a quote or a space, and a colon. This is much quicker than the search below.
    return any(block.count(f'"{key}":'.encode()) > counts[key] for key in counts.keys() & _DECISIVE)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _decode(text: str, position: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise json.JSONDecodeError("Nested too deeply", text, position) from None


def _invalid(text: str, start: int, error: json.JSONDecodeError, line: int) -> str:
    # An unclosed object is noticed only on a later line, so that line is named as well.
    below = text.count("\n", start, error.pos)
    where = f"line {line + below}, column {error.colno}" if below else f"column {error.colno}"
    return f"not valid JSON ({error.msg.removesuffix(' at')} at {where}). Check the quotes, commas and brackets there."
