"""Where a task's adapter weights come from.

While a task is open, a block's weights are the flat vector

    theta = start + H + delta

`delta` is zero at first, and trains. `finish_task` stores `theta`, since a generator that old tasks still read would
overwrite them. `start` is a random adapter when there is no hypernetwork, and the stored row when a task is updated.
`H` is then left out.

The affine hypernetwork has the finished tasks as its weights. `H` is `hyper_bias`, a blank adapter, and `start` is a
weighted sum of their differences from it. The trainer finds those shares from the new task's data
(`training/starts.py`); without data they are equal. All that passes from one task to the next is in the stored rows,
so a poor or deleted task can be left out.

The paper's linear hypernetwork has `H = W·E` and no `start`. `W` and the task's embedding `E` train along with
`delta`, because a pure initialiser, as the paper words it, would get no gradient.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import nn

from ...bank.base_model import BaseModelInfo
from ...bank.migrations.generator import check_migrated
from ...bank.rows import SharedState, State
from ...bank.tasks import Bank
from ...utils.seeds import seeded
from ..bottleneck import identity_adapter, part_sizes
from .config import TWAConfig

AVERAGED_TASKS = 32  # the latest, so that opening a task costs the same in any bank
# A root mean square distance from the blank adapter, which training at a sound rate stays far below on any base. Less
# can spoil a task on a base with small weights, and the trainer tells that by the task's loss on the new examples.
RUINED = 1.0

Shares = Mapping[int, float]  # by a finished task's position. The blank adapter has what is left of 1.


def _identity(config: TWAConfig, width: int) -> torch.Tensor:
    return identity_adapter(width, config.bottleneck_size, config.norm)


def _linear_start(config: TWAConfig, width: int) -> torch.Tensor:
    columns = [_identity(config, width) for _ in range(config.task_embedding_dim)]
    return torch.stack(columns, dim=1) * len(columns) ** -0.5


class TWAShared(SharedState):
    """The task embeddings and the one `W` that all blocks share. Only the paper's hypernetwork reads them."""

    per_task = (*SharedState.per_task, "task_embeddings")

    def __init__(self, config: TWAConfig, width: int) -> None:
        super().__init__(config.sketch_size)
        dim = config.task_embedding_dim
        embedding = torch.zeros(dim, dtype=torch.float32)
        self.register_buffer("task_embeddings", embedding.new_zeros(0, dim))
        if config.hypernetwork == "linear":
            self.embedding = nn.Parameter(embedding)
            self.hyper_weight = nn.Parameter(_linear_start(config, width))
        else:
            self.register_buffer("embedding", embedding)


class HyperWeights(State):
    """The parts of the open task's `theta` for one block. `blank()` draws an adapter that changes nothing."""

    start: torch.Tensor
    hyper_bias: torch.Tensor

    def __init__(self, config: TWAConfig, size: int, blank: Callable[[], torch.Tensor]) -> None:
        super().__init__()
        self.blank = blank
        zeros = torch.zeros(size, dtype=torch.float32)
        self.register_buffer("start", zeros.clone())
        self.delta = nn.Parameter(zeros.clone())
        if config.hypernetwork == "affine":
            self.register_buffer("hyper_bias", blank())


Block = TypeVar("Block", bound=HyperWeights)


