"""AdamW, but with orthogonalised steps for the projections inside an adapter's flat vector.

The idea is Muon's (Jordan et al. 2024): a few directions dominate a matrix's gradient, and a step that is equally long
in all of them learns much more from a few hundred examples. `torch.optim.Muon` takes whole 2-D parameters only.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

Matrix = tuple[int, int, int]  # where it starts in the vector, its rows and its columns

MOMENTUM = 0.8
# Odd quintics that move every singular value towards 1 (Newton-Schulz). The steep one is Muon's, and the other
# converges. Together they reach about a thousandth of the matrix's norm; weaker directions are noise, and fade out.
QUINTICS = 5 * [(3.4445, -4.7750, 2.0315)] + 3 * [(15 / 8, -10 / 8, 3 / 8)]


class Kind(NamedTuple):
    """What parameters have in common if they are to step as one batch."""

    rate: float
    device: torch.device
    size: int
    matrices: tuple[Matrix, ...]


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """`U @ V.T` of the SVD of a matrix, or of each in a batch. It takes only products, so no device has to wait."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalised(matrix.mT).mT
    wide = matrix.reshape(-1, *matrix.shape[-2:]).nan_to_num(0.0, 0.0, 0.0)
    wide = wide / wide.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(wide.dtype).tiny)
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1)
    for linear, cubic, quintic in QUINTICS:
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear)
    return wide.view(matrix.shape)


class OrthogonalAdamW(torch.optim.AdamW):
    """`matrices` says, for some of the parameters, which parts take orthogonalised steps in place of Adam's."""

    def __init__(self, groups: Iterable[dict[str, Any]], matrices: Mapping[torch.Tensor, Sequence[Matrix]]) -> None:
        # The fused step would unscale fp16's gradients too late.
        super().__init__(
            [{**group, "fused": False, "foreach": all(each.is_cuda for each in group["params"])} for group in groups]
        )
        self.matrices = matrices

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        alike: dict[Kind, dict[torch.Tensor, torch.Tensor]] = defaultdict(dict)  # each weight's gradient
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self.matrices and weight.grad is not None:
                    kind = Kind(group["lr"], weight.device, len(weight), tuple(self.matrices[weight]))
                    alike[kind][weight] = weight.grad
        for kind, gradients in alike.items():
            for weight, rest in zip(gradients, _without(kind.matrices, [*gradients.values()]), strict=True):
                weight.grad = rest
        super().step()
        for kind, gradients in alike.items():
            for weight, gradient in gradients.items():
                weight.grad = gradient
                if "momentum" not in self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            self._step_matrices(kind, [*gradients], [*gradients.values()])

    def _step_matrices(self, kind: Kind, weights: list[torch.Tensor], gradients: list[torch.Tensor]) -> None:
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        ahead = torch.stack(gradients).lerp_(torch.stack(momenta), MOMENTUM)  # Nesterov's
        steps = torch.zeros_like(ahead)
        for start, rows, columns in kind.matrices:
            part = slice(start, start + rows * columns)
            direction = orthogonalised(ahead[:, part].view(-1, rows, columns)).flatten(1)
            steps[:, part] = direction * max(rows, columns) ** 0.5  # its root mean square is then 1
        torch._foreach_sub_(weights, steps.unbind(), alpha=kind.rate)


def _without(matrices: Sequence[Matrix], gradients: list[torch.Tensor]) -> torch.Tensor:
    """The gradients as rows, with zeros for the matrices."""
    rest = torch.stack(gradients)
    for start, rows, columns in matrices:
        rest[:, start : start + rows * columns] = 0
    return rest
