"""The Triton programs. `triton_loss.py` launches them.

As in the PyTorch backend, the target is kept apart from its *rivals*, the rest of the vocabulary.

The gradient needs the rivals' softmax, whose divisor is known only after the last tile. There are two ways to spare a
second product:

- *Rescaled*, for few tokens and for fp16: a tile writes its own softmax. When the divisor is known, the whole gradient
  is read and written once more.
- *Shifted*, for many tokens: a tile writes `exp(logit - the target's logit)`, and the divisor is applied afterwards,
  once for each token. A token whose rivals lie beyond `REACH` has its tiles built again, with the divisor. That saves
  the pass over the gradient, but takes two more launches.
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
# In nats. bf16 and fp32 hold up to 88, which leaves room for the gain, the weights and the weaker rivals.
REACH = tl.constexpr(50.0)
DONE = tl.constexpr(float("inf"))
# The vocabulary blocks that `_rescale` takes in one step.
RESCALED_BLOCKS = tl.constexpr(16)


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


@triton.jit
def _slope(logits, softcap):
    """`GRAD_GAIN`, times the cap's slope at these capped logits."""
    slope = GRAD_GAIN
    if softcap is not None:
        ratio = logits * (1 / softcap)
        slope = GRAD_GAIN * (1 - ratio * ratio)
    return slope


