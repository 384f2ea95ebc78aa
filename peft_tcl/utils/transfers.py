"""Move tensors between the host and a device, with as few waits for the device as there can be."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain copy would first wait for all that the device has been given to do."""
    if device.type in ("cpu", "mps"):  # PyTorch's own `DataLoader` pins nothing for MPS either.
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors of one dtype and device, in one copy."""
    if not tensors or tensors[0].is_cpu:
        return list(tensors)
    parts = torch.cat([each.flatten() for each in tensors]).cpu().split([each.numel() for each in tensors])
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]
