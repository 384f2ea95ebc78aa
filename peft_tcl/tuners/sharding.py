"""Spread a frozen base model's blocks over the processes with FSDP2, while each of them keeps the whole bank.

Accelerate's own wrapping would shard the bank too, which reads its weights across blocks and outside any forward pass.
The embeddings and the head stay whole as well, since the fused loss reads the head's weight.

A pass gathers each block from all processes, so every process has to make the same number of passes.

The manual's figures for Llama 3.1 8B in bf16, at rank 8 and 4,096 tokens a batch, add up these GiB. The blocks take
13.0, or 3.7 in 4 bits, or their share plus 1.2 for those gathered. The embeddings and head take 2.0, the open task 0.9
(11 copies of 21M weights) and activations 2.6. Each finished task adds 0.08, and CUDA one or two.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch import nn

from .._compat import shard_root
from ..bank.tasks import require_bank
from ..kernels.losses import causal_lm
from .blocks import block_stack
from .layer import BankLayer
from .masked.weights import MaskedBank

_SHARDED = "_peft_tcl_is_sharded"


def is_sharded(model: nn.Module) -> bool:
    """Whether `shard_base` has had this Transformers model, or the one inside this `PeftModel`."""
    return getattr(model, _SHARDED, False)


def check_fsdp_settings(given: Mapping[str, object] | None = None) -> None:
    """Raise for the settings that `shard_base` would not follow. Those not `given` are the launch's."""
    from torch.distributed.fsdp import CPUOffloadPolicy
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    plugin = FullyShardedDataParallelPlugin(**given or {})
    by_blocks = plugin.auto_wrap_policy is transformer_auto_wrap_policy
    is_met = {
        "fsdp_version: 2": plugin.fsdp_version == 2,
        "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP": by_blocks,
        "fsdp_reshard_after_forward: true": plugin.reshard_after_forward is True,
        "fsdp_offload_params: false": not isinstance(plugin.cpu_offload, CPUOffloadPolicy),
        "fsdp_cpu_ram_efficient_loading: false": not plugin.cpu_ram_efficient_loading,
        "fsdp_activation_checkpointing: false (use --gradient-checkpointing)": not plugin.activation_checkpointing,
        "no fsdp_transformer_layer_cls_to_wrap": not plugin.transformer_cls_names_to_wrap,
        "no fsdp_ignored_modules": not plugin.ignored_modules,
        "no parallelism_config": not parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"),
    }
    needed = [setting for setting, met in is_met.items() if not met]
    if needed:
        raise ValueError(
            f"To shard a bank's base model, the FSDP config needs {'; '.join(needed)}. "
            "examples/accelerate/fsdp.yaml is one that works."
        )


def shard_base(model: nn.Module, device: torch.device) -> None:
    """Move the model to this process's `device`, a block at a time, and keep only a share of each block."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if is_sharded(model):
        return
    base = causal_lm(model, "FSDP")
    _check_can_shard(base)
    stack, blocks = block_stack(base)
    layers = nn.ModuleList(module for module in base.modules() if isinstance(module, BankLayer)).to(device)
    copy_from_first_process([*layers.parameters(), *layers.buffers()])  # a new bank is drawn at random
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    of_bank = set(layers.parameters())
    for block in blocks:
        fully_shard(block.to(device), mesh=mesh, reshard_after_forward=True, ignored_params=of_bank)
    shard_root(base.to(device).get_submodule(stack.rpartition(".")[0]), mesh)
    setattr(base, _SHARDED, True)


def _check_can_shard(base: nn.Module) -> None:
    bank = require_bank(base)
    if getattr(bank.config, "single_model", False) or isinstance(bank, MaskedBank):
        raise ValueError(
            f"FSDP is for methods that give each task its own adapter, and a {type(bank.config).__name__} shares "
            "weights between tasks. Launch it with DDP."
        )
    if getattr(base, "is_quantized", False):
        raise ValueError("FSDP cannot shard a quantised base model. Launch it with DDP, or load it in bf16.")
    if not dist.is_initialized():
        raise ValueError("FSDP needs several processes. Start them with `accelerate launch`.")


@torch.no_grad()
def copy_from_first_process(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.numel():
            dist.broadcast(tensor, src=0)
