"""Compute once what all rows of a batch begin with, such as a system prompt. Its gradient sums that of the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from .._compat import cache_argument, is_checkpointed, is_recurrent


def is_exact(base: PreTrainedModel, inputs: Mapping[str, torch.Tensor]) -> bool:
    """Whether sharing gives what whole rows would.

    Under dropout each row has a start of its own. Activation checkpointing drops the cache, and two kinds of rotary
    embedding turn a position by the length of the pass.
    """
    config = base.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    drops = any(module.p for module in base.modules() if isinstance(module, nn.Dropout)) or any(
        rate for name, rate in vars(config).items() if name.endswith(("dropout", "drop")) and isinstance(rate, float)
    )
    return (
        set(inputs) == {"input_ids", "attention_mask"}
        and base.is_backend_compatible()
        and not (base.training and (drops or is_checkpointed(base)))
        and not is_recurrent(base)
        and rope.get("rope_type") not in ("dynamic", "longrope")
        and all(type(layer) is DynamicLayer for layer in DynamicCache(config=base.config).layers)
    )


def states_in_two(
    base: PreTrainedModel, last_states: Callable[..., torch.Tensor], inputs: Mapping[str, torch.Tensor], shared: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The states of one row's first `shared` tokens, and those of every row's others."""
    ids = inputs["input_ids"]
    cache = DynamicCache()
    cached = {**cache_argument(base, cache), "use_cache": True}
    first = last_states(input_ids=ids[:1, :shared], **cached)
    for layer in cache.layers:
        layer.keys, layer.values = (each.expand(len(ids), -1, -1, -1) for each in (layer.keys, layer.values))
    mask = inputs["attention_mask"]
    return first, last_states(input_ids=ids[:, shared:], attention_mask=mask, **cached)
