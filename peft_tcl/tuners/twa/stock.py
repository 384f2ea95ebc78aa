"""PEFT's own LoRA folders, read into a bank's factors and written from them."""

from __future__ import annotations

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

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# The settings that leave a LoRA the plain product of its two saved factors, on the base model as it is.
_PLAIN = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "target_modules", "exclude_modules", "lora_alpha", "lora_dropout", "fan_in_fan_out"),
    *("use_rslora", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "runtime_config"),
    *("eva_config", "qalora_group_size", "megatron_core"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def as_lora_tasks(bank: Bank, purpose: str) -> LoraTasks:
    if not isinstance(bank, LoraTasks):
        kind = "bottleneck adapters, which are non-linear and which no engine loads"
        kind = kind if "bottleneck_size" in bank.config.structure() else "of a baseline method"
        raise ValueError(
            f"Only a bank of LoRA tasks can {purpose}, and this bank's tasks are {kind}. "
            'Train one with `--method tcl-lora`, or TWAConfig(adapter_type="lora").'
        )
    return bank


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
    parts: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in read_weights(folder / SAFETENSORS_WEIGHTS_NAME).items():
        found = _FACTOR.fullmatch(key)
        if not found or found[1] not in shapes:
            raise ValueError(
                f"{folder} has the tensor {key}, which is no LoRA factor of a module that this bank adapts. "
                "Import a LoRA of the same base model that leaves its embeddings and head alone."
            )
        parts.setdefault(found[1], {})[found[2]] = tensor.float()
    factors = {}
    for module, part in parts.items():
        rank, (inputs, outputs) = (
            config.rank_pattern.get(get_pattern_key(config.rank_pattern, module), config.r),
            shapes[module],
        )
        if {key: tuple(each.shape) for key, each in part.items()} != {"A": (rank, inputs), "B": (outputs, rank)}:
            raise ValueError(f"The factors of {module} in {folder} do not fit. Was it trained on another base model?")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, module), config.lora_alpha)
        factors[module] = part["A"], part["B"].T * (alpha / (math.sqrt(rank) if config.use_rslora else rank))
    if not factors or not all(each.isfinite().all() for pair in factors.values() for each in pair):
        raise ValueError(f"The weights in {folder} are missing or not finite. Save the LoRA again.")
    return factors


def used_factors(bank: LoraTasks, task: str) -> dict[str, Factors]:
    """Without the modules that an imported LoRA left alone."""
    factors = {name: (down.cpu(), up.cpu()) for name, (down, up) in bank.factors_of(task).items()}
    return {name: pair for name, pair in factors.items() if pair[0].any()} or factors


def write_lora(folder: Path, bank: LoraTasks, factors: Mapping[str, Factors]) -> None:
    rank = len(next(iter(factors.values()))[0])
    tensors = {}
    for module, (down, up) in factors.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = down.clone()
        tensors[f"base_model.model.{module}.lora_B.weight"] = up.T.contiguous()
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
        target_modules=sorted(ends if is_regular else factors),
        fan_in_fan_out=bank.base.model_type == "gpt2",
    )
    write_whole(folder / SAFETENSORS_WEIGHTS_NAME, save(tensors, {"format": "pt"}))
    config.save_pretrained(str(folder))
