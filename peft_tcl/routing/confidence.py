"""The chance that a routed reply is right: that of its task, times that of its answer under the task."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from transformers import LogitsProcessor

from ..chat.messages import Message
from ..chat.replies import Response
from ..chat.syntax import Syntax

# Those by meaning are fitted to CLINC150's validation requests by benchmarks/tune_routing.py.
BY_MEANING, BY_WORDS = 4.0, 3.0  # what a score is worth in log-odds
NO_TASK = 0.75  # the score by meaning at which a request is as likely to belong to no task
TOP_TOKENS = 8
MIN_CONFIDENCE = 0.01  # below which a call is withheld. benchmarks/tool_calls.py shows what others would do.
PROSE_WORDS = 6  # from which an argument is taken for free wording, as is any sentence

Step = tuple[int, dict[int, float]]  # a generated token, and the chances of the likeliest ones in its place, if known


def task_chances(scores: torch.Tensor, by_meaning: bool) -> torch.Tensor:
    """For each row of `(prompts, tasks)`, the chance that its least score is the right task's."""
    with_none = F.pad(scores, (0, 1), value=NO_TASK if by_meaning else torch.inf)
    return (-with_none * (BY_MEANING if by_meaning else BY_WORDS)).softmax(1)[:, :-1].amax(1)


def confidence(task_chance: float, likelihood: float) -> float:
    return task_chance * likelihood


class Likelihoods(LogitsProcessor):
    """Notes what the model thought of its likeliest next tokens, and changes nothing.

    `generate` could return all logits, which for a batch take gigabytes. Notes are filed under the tokens so far,
    since beams change places.
    """

    def __init__(self, prompts: int, width: int) -> None:
        self._prompts, self._width = prompts, width
        self._notes: dict[tuple[int, ...], dict[int, float]] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chances, tokens = scores.float().softmax(1).topk(min(TOP_TOKENS, scores.shape[1]))
        rows = zip(input_ids[:, self._width :].tolist(), tokens.tolist(), chances.tolist(), strict=True)
        for row, (written, *top) in enumerate(rows):
            self._notes[row * self._prompts // len(scores), *written] = dict(zip(*top, strict=True))
        return scores

    def along(self, prompt: int, ids: Sequence[int]) -> list[Step]:
        return [(token, self._notes.get((prompt, *ids[:index]), {})) for index, token in enumerate(ids)]


def of_tokens(steps: Sequence[Step]) -> float:
    """The chance of exactly this reply. A token outside the likeliest counts as the least of them."""
    return math.prod(top.get(token, min(top.values())) for token, top in steps if top)


def of_calls(syntax: Syntax, history: Sequence[Message], response: Response, steps: Sequence[Step]) -> float:
    """The chance of exactly these calls. Wording that could as well be another is left out: any text before the
    calls, and arguments that are prose of the model's own.
    """
    assert syntax.calls is not None
    ids = [token for token, _ in steps]
    text = syntax.decode(ids)
    before = len(text) - len(syntax.split(text)[1]) + len(response.text)
    start = max(text.find(syntax.calls.trigger, before), 0)
    free = [(0, start)] if text[:start].removeprefix(syntax.answer).strip() else []
    arguments = [json.loads(call["function"]["arguments"]) for call in response.message["tool_calls"]]
    for value in _prose_in(arguments, history):
        for written in (json.dumps(value, ensure_ascii=False)[1:-1], value):
            if (place := text.find(written, start)) >= 0:
                free.append((place, place + len(written) + 1))  # and the choice to end there
    if not free:
        return of_tokens(steps)
    edges = [len(syntax.decode(ids[:count])) for count in range(len(ids) + 1)]
    spans = zip(steps, edges, edges[1:], strict=False)
    return of_tokens([step for step, first, last in spans if not any(first < b and a < last for a, b in free)])


def _prose_in(value: object, history: Sequence[Message]) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _prose_in(item, history)
    elif isinstance(value, str):
        words = len(value.split())
        is_sentence = value.endswith(("\u3002", "\uff01", "\uff1f")) or (words > 1 and value.endswith((".", "!", "?")))
        if (words >= PROSE_WORDS or is_sentence) and not any(value in message["content"] for message in history):
            yield value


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
