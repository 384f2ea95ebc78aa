"""The public function: check the inputs, settle the dtype and pick a backend."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable

import torch

from .chunked import chunked_loss
from .head import Head

BACKENDS = ("torch", "triton")

Backend = Callable[[torch.Tensor, Head, torch.Tensor], torch.Tensor]


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    backend: str | None = None,
) -> torch.Tensor:
    """Return each token's cross-entropy under a frozen output head, without building the logits.

    The logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`, with no tanh when `softcap`
    is None. The result is differentiable once, in `hidden` only. Under autocast the products run in the autocast
    dtype, and `hidden` and `weight` may differ in dtype.

    The PyTorch backend sweeps the vocabulary in chunks. The Triton kernel, for NVIDIA compute capability 8.0 or later,
    finds the gradient while it has the logits. At first use it is checked against the PyTorch backend, which runs in
    its place, with one warning, if it fails. Its block sizes have been tuned by timing only on an H100.

    Args:
        hidden: Hidden states, `(..., width)`.
        weight: The output matrix, `(vocabulary, width)`.
        targets: int64 token ids, `(...)`, not shifted here. A target of -100 has loss 0 and gradient 0.
        bias: The output bias, `(vocabulary,)`.
        logit_scale: Multiplies the logits before the cap.
        softcap: The bound on the logits' magnitude.
        backend: `"torch"` or `"triton"`. By default Triton serves the CUDA tensors it can, and PyTorch the rest.

    Returns:
        An fp32 tensor shaped like `targets`.

    Raises:
        ValueError: The shapes, dtypes or devices disagree, or the head requires a gradient. A target outside the
            vocabulary raises too, but gets a NaN loss where nothing waits for the device: in Triton, and in training
            on any accelerator.
        RuntimeError: Triton was asked for and cannot run.

    Example:
        >>> linear_cross_entropy(torch.zeros(2, 8), torch.ones(4, 8), torch.tensor([3, -100]))
        tensor([1.3863, 0.0000])
    """
    head = Head(weight, bias, float(logit_scale), None if softcap is None else float(softcap))
    _check_inputs(hidden, head, targets)
    device_type = hidden.device.type
    autocast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    rows = hidden.reshape(targets.numel(), weight.shape[1]).to(_product_dtype(hidden, weight, autocast))
    compute = _pick_backend(backend, rows)
    with torch.autocast(device_type, enabled=False) if autocast else contextlib.nullcontext():
        return compute(rows, head, targets.reshape(-1)).view(targets.shape)


def _pick_backend(backend: str | None, hidden: torch.Tensor) -> Backend:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Pass one of {list(BACKENDS)}, or None to choose by device.")
    if backend == "torch" or (backend is None and not hidden.is_cuda):
        return chunked_loss
    try:
        from .triton_loss import find_obstacle, shifted_loss, triton_loss
    except ImportError as error:
        obstacle: str | None = f"Triton cannot be imported ({error}); install it with `pip install triton`"
    else:
        obstacle = find_obstacle(hidden)
        checks = (_works(kernel, hidden.device) for kernel in (triton_loss, shifted_loss))
        if obstacle is None and (backend == "triton" or all(checks)):
            return triton_loss
    if backend is None:
        return chunked_loss
    raise RuntimeError(f"The Triton backend cannot run: {obstacle}. Pass backend=None to fall back to PyTorch.")


@functools.cache
def _works(kernel: Backend, device: torch.device) -> bool:
    """Whether a kernel runs on this device and agrees with the PyTorch backend. Triton needs a C compiler, for one."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            values = torch.arange(64 * 130, dtype=torch.float32, device=device).sin().view(130, 64)
            hidden = values[:3].mul(0.1).requires_grad_()
            head = Head(values, None, 1.0, None)
            losses = [each(hidden, head, torch.tensor([0, 70, 129], device=device)) for each in (kernel, chunked_loss)]
            found, expected = ((each, torch.autograd.grad(each.sum(), hidden)[0]) for each in losses)
        torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)
    except Exception as error:
        warnings.warn(
            f"The Triton kernel fails on {device}, so PyTorch computes the loss: {error!s:.300}", stacklevel=1
        )
        return False
    return True


def _product_dtype(hidden: torch.Tensor, weight: torch.Tensor, autocast: bool) -> torch.dtype:
    """The dtype that `F.linear` would compute in. Autocast leaves fp64 alone."""
    if autocast and torch.float64 not in (hidden.dtype, weight.dtype):
        return torch.get_autocast_dtype(hidden.device.type)
    if hidden.dtype != weight.dtype:
        raise ValueError(f"hidden is {hidden.dtype} but weight is {weight.dtype}. Cast hidden, or use autocast.")
    return hidden.dtype


def _check_inputs(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> None:
    weight = head.weight
    bias = head.bias
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be a non-empty (vocabulary, width) matrix, got shape {tuple(weight.shape)}.")
    if hidden.shape != (*targets.shape, weight.shape[1]):
        raise ValueError(
            f"hidden must have shape {(*targets.shape, weight.shape[1])} to match targets {tuple(targets.shape)} "
            f"and weight {tuple(weight.shape)}, got {tuple(hidden.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape ({len(weight)},), got {tuple(bias.shape)}.")
    if targets.dtype != torch.int64:
        raise ValueError(f"targets must be int64 token ids, got {targets.dtype}.")
    for name, tensor in {"hidden": hidden, "weight": weight, "bias": bias, "targets": targets}.items():
        if tensor is None:
            continue
        if tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device} but hidden is on {hidden.device}. Move them together.")
        if name != "targets" and not tensor.is_floating_point():
            raise ValueError(f"{name} must be floating point, got {tensor.dtype}.")
        if name != "hidden" and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, but linear_cross_entropy differentiates only hidden. "
                "Freeze the head, or compute the logits and call F.cross_entropy."
            )
    if not math.isfinite(head.logit_scale):
        raise ValueError(f"logit_scale must be finite, got {head.logit_scale}.")
    if head.softcap is not None and not 0 < head.softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for no cap, got {head.softcap}.")
