from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from ...bank.tasks import Bank, require_bank
from ...training.metaltds import MetaLTDSArguments
from ...training.strategy import Learner, Strategy
from ...utils.options import option

Kind = TypeVar("Kind", bound=Bank)


@dataclass
class BaselineArguments(MetaLTDSArguments):
    """`ContinualTrainingArguments` with the settings of MetaLTDS and of the baselines."""

    penalty_weight: float = option(0.01, "The weight of the method's penalty.")
    fisher_examples: int = option(100, "Examples of each task that give its Fisher information.")
    pseudo_examples: int = option(200, "Examples generated of each old task.")
    generator_steps: int | None = option(
        None, "Steps that train each task's generator of prompts. By default, as many as the task."
    )

    LEAST = MetaLTDSArguments.LEAST | {"penalty_weight": 0}
    LEAST |= dict.fromkeys(("fisher_examples", "pseudo_examples", "generator_steps"), 1)


def checked_bank(strategy: Strategy, trainer: Learner, kind: type[Kind], config: str) -> Kind:
    """The trainer's bank, once it is clear that it and the trainer's arguments suit the strategy."""
    name = type(strategy).__name__
    bank = require_bank(trainer.model)
    if not isinstance(bank, kind):
        raise ValueError(f"{name} cannot train this bank. Wrap the model with get_peft_model(model, {config}()).")
    if not isinstance(trainer.args, BaselineArguments):
        raise ValueError(f"{name} takes its settings from the trainer's arguments. Pass BaselineArguments as args.")
    return bank
