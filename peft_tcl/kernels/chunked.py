"""The PyTorch backend: the vocabulary in cache-sized chunks, with the gradient accumulated in the same pass.

The target is kept out of the running sums. With `rivals` the log-sum-exp of every other logit,

    loss = softplus(rivals - target_logit)
    gradient = sigmoid(rivals - target_logit) * (softmax(other logits) @ weight - weight[target])

so a confident token's small loss and gradient are never the difference of two rounded, nearly equal numbers.
"""

import math

import torch

from ..utils.cpu import cpu_capabilities
from .head import IGNORE_INDEX, Context, Head, refuse_second_order

TOKEN_CHUNK = 1024
VOCAB_CHUNK = 2048  # 1024 x 2048 fp32 logits are 8 MiB
# With this few tokens the product is faster as `weight @ hidden.T`, in smaller chunks.
FEW_TOKENS = 32
FEW_TOKENS_VOCAB_CHUNK = 1024
# exp(-50) is 2e-22: it changes no sum, yet its product with a weight is not a denormal, which CPUs are slow on.
MIN_EXPONENT = -50.0
NATIVE_X86_FLAGS = {torch.bfloat16: ("avx512_bf16", "amx_bf16"), torch.float16: ("avx512_fp16", "amx_fp16")}


def chunked_loss(hidden: torch.Tensor, head: Head, targets: torch.Tensor) -> torch.Tensor:
    """Return the fp32 loss `(tokens,)` of hidden states `(tokens, width)`, computed in their dtype."""
    with_grad = hidden.requires_grad and torch.is_grad_enabled()
    if hidden.is_cpu or not with_grad:
        rows = (targets != IGNORE_INDEX).nonzero().squeeze(1)
        _check_range(targets[rows], len(head.weight))
        return _ChunkedLoss.apply(hidden, head, targets, rows, with_grad)
    # Picking rows would make a training step wait for the device, so all are computed and the others masked.
    known = (targets >= 0) & (targets < len(head.weight))
    rows = torch.arange(len(hidden), device=hidden.device)
    losses = _ChunkedLoss.apply(hidden.where(known[:, None], 0), head, targets.where(known, 0), rows, True)
    return losses.where(known, math.nan).where(targets != IGNORE_INDEX, 0)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, hidden: torch.Tensor, head: Head, targets: torch.Tensor, rows: torch.Tensor, with_grad: bool
    ) -> torch.Tensor:
        losses = hidden.new_zeros(len(hidden), dtype=torch.float32)
        # Each token's gradient stays in fp32 until backward has scaled it, so fp16 loss scaling still works.
        grads = hidden.new_empty((len(rows) if with_grad else 0, hidden.shape[1]), dtype=_sum_dtype(hidden))
        if len(rows):
            pieces = math.ceil(len(rows) / TOKEN_CHUNK)
            for piece, out in zip(rows.tensor_split(pieces), grads.tensor_split(pieces), strict=True):
                losses[piece] = _score(hidden[piece], head, targets[piece], out if with_grad else None).float()
        ctx.save_for_backward(rows, grads)
        ctx.hidden_dtype = hidden.dtype
        return losses

    @staticmethod
    def backward(ctx: Context, grad_losses: torch.Tensor) -> tuple[torch.Tensor, None, None, None, None]:
        refuse_second_order()
        rows, grads = ctx.saved_tensors
        scaled = (grads * grad_losses[rows, None]).to(ctx.hidden_dtype)
        return scaled.new_zeros(len(grad_losses), grads.shape[1]).index_copy_(0, rows, scaled), None, None, None, None


def _sum_dtype(hidden: torch.Tensor) -> torch.dtype:
    return torch.promote_types(hidden.dtype, torch.float32)


def _is_emulated(hidden: torch.Tensor) -> bool:
    """Whether this is a 16-bit dtype on an x86 CPU that has no instructions to multiply it."""
    if not hidden.is_cpu or hidden.dtype not in NATIVE_X86_FLAGS:
        return False
    cpu = cpu_capabilities()
    return cpu["architecture"] == "x86_64" and not any(cpu.get(flag) for flag in NATIVE_X86_FLAGS[hidden.dtype])