class HyperBank(Bank, Generic[Block]):
    """The hypernetwork, over any kind of adapter. A subclass says how the finished tasks' weights are stored."""

    config: TWAConfig

    def __init__(self, config: TWAConfig, base: BaseModelInfo, blocks: list[Block]) -> None:
        self.blocks = blocks
        super().__init__(config, base, TWAShared(config, base.hidden_size), blocks)
        self.start_weights(None)

    def stored(self, block: Block, position: int) -> torch.Tensor:
        """A finished task's `theta`."""
        raise NotImplementedError

    def own_tasks(self) -> list[int]:
        """The positions of the finished tasks whose weights line up with the blank adapter's."""
        return list(range(len(self.manifest.tasks)))

    def sources(self) -> list[int]:
        """The positions of the tasks that a new one may start from, the latest last."""
        recent = self.own_tasks()[-AVERAGED_TASKS:]
        if not recent:
            return []
        squares = [(self._thetas(block, recent) - block.hyper_bias).square().mean(1).cpu() for block in self.blocks]
        distances = torch.stack(squares).mean(0).sqrt().tolist()
        return [position for position, distance in zip(recent, distances, strict=True) if distance < RUINED]

    def _thetas(self, block: Block, positions: list[int]) -> torch.Tensor:
        return torch.stack([self.stored(block, position) for position in positions])

    @torch.no_grad()
    def start_from(self, shares: Shares) -> None:
        """Set the start of a new task under the affine hypernetwork."""
        for block in self.blocks:
            block.start.zero_()
            for position, share in shares.items():
                block.start.add_(self.stored(block, position) - block.hyper_bias, alpha=share)

    def store(self, block: Block, position: int, theta: torch.Tensor) -> None:
        raise NotImplementedError

    def projections(self) -> dict[torch.Tensor, list[tuple[int, int, int]]]:
        """For each block's `delta`: the start, rows and columns of its two matrices."""
        raise NotImplementedError

    def open_weights(self, block: Block) -> torch.Tensor:
        """The open task's `theta` for one block."""
        theta = block.start + block.delta
        if self.config.hypernetwork == "none" or self.manifest.open_task in self.manifest.tasks:
            return theta
        if self.config.hypernetwork == "affine":
            return theta + block.hyper_bias
        embedding = self.shared.embedding.to(theta.device)
        # Not a matrix product, which autocast would round.
        return theta + (self.shared.hyper_weight.to(theta.device) * embedding).sum(-1)

    @torch.no_grad()
    def start_weights(self, row: int | None) -> None:
        hypernetwork = self.config.hypernetwork
        for state in self.states:
            state.requires_grad_(row is None)
        for block in self.blocks:
            block.delta.zero_().requires_grad_(True)
            if row is not None:
                block.start.copy_(self.stored(block, row))
            elif hypernetwork == "none":
                block.start.copy_(block.blank())
            else:
                block.start.zero_()
        if row is None and hypernetwork == "affine":
            sources = self.sources()
            self.start_from(dict.fromkeys(sources, 1 / (len(sources) + 1)))
        if row is None and hypernetwork == "linear":
            self.shared.embedding.copy_(torch.randn(self.config.task_embedding_dim, device="cpu"))

    @torch.no_grad()
    def store_weights(self, row: int) -> None:
        if row == len(self.manifest.tasks):
            self.shared.put_row("task_embeddings", row, self.shared.embedding)
        for block in self.blocks:
            self.store(block, row, self.open_weights(block))

    @torch.no_grad()
    def clear_open_weights(self) -> None:
        for block in self.blocks:
            block.start.zero_()
            block.delta.zero_()
        self.shared.embedding.zero_()

    @torch.no_grad()
    def delete_task(self, name: str) -> None:
        """The paper's `W` has learned from every task, so it starts afresh unless an open task is reading it."""
        super().delete_task(name)
        if self.manifest.open_task is None:
            self.clear_open_weights()
            if self.config.hypernetwork == "linear":
                with seeded(0):
                    self.shared.hyper_weight.copy_(_linear_start(self.config, self.base.hidden_size))

    def check_loaded(self) -> None:
        was_loading = bool(self._awaited)
        super().check_loaded()
        if not (was_loading and self.config.hypernetwork == "affine"):
            return
        if self.manifest.has_new_task and self.open_task_is_trained():
            check_migrated(self.shared.embedding)
        self.shared.embedding = torch.zeros_like(self.shared.embedding)  # or a later checkpoint would look unmigrated

    def open_task_is_trained(self) -> bool:
        return any(bool(block.delta.any()) for block in self.blocks)

    def added_parameters(self) -> int:
        tensors = [(name, tensor) for state in self.states for name, tensor in state.tensors().items()]
        return sum(tensor.numel() for name, tensor in tensors if re.search("hyper|rows|task_embeddings", name))


class TWAWeights(HyperWeights):
    """One block's bottleneck adapters, with a row for each finished task."""

    per_task = ("rows",)
    rows: torch.Tensor

    def __init__(self, config: TWAConfig, width: int) -> None:
        super().__init__(config, sum(part_sizes(width, config.bottleneck_size)), partial(_identity, config, width))
        self.register_buffer("rows", self.start.new_zeros(0, len(self.start)))


class TWABank(HyperBank[TWAWeights]):
    def __init__(self, config: TWAConfig, base: BaseModelInfo) -> None:
        super().__init__(config, base, [TWAWeights(config, base.hidden_size) for _ in base.blocks])

    def stored(self, block: TWAWeights, position: int) -> torch.Tensor:
        return block.rows[position]

    def store(self, block: TWAWeights, position: int, theta: torch.Tensor) -> None:
        block.put_row("rows", position, theta)

    def projections(self) -> dict[torch.Tensor, list[tuple[int, int, int]]]:
        width = self.base.hidden_size
        size = self.config.bottleneck_size
        return {block.delta: [(0, size, width), (size * width + size, width, size)] for block in self.blocks}
