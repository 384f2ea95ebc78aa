"""PEFT's own LoRA folders, read into a bank's factors and written from them."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import LoraConfig
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import get_pattern_key
from safetensors.torch import save

from ...bank.files import read_weights
from ...bank.loading import read_config
from ...bank.tasks import Bank
from ...utils.files import write_whole
from .lora import Factors, LoraTasks

logger = logging.getLogger(__name__)

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# The settings that leave a LoRA the plain product of its two saved factors, on the base model as it is.
_PLAIN = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "target_modules", "exclude_modules", "lora_alpha", "lora_dropout", "fan_in_fan_out"),
    *("use_rslora", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "runtime_config"),
    *("eva_config", "qalora_group_size", "megatron_core"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_WRAPPED = re.compile(r"^(model\.language_model|language_model\.model)\.")  # a text model's place in a wrapper
_TOWER = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|multi_modal_projector|embed_vision|embed_audio)\.")
# `AutoModelForCausalLM` loads these without their wrapper, and vLLM and TRL with it. Each would run without a LoRA that
# has only the other's names, so an export has both.
_LOADED_BOTH_WAYS = ("qwen3_5_text", "qwen3_5_moe_text")
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def as_lora_tasks(bank: Bank, purpose: str) -> LoraTasks:
    if not isinstance(bank, LoraTasks):
        kind = "bottleneck adapters, which are non-linear and which no engine loads"
        kind = kind if "bottleneck_size" in bank.config.structure() else "of a baseline method"
        raise ValueError(
            f"Only a bank of LoRA tasks can {purpose}, and this bank's tasks are {kind}. "
            'Train one with `--method tcl-lora`, or TWAConfig(adapter_type="lora").'
        )
    return bank


def is_forbidden(model_type: str, module: str) -> bool:
    """Whether PEFT refuses a LoRA there. Mamba's fused kernels read that weight, and never call its module."""
    return model_type in _MAMBAS and module.endswith(".out_proj")


def lora_config_in(folder: Path) -> LoraConfig | None:
    """None if the folder holds another kind of adapter."""
    config = read_config(folder)
    return config if type(config) is LoraConfig else None


def read_lora(folder: Path, config: LoraConfig, bank: LoraTasks) -> dict[str, Factors]:
    """The factors of a saved LoRA, with its scale in `up`."""
    usual = vars(LoraConfig())
    given = vars(config) | ({"init_lora_weights": True} if config.init_lora_weights in _PLAIN_STARTS else {})
    odd = {key: value for key, value in given.items() if key not in _PLAIN and value and value != usual.get(key)}
    if odd:
        raise ValueError(f"{folder} is no plain LoRA: it has {odd}. Only the two factors of a LoRA can be imported.")
    shapes = dict(zip(bank.base.blocks, bank.config.target_shapes, strict=True))
    own_names = {_unwrapped(module): module for module in shapes}
    parts: dict[str, dict[str, torch.Tensor]] = {}
    has_trained_tower = False
    for key, tensor in read_weights(folder / SAFETENSORS_WEIGHTS_NAME).items():
        found = _FACTOR.fullmatch(key)
        if found and found[1] not in shapes and _TOWER.match(found[1]):
            has_trained_tower |= found[2] == "B" and bool(tensor.any())
            continue
        if not found or _unwrapped(found[1]) not in own_names:
            raise ValueError(
                f"{folder} has the tensor {key}, which is no LoRA factor of a module that this bank adapts. "
                "Import a LoRA of the same base model that leaves its embeddings and head alone."
            )
        parts.setdefault(found[1], {})[found[2]] = tensor.float()
    if has_trained_tower:
        logger.warning(f"{folder} also adapts the layers for images or sound. A bank reads text, and leaves those out.")
    factors = {}
    for module, part in parts.items():
        own = own_names[_unwrapped(module)]
        inputs, outputs = shapes[own]
        rank = config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r)
        if {key: tuple(each.shape) for key, each in part.items()} != {"A": (rank, inputs), "B": (outputs, rank)}:
            raise ValueError(f"The factors of {module} in {folder} do not fit. Was it trained on another base model?")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
        factors[own] = part["A"], part["B"].T * (alpha / (math.sqrt(rank) if config.use_rslora else rank))
    if not factors or not all(each.isfinite().all() for pair in factors.values() for each in pair):
        raise ValueError(f"The weights in {folder} are missing or not finite. Save the LoRA again.")
    return factors


def _unwrapped(module: str) -> str:
    """The name is the same whether the text model was loaded alone or with a vision tower."""
    return _WRAPPED.sub("model.", module)


def used_factors(bank: LoraTasks, task: str) -> dict[str, Factors]:
    """Without the modules that an imported LoRA left alone."""
    factors = {name: (down.cpu(), up.cpu()) for name, (down, up) in bank.factors_of(task).items()}
    return {name: pair for name, pair in factors.items() if pair[0].any()} or factors


def write_lora(folder: Path, bank: LoraTasks, factors: Mapping[str, Factors]) -> None:
    rank = len(next(iter(factors.values()))[0])
    tensors = {}
    has_two_names = bank.base.model_type in _LOADED_BOTH_WAYS
    for module, (down, up) in factors.items():
        wrapped = _unwrapped(module).replace("model.", "model.language_model.", 1)
        for name in (_unwrapped(module), wrapped) if has_two_names else (module,):
            tensors[f"base_model.model.{name}.lora_A.weight"] = down.clone()
            tensors[f"base_model.model.{name}.lora_B.weight"] = up.T.clone(memory_format=torch.contiguous_format)
    targets = [_unwrapped(module).removeprefix("model.") if has_two_names else module for module in factors]
    # Engines match the last part of a module's name, and PEFT wants weights for every module that matches.
    ends = {module.rpartition(".")[2] for module in factors}
    is_regular = {module for module in bank.base.blocks if module.rpartition(".")[2] in ends} == set(factors)
    is_regular &= bank.config.target_modules == "all-linear" and bank.config.layers_to_transform is None
    config = LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=bank.config.base_model_name_or_path,
        revision=bank.config.revision,
        inference_mode=True,
        r=rank,
        lora_alpha=rank,
        target_modules=sorted(ends if is_regular else targets),
        exclude_modules=_outside_blocks(targets[0]) if is_regular else None,
        fan_in_fan_out=bank.base.model_type == "gpt2",
    )
    write_whole(folder / SAFETENSORS_WEIGHTS_NAME, save(tensors, {"format": "pt"}))
    config.save_pretrained(str(folder))


def _outside_blocks(module: str) -> str:
    """A pattern for all that lies outside this module's list of blocks, where a vision tower has the same names."""
    stack = re.split(r"\.\d+\.", module)[0]
    return rf"(?!(.*\.)?{re.escape(stack)}\.).*"
