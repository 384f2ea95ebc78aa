from __future__ import annotations

from dataclasses import dataclass

from ..._compat import TunerType
from ...bank.config import BankConfig
from ...utils.options import option


@dataclass
class MaskedAdapterConfig(BankConfig):
    """The PEFT config of MetaLTDS: tasks share a wide adapter after each block, and each claims some of its units.

    A block's output becomes `x + m2 * fc2(m1 * relu(fc1(LN(x))))`, where `m1` and `m2` are the task's masks. A mask's
    gate is `sigmoid(s·e)`, with `s` rising from 1/400 to 400 in each epoch. A task cannot be updated or corrected.

    Args:
        bottleneck_size: The adapter's inner width.
        capacity_limit: A task gets a new adapter once more of the last one than this is claimed.
        masks: Without masks, every task reads and trains all of one adapter.
        target_modules, layers_to_transform, sketch_size, router_encoder: As in `TWAConfig`.

    Example:
        >>> from peft import get_peft_model
        >>> model = get_peft_model(base, MaskedAdapterConfig(task_type="CAUSAL_LM", bottleneck_size=64))
    """

    bottleneck_size: int = option(300, "The adapter's inner width.")
    capacity_limit: float = option(0.9, "A task gets a new adapter once more of the last one than this is claimed.")
    masks: bool = option(True, "Without masks, every task reads and trains all of one adapter.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.MASKED_ADAPTER
        self.check_positive("bottleneck_size")
        if not isinstance(self.capacity_limit, int | float) or not 0 <= self.capacity_limit < 1:
            raise ValueError(f"capacity_limit is a share, at least 0 and below 1; got {self.capacity_limit!r}.")
        if not isinstance(self.masks, bool):
            raise ValueError(f"masks must be true or false; got {self.masks!r}.")

    def structure(self) -> dict[str, object]:
        return {**super().structure(), "bottleneck_size": self.bottleneck_size, "masks": self.masks}
