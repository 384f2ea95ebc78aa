"""Attention as matrix products over blocks of queries. On a CPU with native bf16 it outruns PyTorch's fused kernel."""

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

BLOCK = 128


def blocked_attention(module, query, key, value, attention_mask, dropout=0.0, scaling=None, **options):
    """What `sdpa_attention_forward` returns, for the same arguments and masks.

    `query` is (batch, heads, queries, width), and `key` and `value` are (batch, groups, keys, width).
    """
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    has_extras = dropout or any(options.get(name) is not None for name in ("position_bias", "softcap"))
    if has_extras or not is_causal or query.device.type != "cpu":
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **options)

    batch, heads, queries, width = query.shape
    groups = key.shape[1]
    query = query * (width**-0.5 if scaling is None else scaling)
    if attention_mask is None and queries > 1:
        attention_mask = torch.ones(1, 1, queries, key.shape[2], dtype=torch.bool).tril()
    outputs = []
    for start in range(0, queries, BLOCK):
        block = query[:, :, start : start + BLOCK]
        rows = block.shape[2]
        bias = None if attention_mask is None else block_bias(attention_mask, start, query.dtype)
        keys = key.shape[2] if bias is None else bias.shape[3]
        # The heads of a group become further rows, so that its keys and values need no copy for each head.
        scores = block.reshape(batch, groups, -1, width) @ key[:, :, :keys].mT
        scores = scores.view(batch, heads, rows, keys)
        if bias is not None:
            scores = scores + bias
        weights = scores.softmax(-1).view(batch, groups, -1, keys)
        outputs.append((weights @ value[:, :, :keys]).view(batch, heads, rows, -1))
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


def block_bias(mask: torch.Tensor, start: int, dtype: torch.dtype) -> torch.Tensor:
    """What to add to one block's scores. It ends at the last key that any of the block's queries may see."""
    if mask.shape[2] > 1:
        mask = mask[:, :, start : start + BLOCK]
    lowest = torch.finfo(dtype).min  # Not -inf, which would turn a row of padding into NaN.
    if mask.dtype == torch.bool:
        bias = torch.zeros(mask.shape, dtype=dtype).masked_fill_(~mask, lowest)
    else:
        bias = mask.to(dtype).clamp(min=lowest)
    seen = (bias.amax(dim=(0, 1, 2)) > lowest).nonzero()
    keys = int(seen[-1]) + 1 if len(seen) else 1
    return bias[..., :keys]


def use_blocked_attention() -> None:
    """Take the place of "sdpa" in this process, and so inherit its masks.

    Under a name of its own, `peft_tcl` would take the model for one whose prefixes it cannot share.
    """
    AttentionInterface.register("sdpa", blocked_attention)
