"""Rows of CSV and TSV."""

import csv
import logging
import re
from collections.abc import Generator, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from peft_tcl.data._columns import Columns, fold
from peft_tcl.data._header import HEADER_LINES, Header, check_title, find_header, trimmed
from peft_tcl.data._rows import MAX_EXAMPLE_CHARACTERS, Block, Broken, Item, Row, check_unfinished
from peft_tcl.data._text import NOT_UTF8, decoded, is_damaged, positions

logger = logging.getLogger(__name__)

_LINE = re.compile(r".*\n")  # `str.splitlines` also breaks at form feeds.
_QUOTED = re.compile(r'"[^"]*"?')


def delimited_items(blocks: Iterator[bytes], source: str, columns: Columns, delimiters: str) -> Iterator[Item]:
    """Yield the rows below the header. The first of `delimiters` wins where several would do."""
    start = b""
    while start.count(b"\n") < HEADER_LINES and (block := next(blocks, None)) is not None:
        start += block
    top = [decoded(line) + "\n" for line in start.split(b"\n", HEADER_LINES)[:-1]]
    header = find_header([_reading(*line, columns, delimiters) for line in enumerate(top, 1)], source, "line", columns)
    if header is None:
        return
    check_title([_split(line, header.delimiter) for line in top[: header.line - 1]], header, source, "line", columns)
    table = _Table(source, header, _is_spaced(top[header.line - 1 :], header.delimiter))
    rest, line = b"", header.line + 1
    for block in chain([start.split(b"\n", header.line)[-1]], blocks):
        data = rest + block
        if whole := table.whole_block(data, line):
            yield whole[0]
            rest, line = data[whole[1] :], whole[2]
        else:
            rest, line = yield from table.rows(data, line, is_last=False)
        check_unfinished(len(rest), source, line)
    yield from table.rows(rest, line)


