"""Percentages and rankings."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch


def percent(hits: Iterable[bool]) -> float:
    return round(100 * fmean(hits), 2)


def share(hits: Sequence[bool]) -> dict[str, Any]:
    return {"percent": round(100 * sum(hits) / len(hits), 2) if hits else None, "count": sum(hits), "of": len(hits)}


def auroc(high: torch.Tensor, low: torch.Tensor) -> float:
    return round(((high[:, None] - low).sign().mean().item() + 1) / 2, 4)
