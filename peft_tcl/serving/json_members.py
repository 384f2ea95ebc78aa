"""Change a few members of a JSON object, and leave its other bytes as they are."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

import msgspec

_KEY = re.compile(rb'\s*[{,]\s*"(?:[^"\\]|\\.)*+"\s*:\s*')
_END = re.compile(rb"\s*\}\s*")
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])  # which builds none of the values


def with_members(text: bytes, members: Mapping[str, object]) -> bytes:
    """The object with these members replaced, or added at its end. Text that is no JSON object is returned as it is.

    Example:
        >>> with_members(b'{"model": "a",  "n": 1.50}', {"model": "b", "task": None})
        b'{"model": "b",  "n": 1.50,"task":null}'
    """
    try:
        values = _MEMBERS.decode(text)
    except (ValueError, RecursionError):
        return text
    new = {name: json.dumps(value).encode() for name, value in members.items()}
    spans = _spans(text, values)
    if not spans:
        return msgspec.json.encode(values | {name: msgspec.Raw(value) for name, value in new.items()})
    parts = []
    position = 0
    for name, (start, end) in spans.items():
        parts.append(text[position:start] + new.pop(name) if name in new else text[position:end])
        position = end
    added = [b"," + json.dumps(name).encode() + b":" + value for name, value in new.items()]
    return b"".join([*parts, *added, text[position:]])


def _spans(text: bytes, values: Mapping[str, msgspec.Raw]) -> dict[str, tuple[int, int]]:
    """Where each value lies. Empty if a key comes twice, so that `values` lacks one."""
    spans = {}
    position = 0
    for name, value in values.items():
        key = _KEY.match(text, position)
        if key is None or not text.startswith(memoryview(value), key.end()):
            return {}
        position = key.end() + len(value)
        spans[name] = (key.end(), position)
    return spans if _END.fullmatch(text, position) else {}
