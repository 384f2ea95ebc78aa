from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from ..._compat import TunerType
from ...bank.config import BankConfig
from ...utils.options import option

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
    "tanh": torch.tanh,
}


@dataclass
class TWAConfig(BankConfig):
    """Task-wrapped adapters: a bottleneck after each block, for each task, started by a shared hypernetwork.

    `norm="pre"` is `x + up(act(down(LN(x))))`, and `"post"` is the paper's Eq. 1, `x + LN(up(act(down(x))))`.
    `hypernetwork="affine"` starts a task from a mix of the finished ones, which the trainer reads from its data.
    `"linear"` is the paper's Eq. 3 and 4, one `W·E` for all blocks. `"none"` starts each task independently.

    With `adapter_type="lora"` a task is a LoRA, by default on all linear layers, which vLLM and llama.cpp can load.
    `target_shapes` are then those layers' input and output widths, filled in for readers that do not load the model.
    """

    bottleneck_size: int = option(24, "The adapter's inner width (the paper's b).")
    task_embedding_dim: int = option(1, "The size of the embedding that the hypernetwork reads (the paper's d).")
    norm: str = option("pre", "Where the adapter's layer norm stands: pre or post.")
    activation: str = option("gelu", "gelu, relu, silu or tanh.")
    hypernetwork: str = option("affine", "What starts a new task's adapter: affine, linear or none.")
    adapter_type: str = option("bottleneck", "bottleneck, or lora, which serving engines can load.")
    rank: int = option(8, "The inner width of a task's LoRA (LoraConfig's r).")
    target_shapes: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.TWA
        for name in ("bottleneck_size", "task_embedding_dim", "rank"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")
        choices = {"norm": ["pre", "post"], "activation": [*ACTIVATIONS], "hypernetwork": ["affine", "linear", "none"]}
        choices["adapter_type"] = ["bottleneck", "lora"]
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}; got {getattr(self, name)!r}.")
        if self.adapter_type == "lora":
            self.target_modules = self.target_modules or "all-linear"
            if self.hypernetwork == "linear":
                raise ValueError("The linear hypernetwork needs adapters of one size, and LoRAs differ. Use affine.")

    def structure(self) -> dict[str, object]:
        names: tuple[str, ...] = ("bottleneck_size", "task_embedding_dim", "norm", "activation", "hypernetwork")
        if self.adapter_type == "lora":
            names = ("adapter_type", "rank", "task_embedding_dim", "hypernetwork")
        return {**super().structure(), **{name: getattr(self, name) for name in names}}
