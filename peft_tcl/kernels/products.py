"""A frozen linear layer's product on an x86 CPU, from weights in 16 or 8 bits, by the FBGEMM library in PyTorch.

A pass over a few tokens waits for its weights to come from memory, so smaller weights make it faster.
"""

from __future__ import annotations

import math
import platform
import warnings
from functools import cache
from typing import Self

import torch

FLOAT16_STEP = 2.0**-24  # between the smallest numbers of float16
ROTATED = 64  # inputs, which are mixed with each other
INPUT_LIMIT = 63  # Without VNNI a processor adds pairs of products in 16 bits, which 8-bit inputs would overflow.
WEIGHT_LIMIT = 127

# Without it each call asks the packed weights for a `__torch_function__`, which takes as long as a small product.
_plain_arguments = torch._C.DisableTorchFunction


def has_fbgemm() -> bool:
    """PyTorch 2.11 names the x86 engine on ARM too, where its kernels then fail."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    has_kernels = hasattr(torch.ops.quantized, "linear_dynamic_fp16")  # which a later PyTorch may drop
    return is_x86 and has_kernels and torch.backends.quantized.engine in ("x86", "fbgemm")


def fits_float16(weight: torch.Tensor) -> bool:
    """True of weights that were saved in float16 or bfloat16, unless they are huge."""
    return all((rows.half().float() - rows).abs().max() <= FLOAT16_STEP for rows in weight.split(256))


class Float16Product:
    """It keeps the weights in float16, and computes in float32."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self._kernel = torch.ops.quantized.linear_dynamic_fp16.default

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        with _plain_arguments():
            return self._kernel(x, self._packed)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Int8Product:
    """It rounds each output's weights to 8 bits, and each token's inputs to 7, so no token's scale is another's.

    A few inputs of a language model are far larger than the others, which rounding would then wipe out. So weights and
    inputs are first turned by the same rotation, which evens them out and leaves the product as it is (QuaRot,
    Ashkboos et al., 2024).
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._rotation = _hadamard(math.gcd(weight.shape[1], ROTATED))
        self._bias = bias
        self._kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        rotated = self._rotated(weight)
        scales = _largest(rotated).flatten().double() / WEIGHT_LIMIT
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.quantize_per_tensor")  # FBGEMM takes only this deprecated type.
            rounded = torch.quantize_per_channel(rotated, scales, torch.zeros(len(scales)).long(), 0, torch.qint8)
        self._packed = torch.ops.quantized.linear_prepack(rounded, None)

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        return torch.mm(x.reshape(-1, len(self._rotation)), self._rotation).view(x.shape)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad:
            raise RuntimeError("No gradient passes through a base in int8. To train, load it without `quantize`.")
        rotated = self._rotated(x)
        largest = _largest(rotated)
        with _plain_arguments():
            product = self._kernel(rotated.div_(largest), 1 / INPUT_LIMIT, INPUT_LIMIT + 1, self._packed)
        product.mul_(largest)
        return product if self._bias is None else product.add_(self._bias)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _largest(rows: torch.Tensor) -> torch.Tensor:
    return rows.abs().amax(-1, keepdim=True).clamp_min_(1e-30)


@cache
@torch.inference_mode(False)
def _hadamard(size: int) -> torch.Tensor:
    """An orthogonal matrix whose entries all have one magnitude. `size` is a power of two."""
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / math.sqrt(size)
