"""The Triton programs. `triton_loss.py` launches them.

As in the PyTorch backend, the target is kept apart from its *rivals*, the rest of the vocabulary.
"""

# Triton reads annotations as argument types, so only compile-time constants carry one.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from .head import IGNORE_INDEX

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
IGNORE = tl.constexpr(IGNORE_INDEX)
# Stands in for the maximum of no logits, where -inf would give NaN.
LOWEST = tl.constexpr(-1e30)
# Lifts a flat softmax over a large vocabulary out of fp16's subnormal range. A power of two, so it rounds nothing.
GRAD_GAIN = tl.constexpr(256.0)


@triton.jit
def _tanh(x):
    """libdevice's tanh is missing from the interpreter. The series covers where `1 - exp` would cancel."""
    square = tl.minimum(x * x, 1.0)
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    decay = tl.exp(-2 * tl.abs(x))
    magnitude = (1 - decay) / (1 + decay)
    return tl.where(tl.abs(x) < 0.25, series, tl.where(x < 0, -magnitude, magnitude))


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))
    rounded = (1 + small) - 1
    # log1p(small): the ratio undoes the rounding of `1 + small`.
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * small / tl.where(rounded == 0, 1.0, rounded))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def _log_sum_exp(values, AXIS: tl.constexpr):
    peak = tl.maximum(tl.max(values, AXIS), LOWEST)
    total = tl.sum(tl.exp(values - tl.expand_dims(peak, AXIS)), AXIS)
    return peak + tl.log(tl.where(total == 0, 1.0, total))


@triton.jit
def _scale_and_cap(logits, logit_scale, softcap):
    if softcap is not None:
        logits = softcap * _tanh(logits * (logit_scale / softcap))
    else:
        logits *= logit_scale
    return logits


@triton.jit
def _locate_tile(tokens, vocab_size, BLOCK_TOKENS: tl.constexpr, BLOCK_VOCAB: tl.constexpr):
    """This program's (token block, vocabulary block).

    Consecutive programs sweep the vocabulary with a band of eight token blocks, so that the programs running at one
    time find both operands in the L2 cache.
    """
    programs_per_band = 8 * tl.cdiv(vocab_size, BLOCK_VOCAB)
    band_start = tl.program_id(0) // programs_per_band * 8
    band_height = tl.minimum(tl.cdiv(tokens, BLOCK_TOKENS) - band_start, 8)
    place = tl.program_id(0) % programs_per_band
    return band_start + place % band_height, place // band_height


