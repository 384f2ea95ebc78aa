"""Banks of LoRAs, one for each task, with the default targets, start and scale of PEFT's `LoraConfig`.

PEFT's own layers keep each LoRA as a named adapter, which has no order, no prompt format and a file of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NoReturn

import torch
import torch.nn.functional as F
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
from torch import nn
from transformers import PreTrainedModel

from .._compat import TunerType
from ..bank.base_model import BaseModelInfo
from ..bank.config import BankConfig
from ..bank.rows import SharedState, State
from ..bank.tasks import Bank
from ..tuners.blocks import linear_shapes
from ..tuners.layer import BankLayer, Output
from ..tuners.model import BankModel
from ..tuners.selection import current_selection
from ..utils.options import option
from .single import SingleModelBank, check_no_sketches


@dataclass
class LoraBankConfig(BankConfig):
    """The PEFT config of the `lora` baseline: one LoRA for each task, of which a prompt runs under one.

    Args:
        rank: The inner width of a task's LoRA (LoraConfig's r).
        lora_alpha: A LoRA's output is scaled by this over its rank.
        sketch_size: As in `TWAConfig`, but 0 by default, so that the model's loss alone routes.
        target_modules, layers_to_transform, router_encoder, target_shapes: As in `TWAConfig`.

    Example:
        >>> from peft import get_peft_model
        >>> model = get_peft_model(base, LoraBankConfig(task_type="CAUSAL_LM", rank=4))
    """

    rank: int = option(8, "The inner width of a task's LoRA (LoraConfig's r).")
    lora_alpha: float = option(8, "A LoRA's output is scaled by this over its rank.")
    sketch_size: int = 0
    target_shapes: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.LORA_BANK
        self.check_positive("rank")
        if not isinstance(self.lora_alpha, int | float) or not 0 < self.lora_alpha < math.inf:
            raise ValueError(f"lora_alpha must be a number above 0; got {self.lora_alpha!r}.")

    def structure(self) -> dict[str, object]:
        return {**super().structure(), "rank": self.rank, "lora_alpha": float(self.lora_alpha)}


@dataclass
class OLoraConfig(LoraBankConfig):
    """The PEFT config of the `olora` baseline: one LoRA for each task, all of which are added up for every prompt.

    Args:
        rank, lora_alpha, target_modules, layers_to_transform: As in `LoraBankConfig`, but `lora_alpha` is 32.
        sketch_size, router_encoder: Leave these out, since nothing is routed.

    Example:
        >>> from peft import get_peft_model
        >>> model = get_peft_model(base, OLoraConfig(task_type="CAUSAL_LM"))
    """

    lora_alpha: float = 32
    single_model = True
    default_rate = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.OLORA
        check_no_sketches(self)


class LoraWeights(State):
    """One module's `A` (`down`) and `B` (`up`): the open task's, and a row of each for every finished task."""

    per_task = ("down_rows", "up_rows")
    down_rows: torch.Tensor
    up_rows: torch.Tensor

    def __init__(self, rank: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.zeros(rank, inputs, dtype=torch.float32))
        self.up = nn.Parameter(torch.zeros(outputs, rank, dtype=torch.float32))
        self.register_buffer("down_rows", torch.zeros(0, rank, inputs, dtype=torch.float32))
        self.register_buffer("up_rows", torch.zeros(0, outputs, rank, dtype=torch.float32))


class LoraBank(Bank):
    config: LoraBankConfig

    def __init__(self, config: LoraBankConfig, base: BaseModelInfo, shared: SharedState | None = None) -> None:
        if len(config.target_shapes) != len(base.blocks):
            raise ValueError("The target_shapes in adapter_config.json are not those of the weights. Restore it.")
        self.blocks = [LoraWeights(config.rank, *shape) for shape in config.target_shapes]
        super().__init__(config, base, shared or SharedState(config.sketch_size), self.blocks)
        self.start_weights(None)

    def with_open(self, rows: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        """A row for each of `task_names`: the stored ones, and `own` for the open task."""
        if self.manifest.open_task is None:
            return rows
        row = self.index_of(self.manifest.open_task)
        return torch.cat([rows[:row], own[None], rows[row + 1 :]])

    def factors(self, block: LoraWeights) -> tuple[torch.Tensor, torch.Tensor]:
        """`(tasks, rank, inputs)` and `(tasks, outputs, rank)`."""
        return self.with_open(block.down_rows, block.down), self.with_open(block.up_rows, block.up)

    def residual(self, block: LoraWeights, x: torch.Tensor) -> torch.Tensor:
        """`B A x`, before scaling, with each run of rows under its selected task."""
        selection = current_selection(self)
        selection.check_batch(len(x))
        rows, _ = selection.on(x.device)
        down, up = (factor.index_select(0, rows).to(x) for factor in self.factors(block))
        return x.reshape(len(rows), -1, x.shape[-1]) @ down.mT @ up.mT

    @torch.no_grad()
    def start_weights(self, row: int | None) -> None:
        for block in self.blocks:
            block.requires_grad_(True)
            if row is None:
                # Drawn on the CPU, so that a seed gives the same start on any device.
                start = torch.empty(block.down.shape, dtype=torch.float32, device="cpu")
                block.down.copy_(nn.init.kaiming_uniform_(start, a=math.sqrt(5)))
                block.up.zero_()
            else:
                block.down.copy_(block.down_rows[row])
                block.up.copy_(block.up_rows[row])

    def store_weights(self, row: int) -> None:
        for block in self.blocks:
            block.put_row("down_rows", row, block.down)
            block.put_row("up_rows", row, block.up)

    @torch.no_grad()
    def clear_open_weights(self) -> None:
        for block in self.blocks:
            block.down.zero_()
            block.up.zero_()

    def open_task_is_trained(self) -> bool:
        return any(bool(block.up.any()) for block in self.blocks)

    def added_parameters(self) -> int:
        return sum(block.down_rows.numel() + block.up_rows.numel() for block in self.blocks)


class OLoraBank(LoraBank, SingleModelBank):
    def residual(self, block: LoraWeights, x: torch.Tensor) -> torch.Tensor:
        return weighted_sum(x, *self.factors(block))

    def overlap(self) -> torch.Tensor:
        """The summed squares of the products between the open task's rows of `A` and those of every other task."""
        others = [row for row, task in enumerate(self.manifest.tasks) if task != self.manifest.open_task]
        parts = [(block.down_rows[others] @ block.down.T).square().sum() for block in self.blocks]
        return torch.stack([part.to(parts[0].device) for part in parts]).sum()


