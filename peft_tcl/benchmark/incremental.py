"""Evaluate after each task, running the model only for what is new."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from ..losses import causal_lm
from ..prompts import PromptFormat, context_length
from ..routing.router import answer_with_tasks
from ..routing.scoring import prompt_losses
from ..routing.sketch import Sketches
from ..routing.tasks import Tasks, without_dropout
from ..tuners.bank import require_bank
from .evaluation import Answers, Row, predict


class Evaluator:
    """`predict` for a bank that grows, remembering what its finished tasks have computed.

    A reply is generated once for each (task, prompt). Where the least loss alone routes, a loss is computed once for
    each pair too, so the whole score matrix takes the passes that its last row needs anyway.

    Args:
        prompts: Every test prompt of the run.
        remember: False for a method that changes old tasks.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        prompts: Sequence[str],
        routing: Mapping[str, Any],
        generation: Mapping[str, Any],
        remember: bool,
    ) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.routing, self.generation, self.remember = routing, generation, remember
        self.prompts = list(dict.fromkeys(prompts))
        self.positions = {prompt: position for position, prompt in enumerate(self.prompts)}
        self.answers: Answers = {}
        self.losses: dict[str, list[float]] = {}  # by task, one for each of `prompts`

    def predict(self, rows: Sequence[Row]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The rows as `predict` returns them, and what was newly remembered, for `restore`."""
        known_answers, known_losses = len(self.answers), len(self.losses)
        by_loss_alone = self.routing.get("exact") or Sketches.of(require_bank(self.model)) is None
        if self.remember and by_loss_alone:
            predicted = self._answer(rows, self._route([row["prompt"] for row in rows]))
        else:
            options = {"routing": self.routing, "answers": self.answers if self.remember else None, **self.generation}
            predicted = predict(self.model, self.tokenizer, rows, progress=True, **options)
        answers = islice(self.answers.items(), known_answers, None)
        return predicted, {
            "answers": [[task, self.positions[prompt], reply] for (task, prompt), reply in answers],
            "losses": dict(islice(self.losses.items(), known_losses, None)),
        }

    def restore(self, remembered: Mapping[str, Any]) -> None:
        self.answers.update({(task, self.prompts[position]): reply for task, position, reply in remembered["answers"]})
        self.losses.update(remembered["losses"])

    def _route(self, prompts: list[str]) -> list[str | None]:
        names, threshold = self.model.task_names, self.routing.get("threshold")
        for task in names:
            if task not in self.losses:
                self.losses[task] = self._losses_under(task)
        losses = torch.tensor([self.losses[task] for task in names])[:, [self.positions[prompt] for prompt in prompts]]
        least, chosen = losses.min(dim=0)
        return [
            None if threshold is not None and loss > threshold else names[task]
            for loss, task in zip(least.tolist(), chosen.tolist(), strict=True)
        ]

    @torch.no_grad()
    def _losses_under(self, task: str) -> list[float]:
        """One column of `score_tasks`."""
        base, tasks = causal_lm(self.model, "routing"), Tasks.of(self.model)
        prompt_format = PromptFormat.saved_in(base, self.tokenizer) or PromptFormat.create(base, self.tokenizer)
        labels = [f"Test prompt {position}" for position in range(len(self.prompts))]
        encoded = prompt_format.encode_prompts(self.tokenizer, self.prompts, labels)
        if context := context_length(base):
            encoded = [prompt.shortened(context) or prompt for prompt in encoded]
        wanted = torch.tensor([name == task for name in tasks.names]).repeat(len(encoded), 1)
        with without_dropout(base):
            losses = prompt_losses(base, tasks, encoded, wanted, None, None, True)[wanted]
        if not losses.isfinite().all():
            raise FloatingPointError(f"A prompt's loss under {task!r} is not finite. If the model is fp16, use bf16.")
        return losses.tolist()

    def _answer(self, rows: Sequence[Row], routed: list[str | None]) -> list[dict[str, Any]]:
        choices = list(zip(rows, routed, strict=True))
        pairs = dict.fromkeys((task or "", row["prompt"]) for row, choice in choices for task in (row["task"], choice))
        new = [pair for pair in pairs if pair[0] in self.losses and pair not in self.answers]
        names, prompts = [task for task, _ in new], [prompt for _, prompt in new]
        replies = answer_with_tasks(self.model, self.tokenizer, prompts, names, progress=True, **self.generation)
        self.answers.update(zip(new, replies, strict=True))
        return [
            {
                **row,
                "prediction": self.answers.get((row["task"], row["prompt"])),
                "routed_task": task,
                "routed_prediction": "" if task is None else self.answers[task, row["prompt"]],
            }
            for row, task in choices
        ]
