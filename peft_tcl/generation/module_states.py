"""Let several threads run a model that keeps a sequence's state in its modules, as RecurrentGemma does."""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary

import torch
from torch import nn

STATES = {"RecurrentGemmaRecurrentBlock": "conv1d_state", "RecurrentGemmaRglru": "recurrent_states"}


class _OwnInEachThread(threading.local):
    """An attribute of modules, which is None until the thread that reads it has set it."""

    def __init__(self) -> None:
        self._values: WeakKeyDictionary[nn.Module, torch.Tensor | None] = WeakKeyDictionary()

    def __get__(self, module: nn.Module | None, owner: type) -> torch.Tensor | None:
        return None if module is None else self._values.get(module)

    def __set__(self, module: nn.Module, value: torch.Tensor | None) -> None:
        self._values[module] = value


def separate_states(model: nn.Module) -> None:
    """Else a reply would go on from the state of whichever request last ran the model."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__ in STATES:
            module.__class__ = type(kind.__name__, (kind,), {STATES[kind.__name__]: _OwnInEachThread()})
