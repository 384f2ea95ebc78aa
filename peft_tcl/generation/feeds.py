"""The new tokens of several sequences, side by side, and each one's attention to its own past."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from ..utils.transfers import to_device

SPARE_TOKENS = 64


@dataclass
class Past:
    """For each layer, one sequence's keys and values `(1, heads, room, width)`. The first `length` tokens count."""

    layers: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    length: int = 0

    def head(self, length: int, coming: int = 0) -> Past:
        """A copy of the first tokens, with room for so many that are `coming`, and some more."""
        room = length + coming + SPARE_TOKENS
        return Past({n: [_resized(each, length, room) for each in pair] for n, pair in self.layers.items()}, length)

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for pair in self.layers.values() for each in pair)

    def extended(self, layer: int, new: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The keys and values so far, and then the `new` ones. `length` moves once all layers have them."""
        end = self.length + new[0].shape[2]
        pair = self.layers.get(layer)
        if pair is None or pair[0].shape[2] < end:
            pair = self.layers[layer] = [
                _resized(each, self.length, end + end // 4 + SPARE_TOKENS) for each in pair or new
            ]
        for held, each in zip(pair, new, strict=True):
            held.narrow(2, self.length, end - self.length).copy_(each)
        return [held.narrow(2, 0, end) for held in pair]


def _resized(tensor: torch.Tensor, length: int, room: int) -> torch.Tensor:
    resized = tensor.new_empty(*tensor.shape[:2], room, tensor.shape[3])
    resized[:, :, :length] = tensor[:, :, :length]
    return resized


@dataclass
class Feed:
    """Tokens that follow a `past`. Logits are `wanted` for so many of the last."""

    past: Past
    tokens: list[int]
    task: str | None
    wanted: int
    _masks: dict[tuple[int | None, int], torch.Tensor | None] = field(default_factory=dict)

    @property
    def guess(self) -> list[int]:
        """The tokens that wanted logits are to confirm."""
        return self.tokens[len(self.tokens) - self.wanted + 1 :]

    def mask(self, window: int | None, repeats: int, like: torch.Tensor) -> torch.Tensor | None:
        if (window, repeats) not in self._masks:
            seen = torch.arange(self.past.length + len(self.tokens), device=like.device)
            behind = seen[self.past.length :, None] - seen
            hidden = (behind < 0) | (behind >= (window or len(seen)))
            is_open = len(self.tokens) == 1 and len(seen) <= (window or len(seen))
            mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat(repeats, 1)
            self._masks[window, repeats] = None if is_open else mask
        return self._masks[window, repeats]


def ids_and_positions(feeds: Sequence[Feed], device: torch.device) -> torch.Tensor:
    rows = [(token, place) for feed in feeds for place, token in enumerate(feed.tokens, feed.past.length)]
    return to_device(torch.tensor(rows).T.contiguous(), device)


def wanted_rows(feeds: Sequence[Feed], hidden: torch.Tensor) -> torch.Tensor:
    ends = accumulate(len(feed.tokens) for feed in feeds)
    rows = [row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.wanted, end)]
    return hidden.index_select(0, to_device(torch.tensor(rows, dtype=torch.long), hidden.device))


def attend(
    feeds: Sequence[Feed], layer: int, states: Sequence[torch.Tensor], window: int | None, scale: float | None
) -> torch.Tensor:
    """The queries, keys and values of `states` are `(1, heads, tokens, width)`, and so is the result.

    The heads that share their keys count as one head with more queries, so that those keys are read once.
    """
    if len(feeds) > 1:
        sizes = [len(feed.tokens) for feed in feeds]
        parts = zip(feeds, *(each.split(sizes, dim=2) for each in states), strict=True)
        return torch.cat([attend([feed], layer, own, window, scale) for feed, *own in parts], dim=2)
    (feed,) = feeds
    queries, *new = states
    keys, values = feed.past.extended(layer, new)
    _, heads, tokens, width = queries.shape
    mask = feed.mask(window, heads // keys.shape[1], queries)
    grouped = queries.reshape(1, keys.shape[1], -1, width)
    return F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).reshape(1, heads, tokens, -1)


def window_of(attention: nn.Module) -> int | None:
    """How far back a layer looks, by its model's config."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return (getattr(attention.config, "sliding_window", None) or None) if slides else None