@triton.jit(do_not_specialize=["tokens", "vocab_size"])
def tile_kernel(
    hidden,  # (tokens, WIDTH)
    weight,  # (vocab_size, WIDTH)
    bias,  # (vocab_size,), or None
    targets,  # (tokens,)
    partials,  # (tokens, vocabulary blocks), written; None when tiles are built again
    shifts,  # (tokens,); None for no gradient, or for one that will be rescaled
    grads,  # (tokens, vocab_size rounded up to a block), written; or None
    tokens,
    vocab_size,
    hidden_stride,
    hidden_step,
    weight_stride,
    weight_step,
    logit_scale,
    softcap,  # or None
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TMA: tl.constexpr,
):
    """Build one tile of logits in registers and reduce it.

    `partials` receives the log-sum-exp of the tile's rivals. `grads` receives the logits' gradient up to a factor for
    each token: `exp(logit - shift)` times `_slope`. With no `shifts`, the tile's partial is its shift. Rows that are
    ignored, or whose shift is `DONE`, are left alone.
    """
    token_block, vocab_block = _locate_tile(tokens, vocab_size, BLOCK_TOKENS, BLOCK_VOCAB)
    rows = token_block.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    columns = vocab_block * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)
    target = tl.load(targets + rows, rows < tokens, IGNORE)
    counted, in_vocab = target != IGNORE, columns < vocab_size
    if partials is None:
        counted &= tl.load(shifts + rows, rows < tokens, DONE) != DONE
    if tl.max(counted.to(tl.int32), 0) == 0:
        return

    lanes = tl.arange(0, BLOCK_WIDTH).to(tl.int64)
    if not TMA:
        hidden += rows[:, None] * hidden_stride + lanes[None, :] * hidden_step
        weight += columns.to(tl.int64)[None, :] * weight_stride + lanes[:, None] * weight_step
    logits = tl.full((BLOCK_TOKENS, BLOCK_VOCAB), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        if TMA:
            left = hidden.load([token_block * BLOCK_TOKENS, start])
            right = weight.load([vocab_block * BLOCK_VOCAB, start]).T
        elif WIDTH % BLOCK_WIDTH == 0:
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
        if not TMA:
            hidden += BLOCK_WIDTH * tl.cast(hidden_step, tl.int64)
            weight += BLOCK_WIDTH * tl.cast(weight_step, tl.int64)

    if bias is not None:
        logits += tl.load(bias + columns, in_vocab, 0.0).to(tl.float32)[None, :]
    logits = _scale_and_cap(logits, logit_scale, softcap)
    is_target = target.to(tl.int32)[:, None] == columns[None, :]
    rival_logits = tl.where(in_vocab[None, :] & ~is_target, logits, float("-inf"))
    vocab_blocks = tl.cdiv(vocab_size, BLOCK_VOCAB)
    if partials is None:
        shift = tl.load(shifts + rows, counted, 0.0)
        terms = tl.where(is_target, -1.0, tl.exp(rival_logits - shift[:, None])) * _slope(logits, softcap)
    else:
        peak = tl.maximum(tl.max(rival_logits, 1), LOWEST)
        terms = tl.exp(rival_logits - peak[:, None])
        total = tl.sum(terms, 1)
        partial = peak + tl.log(tl.where(total == 0, 1.0, total))
        tl.store(partials + rows * vocab_blocks + vocab_block, partial, counted)
        if grads is not None:
            shift = partial if shifts is None else tl.load(shifts + rows, counted, 0.0)
            lift = tl.exp(tl.minimum(peak - shift, REACH))
            terms *= lift[:, None] * _slope(logits, softcap)
    if grads is not None:
        places = grads + rows[:, None] * (vocab_blocks * BLOCK_VOCAB) + columns[None, :]
        tl.store(places, _round(terms, grads.dtype.element_ty), counted[:, None])


@triton.jit
def _round(values, DTYPE: tl.constexpr):
    """Convert to the nearest value of `DTYPE`."""
    if INTERPRETED and values.dtype != DTYPE:
        values = values.to(tl.float32)
        if tl.bfloat16 == DTYPE:  # The interpreter of Triton 3.9 truncates, so round the bits first.
            bits = values.to(tl.uint32, bitcast=True)
            values = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def _target_logit(left, right, bias, target, left_step, right_step, WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr):
    products = tl.full((BLOCK_WIDTH,), 0, tl.float32)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        lanes = start + tl.arange(0, BLOCK_WIDTH).to(tl.int64)
        state = tl.load(left + lanes * left_step, lanes < WIDTH, 0.0)
        row = tl.load(right + lanes * right_step, lanes < WIDTH, 0.0)
        products += state.to(tl.float32) * _round(row, state.dtype).to(tl.float32)
    logit = tl.sum(products, 0)
    if bias is not None:
        logit += tl.load(bias + target).to(tl.float32)
    return logit


@triton.jit
def _rescale(grads, partials, rival, target, target_term, vocab_blocks, BLOCK_VOCAB: tl.constexpr):
    """Turn the softmaxes of one token's tiles into the softmax of all its rivals, and put in the target's term."""
    for start in range(0, vocab_blocks, RESCALED_BLOCKS):
        blocks = start + tl.arange(0, RESCALED_BLOCKS)
        columns = blocks[:, None] * BLOCK_VOCAB + tl.arange(0, BLOCK_VOCAB)[None, :]
        is_block = blocks < vocab_blocks
        shares = tl.exp(tl.load(partials + blocks, is_block, float("-inf")) - rival)
        terms = tl.load(grads + columns, is_block[:, None], 0.0).to(tl.float32) * shares[:, None]
        terms = tl.where(columns == target, target_term, terms)
        tl.store(grads + columns, _round(terms, grads.dtype.element_ty), is_block[:, None])


@triton.jit(do_not_specialize=["vocab_size", "vocab_blocks"])
def token_kernel(
    hidden,
    weight,
    bias,
    targets,
    partials,  # (tokens, vocab_blocks), from `tile_kernel`; None before it has run
    losses,  # (tokens,), written; None with `partials`
    shifts,  # (tokens,), written; or None
    grads,  # from `tile_kernel`, or None
    factors,  # (tokens,), written; None with `grads`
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
    BLOCK_VOCAB: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Compute one token's target logit. Before the tiles, it becomes the shift. After them, it gives the loss.

    The token's row of `grads` is then either completed, or given the shift with which to build it again. With no
    `shifts`, it is rescaled. Its factor turns that row into the loss's gradient.
    """
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    if (target < 0) | (target >= vocab_size):
        if losses is not None:
            tl.store(losses + row, tl.where(target == IGNORE, 0.0, float("nan")))
        if shifts is not None:
            tl.store(shifts + row, DONE)
        if factors is not None:
            tl.store(factors + row, float("nan"))
        return

    left, right = hidden + row * hidden_stride, weight + target * weight_stride
    logit = _target_logit(left, right, bias, target, hidden_step, weight_step, WIDTH, BLOCK_WIDTH)
    logit = _scale_and_cap(logit, logit_scale, softcap)
    if partials is None:
        tl.store(shifts + row, logit)
    else:
        blocks = tl.arange(0, BLOCK_PARTIALS)
        rival = _log_sum_exp(tl.load(partials + row * vocab_blocks + blocks, blocks < vocab_blocks, float("-inf")), 0)
        tl.store(losses + row, _softplus(rival - logit))
        if grads is not None:
            grads += row * vocab_blocks * BLOCK_VOCAB
            slope = _slope(logit, softcap)
            if shifts is None:
                divisor = 1.0
                _rescale(grads, partials + row * vocab_blocks, rival, target, -slope, vocab_blocks, BLOCK_VOCAB)
            else:
                is_whole = tl.abs(rival - logit) < REACH
                divisor = tl.exp(tl.where(is_whole, rival - logit, 0.0))
                tl.store(shifts + row, tl.where(is_whole, DONE, rival))
                tl.store(grads + target, _round(-divisor * slope, grads.dtype.element_ty))
            miss = tl.exp(-_softplus(logit - rival))  # 1 - p(target)
            tl.store(factors + row, miss / divisor * (logit_scale / GRAD_GAIN))


@triton.jit
def backward_kernel(
    grad_losses,  # (tokens,)
    targets,
    directions,  # (tokens, WIDTH)
    factors,  # (tokens,), from `token_kernel`
    grad_hidden,  # (tokens, WIDTH), written
    grad_losses_stride,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Scale one token's direction to its gradient. That of an ignored token is zero, whatever its direction holds."""
    row = tl.program_id(0).to(tl.int64)
    counted = tl.load(targets + row) != IGNORE
    scale = tl.load(grad_losses + row * grad_losses_stride) * tl.load(factors + row)
    for start in range(0, WIDTH, BLOCK_WIDTH):
        lanes = start + tl.arange(0, BLOCK_WIDTH)
        direction = tl.load(directions + row * WIDTH + lanes, lanes < WIDTH).to(tl.float32)
        grad = tl.where(counted, direction * scale, 0.0)
        tl.store(grad_hidden + row * WIDTH + lanes, _round(grad, grad_hidden.dtype.element_ty), lanes < WIDTH)
