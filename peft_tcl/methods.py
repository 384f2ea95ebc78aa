"""The methods that `--method` names: a tuner's settings and a training recipe."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from .bank.config import BankConfig
from .baselines import FullWeightsConfig, LoraBankConfig, OLoraConfig, SAPTConfig
from .tuners.masked import MaskedAdapterConfig
from .tuners.twa import TWAConfig

if TYPE_CHECKING:
    from .training import ContinualTrainer, ContinualTrainingArguments, Strategy

logger = logging.getLogger(__name__)

ENTRY_POINTS = "peft_tcl.methods"


@dataclass(frozen=True)
class Method:
    """A continual-learning method, as `train` and `benchmark` run it.

    Args:
        description: One line for `--help`.
        config: The settings that differ from the `tuner`'s defaults.
        training: The training arguments that differ from their defaults.
        keeps_best_epoch: Keep the epoch with the least validation loss, where every task has validation examples.
        changes_old_tasks: If so, a benchmark evaluates them afresh after each task.
        keeps_examples: Whether it uses the trainer's `memory`, which lies with the run's checkpoints.
        tuner: The config class of its bank.
        strategy: A `Strategy` subclass, or the name of one in `baselines.strategies`. By default, the tuner's own.

    Example:
        >>> Method("small adapters that each start blank", config={"hypernetwork": "none", "bottleneck_size": 8}).routes
        True
    """

    description: str
    config: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    keeps_best_epoch: bool = False
    changes_old_tasks: bool = False
    keeps_examples: bool = False
    tuner: type[BankConfig] = TWAConfig
    strategy: type[Strategy] | str | None = None

    @property
    def routes(self) -> bool:
        return not getattr(self.tuner, "single_model", False)

    def has_setting(self, name: str) -> bool:
        return name in self.tuner.__dataclass_fields__ and (
            self.routes or name not in ("sketch_size", "router_encoder")
        )

    def reads(self, name: str, settings: Mapping[str, object] | None = None) -> bool:
        """Whether a training argument or a tuner's setting has any effect, given the tuner's other `settings`."""
        methods = METHODS.values()
        config = {**self.config, **(settings or {})}
        if any(name in method.strategy_class.options for method in methods):
            return name in self.strategy_class.options and (name != "sparsity_weight" or config.get("masks", True))
        if name in ("hypernetwork_learning_rate", "task_embedding_dim"):
            return self.tuner is TWAConfig and config.get("hypernetwork") == "linear"
        if self.tuner is TWAConfig and name in ("rank", "bottleneck_size", "norm", "activation"):
            return (name == "rank") == (config.get("adapter_type") == "lora")
        if name == "orthogonal_updates":
            return self.tuner is TWAConfig
        if name in ("target_modules", "layers_to_transform"):
            return self.tuner is not FullWeightsConfig
        if name == "capacity_limit" and not config.get("masks", True):
            return False
        return self.has_setting(name) or not any(method.has_setting(name) for method in methods)

    @cached_property
    def strategy_class(self) -> type[Strategy]:
        from .baselines import strategies
        from .training.strategy import default_strategy

        if isinstance(self.strategy, str):
            return getattr(strategies, self.strategy)
        return self.strategy or default_strategy(self.tuner)

    def make_config(self, **overrides: object) -> BankConfig:
        foreign = [key for key in overrides if not self.has_setting(key)]
        if foreign:
            raise ValueError(f"This method's tuner has no {foreign[0]}. Leave --{foreign[0].replace('_', '-')} out.")
        return self.tuner(**{"task_type": "CAUSAL_LM", **self.config, **overrides})

    def make_trainer(
        self, model: PeftModel, args: ContinualTrainingArguments, tokenizer: PreTrainedTokenizerBase
    ) -> ContinualTrainer:
        from .training import ContinualTrainer

        return ContinualTrainer(model=model, args=args, processing_class=tokenizer, strategy=self.strategy_class())

    def make_arguments(self, output_dir: str, has_validation: bool, **overrides: object) -> ContinualTrainingArguments:
        from .baselines.strategies import BaselineArguments

        best = _BEST_EPOCH if self.keeps_best_epoch and has_validation else {}
        return BaselineArguments(output_dir=output_dir, **{**self.training, **best, **overrides})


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
    "orthogonal_updates": False,
}

# What the baselines keep, whatever becomes of our own defaults.
_PLAIN_RECIPE = {"optim": "adamw_torch_fused", "orthogonal_updates": False, "prompt_loss_weight": 1.0}


def _one_model(
    description: str, strategy: str | None, tuner: type[BankConfig], rate: float, **training: object
) -> Method:
    """A published baseline in which every task changes the one model that answers all of them."""
    return Method(
        description,
        training={**_PLAIN_RECIPE, "learning_rate": rate, **training},
        keeps_best_epoch=True,
        changes_old_tasks=True,
        keeps_examples=strategy in ("Replay", "AGEM"),
        tuner=tuner,
        strategy=strategy,
    )


# `tcl-paper` and `adaptercl` keep no sketches, so they route by the model's loss alone.
METHODS = {
    "tcl": Method("adapters that start from earlier tasks, and routing by meaning and words"),
    "tcl-lora": Method("tcl with a LoRA on all linear layers, which engines can serve", {"adapter_type": "lora"}),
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
        {**_PLAIN_RECIPE, "learning_rate": 6.25e-3},
        keeps_best_epoch=True,
    ),
    "warmstart": Method(
        "each task's adapter starts as a copy of the last one's", {"hypernetwork": "none"}, strategy="WarmStart"
    ),
    "lora": Method(
        "one stock LoRA for each task, routed by loss",
        training={**_PLAIN_RECIPE, "learning_rate": 3e-3},
        tuner=LoraBankConfig,
    ),
    "finetune": _one_model("all weights, on each task in turn", None, FullWeightsConfig, 6.25e-5),
    "l2": _one_model("finetune with a pull to the last task's weights", "L2", FullWeightsConfig, 6.25e-5),
    "ewc": _one_model("l2 weighted by the Fisher information", "EWC", FullWeightsConfig, 6.25e-5),
    "agem": _one_model("finetune with steps that do not oppose kept examples", "AGEM", FullWeightsConfig, 6.25e-5),
    "lamol": _one_model("finetune with generated examples of old tasks", "LAMOL", FullWeightsConfig, 6.25e-5),
    "replay": _one_model("finetune with kept examples of old tasks", "Replay", FullWeightsConfig, 6.25e-5),
    "olora": _one_model("a sum of orthogonal LoRAs (Wang et al. 2023)", "OLoRA", OLoraConfig, 1e-3, penalty_weight=0.5),
    "sapt": _one_model("LoRAs mixed by attention (Zhao et al. 2024)", "SAPT", SAPTConfig, 1e-3, penalty_weight=1.0),
    # Its one run has no single task's validation examples to choose an epoch by, and nothing changes after it.
    "multi": Method(
        "all weights, on all tasks at once",
        training={**_PLAIN_RECIPE, "learning_rate": 6.25e-5},
        tuner=FullWeightsConfig,
        strategy="Multi",
    ),
}


def register_method(name: str, method: Method) -> None:
    """Add a method to `METHODS`, so that `train` and `benchmark` take it as `--method NAME` in this process.

    Args:
        name: Letters, digits, `-` and `_`. It names folders, and a bank records it.
        method: What to run.

    Example:
        >>> register_method("small", Method("tcl with small adapters", config={"bottleneck_size": 8}))
        >>> METHODS["small"].make_config().bottleneck_size
        8
    """
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name):
        raise ValueError(f"A method's name has only letters, digits, '-' and '_'; got {name!r}.")
    if not isinstance(method, Method):
        raise TypeError(f"The method {name!r} is a {type(method).__name__}. Pass a peft_tcl.methods.Method.")
    if METHODS.setdefault(name, method) != method:
        raise ValueError(f"There is a method {name!r} already. Choose another name.")


def register_installed_methods() -> None:
    """Those that other packages name as entry points. A broken one does not stop the others from being used."""
    for entry_point in entry_points(group=ENTRY_POINTS):
        try:
            register_method(entry_point.name, entry_point.load())
        except Exception as error:
            logger.warning(f"The method {entry_point.name!r} of {entry_point.module} cannot be loaded: {error}")
