"""Take out the `W·E` that the affine hypernetwork of format version 1 trained beside each block's `delta`.

Only a new task in training read it, so for any bank but a checkpoint it is just dropped.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ..manifest import Manifest, damaged

_WEIGHT = ".twa_weights.hyper_weight"
_DELTA = ".twa_weights.delta"
_EMBEDDING = ".twa_shared.embedding"


def has_generator(weights: Mapping[str, torch.Tensor]) -> bool:
    return any(key.endswith(_WEIGHT) for key in weights)


def without_generator(weights: Mapping[str, torch.Tensor], manifest: Manifest) -> dict[str, torch.Tensor]:
    """A file's tensors, with each `W·E` added to the `delta` of the task that read it."""
    migrated = dict(weights)
    embedding_key = next((key for key in weights if key.endswith(_EMBEDDING)), "")
    embedding = weights.get(embedding_key)
    for key in [key for key in weights if key.endswith(_WEIGHT)]:
        weight = migrated.pop(key)
        delta_key = key.removesuffix(_WEIGHT) + _DELTA
        delta = weights.get(delta_key)
        if delta is None or embedding is None or weight.shape != (*delta.shape, *embedding.shape):
            raise damaged(f"the tensor {key} does not fit the others")
        if manifest.has_new_task:
            migrated[delta_key] = delta + (weight * embedding.to(weight.device)).sum(-1)
        migrated[embedding_key] = torch.zeros_like(embedding)
    return migrated


def check_migrated(embedding: torch.Tensor) -> None:
    """For a new task in training. Transformers' own loader shows us no file, and skips the `W` that went with `E`."""
    if embedding.any():
        raise ValueError(
            "This checkpoint has format version 1, of which AutoModel would load only a part. Open it with "
            "peft_tcl.load_bank or PeftModel.from_pretrained. Once it is saved again, AutoModel opens it too."
        )


def had_generator(manifest: Manifest) -> bool:
    """Whether the open task trained one. With a rate of its own it was a group, which a stored schedule counts."""
    return manifest.structure.get("hypernetwork") == "affine" and manifest.has_new_task


@contextmanager
def dropping_generator_state(optimizer: Optimizer) -> Iterator[None]:
    """Around the loading of a checkpoint's optimiser. It is no hook, because those of bitsandbytes run none."""
    load = optimizer.load_state_dict
    vars(optimizer)["load_state_dict"] = lambda saved: load(_without_generator_state(optimizer, saved))
    try:
        yield
    finally:
        del vars(optimizer)["load_state_dict"]


def _without_generator_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """The first group had `E`, and then each block's `delta` and `W` in turn.

    With a rate of their own, `E` and `W` were the last group.
    """
    groups = [dict(group) for group in saved["param_groups"]]
    blocks = len(optimizer.param_groups[0]["params"])
    if len(groups[0]["params"]) == 1 + 2 * blocks:
        groups[0]["params"] = groups[0]["params"][1::2]
    elif not optimizer.param_groups[-1]["params"]:
        groups[-1]["params"] = []
    kept = {index for group in groups for index in group["params"]}
    state = {index: each for index, each in saved["state"].items() if index in kept}
    return {**saved, "param_groups": groups, "state": state}
