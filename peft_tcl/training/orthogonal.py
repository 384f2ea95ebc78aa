"""AdamW, but with orthogonalised steps for the projections inside an adapter's flat vector.

The idea is Muon's (Jordan et al. 2024): a few directions dominate a matrix's gradient, and a step that is equally long
in all of them learns much more from a few hundred examples. `torch.optim.Muon` takes whole 2-D parameters only.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

Matrix = tuple[int, int, int]  # where it starts in the vector, its rows and its columns

MOMENTUM = 0.8
FLOOR = 1e-6  # of the largest squared singular value: directions weaker than this are rounding noise, and fade out


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """`U @ V.T` of the matrix's SVD. An adapter's matrices are narrow, so the small Gram matrix gives it cheaply."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    wide = matrix.double()
    values, vectors = torch.linalg.eigh((wide @ wide.T).nan_to_num(0.0, 0.0, 0.0))
    scales = (values.clamp(min=0) + FLOOR * values[-1] + torch.finfo(wide.dtype).tiny).rsqrt()
    return (vectors * scales @ vectors.T @ wide).to(matrix.dtype)


class OrthogonalAdamW(torch.optim.AdamW):
    """`matrices` says, for some of the parameters, which parts take orthogonalised steps in place of Adam's."""

    def __init__(self, groups: Iterable[dict[str, Any]], matrices: Mapping[torch.Tensor, Sequence[Matrix]]) -> None:
        super().__init__([{**group, "fused": False} for group in groups])  # fused would unscale fp16's too late
        self.matrices = matrices

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        due = [
            (weight, weight.grad, group["lr"])
            for group in self.param_groups
            for weight in group["params"]
            if weight in self.matrices and weight.grad is not None
        ]
        for weight, gradient, _ in due:
            weight.grad = gradient.clone()
            for start, rows, columns in self.matrices[weight]:
                weight.grad[start : start + rows * columns] = 0
        super().step()
        for weight, gradient, rate in due:
            weight.grad = gradient
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(gradient, 1 - MOMENTUM)
            ahead = gradient.lerp(momentum, MOMENTUM)  # Nesterov's
            for start, rows, columns in self.matrices[weight]:
                part = slice(start, start + rows * columns)
                direction = orthogonalised(ahead[part].view(rows, columns)).flatten()
                weight[part].sub_(direction, alpha=rate * max(rows, columns) ** 0.5)  # its root mean square is the rate
