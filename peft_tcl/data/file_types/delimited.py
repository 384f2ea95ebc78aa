"""CSV and TSV."""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice

from peft_tcl.data.columns import Columns
from peft_tcl.data.file_types import FileType, register_file_type
from peft_tcl.data.files import WRONG_ENCODING, File, is_damaged
from peft_tcl.data.headers import HEADER_LINES, Header, check_title, find_header, trimmed
from peft_tcl.data.records import BrokenRecord, Record, Records, Table
from peft_tcl.data.size_limits import MAX_RECORD_CHARACTERS, check_unfinished

logger = logging.getLogger(__name__)

_QUOTED = re.compile(r'"[^"]*"?')


def read(file: File, columns: Columns) -> Iterator[Table]:
    yield Table(_records(file, columns))


def _records(file: File, columns: Columns) -> Records:
    delimiters = ",;\t|" if file.suffix == ".csv" else "\t,;|"
    with file.open_text() as text:
        top = list(islice(text, HEADER_LINES))
        candidates = [_as_header(number, line, columns, delimiters) for number, line in enumerate(top, 1)]
        header = find_header(candidates, file.name, "line", columns)
        if header is None:
            return
        above = [_split(line, header.delimiter) for line in top[: header.line - 1]]
        check_title(above, header, file.name, "line", columns)
        lines = _Lines(top[header.line :], text, file.name, header.line + 1)
        limit = csv.field_size_limit()
        if columns.trace_layout(header.titles):  # One cell holds a whole conversation, with its quotes doubled.
            csv.field_size_limit(max(limit, MAX_RECORD_CHARACTERS))
        try:
            yield from _rows(lines, header, _is_spaced(top[header.line - 1 :], header.delimiter))
        finally:
            csv.field_size_limit(limit)


class _Lines(Iterator[str]):
    """The lines for `csv`. Those of the current row are kept, to be read again if an open quote took them in."""

    def __init__(self, waiting: list[str], text: Iterator[str], source: str, number: int) -> None:
        self.waiting = deque(waiting)
        self.text = text
        self.source = source
        self.number = number  # of the current row's first line
        self.taken: list[str] = []
        self.size = 0

    def __next__(self) -> str:
        check_unfinished(self.size, self.source, self.number)
        line = self.waiting.popleft() if self.waiting else next(self.text)
        self.taken.append(line)
        self.size += len(line)
        return line

    def end_row(self, count: int) -> None:
        """Start the next row `count` lines below the start of this one."""
        self.waiting.extendleft(reversed(self.taken[count:]))
        self.number += count
        self.taken = []
        self.size = 0


def _rows(lines: _Lines, header: Header, is_spaced: bool) -> Records:
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    titles = tuple(header.titles)
    width = len(titles)
    has_warned = False
    while True:
        place = f"line {lines.number}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield BrokenRecord(place, _cause(error))
            lines.end_row(1)
            continue
        if not has_warned and width > 1 and len(lines.taken) > 1:
            has_warned = _warn_of_joined_rows(cells, lines, header)
        lines.end_row(len(lines.taken))
        content = "".join(cells)
        if not content.strip():
            continue
        if is_damaged(content):
            yield BrokenRecord(place, WRONG_ENCODING)
        elif len(cells) < width or "".join(cells[width:]).strip():
            yield BrokenRecord(
                place,
                f"the header has {width} columns but this row has {len(cells)}. Give it one cell a column, "
                f"and put double quotes around text that holds {header.delimiter!r} or a line break.",
            )
        elif header.is_repeated_by(cells):
            logger.warning("%s, %s: skipped a repeat of the header.", lines.source, place)
        else:
            yield Record(place, titles, cells[:width])


def _warn_of_joined_rows(cells: list[str], lines: _Lines, header: Header) -> bool:
    """Two stray quotes may have joined several rows. Returns whether it looks so."""
    parts = header.delimiter.join(cells).split("\n")
    if any(part.count(header.delimiter) != len(header.titles) - 1 for part in parts):
        return False
    logger.warning(
        "%s, lines %d to %d: quotes make one example of lines that each look like a row. "
        'If they are rows, quote each cell that holds a quote, and write that quote twice ("").',
        lines.source,
        lines.number,
        lines.number + len(parts) - 1,
    )
    return True


def _cause(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a cell has more than {csv.field_size_limit():,} characters. Shorten it, or close its quote."
    return (
        f"a quoted cell does not end properly ({error}). "
        'Put double quotes around the whole cell, and write each quote inside it twice ("").'
    )


def _as_header(number: int, line: str, columns: Columns, delimiters: str) -> Header:
    """A line split at the delimiter that gives the most wanted columns. The first wins where several would do."""
    readings = [Header(number, _split(line, each, is_spaced=True), each) for each in delimiters]
    return max(readings, key=lambda reading: (len(columns.positions(reading.titles)), len(reading.titles)))


def _split(line: str, delimiter: str, is_spaced: bool = False) -> list[str]:
    line = line.removeprefix("\ufeff")[: csv.field_size_limit()]
    return trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=is_spaced)))


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Tell whether spaces after delimiters are layout: the header and the first row have one before each bare cell."""
    sample = [line for line in lines if line.strip(delimiter + " \n")][:2]
    outside_quotes = _QUOTED.sub('"', "".join(sample))
    return delimiter + " " in sample[0] and all(cell[:1] in ' "' for cell in outside_quotes.split(delimiter)[1:])


register_file_type(FileType((".csv", ".tsv"), read, named_only=(".txt",)))  # In a folder, .txt is more often a note.
