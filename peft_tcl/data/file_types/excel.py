"""Excel workbooks."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, TYPE_CHECKING

from peft_tcl.data.columns import Columns
from peft_tcl.data.file_types import FileType, register_file_type
from peft_tcl.data.files import File
from peft_tcl.data.headers import HEADER_LINES, Header, check_title, find_header, trimmed
from peft_tcl.data.records import BrokenRecord, Record, Records, Table
from peft_tcl.data.size_limits import HELD_RATIO, check_unpacked

if TYPE_CHECKING:  # openpyxl takes a while to import.
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

logger = logging.getLogger(__name__)

MAX_ROWS = 1 << 20  # Excel's own limit

Cells = Sequence["ReadOnlyCell"]
_FIXED = re.compile(r"(0+)(?:\.(0+))?(%?)")  # Such as 000, 0.00 and 0%.


def read(file: File, columns: Columns) -> Iterator[Table]:
    """Yield each visible sheet that has the needed columns."""
    with file.open(seekable=True) as content:
        sheets = _sheets(content, file)
        found = {}
        refusals = []
        skipped = []
        for sheet in sheets:
            name = file.name if len(sheets) == 1 else f"{file.name} ({sheet.title})"
            rows = _rows(sheet, file.name)
            top = list(islice(rows, HEADER_LINES))
            lines = [Header(number, trimmed(list(map(_shown, cells)))) for number, cells in enumerate(top, 1)]
            try:
                header = find_header(lines, name, "row", columns) if sheet.sheet_state == "visible" else None
            except ValueError as error:
                header = None
                refusals.append(error)
            if header is not None:
                check_title([line.titles for line in lines[: header.line - 1]], header, name, "row", columns)
                found[sheet.title] = _records(chain(top[header.line :], rows), header, name, columns)
            elif any(line.titles for line in lines):
                skipped.append(sheet.title)
        if refusals and not found:
            raise refusals[0]
        if skipped:
            titles = ", ".join(skipped)
            logger.warning("%s: skipped the sheets that are hidden or lack the columns: %s.", file.name, titles)
        for title, records in found.items():
            yield Table(records, sheet=title if len(found) > 1 else None)


def _sheets(content: IO[bytes], file: File) -> list["ReadOnlyWorksheet"]:
    import openpyxl

    try:
        with zipfile.ZipFile(content) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
    except Exception as error:
        raise _unreadable(file.name, error) from None
    check_unpacked(file.name, unpacked, file.size, HELD_RATIO)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of styles and extensions.
            return openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets
    except Exception as error:  # From zipfile, the XML parser or openpyxl's own checks.
        raise _unreadable(file.name, error) from None


def _rows(sheet: "ReadOnlyWorksheet", source: str) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some programs write a wrong size, and rows beyond it would be lost.
    try:
        rows = iter(sheet.iter_rows())
        yield from islice(rows, MAX_ROWS)
        if next(rows, None) is not None:  # openpyxl makes up every empty row before it.
            raise ValueError(f"a row's number is past {MAX_ROWS:,}")
    except Exception as error:
        raise _unreadable(source, error) from None


def _records(rows: Iterator[Cells], header: Header, source: str, columns: Columns) -> Records:
    titles = tuple(header.titles)
    wanted = columns.positions(titles)
    for number, cells in enumerate(rows, header.line + 1):
        if not cells:
            continue
        place = f"row {number}"
        texts = [_shown(cell) for cell in cells[: len(titles)]]
        texts += [""] * (len(titles) - len(texts))
        errors = [cell.value for index, cell in enumerate(cells) if index in wanted and cell.data_type == "e"]
        if errors:
            yield BrokenRecord(place, f"a cell holds the error {errors[0]}. Mend its formula, or type text.")
        elif header.is_repeated_by(texts):
            logger.warning("%s, %s: skipped a repeat of the header.", source, place)
        else:
            yield Record(place, titles, texts)


def _shown(cell: "ReadOnlyCell") -> str:
    """A cell's text. Numbers keep the zeros that their format shows, and dates are written as in ISO 8601."""
    from openpyxl.utils.escape import unescape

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
    fixed = _FIXED.fullmatch(style)
    if fixed and isinstance(value, int | float):
        decimals = len(fixed[2] or "")
        width = len(style) - len(fixed[3]) + (value < 0)
        return f"{value * (100 if fixed[3] else 1):0{width}.{decimals}f}{fixed[3]}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _unreadable(source: str, error: Exception) -> ValueError:
    return ValueError(f"{source} is not a readable Excel workbook. Save it again, without a password. ({error})")


register_file_type(FileType((".xlsx",), read))
