"""Where in a server's record an example was read, which tells its day and needs none of its text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_PLACE = re.compile(r"\b(traffic-(\d{4}-\d\d-\d\d)-[0-9a-f]{8})\.jsonl[.\w]*, line (\d+)$", re.ASCII)


class RecordLine(NamedTuple):
    file: str  # its name, which no other server or day has
    day: str  # in UTC, as in 2026-12-31
    number: int


def record_line(row: Mapping[str, object]) -> RecordLine | None:
    """That of a conversation's last request. None unless the row's `place` is in a file that a server has named."""
    found = _PLACE.search(str(row.get("place")))
    return RecordLine(found[1], found[2], int(found[3])) if found else None


def first_day(rows: Iterable[Mapping[str, object]]) -> str:
    """The day on which the oldest row was recorded. Empty if that of any row is unknown."""
    return min((line.day if line else "" for line in map(record_line, rows)), default="")
