"""The Triton backend: allocate, launch and differentiate. Nothing here waits for the device."""

import sys
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .head import Context, Head, refuse_second_order
from .tiling import Tiling, choose_tiling
from .triton_kernels import INTERPRETED, backward_kernel, tile_kernel, token_kernel

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# The logits' gradient is held for one run of tokens at a time: 512 MiB in bf16.
CHUNK_VALUES = 2**28
ALIGNMENT = 64  # cuBLAS is slow along a vocabulary that this does not divide
# A run of tokens with more logits than this has a shifted gradient, and any other a rescaled one.
RESCALED_VALUES = 2**26


def find_obstacle(hidden: torch.Tensor) -> str | None:
    """Say why the kernel cannot run on these hidden states, or return None if it can."""
    if hidden.dtype not in DTYPES:
        return f"it takes bf16, fp16 or fp32, not {hidden.dtype}"
    if INTERPRETED:
        return None
    if not hidden.is_cuda:
        return f"it needs CUDA tensors, and these are on {hidden.device}"
    if torch.version.hip or _capability(hidden.device) < (8, 0):
        return "it needs an NVIDIA card of compute capability 8.0 or later"
    return None


def triton_loss(hidden: torch.Tensor, head: Head, targets: torch.Tensor, shifted: bool = False) -> torch.Tensor:
    """Return the fp32 loss `(tokens,)` of hidden states `(tokens, width)`, computed in their dtype."""
    bias = None if head.bias is None else head.bias.contiguous()
    head, targets = head._replace(bias=bias), targets.contiguous()
    with torch.cuda.device_of(hidden):
        if hidden.requires_grad and torch.is_grad_enabled():
            return _TritonLoss.apply(hidden, head, targets, shifted)
        return _losses(hidden, head, targets)


