"""The loss of a batch of examples, with the prompts' part told from the completions'."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import ModelOutput

from ..kernels.losses import IGNORE, losses_from_logits, token_losses
from .examples import LEAST_SAVED, Batch

OUR_COLUMNS = ("prompt_length", "length", "decisive", "shared")  # which no model takes


@dataclass(frozen=True)
class BatchLosses:
    """`(rows, tokens)`: each position's loss, and the masks of those that predict a prompt and a completion."""

    losses: torch.Tensor
    prompt: torch.Tensor
    completion: torch.Tensor
    outputs: ModelOutput | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        batch: Batch,
        fused: bool,
        with_outputs: bool = False,
        with_prompt: bool = True,
        one_task: bool = False,
    ) -> BatchLosses:
        """`with_outputs` builds the logits. Without `with_prompt`, the head is spared the prompts' positions.

        Rows that run under `one_task` can share their start, and on a CPU leave out their padding.
        """
        inputs = {key: value for key, value in batch.items() if key not in ("labels", *OUR_COLUMNS)}
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
        scored = targets != IGNORE
        completion = scored & (batch["attention_mask"].cumsum(1) >= batch["prompt_length"][:, None])
        if with_outputs:
            outputs = model(**inputs, use_cache=False)
            return cls(losses_from_logits(outputs.logits, targets), scored & ~completion, completion, outputs)
        targets = targets if with_prompt else targets.masked_fill(~completion, IGNORE)
        shared = batch["shared"].shape[1] if one_task and "shared" in batch else 0
        can_split = one_task and targets.device.type == "cpu" and set(inputs) == {"input_ids", "attention_mask"}
        losses = (_unpadded_losses if can_split else token_losses)(model, inputs, targets, fused, shared)
        return cls(losses, scored & ~completion, completion)

    @property
    def tokens(self) -> torch.Tensor:
        return (self.prompt | self.completion).sum()

    def weighted_sum(
        self, prompt_weight: float, call_weight: float = 1.0, decisive: torch.Tensor | None = None
    ) -> torch.Tensor:
        """TCL's Eq. 7, where both weights are 1. `decisive` is the batch's mask of the tokens of `call_weight`."""
        weights = self.completion + prompt_weight * self.prompt
        if decisive is not None:
            weights = weights + (call_weight - 1) * (self.completion & F.pad(decisive[:, 1:], (0, 1)))
        return (self.losses * weights).sum()

    def sums(self) -> torch.Tensor:
        """`(rows, 4)`: the prompt's summed loss and its tokens, then the completion's."""
        parts = [self.losses * self.prompt, self.prompt, self.losses * self.completion, self.completion]
        return torch.stack([part.sum(1).float() for part in parts], dim=1)


def _unpadded_losses(model: nn.Module, inputs: Batch, targets: torch.Tensor, fused: bool, shared: int) -> torch.Tensor:
    """`token_losses` in one pass for each group of rows of like length, since a CPU's time goes by the token.

    Rows packed into one sequence would cost more than their padding: a CPU's attention skips no masked block.
    """
    lengths = (inputs["attention_mask"].cumsum(1).argmax(1) + 1).tolist()
    groups = _like_lengths(lengths, LEAST_SAVED + shared)
    if len(groups) == 1:
        return token_losses(model, inputs, targets, fused, shared)
    losses = targets.new_zeros(targets.shape, dtype=torch.float32)
    for rows in groups:
        part = rows, slice(lengths[rows[0]])
        own = {key: value[part] for key, value in inputs.items()}
        losses[part] = token_losses(model, own, targets[part], fused, shared if len(rows) > 1 else 0)
    return losses


def _like_lengths(lengths: list[int], pass_cost: int) -> list[list[int]]:
    """Rows, longest first. One starts a new group if that spares it and the shorter ones `pass_cost` tokens."""
    groups: list[list[int]] = []
    for place, row in enumerate(sorted(range(len(lengths)), key=lambda row: -lengths[row])):
        if not groups or (lengths[groups[-1][0]] - lengths[row]) * (len(lengths) - place) >= pass_cost:
            groups.append([])
        groups[-1].append(row)
    return groups
