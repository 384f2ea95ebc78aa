"""The slower path of the local engine, for what it cannot pack into shared passes.

Each reply is a call of Transformers' `generate`, which knows the cache and the positions of every model. The calls
take turns, a token each. None guesses tokens, and none reuses another's prompt.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from ..generation.decoding import generate
from ..generation.packing import longest_packed
from .errors import Refusal
from .sampling import Sampler
from .sequence import Plan, SequenceState
from .settings import ServeSettings


def can_be_packed(plan: Plan) -> bool:
    longest = longest_packed(plan.served.router.model) or math.inf
    return plan.served.packs and len(plan.prompt.ids) + plan.max_tokens <= longest


class Turns:
    """One thread at a time has the turn, in the order in which they asked. A plain lock keeps no order."""

    def __init__(self) -> None:
        self._line: deque[int] = deque()
        self._moved = threading.Condition()
        self.began = math.inf  # while nobody has it

    @contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give()

    def pass_on(self) -> None:
        """Go to the end of the line, and wait there."""
        self._give()
        self._take()

    def _take(self) -> None:
        own = threading.get_ident()
        with self._moved:
            self._line.append(own)
            self._moved.wait_for(lambda: self._line[0] == own)
            self.began = time.monotonic()

    def _give(self) -> None:
        with self._moved:
            self._line.popleft()
            self.began = math.inf
            self._moved.notify_all()


class UnbatchedEngine:
    def __init__(self, settings: ServeSettings) -> None:
        self._turns = Turns()
        self._pool = ThreadPoolExecutor(settings.max_batch, "peft_tcl unbatched")

    def submit(self, sequence: SequenceState) -> Future[None]:
        return self._pool.submit(self._write, sequence)

    @property
    def pass_began(self) -> float:
        """By `time.monotonic`. Infinite while none is under way."""
        return self._turns.began

    def close(self) -> None:
        self._pool.shutdown()

    def _write(self, sequence: SequenceState) -> None:
        plan = sequence.plan
        router = plan.served.router
        sampler = Sampler(sequence)
        if plan.task is None:
            try:
                plan.served.bank.check_has_base()
            except ValueError as error:
                raise Refusal(400, "This bank has replaced its base model's weights. Ask for a task.") from error

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            if sequence.response:  # On MPS, `generate` takes one more step after it is told to stop.
                return logits
            sampler.advance(sampler.for_host(logits.float()).cpu())
            only = torch.full_like(logits, -torch.inf)
            only[0, sequence.ids[-1]] = 0
            return only

        def is_over(*_: object) -> bool:
            if sequence.response is None:
                self._turns.pass_on()
            return sequence.response is not None or sequence.is_cancelled

        with self._turns.held(), router.tasks.run_as([plan.task]):
            while not (sequence.response or sequence.is_cancelled):  # `generate` stops at end tokens of its own too.
                options, _ = plan.served.generator.options({"max_new_tokens": plan.max_tokens - len(sequence.ids)})
                generate(router.model, [[*plan.prompt.ids, *sequence.ids]], options, [choose], is_over)
