"""The one way from test examples of any kind to predictions and scores, for `evaluate` and `benchmark`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from ..assistant.evaluation import predict_dialogues, score_dialogues, state_losses
from ..dialogue.scoring import TaskScores
from ..formats.state_tracking.dialogues import Dialogue
from ..routing.router import Router
from .coverage import Outcome
from .prediction import Cache, Options, Row, cases_of, predict
from .scores import outcomes_of, score_by_task

CPU_DIALOGUES = 32  # in a batch
GPU_DIALOGUES = 512


@dataclass(frozen=True)
class Evaluation:
    """A row for each prediction, the metrics of each task, and how each routed request fared."""

    rows: list[dict[str, Any]]
    scores: dict[str, TaskScores]
    outcomes: list[Outcome]


def evaluate(
    router: Router, examples: Sequence[Row] | Sequence[Dialogue], options: Options, cache: Cache | None = None
) -> Evaluation:
    """Of pairs, chat logs or annotated dialogues."""
    if isinstance(examples[0], Dialogue):
        return _evaluate_dialogues(router, cast(Sequence[Dialogue], examples), options)
    examples = cast(Sequence[Row], examples)
    stateful = [example["task"] for example in examples if example["task"] in router.stateful]
    if stateful:
        raise ValueError(
            f"Task {stateful[0]!r} was learned from whole dialogues, and not from prompts. Pass --mode stateful."
        )
    rows = predict(router, cases_of(examples), options, cache)
    return Evaluation(rows, score_by_task(rows, options.scorer), outcomes_of(rows))


def _evaluate_dialogues(router: Router, dialogues: Sequence[Dialogue], options: Options) -> Evaluation:
    """Each runs forward on the model's own states. A bank without sketches is scored with the task known only."""
    rows = []
    if options.max_new_tokens:
        rows = predict_dialogues(
            router.model,
            router.tokenizer,
            dialogues,
            constrained=options.constrained,
            routed=options.routed and router.scorers is not None,
            threshold=options.routing.get("threshold"),
            max_new_tokens=options.max_new_tokens,
            batch_size=CPU_DIALOGUES if router.model.device.type == "cpu" else GPU_DIALOGUES,
            accelerator=router.accelerator,
            progress=router.progress,
        )
    scores = score_dialogues(rows, options.scorer or "strict")
    for task, loss in state_losses(router.model, router.tokenizer, dialogues).items():
        unscored = TaskScores(examples=sum(each.task == task for each in dialogues), known={}, routed={})
        scores.setdefault(task, unscored)["known"]["completion_loss"] = loss
    outcomes = [
        Outcome(row["prompt"], row["task"], row["routed_task"], 0.0, row["routed_task"] == row["task"], is_ranked=False)
        for row in rows
        if row["kind"] == "api" and "routed_task" in row
    ]
    return Evaluation(rows, scores, outcomes)
