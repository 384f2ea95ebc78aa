from __future__ import annotations

import torch
import torch.nn.functional as F

from ..bottleneck import part_sizes
from ..layer import BankLayer
from ..selection import Selection
from .weights import MaskedBank, MaskedWeights


class MaskedLayer(BankLayer):
    """One block's `m2 * fc2(m1 * relu(fc1(LN(x))))`, for all tasks."""

    child_name = "masked"
    adapter_layer_names = ("masked_bank", "masked_shared", "masked_weights")
    bank: MaskedBank

    def residual(self, hidden: torch.Tensor, selection: Selection) -> torch.Tensor:
        """Rows that share an adapter share its products. A copy of so wide an adapter for each row would cost more."""
        block = self.bank.blocks[self.index]
        x = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        groups = selection.grouped(self._adapter_of, x.device)
        if len(groups) == 1:
            return self._adapt(x, block, *groups[0][::2])
        residual = torch.empty_like(x)
        for adapter, choices, rows in groups:
            residual[choices] = self._adapt(x[choices], block, adapter, rows)
        return residual

    def _adapter_of(self, name: str) -> int | None:
        return None if name == self.bank.manifest.open_task else self.bank.adapter_of(name)

    def _adapt(self, x: torch.Tensor, block: MaskedWeights, adapter: int | None, rows: torch.Tensor) -> torch.Tensor:
        """`x` through a stored adapter under the masks in `rows`, or through the open task's if `adapter` is None."""
        bank = self.bank
        width = x.shape[-1]
        size = self.bank.config.bottleneck_size
        if adapter is None:
            theta = bank.open_weights(block)
            gates = bank.open_gates(block, self.training)
        else:
            # A copy, so that results do not depend on where in memory the adapter lies.
            theta = block.adapters[adapter].clone() if block.trial is None else block.trial
            gates = block.masks[rows.to(block.masks.device), None]
        inner, outer = gates.to(x).split([size, width], dim=-1)
        down, down_bias, up, up_bias, scale, shift = theta.to(x).split(part_sizes(width, size))
        x = F.linear(F.layer_norm(x, (width,), scale, shift), down.view(size, width), down_bias).relu() * inner
        x = F.dropout(x, bank.dropout) if bank.dropout else x
        return F.linear(x, up.view(width, size), up_bias) * outer
