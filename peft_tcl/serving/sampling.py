"""From the model's logits to the next tokens of one reply."""

from __future__ import annotations

import secrets
from collections.abc import Sequence

import torch

from ..generation.confidence import TOP_TOKENS
from .sequence import SequenceState


class Sampler:
    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        self._sampling = sequence.plan.sampling
        seed = self._sampling.seed
        self._generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)

    def advance(self, logits: torch.Tensor, guess: Sequence[int] = ()) -> None:
        """Take tokens for as long as they are the guessed ones, on which the next row of logits rests."""
        for row, guessed in zip(logits, [*guess, None], strict=True):
            chances, tokens = row.softmax(0).topk(min(TOP_TOKENS, len(row)))
            if chances.isnan().any():
                raise FloatingPointError("The model's logits are not finite. If it is in fp16, use bf16 or fp32.")
            token = self._choose(row)
            self._sequence.add(token, dict(zip(tokens.tolist(), chances.tolist(), strict=True)))
            if token != guessed or self._sequence.response:
                break

    def _choose(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        written = self._sequence.ids
        if written and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(written).bincount(minlength=len(logits))
            logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        allowed = self._sequence.allowed(len(logits))
        if allowed is not None:
            logits.masked_fill_(~torch.from_numpy(allowed), -torch.inf)
        if sampling.temperature < 1e-5:
            return int(logits.numpy().argmax())
        chances = (logits / sampling.temperature).softmax(0)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
