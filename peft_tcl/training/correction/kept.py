"""The corrections that a task has had. They lie with its versions, and are rehearsed in every later change."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ...bank.history import corrections_of
from ...bank.tasks import require_bank
from ...chat.offers import Offer
from ...chat.prompts import PromptFormat, prompt_with_tools
from ...chat.template import QUESTION
from ...chat.tokens import shared_length
from ...chat.tools import Toolset
from ...kernels.losses import IGNORE
from ..examples import Row
from ..inputs import Encoder
from .replies import reply_places

logger = logging.getLogger(__name__)

KEPT = 500
ANCHOR = 24  # the tokens before a change in the schemas, by which it is found in a row


def earlier_corrections(encoder: Encoder, task: str, new: Iterable[Row], toolset: Toolset | None) -> list[Row]:
    """With the schemas of `toolset`, and without those that one of the `new` examples answers anew."""
    bank = require_bank(encoder.model)
    kept = json.loads(corrections_of(bank, task) or b"[]")
    if not kept:
        return []
    if _listing(encoder, Toolset.of(bank, task)) != _listing(encoder, toolset):
        old_rows = kept
        kept = list(map(relisting(encoder, Toolset.of(bank, task), toolset), kept))
        count = sum(old is new for old, new in zip(old_rows, kept, strict=True))
        if count:
            logger.warning(f"{count} earlier correction(s) of {task!r} cannot get its new schemas. Make them again.")
    asked = set(map(_request, new))
    return [row for row in kept if _request(row) not in asked]


def relisting(encoder: Encoder, old: Toolset | None, new: Toolset | None) -> Callable[[Row], Row]:
    """What puts the `new` schemas into a row that has the `old` ones."""
    before = _listing(encoder, old)
    after = _listing(encoder, new)
    return (lambda row: row) if before == after else partial(_relisted, before=before, after=after)


def _listing(encoder: Encoder, toolset: Toolset | None) -> list[int]:
    """The tokens of a short prompt with the task's schemas."""
    if toolset is None or encoder.tokenizer is None:
        return []
    syntax = PromptFormat.of(encoder.model, encoder.tokenizer).syntax(encoder.tokenizer, encoder.day)
    return prompt_with_tools(syntax, [QUESTION], Offer.learned(toolset).listed, None).ids


def _relisted(row: Row, before: list[int], after: list[int]) -> Row:
    """The row with the change between two listings made in it, if it has the first."""
    head = shared_length(before, after)
    tail = shared_length(before[head:][::-1], after[head:][::-1])
    start = max(head - ANCHOR, 0)
    old = before[start : len(before) - tail]
    new = after[start : len(after) - tail]
    ids = row["input_ids"]
    place = next((place for place in range(row["prompt_length"]) if ids[place : place + len(old)] == old), None)
    if place is None or not old:
        return row
    end = place + len(old)
    growth = len(new) - len(old)
    changed = Row(
        input_ids=[*ids[:place], *new, *ids[end:]],
        labels=[*row["labels"][:place], *[IGNORE] * len(new), *row["labels"][end:]],
        prompt_length=row["prompt_length"] + growth,
        length=row["length"] + growth,
    )
    marks = row.get("decisive")
    if marks:
        changed["decisive"] = [*marks[:place], *[False] * len(new), *marks[end:]]
    return changed


def as_file(task: str, rows: Sequence[Row]) -> bytes:
    if len(rows) > KEPT:
        logger.warning(f"Task {task!r} rehearses only its last {KEPT} corrections. Train it anew with all of them.")
    return json.dumps(rows[-KEPT:], separators=(",", ":")).encode() if rows else b""


def _request(row: Row) -> tuple[int, ...]:
    """The tokens before a row's last reply."""
    places = set(reply_places(row))
    return tuple(row["input_ids"][: max(place for place in places if place - 1 not in places)])
