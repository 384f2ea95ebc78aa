"""Digests of whole blocks of hashes. A block is found only by one who has all of it, so a guess cannot be confirmed.

For that very reason no digest can show a sample that has no whole block. Whatever showed one would let somebody with a
few examples, such as their own conversations, test any other.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from itertools import accumulate

SMALLEST_BLOCK = 16  # different examples
MOST_BLOCKS = 32  # in one order


def blocks_of(hashes: Iterable[int]) -> dict[str, int]:
    """The digests of the whole and of runs of neighbours, with their sizes."""
    blocks: dict[str, int] = {}
    for order in _orders(hashes):
        count = len(order)
        if count < SMALLEST_BLOCK:
            return {}
        sums = list(accumulate(order, initial=0))
        size = max(SMALLEST_BLOCK, -(-count // MOST_BLOCKS))
        starts = [*range(0, count - size, size), count - size]
        blocks |= {_digest(sums, start, size): size for start in starts} | {_digest(sums, 0, count): count}
    return blocks


def in_blocks(hashes: Iterable[int], blocks: Mapping[str, int]) -> set[int]:
    """Those of the hashes that make up any of the blocks."""
    found = set()
    for order in _orders(hashes):
        sums = list(accumulate(order, initial=0))
        for size in set(blocks.values()):
            for start in range(len(order) - size + 1):
                if _digest(sums, start, size) in blocks:
                    found.update(order[start : start + size])
    return found


def _orders(hashes: Iterable[int]) -> tuple[list[int], list[int]]:
    """As they came, in which a part of a file has its neighbours; and by value, in which a shuffled copy has."""
    distinct = list(dict.fromkeys(hashes))
    return distinct, sorted(distinct)


def _digest(sums: list[int], start: int, size: int) -> str:
    """Of the sum of a block's hashes, which ignores their order. Two bare sums could be subtracted."""
    return hashlib.sha256(hex(sums[start + size] - sums[start]).encode()).hexdigest()[:16]
