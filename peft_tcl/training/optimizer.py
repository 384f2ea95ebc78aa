"""What a task's optimiser has beyond the one that `Trainer` builds."""

from __future__ import annotations

from torch import nn
from torch.optim import Optimizer

from ..bank.migrations.generator import had_generator
from ..bank.tasks import find_bank, require_bank
from ..tuners.twa.weights import HyperBank
from .orthogonal import OrthogonalAdamW

HYPERNETWORK_PARAMETERS = ("hyper_weight", "embedding")


def with_orthogonal_steps(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """An AdamW's groups, in an optimiser that orthogonalises the steps of the bank's projections, if it has any."""
    bank = find_bank(model)
    return OrthogonalAdamW(optimizer.param_groups, bank.projections()) if isinstance(bank, HyperBank) else optimizer


def set_hypernetwork_rate(optimizer: Optimizer, model: nn.Module, rate: float) -> None:
    """Move the hypernetwork and the task embedding to a group of their own."""
    named = model.named_parameters()
    shared = {id(weight) for name, weight in named if name.rpartition(".")[2] in HYPERNETWORK_PARAMETERS}
    moved = [weight for group in optimizer.param_groups for weight in group["params"] if id(weight) in shared]
    for group in optimizer.param_groups:
        group["params"] = [weight for weight in group["params"] if id(weight) not in shared]
    if moved or had_generator(require_bank(model).manifest):
        optimizer.add_param_group({**optimizer.param_groups[0], "params": moved, "lr": rate})
