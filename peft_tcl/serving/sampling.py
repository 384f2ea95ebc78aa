"""From the model's logits to the next tokens of one reply."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..generation.confidence import likeliest
from ..utils.transfers import to_device
from .sequence import SequenceState

Choice = tuple[int, list[int], list[float]]  # a token, and the likeliest ones in its place with their chances


class Sampler:
    """After each pass, `advance` takes what `for_host` gave, once that is on the host."""

    def __init__(self, sequence: SequenceState) -> None:
        self._sequence = sequence
        self._sampling = sampling = sequence.plan.sampling
        seed = sampling.seed
        self._generator = torch.Generator().manual_seed(secrets.randbits(63) if seed is None else seed)
        self._is_greedy = sampling.temperature < 1e-5
        is_biased = sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias
        device = sequence.plan.served.router.model.device
        # A CPU would gain nothing, and would make masks for guesses that turn out wrong.
        self._chooses_on_device = self._is_greedy and not is_biased and device.type != "cpu"

    def for_host(self, logits: torch.Tensor, guess: Sequence[int] = ()) -> torch.Tensor:
        """The logits, or for each row only its `Choice`. It never waits, so the masks are made while a device runs."""
        if not self._chooses_on_device:
            return logits
        size = logits.shape[1]
        masks = self._sequence.allowed_along(guess, size)
        logits = logits[: len(masks)]
        chances, tokens = likeliest(logits)
        if any(mask is not None for mask in masks):
            allowed = np.stack([np.ones(size, dtype=bool) if mask is None else mask for mask in masks])
            logits = logits.where(to_device(torch.from_numpy(allowed), logits.device), -torch.inf)
        chosen = logits.argmax(1, keepdim=True)
        return torch.cat([chosen.float(), tokens.float(), chances], dim=1)  # Float32 holds ids up to 16 million.

    def advance(self, rows: torch.Tensor, guess: Sequence[int] = ()) -> None:
        """Take tokens for as long as they are the guessed ones, on which the next row rests."""
        for (token, tokens, chances), guessed in zip(self._choices(rows), [*guess, None], strict=False):
            if np.isnan(chances).any():
                raise FloatingPointError("The model's logits are not finite. If it is in fp16, use bf16 or fp32.")
            self._sequence.add(token, dict(zip(tokens, chances, strict=True)))
            if token != guessed or self._sequence.response:
                break

    def _choices(self, rows: torch.Tensor) -> Iterator[Choice]:
        """Each is made after the one before it has been added."""
        if self._chooses_on_device:
            for token, *top in rows.tolist():
                count = len(top) // 2
                yield int(token), [int(each) for each in top[:count]], top[count:]
            return
        for row in rows:
            chances, tokens = likeliest(row[None])
            is_finite = not chances.isnan().any()
            yield self._choose(row) if is_finite else 0, tokens[0].tolist(), chances[0].tolist()

    def _choose(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        written = self._sequence.ids
        if written and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(written).bincount(minlength=len(logits))
            logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        allowed = self._sequence.allowed(len(logits))
        best = int(logits.numpy().argmax())
        if allowed is not None and not (self._is_greedy and allowed[best]):
            logits.masked_fill_(~torch.from_numpy(allowed), -torch.inf)
            best = int(logits.numpy().argmax())
        if self._is_greedy:
            return best
        chances = (logits / sampling.temperature).softmax(0)
        if sampling.top_p < 1:
            ranked, order = chances.sort(descending=True)
            chances[order[1:][ranked.cumsum(0)[:-1] >= sampling.top_p]] = 0
        return int(torch.multinomial(chances, 1, generator=self._generator))
