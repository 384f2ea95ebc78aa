"""Let several threads run a model whose rotary positions depend on the length of the sequence."""

from __future__ import annotations

import threading

from torch import nn

_lock = threading.Lock()


def guard_rotations(model: nn.Module) -> None:
    """Under LongRoPE and dynamic RoPE, a pass first writes its frequencies to the model, and then reads them there."""
    for module in model.modules():
        kind = str(getattr(module, "rope_type", ""))  # It may be a dict, by the kind of layer.
        if "longrope" in kind or "dynamic" in kind:
            module.register_forward_pre_hook(_acquire)
            module.register_forward_hook(_release, always_call=True)


def _acquire(*_: object) -> None:
    _lock.acquire()


def _release(*_: object) -> None:
    _lock.release()
