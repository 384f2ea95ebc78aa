"""Train a bank on a sharded base model. `Trainer` runs as it would under DDP, whose work on the bank is done here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import patch_environment
from torch import nn
from transformers import TrainingArguments

from ..bank.placement import fsdp_is_launched
from ..tuners.sharding import check_fsdp_settings, is_sharded, shard_base
from ..utils.options import overridden


@contextmanager
def sharded_if_asked(model: nn.Module, args: TrainingArguments) -> Iterator[None]:
    """Shard the base if the launch or the arguments say so, and hide them from the `Trainer` that is built within."""
    if not (args.fsdp or fsdp_is_launched() or is_sharded(model)):
        yield
        return
    _check_arguments(args)
    if not is_sharded(model):
        check_fsdp_settings(args.fsdp_plugin_args)
        shard_base(model, args.device)
    with patch_environment(ACCELERATE_USE_FSDP="false"), overridden(args, fsdp=[], fsdp_plugin_args=None):
        yield


def _check_arguments(args: TrainingArguments) -> None:
    given = {
        "torch_compile": args.torch_compile,
        "parallelism_config": args.parallelism_config,
        "auto_find_batch_size": args.auto_find_batch_size,
        "bf16_full_eval": args.bf16_full_eval,
        "fp16_full_eval": args.fp16_full_eval,
        "even_batches=False": not args.accelerator_config.even_batches,
    }
    for name in filter(given.get, given):
        raise ValueError(f"{name} does not work with a bank under FSDP. Leave it out, or launch with DDP.")
    if args.distributed_state.distributed_type == DistributedType.FSDP:
        raise ValueError(
            "An Accelerator has set up FSDP to shard the bank too. Make the trainer first, and use its own."
        )


def leave_unwrapped(accelerator: Accelerator) -> None:
    """Have models prepared for mixed precision alone. DDP takes no sharded weights, even frozen ones."""
    accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)


def average_gradients(model: nn.Module, accelerator: Accelerator) -> None:
    """In one exchange, since a bank is many small tensors."""
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    mean = accelerator.reduce(torch.cat([each.flatten() for each in gradients]), "mean")
    for gradient, part in zip(gradients, mean.split([each.numel() for each in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
