"""The ways of launching a run that a bank cannot serve."""

from __future__ import annotations

from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers import TrainingArguments


def check_launch(model: nn.Module, args: TrainingArguments) -> None:
    """Raise for sharded training. A bank reads its weights whole, across blocks and outside any forward pass."""
    sharding = {
        "FSDP": args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"),
        "DeepSpeed": args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"),
        "A sharded model": any(hasattr(weight, "device_mesh") for weight in model.parameters()),
    }
    for name in filter(sharding.get, sharding):
        raise ValueError(
            f"{name} cannot train a bank, which reads its weights whole. Use DDP; for a model that does not fit on "
            "one device, use device_map or a 4-bit base."
        )
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise ValueError("This hub_strategy would upload pickles into the bank. Use 'every_save' or 'end'.")
