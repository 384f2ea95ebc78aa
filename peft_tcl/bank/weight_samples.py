"""A few values of each weight of a base model, which tell a fine-tuned copy from a rounded or quantised one.

A merged LoRA moves a weight by less than 4-bit quantisation does, so no tolerance can tell the two apart. But rounding
and quantising never reverse the order of values that share a scale, and training does.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping

import numpy as np
import torch
from peft.utils.integrations import dequantize_bnb_weight, get_bnb_param_type
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

SAMPLE_SIZE = 128  # values from the start of a weight's first row
GROUP_SIZE = 32  # the fewest neighbours that a quantiser gives one scale
TOLERANCE = 0.3  # of all samples' norm. 4-bit weights are off by up to 0.15.
_DTYPE = "<f2"

Samples = Mapping[str, str]  # by the weight's name, as fp16 in base64


def sample_weights(model: PreTrainedModel, stack: str) -> dict[str, str] | None:
    """Of the blocks in `stack` and the head, less any weights that are sharded or not in memory.

    None under a quantiser other than bitsandbytes, since those that calibrate, as GPTQ and AWQ do, keep no order.
    """
    if getattr(model, "is_quantized", False) and getattr(model, "quantization_method", None) != "bitsandbytes":
        return None
    head = model.get_output_embeddings()
    samples = {}
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        if module is not head and not name.startswith(f"{stack}."):
            continue
        row = _first_row(module, weight)
        if row is not None:
            values = row[:SAMPLE_SIZE].float().cpu().numpy().astype(_DTYPE)
            samples[name] = base64.b64encode(values.tobytes()).decode()
    return samples or None


def _first_row(module: nn.Module, weight: nn.Parameter) -> torch.Tensor | None:
    if weight.is_meta or not weight.numel() or weight.ndim not in (1, 2):
        return None
    if get_bnb_param_type(weight):
        is_packed = getattr(weight, "bnb_quantized", False) or weight.dtype == torch.int8
        return dequantize_bnb_weight(weight, getattr(module, "state", None))[0] if is_packed else None
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return None
    if weight.ndim == 1:
        return weight.detach()
    # A quantiser replaces GPT-2's layers, whose weights are transposed, with linear ones.
    return weight.detach()[:, 0] if isinstance(module, Conv1D) else weight.detach()[0]


def values_of(sample: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(sample, validate=True), _DTYPE)[:SAMPLE_SIZE].astype(np.float32)


def could_be_copies(first: Samples, second: Samples) -> bool:
    """Whether rounding or quantising explains all that differs, in the weights that both have."""
    error = norm = 0.0
    for name in first.keys() & second.keys():
        ours = values_of(first[name])
        theirs = values_of(second[name])
        size = min(len(ours), len(theirs))  # the bias of a head grows with the vocabulary
        if _is_reordered(ours[:size], theirs[:size]):
            return False
        error += float(np.square(ours[:size] - theirs[:size]).sum())
        norm += float(np.square(ours[:size]).sum())
    return not error > TOLERANCE**2 * norm


def _is_reordered(ours: np.ndarray, theirs: np.ndarray) -> bool:
    group = np.arange(len(ours)) // GROUP_SIZE
    is_reversed = (ours[:, None] < ours) & (theirs[:, None] > theirs)
    return bool((is_reversed & (group[:, None] == group)).any())
