"""Measure a JSON value without recursion, before anything that recurses is given it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MAX_DEPTH = 64
_SCALARS = {str, int, float, bool, type(None)}  # which are quicker to rule out than a `Mapping`

Container = Mapping[str, Any] | list[Any] | tuple[Any, ...]


def containers(value: object) -> Iterator[Container]:
    """Each object and list in a value. The `ValueError` for too deep a one wants a subject before it."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        found = [each for each in level if type(each) not in _SCALARS and isinstance(each, (list, tuple, Mapping))]
        if not found:
            return
        yield from found
        level = [item for each in found if each for item in items_of(each)]
    raise ValueError(f"is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def items_of(container: Container) -> Iterable[object]:
    return container if isinstance(container, list | tuple) else container.values()


def check_depth(value: object, what: str = "") -> None:
    """`what` is the subject of the error's sentence."""
    try:
        for _ in containers(value):
            pass
    except ValueError as error:
        raise ValueError(f"{what} {error}".lstrip()) from None
