"""The layer that follows a block. It is the block's child and runs from a forward hook.

Wrapping the block would rename the base model's weights, let `device_map` part an adapter from its block, and
make `output_hidden_states` return the states from before the adapter.
"""

from __future__ import annotations

import threading
import warnings

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import GradientCheckpointingLayer

from ..bank.tasks import Bank
from .selection import Selection, chosen_selection, current_selection

Output = torch.Tensor | tuple[object, ...] | list[object]  # a block's hidden states, alone or before others


class BankLayer(nn.Module, BaseTunerLayer):
    """Base of the tuner layers. A subclass computes `residual`; this picks the tasks and lines the rows up.

    The layer of block `index` holds that block's weights. The first also holds the bank and what all blocks share.
    """

    child_name: str
    _anchor: torch.Tensor
    _disabled_by: frozenset[int] = frozenset()  # threads

    def __init__(self, bank: Bank, index: int, adapter_name: str) -> None:
        super().__init__()
        self._bank = (bank,)  # in a tuple, so that only the first layer has it as a child
        self.index = index
        self.adapter_name = adapter_name
        self.merged_adapters: list[str] = []
        # Loaders go in this order, which is also alphabetical: the manifest sizes the tensors that follow it.
        self.add_module(f"{self.child_name}_bank", nn.ModuleDict({adapter_name: bank} if index == 0 else {}))
        self.add_module(f"{self.child_name}_shared", nn.ModuleDict({adapter_name: bank.shared} if index == 0 else {}))
        blocks = bank.states[1:]
        if blocks:
            self.add_module(f"{self.child_name}_weights", nn.ModuleDict({adapter_name: blocks[index]}))

    @property
    def bank(self) -> Bank:
        return self._bank[0]

    @property
    def is_off(self) -> bool:
        """Disabling holds for all threads, as in PEFT, but not over another thread's `use_task`."""
        if self.disable_adapters:
            return self.is_disabled_here or chosen_selection(self.bank) is None
        return not self.active_adapter

    @property
    def is_disabled_here(self) -> bool:
        return threading.get_ident() in self._disabled_by

    def enable_adapters(self, enabled: bool) -> None:
        """PEFT's also freezes and unfreezes, which would stop another thread's training, or unfreeze a frozen bank."""
        self._disabled_by = frozenset() if enabled else self._disabled_by | {threading.get_ident()}
        self._disable_adapters = not enabled

    def set_adapter(self, adapter_names: str | list[str], inference_mode: bool = False) -> None:
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
        unknown = [name for name in names if name != self.adapter_name]
        if unknown:
            raise ValueError(
                f"The model's one adapter is {self.adapter_name!r}, and not {unknown[0]!r}. Pick a task with use_task."
            )
        super().set_adapter(adapter_names, inference_mode)

    def delete_adapter(self, adapter_name: str) -> None:
        """Transformers' own `delete_adapter` calls the layers alone, which then stay in the model as PEFT's do."""
        super().delete_adapter(adapter_name)
        if adapter_name == self.adapter_name:
            self._remove_hooks()

    def residual(self, hidden: torch.Tensor, selection: Selection) -> torch.Tensor:
        """What to add to `hidden`, which is `(choices, tokens, width)` with one choice for each selected task."""
        raise NotImplementedError

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        width = self.bank.base.hidden_size
        if hidden.ndim != 3 or hidden.shape[-1] != width:
            raise ValueError(
                f"An adapter needs hidden states shaped (batch, tokens, {width}) and got {tuple(hidden.shape)}. "
                "Set target_modules to modules with such an output. Blocks that pass on several residual streams, "
                "as Gemma 3n's do, are not supported."
            )
        selection = current_selection(self.bank)
        if self.training:
            self._check_training(selection)
        if selection.all_base:
            return hidden
        selection.check_batch(len(hidden))
        # `generate` repeats each row in place for beams and returned sequences, so a choice covers a run of rows.
        choices = len(selection.on(hidden.device)[0])
        residual = self.residual(hidden.reshape(choices, -1, width), selection)
        return selection.adapted(hidden, hidden + residual.reshape(hidden.shape).to(hidden.dtype))

    def _check_training(self, selection: Selection) -> None:
        if selection is self.bank.default_selection:
            if not selection.any_open and torch.is_grad_enabled():
                warnings.warn("No task is open, so training changes nothing. Call add_task(name) first.", stacklevel=1)
        elif any(getattr(module, "gradient_checkpointing", False) for module in self._recomputed_with):
            raise ValueError(
                "Activation checkpointing would recompute adapters inside a block without the choice of use_task. "
                "Turn it off, or leave target_modules out."
            )

    def attach(self, block: nn.Module, ancestors: list[nn.Module]) -> None:
        self._recomputed_with = [module for module in ancestors if isinstance(module, GradientCheckpointingLayer)]
        # An empty tensor follows the block from device to device, and is neither saved nor broadcast.
        self.register_buffer("_anchor", torch.empty(0, device=device_of(block)), persistent=False)
        block.add_module(self.child_name, self)
        self.train(block.training)
        self.hooks = [block.register_forward_hook(self._hook, prepend=True)]

    def detach_from(self, block: nn.Module) -> None:
        self._remove_hooks()
        delattr(block, self.child_name)

    def _remove_hooks(self) -> None:
        for hook in self.hooks:
            hook.remove()

    @torch.compiler.disable(reason="A bank picks its tasks at each call, outside the graph. Use fullgraph=False.")
    def _hook(self, block: nn.Module, args: tuple[torch.Tensor, ...], output: Output) -> Output:
        return self._after_block(block, args, output)

    def _after_block(self, block: nn.Module, args: tuple[torch.Tensor, ...], output: Output) -> Output:
        if self.is_off:
            return output
        return (self(output[0]), *output[1:]) if isinstance(output, tuple | list) else self(output)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        # PEFT's version looks for the block's `weight` and casts to its dtype.
        self.to(device or self._anchor.device)


def device_of(block: nn.Module) -> torch.device:
    """Where a block computes. The weights of one that is offloaded are on the meta device."""
    weight = next(block.parameters(), None)
    return torch.device("cpu") if weight is None or weight.is_meta else weight.device