def shifted_loss(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> torch.Tensor:
    """As `triton_loss` computes it for many tokens, so that a check on a few reaches that code too."""
    return triton_loss(hidden, head, targets, shifted=True)


class _Gradient(NamedTuple):
    """What the kernels write of a gradient. `triton_kernels.py` describes each."""

    shifts: torch.Tensor | None = None
    grads: torch.Tensor | None = None
    factors: torch.Tensor | None = None


class _TritonLoss(torch.autograd.Function):
    """A token's gradient is a direction times a number, so the forward pass can find it while it has the logits."""

    @staticmethod
    def forward(ctx: Context, hidden: torch.Tensor, head: Head, targets: torch.Tensor, shifted: bool) -> torch.Tensor:
        losses, directions, factors = _losses_and_gradient(hidden, head, targets, shifted)
        ctx.save_for_backward(targets, directions, factors)
        return losses

    @staticmethod
    def backward(ctx: Context, grad_losses: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        refuse_second_order()
        targets, directions, factors = ctx.saved_tensors
        tokens, width = directions.shape
        grad_hidden = torch.empty_like(directions)
        if tokens:
            operands = (grad_losses, targets, directions, factors, grad_hidden, grad_losses.stride(0))
            backward_kernel[(tokens,)](*operands, WIDTH=width, BLOCK_WIDTH=_row_block(width), enable_fp_fusion=True)
        return grad_hidden, None, None, None


def _losses(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> torch.Tensor:
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    if len(hidden):
        tiling = _tiling(hidden, head, backward=False)
        partials = losses.new_empty(len(hidden), -(-len(head.weight) // tiling.vocab))
        _launch_tiles(hidden, head, targets, partials, _Gradient(), tiling)
        _launch_tokens(hidden, head, targets, partials, losses, _Gradient(), tiling)
    return losses


def _losses_and_gradient(
    hidden: torch.Tensor, head: Head, targets: torch.Tensor, shifted: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's loss, and its gradient as a direction and a factor. Those of ignored tokens are undefined."""
    tokens = hidden.shape[0]
    losses = hidden.new_empty(tokens, dtype=torch.float32)
    factors = torch.empty_like(losses)
    directions = hidden.new_empty(hidden.shape)
    if not tokens:
        return losses, directions, factors
    head = head._replace(weight=head.weight.to(hidden.dtype))
    tiling = _tiling(hidden, head, backward=True)
    columns = -(-head.weight.shape[0] // tiling.vocab) * tiling.vocab
    size = _chunk_tokens(tokens, columns, tiling.tokens)
    has_reach = hidden.dtype != torch.float16  # which cannot hold exp(REACH)
    is_shifted = has_reach and (shifted or size * columns > RESCALED_VALUES)
    by_token = (hidden, targets, losses, directions, factors)
    chunks = [by_token] if size == tokens else zip(*(each.split(size) for each in by_token), strict=True)
    for chunk in chunks:
        _fill_chunk(head, tiling, is_shifted, *chunk)
    return losses, directions, factors


def _fill_chunk(
    head: Head,
    tiling: Tiling,
    is_shifted: bool,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    losses: torch.Tensor,
    directions: torch.Tensor,
    factors: torch.Tensor,
) -> None:
    """Write the losses, directions and factors of one run of tokens."""
    tokens = hidden.shape[0]
    vocab_blocks = -(-head.weight.shape[0] // tiling.vocab)
    partials = losses.new_empty(tokens, vocab_blocks)
    grads = hidden.new_empty(tokens, vocab_blocks * tiling.vocab)
    gradient = _Gradient(torch.empty_like(losses) if is_shifted else None, grads, factors)
    if is_shifted:
        _launch_tokens(hidden, head, targets, None, None, _Gradient(gradient.shifts), tiling)
    _launch_tiles(hidden, head, targets, partials, gradient, tiling)
    _launch_tokens(hidden, head, targets, partials, losses, gradient, tiling)
    if is_shifted:
        _launch_tiles(hidden, head, targets, None, gradient, tiling)
    _multiply(grads, head.weight, directions)


def _multiply(grads: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """`grads @ weight`, without the columns that pad `grads`."""
    vocab_size = weight.shape[0]
    aligned = vocab_size - vocab_size % ALIGNMENT or vocab_size
    torch.mm(grads[:, :aligned], weight[:aligned], out=out)
    if aligned < vocab_size:
        out.addmm_(grads[:, aligned:vocab_size], weight[aligned:])


def _chunk_tokens(tokens: int, columns: int, block: int) -> int:
    """Whole blocks, in runs of about one length."""
    blocks = -(-tokens // block)
    chunks = -(-blocks // max(1, CHUNK_VALUES // (columns * block)))
    return min(tokens, -(-blocks // chunks) * block)


def _row_block(width: int) -> int:
    return min(1 << (width - 1).bit_length(), 1024)


@cache
def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # the interpreter
        return sys.maxsize
    properties: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack this field
    return properties.shared_memory_per_block_optin


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and _capability(device)[0] == 9


def _has_aligned_rows(matrix: torch.Tensor) -> bool:
    """As a tensor descriptor needs them: dense, apart, and each on a boundary of 16 bytes."""
    stride, step = matrix.stride()
    return step == 1 and stride >= matrix.shape[1] and stride * matrix.itemsize % 16 == matrix.data_ptr() % 16 == 0


def _tiling(hidden: torch.Tensor, head: Head, *, backward: bool) -> Tiling:
    (tokens, width), device = hidden.shape, hidden.device
    tma = _is_hopper(device) and _has_aligned_rows(hidden) and _has_aligned_rows(head.weight)
    return choose_tiling(
        tokens, width, hidden.dtype, head.weight.dtype, _shared_bytes(device), backward=backward, tma=tma
    )


def _launch_tiles(
    hidden: torch.Tensor,
    head: Head,
    targets: torch.Tensor,
    partials: torch.Tensor | None,
    gradient: _Gradient,
    tiling: Tiling,
) -> None:
    (tokens, width), vocab_size = hidden.shape, len(head.weight)
    tf32 = hidden.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tma = tiling.tma and partials is not None
    tile_kernel[(-(-tokens // tiling.tokens) * -(-vocab_size // tiling.vocab),)](
        TensorDescriptor.from_tensor(hidden, [tiling.tokens, tiling.width]) if tma else hidden,
        TensorDescriptor.from_tensor(head.weight, [tiling.vocab, tiling.width]) if tma else head.weight,
        head.bias,
        targets,
        partials,
        gradient.shifts,
        gradient.grads,
        tokens,
        vocab_size,
        *hidden.stride(),
        *head.weight.stride(),
        head.logit_scale,
        head.softcap,
        WIDTH=width,
        PRECISION="tf32" if tf32 else "ieee",
        BLOCK_TOKENS=tiling.tokens,
        BLOCK_VOCAB=tiling.vocab,
        BLOCK_WIDTH=tiling.width,
        TMA=tma,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=True,
    )


def _launch_tokens(
    hidden: torch.Tensor,
    head: Head,
    targets: torch.Tensor,
    partials: torch.Tensor | None,
    losses: torch.Tensor | None,
    gradient: _Gradient,
    tiling: Tiling,
) -> None:
    (tokens, width), vocab_blocks = hidden.shape, 1 if partials is None else partials.shape[1]
    token_kernel[(tokens,)](
        hidden,
        head.weight,
        head.bias,
        targets,
        partials,
        losses,
        *gradient,
        len(head.weight),
        vocab_blocks,
        *hidden.stride(),
        *head.weight.stride(),
        head.logit_scale,
        head.softcap,
        WIDTH=width,
        BLOCK_PARTIALS=1 << (vocab_blocks - 1).bit_length(),
        BLOCK_VOCAB=tiling.vocab,
        BLOCK_WIDTH=_row_block(width),
        enable_fp_fusion=True,
    )
