from __future__ import annotations

from dataclasses import dataclass

from ...utils.options import option
from ..arguments import ContinualTrainingArguments


@dataclass
class MetaLTDSArguments(ContinualTrainingArguments):
    """`ContinualTrainingArguments` with the settings of MetaLTDS, for a model with `MaskedAdapterConfig`.

    Args:
        sparsity_weight: The weight of the penalty on newly claimed units.
        meta_steps: Meta steps after each task. By default a tenth of its steps; 0 for none.
        meta_learning_rate: The rate of the outer step (the paper's eta).
        meta_inner_learning_rate: The rate of the inner steps (the paper's alpha).
        meta_directions: Inner steps, each from the same weights, for one outer step (the paper's H).
        meta_second_order: Take the gradient through the inner steps too.
        memory_sampling: How the kept examples are chosen: uncertainty or random.
        uncertainty_passes: Passes with dropout that measure an example's uncertainty (the paper's A).

    Example:
        >>> MetaLTDSArguments("run", meta_steps=0).sparsity_weight
        0.75
    """

    sparsity_weight: float = option(0.75, "The weight of the penalty on newly claimed units.")
    meta_steps: int | None = option(None, "Meta steps after each task. By default a tenth of its steps; 0 for none.")
    meta_learning_rate: float = option(3e-4, "The rate of the outer step (the paper's eta).")
    meta_inner_learning_rate: float = option(3e-4, "The rate of the inner steps (the paper's alpha).")
    meta_directions: int = option(2, "Inner steps, each from the same weights, for one outer step (the paper's H).")
    meta_second_order: bool = option(False, "Take the gradient through the inner steps too.")
    memory_sampling: str = option("uncertainty", "How the kept examples are chosen: uncertainty or random.")
    uncertainty_passes: int = option(3, "Passes with dropout that measure an example's uncertainty (the paper's A).")

    LEAST = ContinualTrainingArguments.LEAST | {"meta_directions": 1, "uncertainty_passes": 1}
    LEAST |= dict.fromkeys(("sparsity_weight", "meta_steps", "meta_learning_rate", "meta_inner_learning_rate"), 0)

    def __post_init__(self) -> None:
        if self.memory_sampling not in ("uncertainty", "random"):
            raise ValueError(f"memory_sampling must be 'uncertainty' or 'random'; got {self.memory_sampling!r}.")
        super().__post_init__()