def _prefers_onednn(hidden: torch.Tensor) -> bool:
    """PyTorch multiplies fp32 with MKL, which leaves AVX-512 unused on AMD's processors. Elsewhere MKL is faster."""
    if not (hidden.is_cpu and hidden.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return False
    cpu = cpu_capabilities()
    return bool(torch.backends.mkldnn.enabled and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f"))


def _onednn_linear(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`rows @ weight.T` by the operator that `torch.compile` emits. `to_mkldnn` would copy the rows and the result."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def _check_range(targets: torch.Tensor, vocab_size: int) -> None:
    outside = targets[(targets < 0) | (targets >= vocab_size)]
    if len(outside):
        raise ValueError(
            f"Target {int(outside[0])} is outside the vocabulary of {vocab_size}. Use {IGNORE_INDEX} to skip a token."
        )


def _to_logits_(products: torch.Tensor, bias: torch.Tensor | None, head: Head) -> torch.Tensor:
    """Apply the head's bias, scale and cap in place."""
    if bias is not None:
        products.add_(bias)
    if head.softcap is not None:
        return products.mul_(head.logit_scale / head.softcap).tanh_().mul_(head.softcap)
    return products if head.logit_scale == 1.0 else products.mul_(head.logit_scale)


def _cap_slope(logits: torch.Tensor, softcap: float) -> torch.Tensor:
    """The cap's derivative, `1 - tanh²`, from the capped logits."""
    return logits.div(softcap).square_().neg_().add_(1)


def _score(hidden: torch.Tensor, head: Head, targets: torch.Tensor, grads: torch.Tensor | None) -> torch.Tensor:
    """Return the losses of one chunk of tokens, and write their gradients to `grads` if it is given."""
    target_rows = head.weight[targets].to(hidden.dtype).to(_sum_dtype(hidden))
    target_bias = None if head.bias is None else head.bias[targets]
    target_logits = _to_logits_((hidden * target_rows).sum(1), target_bias, head)
    gaps = _sweep_rivals(hidden, head, targets, grads) - target_logits
    if grads is not None:
        if head.softcap is not None:
            target_rows *= _cap_slope(target_logits, head.softcap)[:, None]
        grads.sub_(target_rows).mul_(head.logit_scale * gaps.sigmoid()[:, None])
    return torch.logaddexp(gaps, gaps.new_zeros(()))


def _sweep_rivals(hidden: torch.Tensor, head: Head, targets: torch.Tensor, means: torch.Tensor | None) -> torch.Tensor:
    """Return each token's log-sum-exp over all logits but its target's, using a running maximum.

    `means`, if given, receives the softmax of those logits (times the cap's slope) multiplied by the weight.
    """
    tokens = len(hidden)
    dtype = _sum_dtype(hidden)
    input_dtype = hidden.dtype
    if _is_emulated(hidden):  # The same 16-bit values multiply several times faster as fp32.
        hidden = hidden.float()
    few = tokens <= FEW_TOKENS
    onednn = _prefers_onednn(hidden)
    step = min(FEW_TOKENS_VOCAB_CHUNK if few else VOCAB_CHUNK, len(head.weight))
    # Two buffers serve every chunk. For fp32 they are one, and the copies between them do nothing.
    narrow_buffer = hidden.new_empty(tokens * step)
    wide_buffer = narrow_buffer.to(dtype)
    # A finite start keeps a chunk in which every logit is -inf from giving NaN.
    peak = hidden.new_full((tokens, 1), torch.finfo(dtype).min, dtype=dtype)
    total = torch.zeros_like(peak)
    target_chunks = targets[:, None] // step
    target_columns = targets[:, None] % step
    if means is not None:
        means.zero_()

    for index, start in enumerate(range(0, len(head.weight), step)):
        weight = head.weight[start : start + step].to(input_dtype).to(hidden.dtype)
        size = len(weight)
        narrow = narrow_buffer[: tokens * size]
        wide = wide_buffer[: tokens * size]
        if onednn:
            narrow = wide = _onednn_linear(hidden, weight)
        elif few:
            narrow = narrow.view(size, tokens).T
            wide = wide.view(size, tokens).T
            torch.mm(weight, hidden.T, out=narrow.T)
        else:
            narrow = narrow.view(tokens, size)
            wide = wide.view(tokens, size)
            torch.mm(hidden, weight.T, out=narrow)
        logits = _to_logits_(wide.copy_(narrow), None if head.bias is None else head.bias[start : start + step], head)
        slope = None if means is None or head.softcap is None else _cap_slope(logits, head.softcap)
        hide_target = torch.where(target_chunks == index, -math.inf, 0.0).to(dtype)
        logits.scatter_add_(1, target_columns.clamp(max=size - 1), hide_target)

        new_peak = torch.maximum(peak, logits.amax(1, keepdim=True))
        decay = peak.sub_(new_peak).exp_()
        peak = new_peak
        exps = logits.sub_(peak).clamp_(min=MIN_EXPONENT).exp_()
        total = torch.addcmul(exps.sum(1, keepdim=True), total, decay)
        if means is not None:
            narrow.copy_(exps if slope is None else exps.mul_(slope))
            if onednn:
                means.mul_(decay).add_(_onednn_linear(narrow, weight.T))
            elif narrow.dtype == dtype:
                means.mul_(decay).addmm_(narrow, weight)
            else:
                means.mul_(decay).add_(narrow @ weight)

    if means is not None:
        means.div_(total)
    return total.log_().add_(peak).squeeze(1)
