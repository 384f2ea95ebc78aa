"""The chance that a routed reply is right: that of its task, times that of its answer under the task."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers import LogitsProcessor

from ..chat.replies import Response
from ..formats.likelihood import Step

TOP_TOKENS = 8
MIN_CONFIDENCE = 0.01  # below which a call is withheld. benchmarks/tool_calls.py shows what others would do.


def confidence(task_chance: float, likelihood: float) -> float:
    return task_chance * likelihood


def likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, the chances of its likeliest tokens, and those tokens."""
    return logits.float().softmax(1).topk(min(TOP_TOKENS, logits.shape[1]))


class Likelihoods(LogitsProcessor):
    """Notes what the model thought of its likeliest next tokens, and changes nothing.

    `generate` could return all logits, which for a batch take gigabytes. Notes are filed under the tokens so far,
    since beams change places.
    """

    def __init__(self, prompts: int) -> None:
        self._prompts = prompts
        self._notes: dict[tuple[int, ...], dict[int, float]] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chances, tokens = likeliest(scores)
        rows = zip(input_ids.tolist(), tokens.tolist(), chances.tolist(), strict=True)
        for row, (written, *top) in enumerate(rows):
            self._notes[row * self._prompts // len(scores), *written] = dict(zip(*top, strict=True))
        return scores

    def along(self, prompt: int, ids: Sequence[int]) -> list[Step]:
        return [(token, self._notes.get((prompt, *ids[:index]), {})) for index, token in enumerate(ids)]


def check_floor(min_confidence: float) -> None:
    if not 0 <= min_confidence <= 1:
        raise ValueError(f"min_confidence must be from 0 to 1; got {min_confidence}.")


def withheld(response: Response, confidence: float, min_confidence: float) -> Response:
    """The response with a refusal in place of its calls, if their confidence is below the floor."""
    if "tool_calls" not in response.message or confidence >= min_confidence:
        return response
    return response.withheld(
        f"it is probably wrong: its confidence is {confidence:.2g}, and min_confidence is {min_confidence:g}"
    )
