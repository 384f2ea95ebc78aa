"""What the reader of each file format yields."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

MAX_EXAMPLE_CHARACTERS = 100_000
MAX_CONVERSATION_CHARACTERS = 1_000_000
MAX_RECORD_CHARACTERS = 32 << 20  # of one that spans blocks, with the columns that are not read
BATCH_ROWS = 2048


class Row(NamedTuple):
    """One record."""

    place: str  # "line 3" or "row 3"
    header: tuple[str, ...]
    cells: Sequence[object]


class Broken(NamedTuple):
    """A record that could not be parsed, after which reading can go on."""

    place: str
    cause: str


class Block(NamedTuple):
    """Many records as Arrow columns. If any needs a closer look, `rows` gives the same records one by one."""

    header: tuple[str, ...]
    column: Callable[[int], pa.Array]  # By position, so that a column which nobody wants is never built.
    unit: str  # "line" or "row"
    numbers: np.ndarray
    rows: Callable[[], Iterable[Row | Broken]]


Item = Row | Broken | Block


def check_unfinished(size: int, source: str, line: int) -> None:
    """For the start of a record, which is held until its end has come."""
    if size > MAX_RECORD_CHARACTERS:
        raise ValueError(
            f"{source}, line {line}: this record runs on for more than {MAX_RECORD_CHARACTERS:,} characters. "
            "Close its quote or bracket, or write each example as a record of its own."
        )


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))
