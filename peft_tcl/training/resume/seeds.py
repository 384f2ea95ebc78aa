"""Each epoch's order and each step's dropout follow from a seed, so neither depends on what ran before."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator

from torch.utils.data import RandomSampler, Sampler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed
from transformers.trainer_pt_utils import LengthGroupedSampler

from ...utils.seeds import seeded


class Seeds(TrainerCallback):
    """The seeds of the task in training. They come from its name, so it trains alike in any run and after a reload."""

    task = ""
    epoch = 0

    def _seed(self, base: int, offset: int) -> int:
        return (base + zlib.crc32(self.task.encode()) + offset) % 2**32

    def begin_task(self, name: str, args: TrainingArguments) -> None:
        self.task = name
        set_seed(self._seed(args.seed, 0))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.seed_step(args, state)

    def seed_step(self, args: TrainingArguments, state: TrainerState) -> None:
        """Seed what follows the steps taken so far."""
        set_seed(self._seed(args.seed, 1 + state.global_step))

    def sampler(self, stock: Sampler[int] | None, args: TrainingArguments) -> Sampler[int] | None:
        """`Trainer`'s sampler, made to draw from each epoch's own seed if it draws at all."""
        if isinstance(stock, LengthGroupedSampler):
            stock.batch_size *= args.world_size  # so that processes share the batches that one alone would get
            stock.lengths = stock.lengths[:]  # a list, where a dataset's column is read a row at a time
        elif not isinstance(stock, RandomSampler):
            return stock
        base = args.seed if args.data_seed is None else args.data_seed
        return _SeededSampler(stock, lambda: self._seed(base, -1 - self.epoch))


class _SeededSampler(Sampler[int]):
    def __init__(self, inner: RandomSampler | LengthGroupedSampler, seed: Callable[[], int]) -> None:
        self.inner = inner
        self.seed = seed

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[int]:
        with seeded(self.seed()):
            return iter(list(self.inner))
