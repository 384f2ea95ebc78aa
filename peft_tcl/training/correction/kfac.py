"""The change of an adapter that raises some scores, and disturbs others least.

The disturbance of a matrix is measured as in K-FAC, by the covariances of what it multiplies and of the gradients that
come back to it, so a step goes where the task's other tokens have little weight. Each token counts by its gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...bank.tasks import require_bank
from ...tuners.twa.layer import TWALayer
from ...tuners.twa.weights import HyperBank
from ...utils.options import overridden

DAMPING = 0.03  # of a covariance's mean eigenvalue. Chosen on CLINC150's validation data.
MAX_ENTRIES = 2**28  # of all covariances together. In a large model, only some of the matrices change.
SWEEPS = 100

Key = tuple[int, int]  # a layer, and 0 for its down projection or 1 for its up projection
Sides = tuple[torch.Tensor, torch.Tensor]  # `(rows, tokens, size)`, whose products sum to a matrix's gradient


@dataclass(frozen=True)
class _Product:
    key: Key
    inputs: torch.Tensor
    outputs: torch.Tensor
    is_transposed: bool


@dataclass(frozen=True)
class Gradients:
    """One matrix's gradient for each row. That of a single token has rank one, and is kept as its two factors."""

    left: torch.Tensor
    right: torch.Tensor | None = None

    @classmethod
    def of(cls, uses: Sequence[Sides]) -> Gradients:
        if len(uses) == 1 and uses[0][0].shape[1] == 1:
            return cls(*uses[0])
        return cls(torch.stack([left.mT @ right for left, right in uses]).sum(0))

    def whole(self) -> torch.Tensor:
        return self.left if self.right is None else self.left.mT @ self.right

    def between(self, before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        """`before @ self.whole() @ after`."""
        if self.right is None:
            return before @ self.left @ after
        return (self.left[:, 0] @ before.T)[:, :, None] * (self.right[:, 0] @ after)[:, None]


class KFAC:
    """The matrices of the open task, and what a change of them would do to the scores that they `protect`."""

    def __init__(self, model: nn.Module, frozen_blocks: Sequence[nn.Module] = ()) -> None:
        bank = require_bank(model)
        assert isinstance(bank, HyperBank)
        frozen = {module for block in frozen_blocks for module in block.modules()}
        self._layers = [each for each in model.modules() if isinstance(each, TWALayer) and each not in frozen]
        self._matrices = _matrices(bank, {layer.index for layer in self._layers})
        self._products: list[_Product] = []
        self._covariances: dict[Key, list[torch.Tensor]] = {}
        self._inverses: dict[Key, tuple[torch.Tensor, torch.Tensor]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the passes whose scores go to `protect` or `gradients`, one pass at a time."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(overridden(layer, watcher=self._note))
            yield

    def _note(self, key: Key, inputs: torch.Tensor, outputs: torch.Tensor, is_transposed: bool) -> None:
        if key in self._matrices and outputs.requires_grad:
            self._products.append(_Product(key, inputs.detach(), outputs, is_transposed))

    def _sides(self, scores: torch.Tensor) -> Iterator[tuple[Key, Sides]]:
        products = self._products
        self._products = []
        gradients = torch.autograd.grad(scores.sum(), [each.outputs for each in products], allow_unused=True)
        for product, gradient in zip(products, gradients, strict=True):
            if gradient is None:  # as for keys and values that are held constant
                continue
            back, forth = (each.float().reshape(len(scores), -1, each.shape[-1]) for each in (gradient, product.inputs))
            yield product.key, (forth, back) if product.is_transposed else (back, forth)

    def protect(self, scores: torch.Tensor) -> None:
        """Count a score for each row of the last pass among those that should stay as they are."""
        self._inverses = {}
        for key, sides in self._sides(scores):
            left, right = (each.flatten(0, 1) for each in sides)
            weighted = left * right.norm(dim=1, keepdim=True), right * left.norm(dim=1, keepdim=True)
            sums = self._covariances.get(key) or [torch.tensor(0.0)] * 2
            self._covariances[key] = [total + each.T @ each for total, each in zip(sums, weighted, strict=True)]

    def gradients(self, scores: torch.Tensor) -> dict[Key, Gradients]:
        """By matrix, the gradient of each row's score in the last pass."""
        found: dict[Key, list[Sides]] = {}
        for key, sides in self._sides(scores):
            found.setdefault(key, []).append(sides)
        return {key: Gradients.of(uses) for key, uses in found.items()}

    @torch.no_grad()
    def step(self, passes: list[dict[Key, Gradients]], rises: torch.Tensor, slack: torch.Tensor) -> None:
        """To first order, raise the score of each row of the `passes` by at least its entry in `rises`.

        A row that is at odds with others falls short, the more so the greater its `slack`.
        """
        directions = {}
        kernel = torch.zeros(len(rises), len(rises), dtype=torch.float64)
        for key in passes[0]:
            gradients = torch.cat([each[key].whole() for each in passes])
            directions[key] = torch.cat([each[key].between(*self._inverse(key)) for each in passes])
            kernel += (gradients.flatten(1) @ directions[key].flatten(1).T).cpu()
        if not (kernel.isfinite().all() and rises.isfinite().all()):
            raise FloatingPointError("The correction diverged and was not stored. Try fewer at a time, or fp32.")
        shares = least_shares(kernel + torch.diag(slack * kernel.diagonal()), rises)
        for key, each in directions.items():
            self._matrices[key] += torch.tensordot(shares.to(each), each, 1)

    def _inverse(self, key: Key) -> tuple[torch.Tensor, torch.Tensor]:
        if key not in self._inverses:
            left, right = self._covariances[key]
            # Both have the trace of their product. It is 0 where a matrix has no effect, as beside one of zeros.
            total = left.trace()
            scale = 1 / total if total > 0 else 0.0
            self._inverses[key] = _damped_inverse(left * scale) * scale, _damped_inverse(right * scale)
        return self._inverses[key]


def _damped_inverse(covariance: torch.Tensor) -> torch.Tensor:
    """Of one whose trace is 1."""
    covariance.diagonal().add_(DAMPING / len(covariance))
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(covariance).L)


def _matrices(bank: HyperBank, layers: Collection[int]) -> dict[Key, torch.Tensor]:
    """Views of those that change: none that is wider than the model, unless all are, and evenly spread."""
    projections = bank.projections()
    found = {
        (layer, part): block.delta.data[start : start + rows * columns].view(rows, columns)
        for layer, block in enumerate(bank.blocks)
        if layer in layers
        for part, (start, rows, columns) in enumerate(projections[block.delta])
    }
    narrow = {key: each for key, each in found.items() if max(each.shape) <= bank.base.hidden_size} or found
    entries = sum(size**2 for each in narrow.values() for size in each.shape)
    keys = list(narrow)
    count = max(min(len(narrow) * MAX_ENTRIES // entries, len(narrow)), 1)
    return {key: narrow[key] for key in (keys[number * len(keys) // count] for number in range(count))}


def least_shares(kernel: torch.Tensor, rises: torch.Tensor) -> torch.Tensor:
    """The `a >= 0` with the least `a @ kernel @ a` for which `kernel @ a >= rises`, by Hildreth's method."""
    matrix = kernel.numpy()
    wanted = rises.numpy()
    shares = np.zeros(len(rises))
    movable = np.flatnonzero(matrix.diagonal() > 0)
    for _ in range(SWEEPS):
        for row in movable:
            shares[row] = max(shares[row] + (wanted[row] - matrix[row] @ shares) / matrix[row, row], 0.0)
    return torch.from_numpy(shares)
