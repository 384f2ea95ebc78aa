"""Choose the Triton kernel's block sizes. They follow from the shapes and the card, with no timing at run time."""

from typing import NamedTuple

import torch

# From this width on, the product outweighs the reduction that follows it, so the forward pass takes larger tiles.
# The backward pass would spill registers with them.
WIDE = 2048


class Tiling(NamedTuple):
    """One program's block along each axis, its warps, the depth of its load pipeline, and whether `tma` loads.

    That is Hopper's tensor memory accelerator, which copies a block with no address for each value.
    """

    tokens: int
    vocab: int
    width: int
    warps: int
    stages: int
    tma: bool = False


def choose_tiling(
    tokens: int,
    width: int,
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    shared_bytes: int,
    *,
    backward: bool = False,
    tma: bool = False,
) -> Tiling:
    """Return a tiling whose pipelined operands fit in `shared_bytes` of shared memory.

    The forward pass keeps four bytes per token and vocabulary block. A block spans at least 256 bytes of logits, so
    that is at most 1.6% of their size.
    """
    if dtype == torch.float32:
        tiling = Tiling(tokens=64, vocab=64, width=32, warps=4, stages=3)
    elif tokens <= 64:  # Reading the weight is the whole cost, so the pipeline is deeper.
        tiling = Tiling(tokens=64, vocab=128, width=64, warps=4, stages=4)
    elif weight_dtype != dtype:  # Converting the weight takes registers, which more warps provide.
        tiling = Tiling(tokens=128, vocab=128, width=64, warps=8, stages=3)
    elif tma:  # Within 3% of the best on an H100, at 8,192 tokens of either width in `benchmarks/kernel.py tilings`.
        tiling = Tiling(tokens=128, vocab=256, width=64, warps=8, stages=4, tma=True)
    elif width < WIDE or backward:  # Two programs share a multiprocessor: one multiplies while the other reduces.
        tiling = Tiling(tokens=128, vocab=128, width=64, warps=4, stages=3)
    else:
        tiling = Tiling(tokens=128, vocab=256, width=64, warps=8, stages=3)

    lane_bytes = tiling.stages * (tiling.tokens * dtype.itemsize + tiling.vocab * weight_dtype.itemsize)
    if weight_dtype != dtype:  # The converted block passes through shared memory too.
        lane_bytes += tiling.vocab * dtype.itemsize
    while tiling.width > 16 and tiling.width * lane_bytes > shared_bytes:
        tiling = tiling._replace(width=tiling.width // 2)
    return tiling
