"""The loss of prompts and completions under tasks: each pair of a text and a task is one row of a forward pass."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..chat.prompts import EncodedPrompt
from ..kernels.losses import IGNORE, token_losses
from .batching import by_length
from .tasks import Tasks

CPU_BATCH_TOKENS = 1024  # larger batches fall out of the cache, and are no faster
GPU_BATCH_TOKENS = 8192
MAX_ROWS = 256  # each row takes a copy of its task's weights for one block

ScoredRow = tuple[torch.Tensor, torch.Tensor, str]  # inputs, their next tokens, and the task to run them under


def prompt_row(prompt: EncodedPrompt) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and their next tokens. The prompt's last token is only ever predicted, so it is not run."""
    end = len(prompt.own) - prompt.own[::-1].index(True)
    ids = torch.tensor(prompt.ids[:end])
    own = torch.tensor(prompt.own[:end])
    return ids[:-1], ids.masked_fill(~own, IGNORE)[1:]


def completion_row(prompt: EncodedPrompt, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and their next tokens, of which only the completion's `ids` are scored."""
    return torch.tensor(prompt.ids + ids[:-1]), torch.tensor([IGNORE] * (len(prompt.ids) - 1) + ids)


def scoring_batches(rows: Sequence[ScoredRow], max_tokens: int | None, device: torch.device) -> list[list[int]]:
    budget = max_tokens or (CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS)
    return by_length([len(ids) for ids, _, _ in rows], budget, MAX_ROWS)


def loss_sums(model: PreTrainedModel, tasks: Tasks, rows: Sequence[ScoredRow]) -> list[tuple[float, int]]:
    """For each row of one forward pass: the summed loss, and the tokens that it covers."""
    ids, targets, names = zip(*rows, strict=True)
    lengths = torch.tensor([len(row) for row in ids])
    # Padding is on the right, where a causal model's real tokens cannot see it and keep their positions.
    inputs = {
        "input_ids": pad_sequence(list(ids), batch_first=True).to(model.device),
        "attention_mask": (torch.arange(int(lengths.max())) < lengths[:, None]).long().to(model.device),
    }
    padded = pad_sequence(list(targets), batch_first=True, padding_value=IGNORE).to(model.device)
    if tasks.takes_prompt_mask:  # the prompt ends with the position that predicts the first scored token
        scored = (padded != IGNORE).long()
        inputs["prompt_mask"] = scored.cumsum(1) - scored == 0
    with tasks.run_as(names):
        sums = token_losses(model, inputs, padded).sum(1)
    return list(zip(sums.tolist(), (padded != IGNORE).sum(1).tolist(), strict=True))
