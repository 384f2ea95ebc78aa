"""What the reader of each file type yields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from peft_tcl.chat.notes import Notes


class Record(NamedTuple):
    """One row of a source. It is not a dict, which would hide a column that comes twice."""

    place: str  # such as "line 3"
    header: tuple[str, ...]
    cells: Sequence[object]

    @classmethod
    def from_dict(cls, place: str, row: Mapping[str, object]) -> "Record":
        return cls(place, tuple(row), tuple(row.values()))


class BrokenRecord(NamedTuple):
    """A row that could not be parsed, after which reading can go on."""

    place: str
    cause: str


Records = Iterable[Record | BrokenRecord]


@dataclass(frozen=True)
class Table:
    """The rows of a file, or of one of its sheets.

    Args:
        records: The rows, in order.
        sheet: The table's name, if its file has several. It is the task of rows that have none.
        notes: What the reader could not honour. These are logged after the last row.
    """

    records: Records
    sheet: str | None = None
    notes: Notes = field(default_factory=Notes)
