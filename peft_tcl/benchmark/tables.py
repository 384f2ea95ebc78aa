"""The results as tables of text, for the terminal and for the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .summary import METRICS

NAMES = {
    "intent_accuracy": "Intent",
    "jga": "JGA",
    "jga_any_value": "JGA, any listed value",
    "eer": "EER",
    "bleu": "BLEU",
    "exact_calls": "Exact calls",
    "needless_calls": "Needless calls",
    "exact_match": "Exact match",
    "routing_accuracy": "Right task",
    "completion_loss": "Loss (nats)",
}
TITLES = {"routed": "With the task routed", "known": "With the task known"}
_TRANSFER = {
    "backward_transfer": "backward transfer",
    "forward_transfer": "forward transfer",
    "forgetting": "forgetting",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def scale(results: dict[str, Any]) -> str:
    """The size of the run, to go wherever its figures go."""
    data = results["data"]
    orders = max(method["orders"] for method in results["methods"].values())
    train, test = (sum(sizes[part] for sizes in data["examples"].values()) for part in ("train", "test"))
    repeats = counted(orders, "order")
    split = results["settings"].get("split", "test")
    if results["settings"]["shuffle"] == "none":
        repeats = f"one order with {counted(orders, 'seed')}"
    return (
        f"{results['settings']['model']} on {counted(len(data['examples']), 'task')} of {data['source']}, "
        f"in {repeats}: {train:,} training examples, and {test:,} {split} examples from {data['test']}."
    )


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def all_tables(results: dict[str, Any]) -> list[Table]:
    tables = [*(scores(results, setting) for setting in TITLES), *(transfer(results, setting) for setting in TITLES)]
    return [table for table in (*tables, costs(results)) if table.rows]


def metrics_of(results: dict[str, Any], *settings: str) -> list[str]:
    found = {metric for method in results["methods"].values() for setting in settings for metric in method[setting]}
    return [metric for metric in METRICS if metric in found]


def scores(results: dict[str, Any], setting: str) -> Table:
    metrics = metrics_of(results, setting)
    rows = [[label, *_cells(method[setting], metrics, "average")] for label, method in results["methods"].items()]
    title = TITLES[setting] + ("" if metrics == ["completion_loss"] else " (%)")
    return Table(title, ["Method", *map(NAMES.__getitem__, metrics)], rows if metrics else [])


def transfer(results: dict[str, Any], setting: str) -> Table:
    metrics = metrics_of(results, setting)
    rows = [
        [f"{label}, {name}", *cells]
        for label, method in results["methods"].items()
        for measure, name in _TRANSFER.items()
        if set(cells := _cells(method[setting], metrics, measure)) - {"-"}
    ]
    return Table(f"Transfer {TITLES[setting].lower()} (points)", ["Method", *map(NAMES.__getitem__, metrics)], rows)


def costs(results: dict[str, Any]) -> Table:
    header = ["Method", "Added parameters", "Of the base", "Training (s)", "Evaluation (s)", "Peak memory (MiB)"]
    rows = [
        [
            label,
            f"{method['parameters']['added']:,}",
            f"{method['parameters']['added'] / method['parameters']['base']:.1%}",
            plus_minus(method["train_seconds"], 1),
            plus_minus(method["evaluation_seconds"], 1),
            plus_minus(method["peak_memory_bytes"], 0, unit=2**20),
        ]
        for label, method in results["methods"].items()
    ]
    return Table("The cost of one run", header, rows)


def decimals(metric: str) -> int:
    return 3 if metric == "completion_loss" else 2


def with_unit(metric: str, qualifier: str = "") -> str:
    return f"Loss{qualifier} (nats)" if metric == "completion_loss" else f"{NAMES[metric]}{qualifier} (%)"


def plus_minus(figure: dict[str, float | None], decimals: int = 2, unit: float = 1) -> str:
    values = figure.get("mean"), figure.get("deviation")
    return " ± ".join(f"{value / unit:z,.{decimals}f}" for value in values if value is not None) or "-"


def _cells(by_metric: dict[str, dict[str, dict[str, float | None]]], metrics: list[str], measure: str) -> list[str]:
    return [plus_minus(by_metric.get(metric, {}).get(measure, {}), decimals(metric)) for metric in metrics]
