"""Rows of JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator

from peft_tcl.data._columns import Row

_SPACE = re.compile(r"[\s\ufeff]*")  # Files joined with `cat` keep their byte-order marks.

# Numbers stay as typed. Objects come as tuples of pairs, because a dict would hide a repeated key.
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,  # A bare NaN is pandas' missing value.
    object_pairs_hook=tuple,
)


def json_rows(text: str, source: str) -> Iterator[Row]:
    """Yield the objects of a text that holds one after another, or arrays of them."""
    line, counted = 1, 0
    for start, value in _values(text, source):
        line += text.count("\n", counted, start)
        counted = start
        if not isinstance(value, tuple):
            raise ValueError(
                f'{source}, line {line}: expected an object, such as {{"prompt": "..."}}, '
                f"but found {text[start : start + 40].splitlines()[0]!r}. Write each example as one object."
            )
        header, cells = zip(*value, strict=True) if value else ((), ())
        yield Row(f"line {line}", header, cells)


def _values(text: str, source: str) -> Iterator[tuple[int, object]]:
    """Yield each value with its offset. An outer array is taken item by item, so that every item has a line."""
    position = _skip(text, 0)
    while position < len(text):
        if text[position] != "[":
            value, end = _decode(text, source, position)
            yield position, value
            position = _skip(text, end)
            continue
        position = _skip(text, position + 1)
        while not text.startswith("]", position):
            value, end = _decode(text, source, position)
            yield position, value
            position = _skip(text, end)
            if text.startswith(",", position):
                position = _skip(text, position + 1)
            elif not text.startswith("]", position):
                raise _invalid(text, source, end, end, "Expecting ',' or ']'")
        position = _skip(text, position + 1)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _decode(text: str, source: str, position: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, position)
    except json.JSONDecodeError as error:
        raise _invalid(text, source, position, error.pos, error.msg.removesuffix(" at")) from None
    except RecursionError:
        raise _invalid(text, source, position, position, "Nested too deeply") from None


def _invalid(text: str, source: str, start: int, position: int, cause: str) -> ValueError:
    # An unclosed object is noticed only on a later line, so name the line where it starts as well.
    first, last = (text.count("\n", 0, offset) + 1 for offset in (start, position))
    column = position - text.rfind("\n", 0, position)
    where = f"column {column}" if first == last else f"line {last}, column {column}"
    return ValueError(
        f"{source}, line {first}: not valid JSON ({cause} at {where}). Check the quotes, commas and brackets there."
    )
