"""What a command returns, and how it is shown."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tabulate import tabulate


@dataclass(frozen=True)
class Result:
    """`data` is printed under `--json`, and otherwise `lines`. With no `data`, the lines are JSON already."""

    data: object
    lines: Iterable[str]
    status: int = 0


def as_json(data: object, indent: int | None = 2) -> str:
    """Strict JSON, which has null where Python has infinity or NaN."""
    return json.dumps(_finite(data), indent=indent)


def _finite(data: object) -> object:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data


def printable(text: str) -> str:
    """Text on one line, with nothing that a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], decimals: int = 1) -> str:
    """The first column is text, even if it looks like a number; the others are aligned right."""

    def cell(value: object) -> str:
        return "-" if value is None else f"{value:.{decimals}f}" if isinstance(value, float) else printable(str(value))

    cells = [[cell(value) for value in row] for row in rows]
    align = ["left", *["right"] * (len(header) - 1)] if cells else None
    return tabulate(cells, [cell(name) for name in header], disable_numparse=True, colalign=align)
