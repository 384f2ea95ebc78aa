"""The loss of prompts under tasks: each (prompt, task) pair is one row of a forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from ..losses import IGNORE, token_losses
from ..prompts import EncodedPrompt
from .batching import by_length, run_batches
from .tasks import Tasks

CPU_BATCH_TOKENS = 1024  # larger batches fall out of the cache, and are no faster
GPU_BATCH_TOKENS = 8192
MAX_ROWS = 256  # each row takes a copy of its task's weights for one block


def prompt_losses(
    model: Any,
    tasks: Tasks,
    prompts: Sequence[EncodedPrompt],
    wanted: torch.Tensor,
    max_batch_tokens: int | None,
    accelerator: Any,
    progress: bool,
) -> torch.Tensor:
    """`(prompts, tasks)`: the mean loss of a prompt's own tokens where `wanted` is set, and NaN elsewhere."""
    device = model.device
    pairs = wanted.nonzero().tolist()
    rows = {prompt: _row(prompts[prompt]) for prompt in wanted.any(1).nonzero().flatten().tolist()}

    def run(batch: list[int]) -> list[float]:
        ids, targets = zip(*(rows[pairs[index][0]] for index in batch), strict=True)
        lengths = torch.tensor([len(row) for row in ids])
        # Padding is on the right, where a causal model's real tokens cannot see it and keep their positions.
        inputs = {
            "input_ids": pad_sequence(list(ids), batch_first=True).to(device),
            "attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(device),
        }
        padded = pad_sequence(list(targets), batch_first=True, padding_value=IGNORE).to(device)
        with tasks.run_as([tasks.names[pairs[index][1]] for index in batch]):
            return (token_losses(model, inputs, padded).sum(1) / (padded != IGNORE).sum(1)).tolist()

    budget = max_batch_tokens or (CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS)
    batches = by_length([len(rows[prompt][0]) for prompt, _ in pairs], budget, MAX_ROWS)
    losses = torch.full(wanted.shape, torch.nan, dtype=torch.float32)
    losses[wanted] = losses.new_tensor(run_batches(run, batches, accelerator, "Routing" if progress else None))
    return losses


def _row(prompt: EncodedPrompt) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and their next tokens. The prompt's last token is only ever predicted, so it is not run."""
    end = len(prompt.own) - prompt.own[::-1].index(True)
    ids, own = torch.tensor(prompt.ids[:end]), torch.tensor(prompt.own[:end])
    return ids[:-1], ids.masked_fill(~own, IGNORE)[1:]
