"""The ids of the bank's responses and of their items. Whoever has one can continue from it, so none can be guessed."""

from __future__ import annotations

import re
import secrets
from datetime import UTC, datetime

MARK = "_tcl"
_OWN = re.compile(rf"(?:resp|msg|fc|rs){MARK}([0-9]{{8}})[0-9a-f]{{32}}")


def new_id(kind: str) -> str:
    return f"{kind}{MARK}{datetime.now(UTC):%Y%m%d}{secrets.token_hex(16)}"


def day_in(identity: object) -> str | None:
    """The day on which it was made. None unless the id is of our making."""
    found = _OWN.fullmatch(identity) if isinstance(identity, str) else None
    return found[1] if found else None


def is_own(identity: object) -> bool:
    return day_in(identity) is not None
