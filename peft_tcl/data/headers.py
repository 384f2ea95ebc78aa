"""Find the header of a table, below any title."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from peft_tcl.chat.layouts import fold
from peft_tcl.data.columns import Columns

logger = logging.getLogger(__name__)

HEADER_LINES = 50


class Header(NamedTuple):
    """A line of a table that is, or may be, its header."""

    line: int
    titles: list[str]
    delimiter: str = ""

    def is_repeated_by(self, cells: Sequence[str]) -> bool:
        return len(self.titles) > 1 and all(fold(a) == fold(b) for a, b in zip(cells, self.titles, strict=False))


def find_header(lines: Sequence[Header], source: str, unit: str, columns: Columns) -> Header | None:
    """Return the first line that names every needed column. Raises about the nearest miss, unless all are blank."""
    found = {line.line: columns.candidates(line.titles) for line in lines}
    fitting = [line for line in lines if found[line.line] and not columns.missing(found[line.line])]
    if fitting:
        # A title may well be the one word "Messages", which would pass for the header of a log.
        is_title = len(fitting[0].titles) == 1 and found[fitting[0].line].keys().isdisjoint(columns.wanted)
        return next((line for line in fitting if len(line.titles) > 1 or not is_title), fitting[0])
    misses = [line for line in lines if line.titles]
    if not misses:
        return None
    nearest = max(misses, key=lambda miss: (len(found[miss.line]), len(miss.titles) > 1))
    try:
        columns.locate(nearest.titles)
    except ValueError as error:
        raise ValueError(f"{source}, {unit} {nearest.line}: {error}") from None
    return nearest


def check_title(above: Sequence[Sequence[str]], header: Header, source: str, unit: str, columns: Columns) -> None:
    """Let the lines above the header pass as a title, unless one could be an example."""
    found = columns.candidates(header.titles)
    wanted = [found[name][0] for name in found.keys() & set(columns.wanted) or found]
    for number, cells in enumerate(above, 1):
        if len(cells) == len(header.titles) > 1 and all(cells[index].strip() for index in wanted):
            raise ValueError(
                f"{source}, {unit} {number}: this looks like an example, but the header is on {unit} {header.line}. "
                "Move it below the header, or delete it if it is a title."
            )
    if any(above):
        logger.warning("%s: skipped the text above the header, which is on %s %d.", source, unit, header.line)


def trimmed(cells: list[str]) -> list[str]:
    """Drop the empty cells at the end of a line."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