def weighted_sum(
    x: torch.Tensor, down: torch.Tensor, up: torch.Tensor, weights: torch.Tensor | None = None
) -> torch.Tensor:
    """The sum of all tasks' `B A x` as two products. `weights` is `(rows, tasks)`, and by default all ones."""
    inner = F.linear(x, down.flatten(0, 1).to(x))
    if weights is not None:
        inner = (inner.view(len(weights), -1, *down.shape[:2]) * weights.to(x)[:, None, :, None]).flatten(2)
    return F.linear(inner, up.transpose(0, 1).flatten(1).to(x))


class LoraBankLayer(BankLayer):
    """The child of a linear module, to whose output it adds."""

    child_name = "lowrank"
    adapter_layer_names = ("lowrank_bank", "lowrank_shared", "lowrank_weights")
    bank: LoraBank

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        """What to add to the module's output for this input."""
        bank = self.bank
        block = self.bank.blocks[self.index]
        if self.training:
            self._check_training(current_selection(bank))
        x = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
        return bank.residual(block, x) * (bank.config.lora_alpha / bank.config.rank)

    def _after_block(self, block: nn.Module, args: tuple[torch.Tensor, ...], output: Output) -> Output:
        assert isinstance(output, torch.Tensor)
        if self.is_off or (selection := current_selection(self.bank)).all_base:
            return output
        return selection.adapted(output, (output + self(args[0]).view(output.shape)).to(output.dtype))


class LoraBankModel(BankModel):
    """The tuner that `get_peft_model(model, LoraBankConfig(...))` builds."""

    prefix = "lowrank_"
    tuner_layer_cls = LoraBankLayer
    bank_cls: type[LoraBank] = LoraBank

    def inject_adapter(self, model: PreTrainedModel, adapter_name: str, *args: object, **kwargs: object) -> None:
        config = self.peft_config[adapter_name]
        model_type = model.config.model_type
        if len(self.peft_config) == 1:  # a second adapter is refused below
            if config.target_modules is None:
                if model_type not in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
                    raise ValueError(f"PEFT has no default LoRA targets for {model_type}. Set target_modules.")
                config.target_modules = list(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING[model_type])
            config.target_shapes = linear_shapes(model, config)
        super().inject_adapter(model, adapter_name, *args, **kwargs)

    def _check_merge_allowed(self) -> NoReturn:
        raise ValueError("A bank's LoRAs cannot be merged. Keep the bank, or call unload() to drop it.")


class OLoraModel(LoraBankModel):
    bank_cls = OLoraBank
