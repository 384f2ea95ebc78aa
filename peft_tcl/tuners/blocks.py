"""Find the modules that adapters follow, in any architecture."""

from __future__ import annotations

import re

from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..bank.config import BankConfig


def check_supported(model: PreTrainedModel) -> None:
    """Refuse the base models on which a bank would not give the right numbers."""
    if getattr(getattr(model, "config", None), "model_type", None) == "xlnet":
        raise ValueError("XLNet's blocks put tokens before rows, so rows would get the wrong tasks. Use another model.")
    devices = {str(device) for device in (getattr(model, "hf_device_map", None) or {}).values()}
    if "disk" in devices or ("cpu" in devices and len(devices) > 1):
        raise ValueError(
            "This device_map offloads part of the base model, and a bank's weights would be offloaded with it and "
            "never brought back. Use a device_map of accelerators only, or a 4-bit base."
        )


def find_targets(model: PreTrainedModel, config: BankConfig) -> list[str]:
    """Names of the modules to adapt, in the natural order in which Transformers loads their tensors."""
    stack, blocks = block_stack(model)
    if config.target_modules is None:
        names = [f"{stack}.{index}" for index in range(len(blocks))]
    elif config.target_modules == "all-linear":
        linear = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D))
        names = [name for name in linear if name.startswith(f"{stack}.")]
    else:
        patterns = BankConfig(target_modules=config.target_modules)
        names = [name for name, _ in model.named_modules() if name and check_target_module_exists(patterns, name)]

    if config.layers_to_transform is not None:
        layers = config.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        outside = [index for index in layers if not 0 <= index < len(blocks)]
        if outside:
            raise ValueError(f"layers_to_transform names {outside}, but the model has blocks 0 to {len(blocks) - 1}.")
        names = [name for name in names if f"{name}.".startswith(tuple(f"{stack}.{index}." for index in layers))]

    if not names:
        raise ValueError(
            f"No module matches target_modules={config.target_modules!r} and "
            f"layers_to_transform={config.layers_to_transform!r}. Leave both out to adapt every block of {stack}."
        )
    for name in names:
        if isinstance(model.get_submodule(name), nn.Sequential | nn.ModuleList | nn.ModuleDict):
            raise ValueError(f"target_modules matches the container {name!r}. Name the modules inside it.")
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(8), name).split("."))


def linear_shapes(model: PreTrainedModel, config: BankConfig) -> list[list[int]]:
    """The input and output widths of the modules to adapt, all of which must be linear."""
    shapes = []
    for name in find_targets(model, config):
        module = model.get_submodule(name)
        if isinstance(module, Conv1D):
            shapes.append([module.nx, module.nf])
        elif isinstance(module, nn.Linear):
            shapes.append([module.in_features, module.out_features])
        else:
            raise ValueError(f"target_modules matches {name!r}, a {type(module).__name__}. Name linear modules only.")
    return shapes


def block_stack(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """The list of transformer blocks: the `ModuleList` with the most weights, which is never a nested one.

    In a model with other parts, such as a vision tower, only the text decoder's lists count.
    """
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ValueError(f"{type(model).__name__} has no list of transformer blocks. Pass a Transformers causal LM.")
    decoder = set(model.get_decoder().modules()) if hasattr(model, "get_decoder") else set()
    return max(lists, key=lambda item: (item[1] in decoder, sum(weight.numel() for weight in item[1].parameters())))
