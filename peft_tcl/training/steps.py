"""The half of `ContinualTrainer` that works within a task: the loss, the optimiser and the evaluation."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Sampler, SequentialSampler
from transformers import Trainer

from .._compat import release_model
from ..losses import IGNORE, losses_from_logits, token_losses
from ..tuners.bank import find_bank
from ..tuners.twa.weights import TWABank
from .orthogonal import Matrix, OrthogonalAdamW
from .strategy import Strategy

HYPERNETWORK_PARAMETERS = ("hyper_weight", "embedding")


class StepTrainer(Trainer):
    """`Trainer` on examples that say where their completion starts."""

    strategy: Strategy
    optimizer: Any
    train_dataset: Any
    eval_dataset: Any

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and (matrices := self._orthogonal_matrices()):
            optimizer = self.optimizer = OrthogonalAdamW(optimizer.param_groups, matrices)
        rate = self.args.hypernetwork_learning_rate
        if is_new and rate is not None:
            named = self.model.named_parameters()
            shared = {id(weight) for name, weight in named if name.rpartition(".")[2] in HYPERNETWORK_PARAMETERS}
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if id(weight) in shared]:
                    group["params"] = [weight for weight in group["params"] if id(weight) not in shared]
                    optimizer.add_param_group({**group, "params": moved, "lr": rate})
        return optimizer

    def _orthogonal_matrices(self) -> dict[torch.Tensor, list[Matrix]]:
        """There are none if the user has chosen an optimiser."""
        bank = find_bank(self.model)
        is_default = self.optimizer_cls_and_kwargs is None and self.args.optim in ("adamw_torch", "adamw_torch_fused")
        return bank.projections() if self.args.orthogonal_updates and is_default and isinstance(bank, TWABank) else {}

    def _token_losses(
        self, model: nn.Module, batch: dict[str, Any], with_outputs: bool
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Any]:
        """Each position's loss, the masks of those that predict the prompt and the completion, and the outputs."""
        inputs = {key: value for key, value in batch.items() if key not in ("labels", "prompt_length", "length")}
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
        scored = targets != IGNORE
        completion = scored & (batch["attention_mask"].cumsum(1) >= batch["prompt_length"][:, None])
        with self.accelerator.autocast():
            if with_outputs:
                outputs = model(**inputs, use_cache=False)
                return losses_from_logits(outputs.logits, targets), scored & ~completion, completion, outputs
            if model.training and self.args.prompt_loss_weight == 0:
                targets = targets.masked_fill(~completion, IGNORE)
            return token_losses(model, inputs, targets, self.args.fused_loss), scored & ~completion, completion, None

    def loss_sums(self, model: nn.Module, batch: dict[str, Any], with_outputs: bool) -> tuple[torch.Tensor, Any]:
        """`(rows, 4)`: the prompt's summed loss and its tokens, then the completion's. And the outputs, if asked."""
        losses, prompt, completion, outputs = self._token_losses(model, batch, with_outputs)
        parts = [losses * prompt, prompt, losses * completion, completion]
        return torch.stack([part.sum(1).float() for part in parts], dim=1), outputs

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The paper's Eq. 7 for each token, scaled as `Trainer` scales its own, plus the strategy's penalty."""
        if self.compute_loss_func is not None or self.label_smoother is not None:
            stock = {key: value for key, value in inputs.items() if key not in ("prompt_length", "length")}
            loss, outputs = super().compute_loss(model, stock, True, num_items_in_batch)
        else:
            losses, prompt, completion, outputs = self._token_losses(model, inputs, return_outputs)
            loss = (losses * (completion + self.args.prompt_loss_weight * prompt)).sum()
            if num_items_in_batch is None:
                loss = loss / (prompt | completion).sum()
            else:
                # The count covers all accumulated batches, and all processes, whose gradients DDP then averages.
                processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
                loss = loss * processes / num_items_in_batch

        if model.training and (penalty := self.strategy.penalty(self)) is not None:
            # Without a count, `Trainer` divides the whole loss by the number of accumulated batches.
            batches = 1 if num_items_in_batch is None else getattr(self, "current_gradient_accumulation_steps", 1)
            loss = loss + penalty / batches
        return (loss, outputs) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        sums, outputs = self.loss_sums(model, inputs, not prediction_loss_only)
        if hasattr(self, "_eval_sums"):
            self._eval_sums += self.accelerator.gather_for_metrics(sums).cpu().double().sum(0)
        loss = sums[:, 0::2].sum() / sums[:, 1::2].sum()
        return (loss, None, None) if prediction_loss_only else (loss, outputs.logits, inputs["labels"])

    def _get_eval_sampler(self, eval_dataset: Any) -> Sampler:
        """`group_by_length` is for training. `Trainer` would apply it here too, and return predictions shuffled."""
        return SequentialSampler(eval_dataset)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """Report losses for each token of the whole dataset. `Trainer`'s mean of batch means varies with batching."""
        self._eval_sums = torch.zeros(4, dtype=torch.float64)
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            if not self.is_in_train:
                release_model(self)
        prompt_loss, prompt_tokens, completion_loss, completion_tokens = self._eval_sums.tolist()
        metrics = {
            "loss": (prompt_loss + completion_loss) / (prompt_tokens + completion_tokens),
            "completion_loss": completion_loss / completion_tokens,
        }
        if prompt_tokens:
            metrics["prompt_loss"] = prompt_loss / prompt_tokens
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output
