from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..bottleneck import part_sizes
from ..layer import BankLayer
from ..selection import Selection
from .config import ACTIVATIONS
from .weights import TWABank


class TWALayer(BankLayer):
    """One block's task-wrapped adapter (the paper's Eq. 1), for all tasks."""

    child_name = "twa"
    adapter_layer_names = ("twa_bank", "twa_shared", "twa_weights")
    bank: TWABank
    # Is shown each projection: which it is, its inputs and outputs, and whether its matrix is (inputs, outputs).
    watcher: Callable[[tuple[int, int], torch.Tensor, torch.Tensor, bool], None] | None = None

    def _theta(self, selection: Selection) -> torch.Tensor:
        """`(choices, size)`. Always a copy, so that results do not depend on where in memory a row lies."""
        block = self.bank.blocks[self.index]
        rows, is_open = selection.on(block.rows.device)
        if selection.all_open:
            return self.bank.open_weights(block)[None]
        if not selection.any_open:
            return block.rows.index_select(0, rows)
        stored = block.rows.index_select(0, rows.masked_fill(is_open, 0))
        return torch.where(is_open[:, None], self.bank.open_weights(block), stored)

    def residual(self, hidden: torch.Tensor, selection: Selection) -> torch.Tensor:
        config = self.bank.config
        width = hidden.shape[-1]
        x = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        theta = self._theta(selection).to(x)[:, None]
        down, down_bias, up, up_bias, scale, shift = theta.split(part_sizes(width, config.bottleneck_size), dim=-1)

        if config.norm == "pre":
            x = torch.addcmul(shift, F.layer_norm(x, (width,)), scale)
        inner = torch.baddbmm(down_bias, x, down.view(len(x), -1, width).mT)
        active = ACTIVATIONS[config.activation](inner)
        added = torch.baddbmm(up_bias, active, up.view(len(x), width, -1).mT)
        if self.watcher:
            self.watcher((self.index, 0), x, inner, False)
            self.watcher((self.index, 1), active, added, False)
        if config.norm == "post":
            added = torch.addcmul(shift, F.layer_norm(added, (width,)), scale)
        return added
