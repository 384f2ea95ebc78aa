"""The HTML report: one file, with no scripts and nothing to fetch."""

from __future__ import annotations

from typing import Any

from ..bank.manifest import RATE
from ..utils.pages import report_template
from . import charts, tables
from .published import published_for

# The first that a run has is shown at once, and the others are folded away.
_HEADLINES = ("jga", "intent_accuracy", "bleu", "exact_match", "completion_loss")
_TRAINING_KEYS = (
    *("num_train_epochs", "min_steps", "max_steps", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "load_best_model_at_end", "bf16"),
)


def render_report(results: dict[str, Any]) -> str:
    """The page for the contents of a `results.json`. All text in it is escaped."""
    metrics = tables.metrics_of(results, "routed", "known")
    environments = {repr(each): each for run in results["runs"] for each in run["environments"]}
    runs = [_with_rate_used(run) for run in results["runs"]]
    return report_template("peft_tcl.benchmark").render(
        results=results,
        runs={label: [run for run in runs if run["method"] == label] for label in results["methods"]},
        tasks=list(results["data"]["examples"]),
        metrics=metrics,
        headline=next(metric for metric in _HEADLINES if metric in metrics),
        published=published_for(results["data"]),
        environments=environments.values(),
        training_keys=_TRAINING_KEYS,
        tables=tables,
        charts=charts,
    )


def _with_rate_used(run: dict[str, Any]) -> dict[str, Any]:
    """A run that was given no learning rate shows the one that the trainer found."""
    return {**run, "training": {**run["training"], "learning_rate": run[RATE]}} if run.get(RATE) else run
