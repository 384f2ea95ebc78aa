"""JSON and JSON Lines: objects one after another, or lists of them."""

import json
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from peft_tcl.data.columns import Columns
from peft_tcl.data.file_types import FileType, register_file_type
from peft_tcl.data.files import WRONG_ENCODING, File, is_damaged
from peft_tcl.data.records import BrokenRecord, Record, Table
from peft_tcl.data.size_limits import check_unfinished

SUFFIXES = (".jsonl", ".ndjson", ".json")
READ_CHARACTERS = 1 << 20

_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # Files joined with `cat` keep their byte-order marks.
_LIST_OF_ROWS = re.compile(r'\[\s*(?:\]|\Z|\{(?!\s*"role"\s*:\s*"\w+"\s*,\s*"content"))')  # and not of messages
_DECODER = json.JSONDecoder(
    parse_int=str,
    parse_float=str,
    parse_constant=lambda name: None if name == "NaN" else name,  # A bare NaN is pandas' missing value.
    object_pairs_hook=tuple,  # A dict would hide a repeated key.
)


class JsonValue(NamedTuple):
    """A value at the top of a file or of its outer list, with objects as tuples of pairs and numbers as typed."""

    place: str
    parsed: object
    text: str

    def pairs(self) -> tuple[tuple[str, object], ...]:
        """The keys and values of an object. Raises for any other value."""
        if not isinstance(self.parsed, tuple):
            raise ValueError(
                f'expected an object, such as {{"prompt": "..."}}, but found {self.text[:40].splitlines()[0]!r}. '
                "Write each example as one object."
            )
        return self.parsed


def read(file: File, columns: Columns) -> Iterator[Table]:
    yield Table(_record(value) if isinstance(value, JsonValue) else value for value in json_values(file))


def json_values(file: File) -> Iterator[JsonValue | BrokenRecord]:
    """Yield a file's values. A syntax error raises if it leaves unclear where the next value starts."""
    with file.open_text() as text:
        scanner = _Scanner(text, file.name)
        while scanner.peek():
            if _LIST_OF_ROWS.match(scanner.buffer, scanner.position):
                yield from scanner.take_list()
            else:
                yield scanner.take_value()


def _record(value: JsonValue) -> Record | BrokenRecord:
    try:
        if isinstance(value.parsed, list) and value.parsed and isinstance(value.parsed[0], tuple):
            return Record.from_dict(value.place, {"messages": json.loads(value.text)})
        header = tuple([key for key, _ in value.pairs()])
        cells = [cell for _, cell in value.pairs()]
        nested = [index for index, cell in enumerate(cells) if isinstance(cell, tuple | list)]
        plain = json.loads(value.text) if nested else {}
        for index in nested:  # Within these, a number is a number and an object is a dict.
            cells[index] = plain[header[index]]
    except (ValueError, RecursionError) as error:
        return BrokenRecord(value.place, str(error))
    return Record(value.place, header, cells)


class _Scanner:
    """Finds the values in a text, of which it holds only some whole lines at a time."""

    def __init__(self, text: IO[str], source: str) -> None:
        self.text = text
        self.source = source
        self.buffer = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character. It is empty at the end of the text."""
        while True:
            found = _NOT_SPACE.search(self.buffer, self.position)
            self._move_to(found.start() if found else len(self.buffer))
            if found or not self._read_more():
                return found[0] if found else ""

    def take_list(self) -> Iterator[JsonValue | BrokenRecord]:
        first_line = self.line
        self.position += 1
        while self.peek() not in ("]", ""):
            yield self.take_value(may_skip=False)
            if self.peek() == ",":
                self.position += 1
            elif self.peek() not in ("]", ""):
                raise ValueError(f"{self.source}, line {self.line}: not valid JSON (no ',' comes before this). Add it.")
        if not self.peek():
            raise ValueError(f"{self.source}, line {first_line}: not valid JSON (no ']' ends this list). Add it.")
        self.position += 1

    def take_value(self, may_skip: bool = True) -> JsonValue | BrokenRecord:
        place = f"line {self.line}"
        try:
            parsed, end = self._decode()
        except json.JSONDecodeError as error:
            cause = self._describe(error)
            end = self.buffer.find("\n", self.position) + 1 or len(self.buffer)
            if not may_skip or self.buffer[self.position : end].strip() == "{":
                raise ValueError(f"{self.source}, {place}: {cause}") from None
            self._move_to(end)
            return BrokenRecord(place, cause)
        text = self.buffer[self.position : end]
        self._move_to(end)
        return BrokenRecord(place, WRONG_ENCODING) if is_damaged(text) else JsonValue(place, parsed, text)

    def _decode(self) -> tuple[object, int]:
        while True:
            try:
                return _DECODER.raw_decode(self.buffer, self.position)
            except RecursionError:
                raise json.JSONDecodeError("Nested too deeply", self.buffer, self.position) from None
            except json.JSONDecodeError as error:
                is_unfinished = not _NOT_SPACE.search(self.buffer, error.pos)
                if not is_unfinished or not self._read_more():
                    raise

    def _read_more(self) -> bool:
        rest = self.buffer[self.position :]
        check_unfinished(len(rest), self.source, self.line)
        # The size doubles, so that a long value is parsed only a few times.
        more = self.text.read(max(READ_CHARACTERS, len(rest))) + self.text.readline()
        if more:
            self.buffer = rest + more
            self.position = 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _describe(self, error: json.JSONDecodeError) -> str:
        # An unclosed object is noticed only on a later line, so that line is named as well.
        below = self.buffer.count("\n", self.position, error.pos)
        where = f"line {self.line + below}, column {error.colno}" if below else f"column {error.colno}"
        problem = error.msg.removesuffix(" at")
        return f"not valid JSON ({problem} at {where}). Check the quotes, commas and brackets there."


register_file_type(FileType(SUFFIXES, read, named_only=("",)))  # A pipe has no suffix.
