"""Rows of Excel workbooks."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import MAX_ROW

from peft_tcl.data._columns import Columns
from peft_tcl.data._header import HEADER_LINES, Header, check_title, find_header, trimmed
from peft_tcl.data._rows import Broken, Row
from peft_tcl.data._unpacking import HELD_RATIO, check_unpacked

logger = logging.getLogger(__name__)

Cells = Sequence[ReadOnlyCell]
_FIXED = re.compile(r"(0+)(?:\.(0+))?(%?)")  # Such as 000, 0.00 and 0%.


def sheets(file: IO[bytes], source: str, columns: Columns, size: int) -> dict[str, Iterator[Row | Broken]]:
    """The rows of each visible sheet that has the needed columns, by the sheet's name. `size` is that on disk."""
    try:
        with zipfile.ZipFile(file) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
    except Exception as error:
        raise _unreadable(source, error) from None
    check_unpacked(source, unpacked, size, HELD_RATIO)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of styles and extensions.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except Exception as error:  # From zipfile, the XML parser or openpyxl's own checks.
        raise _unreadable(source, error) from None
    found, refusals, others = {}, [], []
    for sheet in workbook.worksheets:
        name = source if len(workbook.worksheets) == 1 else f"{source} ({sheet.title})"
        sheet.reset_dimensions()  # Some programs write a wrong size, and rows beyond it would be lost.
        rows = _guarded(sheet.iter_rows(), source)
        top = list(islice(rows, HEADER_LINES))
        lines = [Header(number, trimmed(list(map(_shown, cells)))) for number, cells in enumerate(top, 1)]
        try:
            header = find_header(lines, name, "row", columns) if sheet.sheet_state == "visible" else None
        except ValueError as error:
            header = None
            refusals.append(error)
        if header is not None:
            check_title([line.titles for line in lines[: header.line - 1]], header, name, "row", columns)
            found[sheet.title] = _rows(chain(top[header.line :], rows), header, name, columns)
        elif any(line.titles for line in lines):
            others.append(sheet.title)
    if refusals and not found:
        raise refusals[0]
    if others:
        logger.warning("%s: skipped the sheets that are hidden or lack the columns: %s.", source, ", ".join(others))
    return found


def _rows(rows: Iterator[Cells], header: Header, source: str, columns: Columns) -> Iterator[Row | Broken]:
    titles = tuple(header.titles)
    wanted = {index for positions in columns.candidates(titles).values() for index in positions}
    for number, cells in enumerate(rows, header.line + 1):
        if not cells:
            continue
        texts = [*map(_shown, cells), *[""] * len(titles)][: len(titles)]
        if failed := [cell for index, cell in enumerate(cells) if index in wanted and cell.data_type == "e"]:
            yield Broken(f"row {number}", f"a cell holds the error {failed[0].value}. Mend its formula, or type text.")
        elif header.is_repeated_by(texts):
            logger.warning("%s, row %d: skipped a repeat of the header.", source, number)
        else:
            yield Row(f"row {number}", titles, texts)


def _shown(cell: ReadOnlyCell) -> str:
    """A cell's text. Numbers keep the zeros that their format shows, and dates are written as in ISO 8601."""
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    style = (cell.number_format or "").lower()
    if isinstance(value, datetime.datetime | datetime.time):
        clock = "seconds" if value.second or "ss" in style else "minutes"
        if isinstance(value, datetime.time):
            return value.isoformat(clock)
        return value.isoformat(" ", clock) if "h" in style or value.time() != datetime.time() else str(value.date())
    if isinstance(value, int | float) and (fixed := _FIXED.fullmatch(style)):
        decimals = len(fixed[2] or "")
        width = len(style) - len(fixed[3]) + (value < 0)
        return f"{value * (100 if fixed[3] else 1):0{width}.{decimals}f}{fixed[3]}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _guarded(rows: Iterator[Cells], source: str) -> Iterator[Cells]:
    try:
        yield from islice(rows, MAX_ROW)
        if next(rows, None) is not None:  # openpyxl makes up every empty row before it.
            raise ValueError(f"a row's number is past {MAX_ROW:,}")
    except Exception as error:
        raise _unreadable(source, error) from None


def _unreadable(source: str, error: Exception) -> ValueError:
    return ValueError(f"{source} is not a readable Excel workbook. Save it again, without a password. ({error})")
