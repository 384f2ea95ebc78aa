"""The modules that hold a bank's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import nn

from .manifest import Manifest, damaged


class State(nn.Module):
    """Tensors of a bank. They follow the model from device to device, but never change dtype.

    `model.to(torch.bfloat16)`, which `bf16_full_eval` calls, would otherwise round finished tasks for good.
    The buffers named in `per_task` have one row for each finished task.
    """

    per_task: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keep_dtype, recurse)

    def tensors(self) -> dict[str, Any]:
        return {**dict(self.named_parameters(recurse=False)), **dict(self.named_buffers(recurse=False))}

    def put_row(self, name: str, index: int, value: torch.Tensor) -> None:
        """Replace or append one task's row. The buffer is built anew, so a snapshot of the old one stays true."""
        rows = self.get_buffer(name)
        setattr(self, name, torch.cat([rows[:index], value.detach().to(rows)[None], rows[index + 1 :]]))

    def drop_row(self, index: int) -> None:
        for name in self.per_task:
            rows = self.get_buffer(name)
            setattr(self, name, torch.cat([rows[:index], rows[index + 1 :]]))

    def row_counts(self, manifest: Manifest) -> dict[str, int]:
        """The buffers that grow by rows, and how many each has in a bank with this manifest."""
        return dict.fromkeys(self.per_task, len(manifest.tasks))

    def resize(self, manifest: Manifest) -> None:
        """Make room for a load of the weights that `manifest` describes."""
        for name, count in self.row_counts(manifest).items():
            rows = self.get_buffer(name)
            if len(rows) != count:
                setattr(self, name, rows.new_zeros(count, *rows.shape[1:]))


class SharedState(State):
    """What a bank holds once, and not for each block: here, the routing sketches. Tuners add to it."""

    per_task: tuple[str, ...] = ("sketch",)
    sketch: torch.Tensor

    def __init__(self, sketch_size: int) -> None:
        super().__init__()
        self.register_buffer("sketch", torch.zeros(0, sketch_size, dtype=torch.int32))


def check_tensors(
    modules: Iterable[tuple[str, nn.Module]], given: Mapping[str, torch.Tensor], manifest: Manifest
) -> None:
    """Raise unless `given` has every tensor of the `State`s among `modules`, in the right dtype and shape."""
    for path, state in modules:
        if not isinstance(state, State):
            continue
        counts = state.row_counts(manifest)
        for name, ours in state.tensors().items():
            key = f"{path}.{name}"
            if key not in given:
                raise damaged(f"the tensor {key} is missing")
            found = given[key].dtype, tuple(given[key].shape)
            expected = ours.dtype, (counts[name], *ours.shape[1:]) if name in counts else tuple(ours.shape)
            if found != expected:
                raise damaged(f"the tensor {key} is {found}, and should be {expected}")
