"""Rows of CSV and TSV."""

import csv
import logging
import operator
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from peft_tcl.data._columns import Columns, Row, fold
from peft_tcl.data._examples import MAX_EXAMPLE_CHARACTERS

logger = logging.getLogger(__name__)

_HEADER_LINES = 50
_LINE = re.compile(r".*\n|.+")
_QUOTED = re.compile(r'"[^"]*"?')


class _Header(NamedTuple):
    line: int
    delimiter: str
    titles: list[str]


def delimited_rows(text: str, source: str, columns: Columns, delimiters: str) -> Iterator[Row]:
    """Yield the rows below the header. The first of `delimiters` wins where several would do."""
    top = list(islice(_lines(text), _HEADER_LINES))
    header = _find_header(top, source, columns, delimiters)
    if header is None:
        return
    _check_title(top[: header.line - 1], header, source, columns)
    titles = tuple(header.titles)
    folded = [fold(title) for title in titles]
    spaced = _is_spaced(top[header.line - 1 :], header.delimiter)
    reader = csv.reader(
        islice(_lines(text), header.line, None), delimiter=header.delimiter, skipinitialspace=spaced, strict=True
    )
    line = header.line + 1
    doubted = False
    try:
        for cells in reader:
            start, line = line, header.line + reader.line_num + 1
            place = f"line {start}"
            if not any(map(str.strip, cells)):
                continue
            if len(cells) < len(titles) or any(map(str.strip, cells[len(titles) :])):
                raise ValueError(
                    f"{source}, {place}: the header has {len(titles)} columns but this row has {len(cells)}. "
                    f"Give it one cell a column, and put double quotes around text that holds {header.delimiter!r} "
                    "or a line break."
                )
            if len(titles) > 1 and all(map(operator.eq, map(fold, cells), folded)):
                logger.warning("%s, %s: skipped a repeat of the header.", source, place)
                continue
            if not doubted and line - start > 1 and _looks_like_rows(cells, header):
                doubted = True
                logger.warning(
                    "%s, lines %d to %d: quotes make one example of lines that each look like a row. "
                    'If they are rows, quote each cell that holds a quote, and write that quote twice ("").',
                    source,
                    start,
                    line - 1,
                )
            yield Row(place, titles, cells)
    except csv.Error as error:
        if "field limit" in str(error):
            cause = (
                f"a cell is too long; the limit for an example is {MAX_EXAMPLE_CHARACTERS:,} characters. "
                "Shorten it, or close the quote that was left open."
            )
        else:
            cause = (
                f"a quoted cell does not end properly ({error}). "
                'Put double quotes around the whole cell, and write each quote inside it twice ("").'
            )
        raise ValueError(f"{source}, line {line}: {cause}") from None


def _lines(text: str) -> Iterator[str]:
    # `str.splitlines` also breaks at form feeds, and `io.StringIO` copies the text at four bytes a character.
    return (match.group() for match in _LINE.finditer(text))


def _split(line: str, delimiter: str, *, spaced: bool = False) -> list[str]:
    """Return the cells of one line, without the empty ones at its end."""
    cells = next(csv.reader([line[:MAX_EXAMPLE_CHARACTERS]], delimiter=delimiter, skipinitialspace=spaced))
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Tell whether spaces after delimiters are layout: the header and the first row have one before each bare cell."""
    sample = [line for line in lines if line.strip(delimiter + " \n")][:2]
    layout = _QUOTED.sub('"', "".join(sample))
    return delimiter + " " in sample[0] and all(cell[:1] in ' "' for cell in layout.split(delimiter)[1:])


def _looks_like_rows(cells: list[str], header: _Header) -> bool:
    """Tell whether a record may be several rows, which two stray quotes have joined."""
    lines = header.delimiter.join(cells).split("\n")
    return len(header.titles) > 1 and all(line.count(header.delimiter) == len(header.titles) - 1 for line in lines)


def _find_header(top: list[str], source: str, columns: Columns, delimiters: str) -> _Header | None:
    """Return the first line that names every needed column. Raises about the nearest miss if there is none."""
    misses = []
    for number, line in enumerate(top, 1):
        readings = [_Header(number, each, _split(line, each, spaced=True)) for each in delimiters]
        header = max(readings, key=lambda reading: _likeness(reading, columns))
        found = columns.candidates(header.titles)
        if found and all(name in found for name in columns.needed):
            return header
        if header.titles:
            misses.append(header)
    if not misses:
        return None
    nearest = max(misses, key=lambda miss: (len(columns.candidates(miss.titles)), len(miss.titles) > 1))
    try:
        columns.locate(nearest.titles)
    except ValueError as error:
        raise ValueError(f"{source}, line {nearest.line}: {error}") from None
    return nearest


def _likeness(header: _Header, columns: Columns) -> tuple[int, int]:
    return len(columns.candidates(header.titles)), len(header.titles)


def _check_title(lines: list[str], header: _Header, source: str, columns: Columns) -> None:
    """Let the lines above the header pass as a title, unless one could be an example."""
    wanted = [positions[0] for positions in columns.candidates(header.titles).values()]
    for number, line in enumerate(lines, 1):
        cells = _split(line, header.delimiter)
        if len(cells) == len(header.titles) > 1 and all(cells[index].strip() for index in wanted):
            raise ValueError(
                f"{source}, line {number}: this looks like an example, but the header is on line {header.line}. "
                "Move it below the header, or delete it if it is a title."
            )
    if any(_split(line, header.delimiter) for line in lines):
        logger.warning("%s: skipped the text above the header, which is on line %d.", source, header.line)
