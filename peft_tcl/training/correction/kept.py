"""The corrections that a task has had. They lie with its versions, and are rehearsed in every later change."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable, Sequence

from ...bank.history import corrections_of
from ...bank.tasks import Bank
from ..examples import Row
from .fitting import reply_places

logger = logging.getLogger(__name__)

KEPT = 500


def earlier_corrections(bank: Bank, task: str, new: Iterable[Row]) -> list[Row]:
    """Without those that one of the `new` examples answers anew."""
    kept = json.loads(corrections_of(bank, task) or b"[]")
    asked = set(map(_request, new)) if kept else set()
    return [row for row in kept if _request(row) not in asked]


def as_file(task: str, rows: Sequence[Row]) -> bytes:
    if len(rows) > KEPT:
        logger.warning(f"Task {task!r} rehearses only its last {KEPT} corrections. Train it anew with all of them.")
    return json.dumps(rows[-KEPT:], separators=(",", ":")).encode() if rows else b""


def _request(row: Row) -> tuple[int, ...]:
    """The tokens before a row's last reply."""
    places = set(reply_places(row))
    return tuple(row["input_ids"][: max(place for place in places if place - 1 not in places)])
