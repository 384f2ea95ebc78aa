"""The tasks that a model offers the router: those of its bank, or its named LoRA adapters."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import nn

from ..bank.tasks import Bank, find_bank
from ..tuners.layer import BankLayer
from ..tuners.selection import select


@dataclass(frozen=True)
class Tasks:
    """`run_as(names)` is a context in which the model runs each row under the task named for it, or None."""

    names: list[str]
    run_as: Callable[[Sequence[str | None]], AbstractContextManager[None]]
    bank: Bank | None

    @property
    def single_model(self) -> bool:
        """Whether all tasks run alike, as under a baseline that trains one model. There is then nothing to route."""
        return self.bank is not None and getattr(self.bank.config, "single_model", False)

    @property
    def takes_prompt_mask(self) -> bool:
        """Whether the model has to be told which of its input is the prompt."""
        return self.bank is not None and getattr(self.bank.config, "takes_prompt_mask", False)

    @classmethod
    def of(cls, model: nn.Module) -> Tasks:
        tuned = (module for module in model.modules() if isinstance(module, BaseTunerLayer))
        if any(each.is_disabled_here if isinstance(each, BankLayer) else each.disable_adapters for each in tuned):
            raise ValueError(
                "The adapters are disabled, so all tasks would score alike. Leave disable_adapter() first."
            )
        bank = find_bank(model)
        if bank is not None:
            if not bank.has_trained_task:
                raise ValueError("This model has no trained task yet. Train one with ContinualTrainer.train_task.")
            return cls(bank.task_names, partial(select, bank), bank)

        layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        if not layers:
            raise ValueError(
                f"This {type(model).__name__} has no tasks to route between. Pass a model with a bank (TWAConfig) or "
                "with named LoRA adapters."
            )
        if any(layer.merged for layer in layers):
            raise ValueError("The LoRA adapters are merged. Call unmerge_adapter() to route between them.")
        configs = next(module.peft_config for module in model.modules() if hasattr(module, "peft_config"))
        wrappers = [module for module in model.modules() if isinstance(module, AuxiliaryTrainingWrapper)]
        return cls(list(configs), partial(_lora_rows, [*layers, *wrappers]), None)  # type: ignore[arg-type]


@contextmanager
def _lora_rows(layers: Sequence[nn.Module], names: Sequence[str | None]) -> Iterator[None]:
    """Hand LoRA's layers their `adapter_names` directly.

    As an argument of the model, it reaches the calls of other threads, stays in force if the call raises, and is
    not repeated for beams set in a `GenerationConfig` or for several returned sequences.
    """
    owner = threading.get_ident()

    # Another thread can meet the hook half registered or half removed, and then calls it without `kwargs`.
    def add_names(layer: nn.Module, args: tuple, kwargs: dict[str, object] | None = None) -> tuple[tuple, dict] | None:
        if threading.get_ident() != owner:
            return None
        repeats = len(args[0]) // len(names)
        return args, {**(kwargs or {}), "adapter_names": [name or "__base__" for name in names for _ in range(repeats)]}

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(add_names, with_kwargs=True))
        yield


_lock = threading.Lock()
_paused: WeakKeyDictionary[nn.Module, tuple[int, list[nn.Module]]] = WeakKeyDictionary()


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Evaluation mode until the last thread leaves; then each module that was training is so again."""
    with _lock:
        users, training = _paused.get(model) or (0, [module for module in model.modules() if module.training])
        _paused[model] = users + 1, training
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _lock:
            users, training = _paused.pop(model)
            if users > 1:
                _paused[model] = users - 1, training
            else:
                for module in training:
                    module.training = True
