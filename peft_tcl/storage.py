"""Banks on disk, as the commands read and write them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .tuners.bank import require_bank
from .tuners.config import BankConfig
from .tuners.manifest import Manifest
from .tuners.state import check_tensors

DEFAULT_BASE_MODEL = "distilbert/distilgpt2"


def read_bank(folder: str | Path) -> tuple[Any, Manifest, dict[str, torch.Tensor]]:
    """A saved bank's config, manifest and tensors, checked against each other. The base model is not needed."""
    for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
        if not Path(folder, name).is_file():
            raise FileNotFoundError(f"{folder} is no bank: it has no {name}. Pass the folder that `train` wrote.")
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{Path(folder, CONFIG_NAME)} cannot be read: {error}") from error
    if not isinstance(config, BankConfig):
        raise ValueError(f"{folder} holds a {type(config).__name__} adapter. Pass a bank that peft_tcl trained.")
    config = type(config).from_pretrained(str(folder))  # which also checks that the weights file is whole
    weights = load_file(Path(folder, SAFETENSORS_WEIGHTS_NAME))
    manifest = Manifest.in_weights(weights)
    config.check_structure(manifest.structure)
    layers = PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type].build_layers(config, manifest.base, "default")
    for block, layer in zip(manifest.base.blocks, layers, strict=True):
        modules = layer.named_modules(prefix=f"base_model.model.{block}.{layer.child_name}")
        check_tensors(((path.removesuffix(".default"), part) for path, part in modules), weights, manifest)
    return config, manifest, weights


def load_bank(folder: str | Path, base_model: str | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer. `base_model` says where the base is, if no longer where the bank has it."""
    config, _, _ = read_bank(folder)
    name = base_model or config.base_model_name_or_path
    if not name:
        raise ValueError(f"The bank in {folder} does not name its base model. Pass --model.")
    base, tokenizer = _load_base(name, None if base_model else config.revision, tokenizer_folder=folder)
    model = PeftModel.from_pretrained(base, str(folder))
    model.active_peft_config.base_model_name_or_path = base.name_or_path
    return model, tokenizer


def new_bank(base_model: str, config: BankConfig, method: str | None = None) -> tuple[Any, Any]:
    """A model with an empty bank that records its `method`, and its tokenizer."""
    base, tokenizer = _load_base(base_model)
    model = get_peft_model(base, config)
    require_bank(model).update(info={"method": method})
    return model, tokenizer


def _load_base(name: str, revision: str | None = None, tokenizer_folder: str | Path | None = None) -> tuple[Any, Any]:
    # A bank records this name, and must find its base from any working directory.
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    if Path(name, CONFIG_NAME).is_file():
        raise ValueError(f"{name} holds an adapter, and --model takes a base model. To extend a bank, use --from.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise OSError(f"The base model {name!r} cannot be loaded. Pass its folder or id as --model. {error}") from error
    if config.is_encoder_decoder:
        raise ValueError(f"{name} is an encoder-decoder, which cannot score a prompt. Pass a causal LM as --model.")
    device = torch.accelerator.current_accelerator(check_available=True)
    # Few CPUs are quick in 16 bits, and `Trainer` picks bf16 arithmetic on those that are.
    dtype = "auto" if device else torch.float32
    base = AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=dtype).to(device or "cpu")
    if tokenizer_folder is not None and Path(tokenizer_folder, "tokenizer_config.json").is_file():
        return base, AutoTokenizer.from_pretrained(tokenizer_folder)
    return base, AutoTokenizer.from_pretrained(name, revision=revision)
