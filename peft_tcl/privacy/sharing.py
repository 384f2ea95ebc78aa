"""When so many conversations share something that it is nobody's own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import AnyStr

LEAST_FOR_COUNTS = 3  # conversations, for a word or a pair to be counted by the router
LEAST_FOR_TEXT = 5  # conversations, for a value to be stored as text, or an identifier to be learned

_PLAIN_VALUE = re.compile(r"-?\d{0,2}|true|false|yes|no|none|null|any|dontcare", re.IGNORECASE)


def is_plain(value: str) -> bool:
    """Whether a value could not tell anything of anybody, however rare it is."""
    return bool(_PLAIN_VALUE.fullmatch(value))


def whole_conversations(texts: Sequence[AnyStr], dialogue_ids: Sequence[str] = ()) -> list[int]:
    """For each text, the position of the one that stands for its conversation.

    A log may have a row again, or a row for each request with all the turns before it. So a text that begins another
    is the same conversation. So are those that have one id, unless it is empty.
    """
    order = sorted(range(len(texts)), key=texts.__getitem__)
    whole = list(range(len(texts)))
    for row, following in zip(reversed(order[:-1]), reversed(order[1:]), strict=True):
        if texts[following].startswith(texts[row]):
            whole[row] = whole[following]
    firsts: dict[str, int] = {}
    joined: dict[int, int] = {}
    for row, dialogue_id in enumerate(dialogue_ids):
        if dialogue_id:
            joined.setdefault(whole[row], firsts.setdefault(dialogue_id, joined.get(whole[row], whole[row])))
    return [joined.get(row, row) for row in whole]
