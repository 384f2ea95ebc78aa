"""Cut work into batches of like length, and share the batches out between processes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn
from tqdm.auto import tqdm

from ..tuners.sharding import is_sharded
from ..utils.seeds import seeded

Result = TypeVar("Result")

FULL_ENOUGH = 0.85  # a row shorter than this share of a batch's longest is mostly worth a new batch


def by_length(lengths: Sequence[int], max_tokens: int, max_rows: int) -> list[list[int]]:
    """Indexes in batches of at most `max_tokens` with padding, longest first. A longer row gets a batch of its own."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        batch = batches[-1] if batches else []
        width = lengths[batch[0]] if batch else 0
        wasteful = lengths[index] < FULL_ENOUGH * width and len(batch) * width >= max_tokens // 4
        if not batch or wasteful or len(batch) == max_rows or (len(batch) + 1) * width > max_tokens:
            batches.append([index])
        else:
            batch.append(index)
    return batches


def run_batches(
    run: Callable[[list[int]], Sequence[Result]],
    batches: list[list[int]],
    accelerator: Accelerator | None,
    progress: str | None,
    model: nn.Module | None = None,
) -> list[Result]:
    """The results of all rows in the order of their indexes, on every process.

    Processes take whole batches, so each row is computed exactly as one process alone would compute it. Each pass
    of a sharded `model` needs them all, so then they all run every batch, with the first one's random numbers.
    """
    if model is not None and is_sharded(model):
        (seed,) = broadcast_object_list([int(torch.randint(2**31, ()))])
        with seeded(seed):
            return _in_order(_run(run, batches, progress if torch.distributed.get_rank() == 0 else None))
    rank, processes = (0, 1) if accelerator is None else (accelerator.process_index, accelerator.num_processes)
    results = _run(run, batches[rank::processes], progress if rank == 0 else None)
    return _in_order(gather_object(results) if processes > 1 else results)


def _run(
    run: Callable[[list[int]], Sequence[Result]], batches: list[list[int]], progress: str | None
) -> list[tuple[int, Result]]:
    shown = tqdm(batches, desc=progress, disable=progress is None or not batches)
    return [pair for batch in shown for pair in zip(batch, run(batch), strict=True)]


def _in_order(results: list[tuple[int, Result]]) -> list[Result]:
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]
