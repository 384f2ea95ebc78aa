"""What PEFT and Transformers offer on any adapter, and would get wrong or ignore on a bank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from peft import PeftConfig
from torch import nn
from transformers import PreTrainedModel

from ..bank.config import BankConfig
from ..bank.manifest import damaged
from ..bank.quantizing import restore_head
from ..bank.rows import check_memory
from ..bank.tasks import Bank

BASE = "__base__"


def tasks_named(bank: Bank, adapter_name: str, adapter_names: Sequence[str]) -> list[str | None]:
    """PEFT's `adapter_names` as `use_task` takes them. The adapter's own name stands for the task that runs anyway."""
    if isinstance(adapter_names, str) or not isinstance(adapter_names, Sequence):
        raise TypeError(f"adapter_names is {adapter_names!r}. Pass a list, with a task or {BASE!r} for each row.")
    tasks = bank.task_names
    meanings = {BASE: None, adapter_name: bank.manifest.open_task or (tasks[-1] if tasks else adapter_name)}
    return [name if name in tasks else meanings.get(name, name) for name in adapter_names]


def refuse_adapter_names(model: nn.Module, args: tuple[object, ...], kwargs: Mapping[str, object]) -> None:
    """A hook of the base model. A `PeftModel` takes the argument for itself, and the base model would drop it."""
    if kwargs.get("adapter_names") is not None:
        raise ValueError("Only a PeftModel takes adapter_names. Call this model inside use_task, or use load_bank.")


def second_adapter(name: str) -> ValueError:
    return ValueError(
        f"The model already has the adapter {name!r}, and a bank must be a model's only adapter. "
        "Call add_task(name) to add a task to a bank, or unload() first."
    )


class SoleConfig(dict[str, PeftConfig]):
    """The `peft_config` of a model with a bank. Every other tuner enters its config here before it changes a module."""

    def __setitem__(self, name: str, config: PeftConfig) -> None:
        banks = [key for key, each in self.items() if isinstance(each, BankConfig)]
        if banks and not (name in banks and isinstance(config, BankConfig)):
            raise second_adapter(banks[0])
        super().__setitem__(name, config)

    def update(self, configs: Mapping[str, PeftConfig]) -> None:  # type: ignore[override]
        for name, config in configs.items():
            self[name] = config


def fit_embeddings(model: PreTrainedModel, weights: Mapping[str, torch.Tensor]) -> bool:
    """Whether PEFT has saved the embeddings too, as it does once they are resized. The model then gets their size."""
    table = model.get_input_embeddings().weight
    names = (name for name, weight in model.named_parameters(remove_duplicate=False) if weight is table)
    saved = next((weights[name] for name in names if name in weights), None)
    if saved is not None and saved.shape[1:] == table.shape[1:]:
        resize_embeddings(model, len(saved))
    return saved is not None


def resize_embeddings(model: PreTrainedModel, rows: int) -> None:
    """Make room for embeddings that are about to be loaded."""
    table = model.get_input_embeddings().weight
    if type(rows) is not int or rows < 1:
        raise damaged(f"its embeddings cannot have {rows!r} rows")
    restore_head(model)
    if rows != len(table):
        check_memory(8 * rows * table.shape[1], f"Embeddings of {rows:,} tokens", "Is the bank's config damaged?")
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(rows, mean_resizing=False)
