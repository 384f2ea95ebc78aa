"""From the records of runs to score matrices, and to means and deviations over orders."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any

from ..evaluation.scores import LOWER_IS_BETTER
from ..utils.grouping import grouped
from . import transfer

SETTINGS = ("routed", "known")
METRICS = (
    "intent_accuracy",
    "jga",
    "jga_any_value",
    "eer",
    "bleu",
    "exact_calls",
    "needless_calls",
    "exact_match",
    "routing_accuracy",
    "completion_loss",
)


def summarise(settings: dict[str, object], data: dict[str, object], records: list[dict[str, Any]]) -> dict[str, object]:
    """The contents of `results.json`, from the `run.json` of finished runs."""
    runs = [_with_matrices(record) for record in records]
    methods = {label: _over_orders(own) for label, own in grouped((run["method"], run) for run in runs).items()}
    return {"settings": settings, "data": data, "methods": methods, "runs": runs}


def spread(values: Iterable[float | None]) -> dict[str, float | None]:
    """The mean and the sample standard deviation of the values that exist. One value has no deviation."""
    present = [value for value in values if value is not None]
    return {"mean": fmean(present) if present else None, "deviation": stdev(present) if len(present) > 1 else None}


def _with_matrices(record: dict[str, Any]) -> dict[str, Any]:
    steps = record["steps"]
    matrices = {
        setting: {
            metric: [
                [step["scores"].get(task, {}).get(setting, {}).get(metric) for task in record["order"]]
                for step in steps
            ]
            for metric in METRICS
            if any(metric in scores[setting] for scores in steps[-1]["scores"].values())
        }
        for setting in SETTINGS
    }
    seconds = {key: sum(step[key] for step in steps) for key in ("train_seconds", "evaluation_seconds")}
    kept = {key: value for key, value in record.items() if key not in ("format_version", "settings", "steps")}
    return {**kept, "optimizer_steps": sum(step["optimizer_steps"] for step in steps), **seconds, "scores": matrices}


def _over_orders(runs: list[dict[str, Any]]) -> dict[str, object]:
    scores: dict[str, dict[str, object]] = {setting: {} for setting in SETTINGS}
    for setting in SETTINGS:
        for metric in METRICS:
            matrices = [run["scores"][setting][metric] for run in runs if metric in run["scores"][setting]]
            if matrices:
                higher = metric not in LOWER_IS_BETTER
                scores[setting][metric] = {
                    "average": spread(map(transfer.average, matrices)),
                    "backward_transfer": spread(map(transfer.backward_transfer, matrices)),
                    "forward_transfer": spread(map(transfer.forward_transfer, matrices)),
                    "forgetting": spread(transfer.forgetting(each, higher_is_better=higher) for each in matrices),
                }
    costs = ("train_seconds", "evaluation_seconds", "peak_memory_bytes")
    return {
        "orders": len(runs),
        **scores,
        "parameters": runs[0]["parameters"],
        **{key: spread(run[key] for run in runs) for key in costs},
    }
