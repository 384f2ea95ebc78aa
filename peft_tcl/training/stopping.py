"""`enable_jit_checkpoint` for a run of tasks. The stock callback ends a task as if it were finished."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import gather_object
from transformers import Trainer
from transformers.trainer_jit_checkpoint import JITCheckpointCallback


class Termination:
    """Notes a SIGTERM, so that the run can stop after the step in hand."""

    def __init__(self) -> None:
        self._stock: JITCheckpointCallback | None = None
        self._is_signalled = False

    @contextmanager
    def in_place_of_stock(self, trainer: Trainer) -> Iterator[None]:
        stock = self._stock = trainer.pop_callback(JITCheckpointCallback)
        listens = stock is not None and threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True)) if listens else None
        try:
            yield
        finally:
            self._stock = None
            if listens:
                signal.signal(signal.SIGTERM, before)
            if stock is not None:
                trainer.add_callback(stock)

    def is_due(self) -> bool:
        """Whether any process has had the signal since the last call. All of them have to ask."""
        if self._stock is None:
            return False
        manager = self._stock.jit_manager  # which has listened between two calls
        is_due = any(gather_object([self._is_signalled or manager.is_checkpoint_requested]))
        if is_due:
            self._is_signalled = manager.is_checkpoint_requested = False
        return is_due
