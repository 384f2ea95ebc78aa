"""The methods that `--method` names: a tuner's settings and a training recipe."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .tuners.config import BankConfig
from .tuners.masked import MaskedAdapterConfig
from .tuners.twa import TWAConfig

if TYPE_CHECKING:
    from .training import ContinualTrainer, ContinualTrainingArguments


@dataclass(frozen=True)
class Method:
    """`config` and `training` are what differs from the defaults of the `tuner` and the training arguments."""

    description: str
    config: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    keeps_best_epoch: bool = False  # where every task has validation examples
    changes_old_tasks: bool = False  # if so, a benchmark evaluates them afresh after each task
    keeps_examples: bool = False  # in a memory, which lies with the run's checkpoints
    tuner: type[BankConfig] = TWAConfig

    def has_setting(self, name: str) -> bool:
        return name in self.tuner.__dataclass_fields__

    def make_config(self, **overrides: Any) -> BankConfig:
        if foreign := [key for key in overrides if not self.has_setting(key)]:
            raise ValueError(f"This method's tuner has no {foreign[0]}. Leave --{foreign[0].replace('_', '-')} out.")
        return self.tuner(**{"task_type": "CAUSAL_LM", **self.config, **overrides})

    def make_trainer(self, model: Any, args: ContinualTrainingArguments, tokenizer: Any) -> ContinualTrainer:
        from .training import ContinualTrainer

        return ContinualTrainer(model=model, args=args, processing_class=tokenizer)

    def make_arguments(self, output_dir: str, has_validation: bool, **overrides: Any) -> ContinualTrainingArguments:
        from .training import ContinualTrainingArguments

        best = _BEST_EPOCH if self.keeps_best_epoch and has_validation else {}
        return ContinualTrainingArguments(output_dir=output_dir, **{**self.training, **best, **overrides})


_BEST_EPOCH = {
    "eval_strategy": "epoch",
    "save_strategy": "best",
    "save_total_limit": 1,
    "save_only_model": True,
    "load_best_model_at_end": True,
}
_PUBLISHED_RECIPE = {
    "learning_rate": 6.25e-3,
    "per_device_train_batch_size": 10,
    "gradient_accumulation_steps": 8,
    "num_train_epochs": 10,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "prompt_loss_weight": 1.0,
    "train_sampling_strategy": "random",
}

# `tcl-paper` and `adaptercl` keep no sketches, so they route by the model's loss alone.
METHODS = {
    "tcl": Method("an affine hypernetwork, pre-norm adapters and sketches"),
    "tcl-paper": Method(
        "TCL as published",
        {"hypernetwork": "linear", "norm": "post", "sketch_size": 0},
        _PUBLISHED_RECIPE,
        keeps_best_epoch=True,
    ),
    "metaltds": Method(
        "masks on a shared adapter, with meta learning on a memory (Xu et al. 2023)",
        training={"learning_rate": 3e-3, "prompt_loss_weight": 1.0},
        keeps_best_epoch=True,
        changes_old_tasks=True,
        keeps_examples=True,
        tuner=MaskedAdapterConfig,
    ),
    "adaptercl": Method(
        "independent adapters (Madotto et al. 2021)",
        {"hypernetwork": "none", "norm": "pre", "activation": "relu", "sketch_size": 0},
        {"learning_rate": 6.25e-3, "prompt_loss_weight": 1.0},
        keeps_best_epoch=True,
    ),
}