@triton.jit(do_not_specialize=["tokens", "vocab_size", "first_id"])
def tile_kernel(
    hidden,  # (tokens, WIDTH)
    weight,  # (vocab_size, WIDTH)
    bias,  # (vocab_size,), or None
    targets,  # (tokens,)
    rivals,  # (tokens,) for the backward pass, None for the forward pass
    out,
    tokens,
    vocab_size,
    first_id,  # the token id of `weight`'s first row
    hidden_stride,
    hidden_step,
    weight_stride,
    weight_step,
    out_stride,
    logit_scale,
    softcap,  # or None
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Build one tile of logits in registers and reduce it.

    Forward, `out` is `(tokens, vocabulary blocks)` and receives the log-sum-exp of the tile's rivals. Backward, `out`
    is `(tokens, vocab_size rounded up to a block)` and receives the logits' gradient up to a factor per token: the
    rivals' softmax, -1 at the target, times the cap's slope and `GRAD_GAIN`. Ignored rows are left undefined.
    """
    token_block, vocab_block = _locate_tile(tokens, vocab_size, BLOCK_TOKENS, BLOCK_VOCAB)
    rows = token_block.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = vocab_block * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    target = tl.load(targets + rows, rows < tokens, IGNORE)
    counted, in_vocab = target != IGNORE, columns < vocab_size
    if tl.max(counted.to(tl.int32), 0) == 0:
        return

    lanes = tl.arange(0, BLOCK_WIDTH).to(tl.int64)
    hidden += rows[:, None] * hidden_stride + lanes[None, :] * hidden_step
    weight += columns.to(tl.int64)[None, :] * weight_stride + lanes[:, None] * weight_step
    logits = tl.full((BLOCK_TOKENS, BLOCK_VOCAB), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        if WIDTH % BLOCK_WIDTH == 0:
            left = tl.load(hidden, counted[:, None], 0.0)
            right = tl.load(weight, in_vocab[None, :], 0.0)
        else:
            left = tl.load(hidden, counted[:, None] & (lanes[None, :] < WIDTH - start), 0.0)
            right = tl.load(weight, in_vocab[None, :] & (lanes[:, None] < WIDTH - start), 0.0)
        if right.dtype != left.dtype:
            right = _round(right, left.dtype)
        if INTERPRETED:  # The interpreter of Triton 3.9 multiplies bf16 bit patterns as integers.
            left, right = left.to(tl.float32), right.to(tl.float32)
        logits = tl.dot(left, right, logits, input_precision=PRECISION)
        hidden += BLOCK_WIDTH * tl.cast(hidden_step, tl.int64)
        weight += BLOCK_WIDTH * tl.cast(weight_step, tl.int64)

    if bias is not None:
        logits += tl.load(bias + columns, in_vocab, 0.0).to(tl.float32)[None, :]
    logits = _scale_and_cap(logits, logit_scale, softcap)
    is_target = (target - first_id).to(tl.int32)[:, None] == columns[None, :]
    rival_logits = tl.where(in_vocab[None, :] & ~is_target, logits, float("-inf"))
    if rivals is None:
        tl.store(out + rows * out_stride + vocab_block, _log_sum_exp(rival_logits, 1), counted)
    else:
        normalizer = tl.load(rivals + rows, counted, -LOWEST)
        grads = tl.where(is_target, -GRAD_GAIN, GRAD_GAIN * tl.exp(rival_logits - normalizer[:, None]))
        if softcap is not None:
            ratio = logits * (1 / softcap)
            grads *= 1 - ratio * ratio
        grads = _round(grads, out.dtype.element_ty)
        tl.store(out + rows[:, None] * out_stride + columns[None, :], grads, counted[:, None])


@triton.jit
def _round(values, DTYPE: tl.constexpr):
    """Convert to the nearest value of `DTYPE`."""
    if INTERPRETED and values.dtype != DTYPE:
        values = values.to(tl.float32)
        if tl.bfloat16 == DTYPE:  # The interpreter of Triton 3.9 truncates, so round the bits first.
            bits = values.to(tl.uint32, bitcast=True)
            values = (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit(do_not_specialize=["vocab_size", "vocab_blocks"])
def token_kernel(
    hidden,
    weight,
    bias,
    targets,
    partials,  # (tokens, vocab_blocks), from `tile_kernel`
    losses,  # (tokens,), written
    rivals,  # (tokens,), written
    vocab_size,
    vocab_blocks,
    hidden_stride,
    hidden_step,
    weight_stride,
    weight_step,
    logit_scale,
    softcap,
    WIDTH: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Finish one token: merge its tiles' sums, compute its target's logit and write its loss."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    if (target < 0) | (target >= vocab_size):
        tl.store(losses + row, tl.where(target == IGNORE, 0.0, float("nan")))
        tl.store(rivals + row, -LOWEST)
        return

    blocks = tl.arange(0, BLOCK_PARTIALS)
    rival = _log_sum_exp(tl.load(partials + row * vocab_blocks + blocks, blocks < vocab_blocks, float("-inf")), 0)

    products = tl.full((BLOCK_WIDTH,), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        lanes = start + tl.arange(0, BLOCK_WIDTH).to(tl.int64)
        left = tl.load(hidden + row * hidden_stride + lanes * hidden_step, lanes < WIDTH, 0.0)
        right = tl.load(weight + target * weight_stride + lanes * weight_step, lanes < WIDTH, 0.0)
        products += left.to(tl.float32) * _round(right, left.dtype).to(tl.float32)
    logit = tl.sum(products, 0)
    if bias is not None:
        logit += tl.load(bias + target).to(tl.float32)

    tl.store(losses + row, _softplus(rival - _scale_and_cap(logit, logit_scale, softcap)))
    tl.store(rivals + row, rival)
