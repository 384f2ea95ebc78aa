"""Shared adapters, each task's masks, and which weights those masks claim.

A task's mask has one bit for each inner unit, then one for each output unit. While the task is open its weights are

    theta = start + delta, where no earlier task of its adapter reads them, and else start

so a claimed weight is no parameter at all, and neither weight decay nor momentum can move it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...bank.base_model import BaseModelInfo
from ...bank.manifest import Manifest, damaged
from ...bank.rows import SharedState, State
from ...bank.tasks import Bank
from ..bottleneck import identity_adapter, part_sizes
from .config import MaskedAdapterConfig

MAX_SLOPE = 400.0
MAX_EMBEDDING = 6.0
EMBEDDING_STD = 0.1


def soft_gates(embedding: torch.Tensor, slope: float) -> torch.Tensor:
    """`sigmoid(slope * e)`, with the gradient compensated for the annealing (Serra et al. 2018, section 2.5).

    Their factor `s_max (cosh(s e) + 1) / (s (cosh(e) + 1))` turns the gate's derivative into that of
    `s_max * sigmoid(e)`. Taking that derivative directly is the same, and holds where the gate has saturated in fp32.
    """
    gentle = embedding.sigmoid()
    return (slope * embedding.detach()).sigmoid() + MAX_SLOPE * (gentle - gentle.detach())


def claimed_weights(units: torch.Tensor, bottleneck: int) -> torch.Tensor:
    """Which entries of an adapter's flat vector are read by tasks whose masks together have these `units`."""
    inner = units[:bottleneck]
    outer = units[bottleneck:]
    down = inner.repeat_interleave(len(outer))
    up = outer[:, None] & inner
    norm = units.any().expand(2 * len(outer))
    return torch.cat([down, inner, up.flatten(), outer, norm])


class MaskedWeights(State):
    """One block's adapters, a mask for each finished task, and the parts of the open task."""

    per_task = ("masks",)
    adapters: torch.Tensor
    masks: torch.Tensor
    start: torch.Tensor
    claimed: torch.Tensor

    def __init__(self, config: MaskedAdapterConfig, width: int) -> None:
        super().__init__()
        size = sum(part_sizes(width, config.bottleneck_size))
        units = config.bottleneck_size + width
        self.register_buffer("adapters", torch.zeros(0, size, dtype=torch.float32))
        self.register_buffer("masks", torch.zeros(0, units, dtype=torch.bool))
        self.register_buffer("start", torch.zeros(size, dtype=torch.float32))
        self.register_buffer("claimed", torch.zeros(units, dtype=torch.bool))
        self.delta = nn.Parameter(torch.zeros(size, dtype=torch.float32))
        if config.masks:
            self.gate_embedding = nn.Parameter(torch.zeros(units, dtype=torch.float32))
        self.trial: torch.Tensor | None = None

    def row_counts(self, manifest: Manifest) -> dict[str, int]:
        count = manifest.info.get("adapters", 0)
        used = [manifest.task_info.get(task, {}).get("adapter") for task in manifest.tasks]
        if not isinstance(count, int) or not all(isinstance(index, int) and 0 <= index < count for index in used):
            raise damaged(f"its tasks use the adapters {used}, and it has {count!r}")
        if manifest.open_task is not None and manifest.info.get("open_adapter") not in range(count + 1):
            raise damaged(f"its open task uses the adapter {manifest.info.get('open_adapter')!r}, and it has {count}")
        return {**super().row_counts(manifest), "adapters": count}


