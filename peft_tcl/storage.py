"""Banks and their base models, as the commands open them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from peft.utils import CONFIG_NAME
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .tuners.bank import require_bank
from .tuners.config import BankConfig
from .tuners.manifest import Manifest
from .tuners.sources import locate, open_bank

DEFAULT_BASE_MODEL = "distilbert/distilgpt2"


def read_bank(source: str | Path) -> tuple[Any, Manifest, dict[str, torch.Tensor]]:
    """A saved bank's config, manifest and tensors, checked against each other. The base model is not needed.

    `source` is a folder, or a Hub id as `user/bank[/sub/folder][@revision]`.
    """
    saved = open_bank(source)
    return saved.bank.config, saved.bank.manifest, saved.weights()


def load_bank(source: str | Path, base_model: str | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer. `base_model` says where the base is, if no longer where the bank has it."""
    folder = locate(source)
    config = open_bank(folder).bank.config
    name = base_model or config.base_model_name_or_path
    if not name:
        raise ValueError(f"The bank in {source} does not name its base model. Pass --model.")
    base, tokenizer = _load_base(name, None if base_model else config.revision, tokenizer_folder=folder)
    model = PeftModel.from_pretrained(base, str(folder), config=config)
    model.active_peft_config.base_model_name_or_path = base.name_or_path
    return model, tokenizer


def new_bank(base_model: str, config: BankConfig, method: str | None = None) -> tuple[Any, Any]:
    """A model with an empty bank that records its `method`, and its tokenizer."""
    base, tokenizer = _load_base(base_model)
    model = get_peft_model(base, config)
    bank = require_bank(model)
    bank.update(info={**bank.manifest.info, "method": method})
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
