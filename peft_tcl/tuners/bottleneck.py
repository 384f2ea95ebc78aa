"""A bottleneck adapter's weights as one flat vector, which is how a bank stores them."""

from __future__ import annotations

import torch


def part_sizes(width: int, bottleneck: int) -> list[int]:
    """The vector's parts: down weight `(b, h)`, down bias, up weight `(h, b)`, up bias, norm scale, norm shift."""
    return [bottleneck * width, bottleneck, width * bottleneck, width, width, width]


def identity_adapter(
    width: int, bottleneck: int, norm: str = "pre", generator: torch.Generator | None = None
) -> torch.Tensor:
    """Random weights that add nothing to their input: the last operation starts at zero."""
    sizes = part_sizes(width, bottleneck)
    theta = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
    down, _, up, _, scale, _ = theta.split(sizes)
    down.normal_(std=width**-0.5, generator=generator)
    if norm == "pre":
        scale.fill_(1)
    else:
        up.normal_(std=bottleneck**-0.5, generator=generator)
    return theta
