"""The baselines that add a penalty to the loss: L2, EWC and O-LoRA."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from datasets import Dataset

from ...kernels.head import Context
from ...routing.tasks import without_dropout
from ...training import Strategy
from ...training.examples import Row
from ...training.strategy import Learner
from ...utils.seeds import sampled
from ..full import FullBank
from ..lowrank import OLoraBank
from .arguments import checked_bank
from .gradients import loss_gradient, over_processes


class _Pull(torch.autograd.Function):
    """`sum(importance * (weight - anchor) ** 2)`, keeping one tensor of the weight's size where autograd keeps two."""

    @staticmethod
    def forward(
        ctx: Context, weight: torch.Tensor, anchor: torch.Tensor, importance: torch.Tensor | None
    ) -> torch.Tensor:
        distance = weight - anchor
        half_gradient = distance if importance is None else distance * importance
        ctx.save_for_backward(half_gradient)
        return half_gradient.flatten() @ distance.flatten()

    @staticmethod
    def backward(ctx: Context, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0] * (2 * grad), None, None


class L2(Strategy):
    """Pull every weight toward where the last task left it, by the square of the distance."""

    options: tuple[str, ...] = ("penalty_weight",)

    def attach(self, trainer: Learner) -> None:
        self.bank = checked_bank(self, trainer, FullBank, "FullWeightsConfig")
        self.anchors: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []

    def importances(self) -> Sequence[torch.Tensor | None]:
        return [None] * len(self.bank.weights)

    def begin_task(self, trainer: Learner, name: str, update: bool) -> None:
        super().begin_task(trainer, name, update)
        self.anchors = []
        if self.bank.manifest.tasks:
            pairs = zip(self.bank.weights, self.importances(), strict=True)
            self.anchors = [(weight, weight.detach().clone(), importance) for weight, importance in pairs]

    def penalty(self, trainer: Learner) -> torch.Tensor | None:
        pulls = [_Pull.apply(*anchor).to(trainer.args.device) for anchor in self.anchors]
        return trainer.args.penalty_weight * torch.stack(pulls).sum() if pulls else None

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        self.anchors = []
        super().end_task(trainer, name, dataset)


class EWC(L2):
    """`L2`, with each weight pulled as hard as the summed Fisher information of the old tasks says."""

    options = ("penalty_weight", "fisher_examples")

    def importances(self) -> Sequence[torch.Tensor | None]:
        fisher = self.bank.fisher()
        if not fisher:
            raise ValueError("This bank's tasks were not learned with EWC, so it has no Fisher information. Use L2.")
        return fisher

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        self.anchors = []
        rows = sampled(range(len(dataset)), trainer.args.fisher_examples, f"{trainer.args.seed}/fisher/{name}")
        self.bank.add_fisher(self.fisher(trainer, [dataset[row] for row in rows]))
        super().end_task(trainer, name, dataset)

    def fisher(self, trainer: Learner, rows: list[Row]) -> list[torch.Tensor]:
        """The mean over examples of the squared gradient of an example's log-likelihood."""
        weights = self.bank.weights
        total = [torch.zeros_like(weight) for weight in weights]
        with without_dropout(trainer.model):
            for row in rows[trainer.args.process_index :: trainer.args.world_size]:
                for so_far, part in zip(total, loss_gradient(trainer, [row], weights), strict=True):
                    so_far.addcmul_(part, part, value=1 / len(rows))
        total = over_processes(trainer, total)
        if not all(part.sum().isfinite() for part in total):
            raise FloatingPointError("The Fisher information is not finite. If training is in fp16, use bf16 or fp32.")
        return total


class OLoRA(Strategy):
    """Keep the new LoRA's `A` orthogonal to those of the frozen ones (Wang et al. 2023)."""

    options = ("penalty_weight",)

    def attach(self, trainer: Learner) -> None:
        self.bank = checked_bank(self, trainer, OLoraBank, "OLoraConfig")

    def penalty(self, trainer: Learner) -> torch.Tensor:
        return trainer.args.penalty_weight * self.bank.overlap().to(trainer.args.device)
