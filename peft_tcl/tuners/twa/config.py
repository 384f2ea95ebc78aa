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
    """The PEFT config of a bank of task-wrapped adapters: one adapter for each task, started by a hypernetwork.

    `norm="pre"` is `x + up(act(down(LN(x))))`, and `"post"` is the paper's Eq. 1, `x + LN(up(act(down(x))))`.
    `hypernetwork="affine"` starts a task from a mix of the finished ones, which the trainer reads from its data.
    `"linear"` is the paper's Eq. 3 and 4, one `W·E` for all blocks, which starts afresh when a task is deleted.
    `"none"` starts each task independently. It also takes `PeftConfig`'s arguments.

    Args:
        bottleneck_size: The adapter's inner width (the paper's b).
        task_embedding_dim: The size of the embedding that the linear hypernetwork reads (the paper's d).
        norm: Where the adapter's layer norm stands: pre or post.
        activation: gelu, relu, silu or tanh.
        hypernetwork: What starts a new task's adapter: affine, linear or none.
        adapter_type: bottleneck, or lora, which serving engines can load.
        rank: The inner width of a task's LoRA (LoraConfig's r).
        target_modules: The names, or a regular expression, of the modules to adapt. By default a bottleneck follows
            every block, and a LoRA is on all linear layers. A bottleneck's modules must be as wide as the model.
        layers_to_transform: The indexes of the blocks to adapt. By default, all.
        sketch_size: The counters in each task's n-gram sketch, by which the router compares words. 0 keeps none.
        router_encoder: The sentence encoder by which the router compares meaning: a folder, a Hub id or None. If the
            default cannot be fetched, training warns and goes on without it. An encoder may have only a transformer
            and one pooling (`cls`, `mean`, `max` or `lasttoken`), and no Dense layer or default prompt.
        target_shapes: Filled in by the bank with each LoRA layer's widths, for readers that do not load the model.

    Example:
        >>> from peft import get_peft_model
        >>> get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora")).open_task
        'default'
    """

    bottleneck_size: int = option(24, "The adapter's inner width (the paper's b).")
    task_embedding_dim: int = option(1, "The size of the embedding that the linear hypernetwork reads (the paper's d).")
    norm: str = option("pre", "Where the adapter's layer norm stands: pre or post.")
    activation: str = option("gelu", "gelu, relu, silu or tanh.")
    hypernetwork: str = option("affine", "What starts a new task's adapter: affine, linear or none.")
    adapter_type: str = option("bottleneck", "bottleneck, or lora, which serving engines can load.")
    rank: int = option(8, "The inner width of a task's LoRA (LoraConfig's r).")
    target_shapes: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.TWA
        self.check_positive("bottleneck_size", "task_embedding_dim", "rank")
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
