"""What a trainer is given that a bank cannot serve."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from accelerate.utils import parse_flag_from_env
from torch import nn
from transformers import DataCollator, DataCollatorForLanguageModeling, TrainingArguments

from ..kernels.losses import causal_lm
from ..tuners.sharding import is_sharded
from .arguments import ContinualTrainingArguments
from .precision import drop_distorting_bf16


def checked_arguments(
    model: nn.Module,
    args: TrainingArguments | None,
    kind: type[ContinualTrainingArguments],
    collator: DataCollator | None,
    options: Mapping[str, Any],
) -> ContinualTrainingArguments:
    """The arguments to train with, once the model, the collator and `Trainer`'s other `options` are known to suit."""
    causal_lm(model, "ContinualTrainer")
    if not hasattr(model, "add_task"):
        raise ValueError("This bank was loaded for inference only. Load it with AutoPeftModelForCausalLM to train.")
    if any(given is not None for given in options.get("optimizers", ())):
        raise ValueError("Each task needs a new optimiser and schedule. Pass optimizer_cls_and_kwargs instead.")
    if not isinstance(args, kind):
        args = _converted(args, kind)
    weighted = args.prompt_loss_weight not in (1, ContinualTrainingArguments.prompt_loss_weight)
    if weighted and (args.label_smoothing_factor or options.get("compute_loss_func")):
        raise ValueError("prompt_loss_weight has no effect with label smoothing or compute_loss_func. Set just one.")
    if isinstance(collator, DataCollatorForLanguageModeling):
        raise ValueError("This collator would replace the labels that mark the completion. Leave data_collator out.")
    check_launch(model, args)
    drop_distorting_bf16(model, args)
    args.remove_unused_columns = False  # `encode` has picked the columns
    for name in ("ddp_broadcast_buffers", "ddp_find_unused_parameters"):
        setattr(args, name, bool(getattr(args, name)))  # by default, DDP would send every finished task at every step
    return args


def _converted(args: TrainingArguments | None, kind: type[ContinualTrainingArguments]) -> ContinualTrainingArguments:
    names = [item.name for item in dataclasses.fields(kind) if item.init and hasattr(args, item.name)]
    values = {name: getattr(args, name) for name in names}
    if isinstance(args, ContinualTrainingArguments) and args.is_precision_open:
        values["bf16"] = None
    return kind(**values)


def check_launch(model: nn.Module, args: TrainingArguments) -> None:
    """Raise for any sharding but ours. A bank reads its weights whole, across blocks and outside any forward pass."""
    has_shards = any(hasattr(weight, "device_mesh") for weight in model.parameters())
    sharding = {
        "DeepSpeed": args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"),
        "A model that is sharded already": has_shards and not is_sharded(model),
    }
    for name in filter(sharding.get, sharding):
        raise ValueError(
            f"{name} cannot train a bank, which reads its weights whole. For a model that does not fit on one device, "
            "load it unsharded and launch with FSDP2, or use device_map or a 4-bit base."
        )
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise ValueError("This hub_strategy would upload pickles into the bank. Use 'every_save' or 'end'.")
