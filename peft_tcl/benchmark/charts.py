"""The report's pictures."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from ..utils.pages import as_svg
from . import transfer
from .summary import spread

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#8a6d00", "#56b4e9", "#000000", "#7a4fc4")  # of the methods
_STYLES = {"routed": "o-", "known": "x:"}


def routing_shares(
    runs: Sequence[dict[str, Any]], tasks: list[str]
) -> tuple[list[str | None], list[list[float | None]]]:
    """The columns, and for each task the percentage of its prompts that went to each, over all runs. None for none."""
    counts: Counter[tuple[str, str | None]] = Counter()
    for run in runs:
        counts.update({(task, routed): count for task, routed, count in run["confusion"]})
    columns: list[str | None] = [*tasks, *([None] if any(routed is None for _, routed in counts) else [])]
    rows = [[counts[task, routed] for routed in columns] for task in tasks]
    return columns, [[100 * count / sum(row) if count else None for count in row] for row in rows]


def curve(matrices: Sequence[transfer.ScoreMatrix]) -> list[float | None]:
    """After each task, the mean score on the tasks learned so far, averaged over runs."""
    return [
        spread(transfer.average([matrix[step][: step + 1]]) for matrix in matrices)["mean"]
        for step in range(len(matrices[0]))
    ]


def curve_chart(runs_by_method: dict[str, list[dict[str, Any]]], metric: str) -> str:
    """An SVG element with a line for each method and setting. It holds no text of the user's: the page has the key."""
    from matplotlib.figure import Figure  # It takes a while to import.

    figure = Figure(figsize=(3.7, 2.4), layout="constrained")
    axes = figure.subplots()
    for runs, colour in zip(runs_by_method.values(), cycle(COLOURS)):
        for setting, style in _STYLES.items():
            matrices = [run["scores"][setting][metric] for run in runs if metric in run["scores"][setting]]
            if matrices:
                scores = [math.nan if score is None else score for score in curve(matrices)]
                axes.plot(range(1, len(scores) + 1), scores, style, color=colour, markersize=4)
    axes.set_xlabel("tasks learned")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.ticklabel_format(useOffset=False)
    axes.grid(axis="y", color="#e3e7ec")
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)
