"""Answer test examples with the task known and with the task routed, and score the two apart."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch

from ..dialogue import routing_accuracy, score_predictions
from ..routing.router import Router

Row = Mapping[str, Any]


@dataclass
class Computed:
    """Replies and losses by (task, prompt). They hold for as long as their tasks do not change."""

    answers: dict[tuple[str, str], str] = field(default_factory=dict)
    losses: dict[tuple[str, str], float] = field(default_factory=dict)


def predict(
    model: Any,
    tokenizer: Any,
    rows: Sequence[Row],
    *,
    routing: Mapping[str, Any] | None = None,
    computed: Computed | None = None,
    accelerator: Any = None,
    progress: bool = False,
    **generation: Any,
) -> list[dict[str, Any]]:
    """Each row with `routed_task`, `routed_prediction`, and `prediction` under its own task (None if not learned).

    The router sees the prompts and nothing else. A reply or a loss depends only on its task and prompt, so the model
    is run once for each such pair, and not at all for those in `computed`, to which the new ones are added.
    """
    router, computed = Router(model, tokenizer, accelerator=accelerator, progress=progress), computed or Computed()
    answers, losses, names = computed.answers, computed.losses, router.tasks.names
    prompts = list(dict.fromkeys(row["prompt"] for row in rows))
    known = torch.tensor([[losses.get((task, prompt), torch.nan) for task in names] for prompt in prompts])
    outputs = dict(zip(prompts, router.choose(router.encode(prompts), known=known, **routing or {}), strict=True))
    losses.update({(task, prompt): loss for prompt, out in outputs.items() for task, loss in out.losses.items()})
    routed = [outputs[row["prompt"]].task for row in rows]

    learned = set(names)
    pairs = [(task, row["prompt"]) for row, choice in zip(rows, routed, strict=True) for task in (row["task"], choice)]
    new: list[Any] = [pair for pair in dict.fromkeys(pairs) if pair[0] in learned and pair not in answers]
    replies = router.answer([prompt for _, prompt in new], [task for task, _ in new], **generation)
    answers.update(zip(new, replies, strict=True))
    return [
        {
            **row,
            "prediction": answers[row["task"], row["prompt"]] if row["task"] in learned else None,
            "routed_task": task,
            "routed_prediction": "" if task is None else answers[task, row["prompt"]],
        }
        for row, task in zip(rows, routed, strict=True)
    ]


def score_by_task(rows: Sequence[Row], scorer: str | None) -> dict[str, dict[str, Any]]:
    """For each task of `predict`'s rows: `examples`, and the percentages under `known` and `routed`.

    Both have `exact_match` and, given a `scorer`, the dialogue metrics that apply; `routed` has `routing_accuracy`.
    """
    by_task = defaultdict(list)
    for row in rows:
        by_task[row["task"]].append(row)
    return {
        task: {
            "examples": len(own),
            "known": {} if own[0]["prediction"] is None else _metrics(own, "prediction", scorer),
            "routed": {
                **_metrics(own, "routed_prediction", scorer),
                "routing_accuracy": routing_accuracy([task] * len(own), [row["routed_task"] for row in own]),
            },
        }
        for task, own in by_task.items()
    }


def average_over_tasks(scores: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """`known` and `routed` of `score_by_task`, each metric averaged over the tasks that have it."""
    averages = {}
    for setting in ("known", "routed"):
        values = defaultdict(list)
        for task in scores.values():
            for metric, value in task[setting].items():
                values[metric].append(value)
        averages[setting] = {metric: fmean(each) for metric, each in values.items()}
    return averages


def _metrics(rows: Sequence[Row], column: str, scorer: str | None) -> dict[str, float]:
    metrics = {"exact_match": 100 * fmean(row[column].strip() == row["completion"].strip() for row in rows)}
    if scorer is not None:
        scores = score_predictions([{**row, "prediction": row[column]} for row in rows], scorer)
        metrics.update({name: value for name, value in scores.items() if value is not None})
    return metrics
