"""Evaluate a run of the stateful mode, in which an example is a whole dialogue and only the state is learned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..assistant import predict_dialogues, score_dialogues
from ..assistant.evaluation import state_losses
from ..bank.tasks import require_bank
from ..dialogue.records import Dialogue
from ..dialogue.scoring import TaskScores
from .plan import Benchmark

CPU_BATCH, GPU_BATCH = 32, 512


def evaluate_dialogues(
    model: PeftModel, tokenizer: PreTrainedTokenizerBase, dialogues: Sequence[Dialogue], benchmark: Benchmark
) -> tuple[list[dict[str, Any]], dict[str, TaskScores]]:
    """The predictions and each task's scores. A bank without sketches is scored with the task known only.

    As in the other modes, no turn is turned away unless the benchmark has a threshold.
    """
    generation, threshold = benchmark.resolve_generation(model), benchmark.routing.get("threshold")
    rows = []
    if generation["max_new_tokens"]:
        rows = predict_dialogues(
            model,
            tokenizer,
            dialogues,
            routed=benchmark.routed and bool(require_bank(model).config.sketch_size),
            threshold=math.inf if threshold is None else threshold,
            max_new_tokens=generation["max_new_tokens"],
            batch_size=CPU_BATCH if model.device.type == "cpu" else GPU_BATCH,
            progress=True,
        )
    scores = score_dialogues(rows, benchmark.scorer or "strict")
    for task, loss in state_losses(model, tokenizer, dialogues).items():
        own = TaskScores(examples=sum(each.task == task for each in dialogues), known={}, routed={})
        scores.setdefault(task, own)["known"]["completion_loss"] = loss
    return rows, scores