class MaskedBank(Bank):
    """`manifest.info` has the number of `adapters` and the `open_adapter`; a task's info has its `adapter`.

    The trainer sets `slope` while it anneals the open task's gates, which are otherwise binary, and `dropout` while it
    measures uncertainty.
    """

    config: MaskedAdapterConfig
    slope: float | None = None
    dropout = 0.0

    def __init__(self, config: MaskedAdapterConfig, base: BaseModelInfo) -> None:
        self.blocks = [MaskedWeights(config, base.hidden_size) for _ in base.blocks]
        super().__init__(config, base, SharedState(config.sketch_size), self.blocks)
        self.start_weights(None)

    def adapter_of(self, name: str) -> int:
        if name == self.manifest.open_task:
            return self.manifest.info["open_adapter"]
        return self.manifest.task_info[name]["adapter"]

    def tasks_in(self, adapter: int) -> list[str]:
        """The finished tasks that share an adapter."""
        return [task for task in self.manifest.tasks if self.adapter_of(task) == adapter]

    def claimed_units(self, block: MaskedWeights, adapter: int) -> torch.Tensor:
        return block.masks[[self.index_of(task) for task in self.tasks_in(adapter)]].any(dim=0)

    def capacity_used(self, adapter: int) -> float:
        """The claimed share of an adapter's inner units. A free one brings a new task a row and a column to train."""
        inner = [self.claimed_units(block, adapter)[: self.config.bottleneck_size].cpu() for block in self.blocks]
        return torch.cat(inner).float().mean().item()

    def open_weights(self, block: MaskedWeights) -> torch.Tensor:
        return block.start.where(claimed_weights(block.claimed, self.config.bottleneck_size), block.start + block.delta)

    def open_gates(self, block: MaskedWeights, training: bool) -> torch.Tensor:
        if not self.config.masks:
            return torch.ones_like(block.claimed, dtype=torch.float32)
        if not training:
            return (block.gate_embedding > 0).float()
        return soft_gates(block.gate_embedding, self.slope or MAX_SLOPE)

    def newly_claimed_share(self) -> torch.Tensor:
        """The share of the free units that the open task's gates take. Reusing a claimed unit costs nothing."""
        device = self.blocks[0].claimed.device
        taken = [(self.open_gates(block, True) * ~block.claimed).sum().to(device) for block in self.blocks]
        free = [(~block.claimed).sum().to(device) for block in self.blocks]
        return torch.stack(taken).sum() / torch.stack(free).sum().clamp(min=1)

    @contextmanager
    def trying(self, weights: Sequence[torch.Tensor]) -> Iterator[None]:
        """Run finished tasks with these weights, one vector a block, in place of their adapter's. It is not changed."""
        for block, trial in zip(self.blocks, weights, strict=True):
            block.trial = trial
        try:
            yield
        finally:
            for block in self.blocks:
                block.trial = None

    def check_can_add(self, name: str, update: bool) -> None:
        cause = "a masked adapter's tasks share their weights, so none can be trained further"
        if update:
            raise ValueError(f"Cannot update task {name!r}: {cause}. Delete it and learn it anew, or pass a new name.")
        if name in self.manifest.tasks:
            raise ValueError(f"Task {name!r} is already learned, and {cause}. Delete it first, or pass a new name.")
        super().check_can_add(name, update)

    @torch.no_grad()
    def start_weights(self, row: int | None) -> None:
        config = self.config
        count = self.manifest.info.get("adapters", 0)
        is_new = count == 0 or (config.masks and self.capacity_used(count - 1) > config.capacity_limit)
        adapter = count if is_new else count - 1
        for block in self.blocks:
            block.requires_grad_(True)
            block.delta.zero_()
            fresh = identity_adapter(self.base.hidden_size, config.bottleneck_size)
            block.start.copy_(fresh if is_new else block.adapters[adapter])
            block.claimed.copy_(self.claimed_units(block, adapter) & config.masks)
            if config.masks:
                block.gate_embedding.copy_(torch.randn(len(block.claimed), device="cpu") * EMBEDDING_STD)
        self.update(info={**self.manifest.info, "open_adapter": adapter})

    @torch.no_grad()
    def store_weights(self, row: int) -> None:
        name = self.task_names[row]
        adapter = self.adapter_of(name)
        for block in self.blocks:
            block.put_row("adapters", adapter, self.open_weights(block))
            block.put_row("masks", row, self.open_gates(block, False))
        self._assign({name: adapter}, {"adapters": adapter + 1})

    @torch.no_grad()
    def clear_open_weights(self) -> None:
        for block in self.blocks:
            for tensor in (block.start, block.claimed, *block.parameters()):
                tensor.zero_()

    def delete_task(self, name: str) -> None:
        """An adapter goes with the last of its tasks. Until then it keeps the weights that the task trained."""
        self.index_of(name)
        adapter = self.adapter_of(name)
        super().delete_task(name)
        info = self.manifest.info
        if adapter == info.get("adapters", 0) or any(self.adapter_of(task) == adapter for task in self.task_names):
            return
        for block in self.blocks:
            block.drop_from("adapters", adapter)
        shifted: dict[str, int] = {
            key: info[key] - (info[key] > adapter) for key in ("adapters", "open_adapter") if key in info
        }
        used = {task: self.adapter_of(task) for task in self.manifest.tasks}
        self._assign({task: index - (index > adapter) for task, index in used.items()}, shifted)

    @torch.no_grad()
    def append_tasks(self, source: MaskedBank, names: Mapping[str, str]) -> None:
        """Tasks bring their adapters, in which every weight that none of them reads is as in a new one."""
        size = self.config.bottleneck_size
        count = self.manifest.info.get("adapters", 0)
        groups: dict[int, list[str]] = {}
        for name in names:
            groups.setdefault(source.adapter_of(name), []).append(name)
        generator = torch.Generator().manual_seed(count)  # so that all processes of a run get the same weights
        for ours, theirs in zip(self.blocks, source.blocks, strict=True):
            for adapter, tasks in groups.items():
                read = torch.zeros_like(theirs.adapters[adapter], dtype=torch.bool)
                for task in tasks:
                    read |= claimed_weights(theirs.masks[source.index_of(task)], size)
                fresh = identity_adapter(self.base.hidden_size, size, generator=generator).to(read.device)
                ours.append_rows("adapters", theirs.adapters[adapter].where(read, fresh)[None])
        super().append_tasks(source, names)
        used = {names[task]: index for index, tasks in enumerate(groups.values(), count) for task in tasks}
        self._assign(used, {"adapters": count + len(groups)})

    def take_task(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """With the weights that it reads of its adapter, and zeros for the rest."""
        tensors, info = super().take_task(name)
        adapter = info.pop("adapter")
        size = self.config.bottleneck_size
        for number, block in enumerate(self.blocks, 1):
            read = claimed_weights(tensors[f"{number}.masks"], size)
            tensors[f"{number}.adapters"] = block.adapters[adapter].where(read, 0.0)
        return tensors, info

    def insert_task(self, name: str, row: int, tensors: Mapping[str, torch.Tensor], info: Mapping[str, Any]) -> None:
        """It gets an adapter of its own, as an imported task does."""
        size = self.config.bottleneck_size
        count = self.manifest.info.get("adapters", 0)
        generator = torch.Generator().manual_seed(count)
        for number, block in enumerate(self.blocks, 1):
            fresh = identity_adapter(self.base.hidden_size, size, generator=generator)
            read = claimed_weights(tensors[f"{number}.masks"], size)
            block.append_rows("adapters", tensors[f"{number}.adapters"].where(read, fresh)[None])
        super().insert_task(name, row, tensors, info)
        self._assign({name: count}, {"adapters": count + 1})

    def tasks_changed_by(self, name: str) -> list[str]:
        """The meta stage tunes the newest adapter."""
        return [name, *self.tasks_in(self.manifest.info.get("adapters", 0) - 1)]

    def _assign(self, adapters: Mapping[str, int], info: Mapping[str, int]) -> None:
        old = self.manifest
        moved = {task: {**old.task_info.get(task, {}), "adapter": adapter} for task, adapter in adapters.items()}
        self.update(task_info={**old.task_info, **moved}, info={**old.info, **info})

    def open_task_is_trained(self) -> bool:
        return any(bool(block.delta.any()) for block in self.blocks)

    def added_parameters(self) -> int:
        """A mask counts as the embedding that it was learned from."""
        return sum(block.adapters.numel() + self.config.masks * block.masks.numel() for block in self.blocks)