class _Table:
    """Parses the lines below one header: with Arrow where they are regular, else with `csv`, which finds the fault."""

    def __init__(self, source: str, header: Header, spaced: bool) -> None:
        self.source, self.header, self.spaced = source, header, spaced
        self.titles = tuple(header.titles)
        self.doubted = False

    def rows(self, data: bytes, first: int, is_last: bool = True) -> Generator[Row | Broken, None, tuple[bytes, int]]:
        """Yield the records from line `first` on. Returns the text and the line number of an unfinished one."""
        text = decoded(data)
        lines, may_be_damaged = _LINE.findall(text), is_damaged(text)
        done = 0
        while done < len(lines):
            skipped = done
            rest = (lines[index] for index in range(skipped, len(lines)))
            reader = csv.reader(rest, delimiter=self.header.delimiter, skipinitialspace=self.spaced, strict=True)
            try:
                for cells in reader:
                    start, done = done, skipped + reader.line_num
                    if may_be_damaged and is_damaged("".join(cells)):
                        yield Broken(f"line {first + start}", NOT_UTF8)
                    elif row := self._row(cells, first + start, first + done - 1):
                        yield row
            except csv.Error as error:
                if "end of data" in str(error) and not is_last:
                    break
                yield Broken(f"line {first + done}", _cause(error))
                done += 1  # The lines that an open quote took in may be rows.
        return "".join(lines[done:]).encode(errors="surrogateescape"), first + done

    def _row(self, cells: list[str], start: int, end: int) -> Row | Broken | None:
        width, delimiter = len(self.titles), self.header.delimiter
        if not any(map(str.strip, cells)):
            return None
        if len(cells) < width or any(map(str.strip, cells[width:])):
            return Broken(
                f"line {start}",
                f"the header has {width} columns but this row has {len(cells)}. Give it one cell a column, "
                f"and put double quotes around text that holds {delimiter!r} or a line break.",
            )
        if self.header.is_repeated_by(cells):
            logger.warning("%s, line %d: skipped a repeat of the header.", self.source, start)
            return None
        if not self.doubted and end > start and width > 1:
            # Two stray quotes may have joined several rows.
            self.doubted = all(line.count(delimiter) == width - 1 for line in delimiter.join(cells).split("\n"))
            if self.doubted:
                logger.warning(
                    "%s, lines %d to %d: quotes make one example of lines that each look like a row. "
                    'If they are rows, quote each cell that holds a quote, and write that quote twice ("").',
                    *(self.source, start, end),
                )
        return Row(f"line {start}", self.titles, cells[:width])

    def whole_block(self, block: bytes, first: int) -> tuple[Block, int, int] | None:
        """The finished records, their size in bytes and the next line's number; None if `rows` could differ."""
        data, delimiter = np.frombuffer(block, np.uint8), self.header.delimiter
        quotes, breaks = positions(data, '"'), positions(data, "\n")
        last_lines = np.flatnonzero(np.searchsorted(quotes, breaks) % 2 == 0)
        if self.spaced or not len(last_lines) or block.startswith("\ufeff".encode()):
            return None
        # Arrow passes over a misplaced quote, so each must open or close a cell, or be doubled.
        outside = np.concatenate([data[quotes[0::2] - 1], data[quotes[1::2] + 1]])
        if not np.isin(outside, np.frombuffer(f'"\n{delimiter}'.encode(), np.uint8)).all():
            return None
        first_lines = np.concatenate([[0], last_lines[:-1] + 1])
        size = breaks[last_lines[-1]] + 1
        if max(np.diff(breaks[last_lines], prepend=0).max(), len(block) - size) > csv.field_size_limit():
            return None
        if not self.doubted and len(self.titles) > 1 and (last_lines > first_lines).any():
            counts = np.diff(np.searchsorted(positions(data[:size], delimiter), breaks), prepend=0)
            like_rows = np.logical_and.reduceat(counts[: last_lines[-1] + 1] == len(self.titles) - 1, first_lines)
            if (like_rows & (last_lines > first_lines)).any():
                return None
        table = self._parsed(pa.py_buffer(block)[:size])
        if table is None or len(table) != len(last_lines) or self._may_repeat_header(table):
            return None
        rows = partial(self.rows, block[:size], first)
        return Block(self.titles, table.column, "line", first + first_lines, rows), size, first + last_lines[-1] + 1

    def _parsed(self, content: pa.Buffer) -> pa.RecordBatch | None:
        names = [str(index) for index in range(len(self.titles))]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=content.size + 1),
                pyarrow.csv.ParseOptions(delimiter=self.header.delimiter),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return next(iter(table.combine_chunks().to_batches()), None)

    def _may_repeat_header(self, table: pa.RecordBatch) -> bool:
        index = max(range(len(self.titles)), key=lambda index: len(self.titles[index]))
        letters = [letter if letter.isascii() and letter.isalnum() else ".?" for letter in fold(self.titles[index])]
        pattern = r"(?i)^[\W_]*" + r"[\W_]*".join(letters) + r"[\W_]*$"
        return len(self.titles) > 1 and pc.any(pc.match_substring_regex(table.column(index), pattern)).as_py()


def _cause(error: csv.Error) -> str:
    if "field limit" in str(error):
        return (
            f"a cell is too long; the limit for an example is {MAX_EXAMPLE_CHARACTERS:,} characters. "
            "Shorten it, or close the quote that was left open."
        )
    return (
        f"a quoted cell does not end properly ({error}). "
        'Put double quotes around the whole cell, and write each quote inside it twice ("").'
    )


def _reading(number: int, line: str, columns: Columns, delimiters: str) -> Header:
    """A line as a header, split at the delimiter that gives the most wanted columns."""
    readings = [Header(number, _split(line, each, spaced=True), each) for each in delimiters]
    return max(readings, key=lambda reading: (len(columns.candidates(reading.titles)), len(reading.titles)))


def _split(line: str, delimiter: str, *, spaced: bool = False) -> list[str]:
    return trimmed(next(csv.reader([line[:MAX_EXAMPLE_CHARACTERS]], delimiter=delimiter, skipinitialspace=spaced)))


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Tell whether spaces after delimiters are layout: the header and the first row have one before each bare cell."""
    sample = list(islice((line for line in lines if line.strip(delimiter + " \n")), 2))
    layout = _QUOTED.sub('"', "".join(sample))
    return delimiter + " " in sample[0] and all(cell[:1] in ' "' for cell in layout.split(delimiter)[1:])
