"""Keep a base model's linear weights in fewer bits, for answering on a CPU. It cannot be trained afterwards."""

from __future__ import annotations

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from .._compat import TunerType
from ..kernels.products import Float16Product, Int8Product, fits_float16, has_fbgemm
from .config import BankConfig
from .placement import fsdp_is_launched

INT8 = "int8"
# Architectures whose code calls its linear layers, and never reads their weights. Those with Mamba layers do.
LLAMA_LIKE = ("granite", "granitemoehybrid", "llama", "mistral", "qwen2", "qwen3", "smollm3")


def is_llama_like(base: PreTrainedModel) -> bool:
    """Whether each layer is attention and a gated MLP, each after an RMS norm."""
    config = base.config
    kinds = set(getattr(config, "layer_types", None) or ())
    has_experts = bool(getattr(config, "num_local_experts", 0))
    return config.model_type in LLAMA_LIKE and kinds <= {"full_attention", "sliding_attention"} and not has_experts


def keeps_base(config: BankConfig) -> bool:
    return config.peft_type != TunerType.FULL_WEIGHTS


def check_quantize(quantize: str | None, config: BankConfig | None = None) -> None:
    if quantize not in (None, INT8):
        raise ValueError(f"quantize can only be {INT8}; got {quantize!r}.")
    if quantize and config and not keeps_base(config):
        raise ValueError("This bank replaces its base model's weights, which are not quantised. Leave out --quantize.")


def round_to_int8(base: PreTrainedModel) -> None:
    if not _takes_products(base):
        raise ValueError(
            "int8 takes a whole base in float32 on an x86 CPU, and a PyTorch with FBGEMM. "
            f"This one is in {base.dtype} on {base.device}. Pass --device cpu and no --dtype, or leave out --quantize."
        )
    for linear in _linears(base):
        weight = linear.weight.detach()
        _replace(base, linear, Int8Product(weight.T if isinstance(linear, Conv1D) else weight, linear.bias))


def halve_weights(base: PreTrainedModel) -> None:
    """Where the base was saved in 16 bits and runs in float32, read it in 16. The arithmetic stays in float32."""
    if not (_takes_products(base) and is_llama_like(base)):
        return
    for linear in _linears(base):
        if "forward" not in vars(linear) and fits_float16(linear.weight):
            _replace(base, linear, Float16Product(linear.weight.detach(), linear.bias))


def restore_head(base: PreTrainedModel) -> None:
    """Before its weights are replaced, since a product has a copy of the old ones."""
    head = base.get_output_embeddings()
    if head is not None and isinstance(head.forward, Float16Product | Int8Product):
        del head.forward


def is_int8(model: nn.Module) -> bool:
    return any(isinstance(module.forward, Int8Product) for module in model.modules())


def _takes_products(base: PreTrainedModel) -> bool:
    is_plain = base.device.type == "cpu" and base.dtype == torch.float32 and not getattr(base, "is_quantized", False)
    return is_plain and has_fbgemm() and not fsdp_is_launched()


def _linears(module: nn.Module) -> list[nn.Linear | Conv1D]:
    """Less those of a bank."""
    if type(module) in (nn.Linear, Conv1D):
        return [module]
    return [] if isinstance(module, BaseTunerLayer) else [each for own in module.children() for each in _linears(own)]


def _replace(base: PreTrainedModel, linear: nn.Linear | Conv1D, product: Float16Product | Int8Product) -> None:
    """The layer keeps its name, its hooks and a `weight`, by which a bank knows its base. The loss reads the head's."""
    linear.forward = product  # type: ignore[method-assign]
    if is_llama_like(base) and linear is not base.get_output_embeddings():
        linear.weight.data = linear.weight.data.bfloat16()
