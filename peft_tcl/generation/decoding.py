"""The one call of Transformers' `generate`, on batches in which no reply depends on the other rows."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList

from .._compat import is_recurrent

RELATIVE_POSITIONS = ("bloom", "mpt")

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # new scores, from the new tokens and the logits
IsEnough = Callable[[int, list[int]], bool]  # of a row's number and its new tokens


def generate(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    options: Mapping[str, Any],
    processors: Sequence[Processor] = (),
    is_enough: IsEnough | None = None,
) -> list[list[int]]:
    """The new tokens of each returned sequence of one batch, padded to one length."""
    inputs = left_padded(prompts, model.device)
    width = inputs["input_ids"].shape[1]

    def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for processor in processors:
            scores = processor(ids[:, width:], scores)
        return scores

    def are_done(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        rows = enumerate(ids[:, width:].tolist())
        return torch.tensor([is_enough and is_enough(*row) for row in rows], device=ids.device)

    options = {**options, "logits_processor": LogitsProcessorList([*options.get("logits_processor", ()), process])}
    if is_enough:
        options["stopping_criteria"] = StoppingCriteriaList([*options.get("stopping_criteria", ()), are_done])
    output = model.generate(**inputs, **options)
    return getattr(output, "sequences", output)[:, width:].tolist()


def safe_batches(model: PreTrainedModel, batches: Iterable[list[int]], lengths: Sequence[int]) -> list[list[int]]:
    """The batches, split into rows of equal length if padding on the left could change what this model writes.

    A recurrent layer may read the padding, and a model that takes no positions counts it.
    """
    if model.config.model_type == "rwkv":  # In Transformers, its steps with a cache mix the rows of any batch.
        return [[row] for batch in batches for row in batch]
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    if not is_recurrent(model) and (has_positions or model.config.model_type in RELATIVE_POSITIONS):
        return list(batches)
    by_length = (groupby(sorted(batch, key=lengths.__getitem__), lengths.__getitem__) for batch in batches)
    return [list(rows) for groups in by_length for _, rows in groups]


def left_padded(rows: Sequence[list[int]], device: torch.device) -> dict[str, torch.Tensor]:
    """Each row is padded with its own first token, so that a repetition penalty sees nothing new."""
    width = max(map(len, rows), default=0)
    ids = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
