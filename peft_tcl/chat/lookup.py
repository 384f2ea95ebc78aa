"""Look into logged JSON, where any value may be absent, of another type, or JSON text."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

Object = Mapping[str, Any]
MAX_ENCODINGS = 3  # An exporter, a store and a CSV writer may each have turned the value into text.
_LAST_SECOND = 1e11  # in the year 5138. A greater time is in a finer unit.


def decoded(value: Any) -> Any:
    """The list or object of which `value` is JSON text, however often it was encoded, or else `value` itself."""
    inner = value
    for _ in range(MAX_ENCODINGS):
        if not isinstance(inner, str) or not inner.lstrip().startswith(("[", "{", '"')):
            break
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            break
    return inner if isinstance(inner, list | dict) else value


def unquoted(value: Any) -> Any:
    """The text of which `value` is the JSON, as in an export that encodes every cell, or else `value` itself."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return value


def at(value: Any, *path: str) -> Any:
    """The value at a path of keys, or None."""
    for key in path:
        value = decoded(value)
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def first(value: Any, *keys: str) -> Any:
    """The value of the first of `keys` that is not null, or None."""
    found = as_object(value)
    return next((found[key] for key in keys if found.get(key) is not None), None)


def text_at(value: Any, *keys: str) -> str:
    """The first of `keys` that holds text or a whole number. It is empty if none does."""
    found = as_object(value)
    return next((str(found[key]) for key in keys if type(found.get(key)) in (str, int) and found[key] != ""), "")


def seconds(time: object) -> float:
    """A date in ISO 8601, or a Unix time in any unit from seconds to nanoseconds. It is 0 for anything else."""
    with suppress(ValueError):
        number = float(str(time))
        return next((number / unit for unit in (1, 1e3, 1e6, 1e9) if 0 < number / unit < _LAST_SECOND), 0)
    with suppress(ValueError):
        date = datetime.fromisoformat(str(time))
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return 0


def as_object(value: Any) -> Object:
    """The object that `value` is or spells. It is empty for anything else."""
    value = decoded(value)
    return value if isinstance(value, Mapping) else {}


def as_list(value: Any) -> list[Any]:
    """The list that `value` is or spells. Null is no item, and anything else is the only one."""
    value = decoded(value)
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None or value == "" else [value]


def objects(value: Any) -> list[Object]:
    """The objects among the items of `as_list`."""
    return [item for item in map(decoded, as_list(value)) if isinstance(item, Mapping)]


def unflattened(flat: Object, prefix: str = "") -> Any:
    """The nested value that keys such as `prefix.0.role` spell, or None."""
    root: dict[str, Any] = {}
    for key, value in flat.items():
        if not key.startswith(prefix):
            continue
        *parents, last = key.removeprefix(prefix).split(".", 16)
        node = root
        for parent in parents:
            if not isinstance(node.get(parent), _Branch):
                node[parent] = _Branch()
            node = node[parent]
        node.setdefault(last, value)
    return _with_lists(_Branch(root)) if root else None


class _Branch(dict[str, Any]):
    """An object that `unflattened` made, as opposed to one among the values."""


def _with_lists(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    numbers = sorted((key for key in node if key.isascii() and key.isdigit() and len(key) < 9), key=int)
    if not numbers:
        return {key: _with_lists(value) for key, value in node.items()}
    return [_with_lists(node[key]) for key in numbers]
