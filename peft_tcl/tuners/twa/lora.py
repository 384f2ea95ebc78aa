"""Task-wrapped adapters as LoRAs, which serving engines can load.

A task adds `x @ down.T @ up` to a linear module's output, with no further scale. Its `rank` rows of `down` and of `up`
lie after those of the task before it, so tasks of any rank share one pair of buffers.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from ...bank.base_model import BaseModelInfo
from ...bank.manifest import EXPORTED, STOCK_LORA, Manifest, damaged
from ...utils.transfers import to_device
from ..layer import Output
from ..selection import Selection, current_selection
from .config import TWAConfig
from .layer import TWALayer
from .weights import HyperBank, HyperWeights

Factors = tuple[torch.Tensor, torch.Tensor]  # `down` and `up`: (rank, inputs) and (rank, outputs)


def ranks_in(manifest: Manifest) -> list[int]:
    """Of the finished tasks."""
    usual = {"rank": manifest.structure["rank"]}
    infos = [manifest.task_info.get(task, {}) for task in manifest.tasks]
    records = [{"rank": 0} if EXPORTED in info else info.get(STOCK_LORA, usual) for info in infos]
    if not all(isinstance(each, dict) and type(each.get("rank")) is int and each["rank"] >= 0 for each in records):
        raise damaged("a task's rank cannot be right")
    return [record["rank"] for record in records]


class LoraWeights(HyperWeights):
    """One linear module's weights. The open task's flat vector is `down`, then `up`."""

    down_rows: torch.Tensor
    up_rows: torch.Tensor

    def __init__(self, config: TWAConfig, inputs: int, outputs: int) -> None:
        super().__init__(config, config.rank * (inputs + outputs), partial(_blank, config.rank, inputs, outputs))
        self.rank = config.rank
        self.sizes = [config.rank * inputs, config.rank * outputs]
        self.register_buffer("down_rows", torch.zeros(0, inputs, dtype=torch.float32))
        self.register_buffer("up_rows", torch.zeros(0, outputs, dtype=torch.float32))

    def row_counts(self, manifest: Manifest) -> dict[str, int]:
        return dict.fromkeys(("down_rows", "up_rows"), sum(ranks_in(manifest)))

    def factors(self, theta: torch.Tensor) -> Factors:
        down, up = theta.split(self.sizes)
        return down.view(self.rank, -1), up.view(self.rank, -1)

    def splice(self, rows: slice, factors: Sequence[torch.Tensor]) -> None:
        """Put `factors` in the place of `rows`, which may be none at the end."""
        for name, new in zip(("down_rows", "up_rows"), factors, strict=True):
            old = self.get_buffer(name)
            if rows.start == len(old):
                self.append_rows(name, new)
            else:
                setattr(self, name, torch.cat([old[: rows.start], new.detach().to(old), old[rows.stop :]]))


def _blank(rank: int, inputs: int, outputs: int) -> torch.Tensor:
    """As PEFT starts a LoRA."""
    theta = torch.zeros(rank * (inputs + outputs), dtype=torch.float32, device="cpu")
    theta[: rank * inputs].uniform_(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs))
    return theta


class LoraTasks(HyperBank[LoraWeights]):
    def __init__(self, config: TWAConfig, base: BaseModelInfo) -> None:
        if len(config.target_shapes) != len(base.blocks):
            raise ValueError("The target_shapes in adapter_config.json are not those of the weights. Restore it.")
        super().__init__(config, base, [LoraWeights(config, *shape) for shape in config.target_shapes])

    def _adopt(self, manifest: Manifest) -> None:
        self._starts = [0, *accumulate(ranks_in(manifest))]
        super()._adopt(manifest)

    def _rows(self, position: int) -> slice:
        """A task's rows. One that is not stored yet has none, at the end."""
        return slice(self._starts[position], self._starts[min(position + 1, len(self._starts) - 1)])

    def stored_factors(self, block: LoraWeights, position: int) -> Factors:
        return block.down_rows[self._rows(position)], block.up_rows[self._rows(position)]

    def factors_of(self, task: str) -> dict[str, Factors]:
        """A finished task's weights, by module."""
        position = self.index_of(task)
        return {name: self.stored_factors(b, position) for name, b in zip(self.base.blocks, self.blocks, strict=True)}

    def stored(self, block: LoraWeights, position: int) -> torch.Tensor:
        return torch.cat([each.flatten() for each in self.stored_factors(block, position)])

    def own_tasks(self) -> list[int]:
        """A stock LoRA did not start from the bank's blank adapter, so its units do not line up with the others'."""
        infos = [self.manifest.task_info.get(task, {}) for task in self.manifest.tasks]
        return [position for position, info in enumerate(infos) if STOCK_LORA not in info and EXPORTED not in info]

    def store(self, block: LoraWeights, position: int, theta: torch.Tensor) -> None:
        block.splice(self._rows(position), block.factors(theta))

    def check_can_add(self, name: str, update: bool) -> None:
        super().check_can_add(name, update)
        rank = dict(zip(self.manifest.tasks, ranks_in(self.manifest), strict=True)).get(name, self.config.rank)
        if rank != self.config.rank:
            raise ValueError(
                f"Task {name!r} is a LoRA of rank {rank}, and this bank trains rank {self.config.rank}. "
                f"Import it into a bank of rank {rank} to train it further."
            )

    def delete_task(self, name: str) -> None:
        if name in self.manifest.tasks:
            for block in self.blocks:
                block.splice(self._rows(self.index_of(name)), (block.down_rows[:0], block.up_rows[:0]))
        super().delete_task(name)

    def append_tasks(self, source: Self, names: Mapping[str, str]) -> None:
        for name in names:
            self._append(source.factors_of(name))
        super().append_tasks(source, names)

    def take_task(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        tensors, info = super().take_task(name)
        for number, (down, up) in enumerate(self.factors_of(name).values(), 1):
            tensors |= {f"{number}.down_rows": down, f"{number}.up_rows": up}
        return tensors, info

    def insert_task(self, name: str, row: int, tensors: Mapping[str, torch.Tensor], info: Mapping[str, Any]) -> None:
        place = slice(self._starts[row], self._starts[row])
        for number, block in enumerate(self.blocks, 1):
            block.splice(place, (tensors[f"{number}.down_rows"], tensors[f"{number}.up_rows"]))
        super().insert_task(name, row, tensors, info)

    def append_lora(self, name: str, factors: Mapping[str, Factors]) -> None:
        """Store another LoRA as a finished task. Where it has a lower rank or leaves a module out, it gets zeros."""
        rank = max(len(down) for down, _ in factors.values())
        padded = {}
        for module, block in zip(self.base.blocks, self.blocks, strict=True):
            down, up = factors.get(module, (block.down_rows[:0], block.up_rows[:0]))
            padded[module] = F.pad(down, (0, 0, 0, rank - len(down))), F.pad(up, (0, 0, 0, rank - len(up)))
        self._append(padded)
        for buffer in self.shared.per_task:
            self.shared.append_blank(buffer)
        task_info = {**self.manifest.task_info, name: {STOCK_LORA: {"rank": rank}}}
        self.update(tasks=[*self.manifest.tasks, name], task_info=task_info)

    def _append(self, factors: Mapping[str, Factors]) -> None:
        for module, block in zip(self.base.blocks, self.blocks, strict=True):
            block.splice(slice(len(block.down_rows), None), factors[module])

    def projections(self) -> dict[torch.Tensor, list[tuple[int, int, int]]]:
        rank = self.config.rank
        return {
            block.delta: [(0, rank, block.sizes[0] // rank), (block.sizes[0], rank, block.sizes[1] // rank)]
            for block in self.blocks
        }


class LoraLayer(TWALayer):
    """The child of a linear module, to whose output it adds.

    A batch of several tasks takes two products with all their factors side by side, and a mask between them.
    """

    bank: LoraTasks  # type: ignore[assignment]

    def _after_block(self, block: nn.Module, args: tuple[torch.Tensor, ...], output: Output) -> Output:
        assert isinstance(output, torch.Tensor)
        if self.is_off:
            return output
        selection = current_selection(self.bank)
        x = args[0]
        if self.training:
            self._check_training(selection)
        if selection.all_base:
            return output
        selection.check_batch(len(x))
        down, up, foreign = self._side_by_side(selection, x.device)
        dtype = torch.promote_types(x.dtype, torch.float32)
        inner = F.linear(x.to(dtype), down.to(dtype))
        if foreign is not None:
            inner = inner.view(len(foreign), -1, len(down)).masked_fill(foreign, 0).view_as(inner)
        added = inner @ up.to(dtype)
        if self.watcher:
            self.watcher((self.index, 0), x, inner, False)
            self.watcher((self.index, 1), inner, added, True)
        return output + added.to(output.dtype)

    def _side_by_side(
        self, selection: Selection, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Copies, so that results do not depend on where in memory a task lies; and for each row, what is not its."""
        bank = self.bank
        block = self.bank.blocks[self.index]
        rows = selection.rows()
        may_keep = not (selection.any_open or torch.is_grad_enabled())
        if may_keep and (found := selection.kept.get((self.index, device))):
            return found
        tasks = sorted({row for row in rows if row is not None})
        open_task = bank.manifest.open_task
        factors = [
            block.factors(bank.open_weights(block))
            if open_task is not None and task == bank.index_of(open_task)
            else bank.stored_factors(block, task)
            for task in tasks
        ]
        foreign = None
        if len(rows) > 1 and (foreign := selection.kept.get(device) if may_keep else None) is None:
            owners = torch.tensor(tasks).repeat_interleave(torch.tensor([len(down) for down, _ in factors]))
            chosen = torch.tensor([-1 if row is None else row for row in rows])
            foreign = to_device(chosen[:, None, None] != owners, device)
        found = torch.cat([down for down, _ in factors]), torch.cat([up for _, up in factors]), foreign
        if may_keep:
            selection.kept[self.index, device], selection.kept[device] = found, foreign
        return found
