"""The local engine: one thread that steps all replies together, which join and leave between passes."""

from __future__ import annotations

import logging
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby

import torch

from ..chat.tokens import shared_length
from ..generation.feeds import Feed, Past
from ..generation.packing import forward
from ..generation.prefix_cache import PrefixStore
from ..utils.transfers import to_host
from .errors import Refusal
from .reload import ServedBank
from .sampling import Sampler
from .sender import EVERYONE
from .sequence import SequenceState
from .settings import ServeSettings
from .speculation import EarlierReplies, Speculator
from .unbatched import UnbatchedEngine, can_be_packed

logger = logging.getLogger(__name__)

PROMPT_TOKENS = 256  # in one pass, so that a long prompt does not hold up the replies under way
GUESSED_TOKENS = 48  # of one reply in one pass, with the forced ones
# A pass reads all weights however few its tokens, so it checks guesses too. That costs as much as so many tokens.
CPU_PASS_TOKENS = 3
ACCELERATOR_PASS_TOKENS = 100


@dataclass
class _Run:
    sequence: SequenceState
    done: Future[None]
    sampler: Sampler
    past: Past = field(default_factory=Past)
    speculator: Speculator | None = None
    guesses: bool = True

    @property
    def tokens(self) -> list[int]:
        return [*self.sequence.plan.prompt.ids, *self.sequence.ids]

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An error ends this reply, and not the others of its pass."""
        try:
            yield
        except Exception as error:
            self.done.set_exception(error)


class LocalEngine:
    """`skips_forced` and `looks_up` change how many passes a reply takes, and never the reply."""

    skips_forced = looks_up = True

    def __init__(self, settings: ServeSettings) -> None:
        self._max_batch = settings.max_batch
        self._cache_bytes = settings.prefix_cache_mb << 20
        self._cached_bank: Callable[[], ServedBank | None] = lambda: None
        self._prefixes = PrefixStore(self._cache_bytes)
        self._replies = EarlierReplies()
        self._waiting: deque[_Run] = deque()
        self._running: list[_Run] = []
        self._wake = threading.Event()
        self._is_closed = False
        self._timeout = settings.engine_timeout
        self._pass_began = math.inf  # while none is under way
        self._unbatched = UnbatchedEngine(settings)
        self.passes = 0
        self._thread = threading.Thread(target=self._work, name="peft_tcl engine", daemon=True)
        self._thread.start()

    def submit(self, sequence: SequenceState) -> Future[None]:
        self.check(sequence.plan.served)
        if not can_be_packed(sequence.plan):
            return self._unbatched.submit(sequence)
        run = _Run(sequence, Future(), Sampler(sequence))
        self._waiting.append(run)
        self._wake.set()
        return run.done

    def check(self, served: ServedBank) -> None:
        if not self._thread.is_alive():
            raise Refusal(503, "The engine has stopped.", "engine_unreachable")
        if time.monotonic() - min(self._pass_began, self._unbatched.pass_began) > self._timeout:
            raise Refusal(503, f"The engine has been on one pass for over {self._timeout:g} s.", "engine_timeout")

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()
        self._unbatched.close()

    @torch.inference_mode()
    def _work(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            self._pass_began = time.monotonic()
            try:
                self._admit()
                for served, runs in groupby(self._running, lambda run: run.sequence.plan.served):
                    self._step(served, [run for run in runs if not run.sequence.is_cancelled])
                self._release()
            except Exception as error:
                logger.exception("A pass of the model failed.")
                for run in (run for run in self._running if not run.done.done()):
                    run.done.set_exception(error)
            self._running = [run for run in self._running if not run.done.done()]
            self._pass_began = math.inf
            if not self._running and not self._waiting:
                self._wake.wait()

    def _admit(self) -> None:
        for run in [run for run in self._waiting.copy() if run.sequence.is_cancelled]:
            self._waiting.remove(run)
            run.done.set_result(None)
        while self._waiting and len(self._running) < self._max_batch:
            self._running.append(run := self._waiting.popleft())
            plan = run.sequence.plan
            if self._cached_bank() is not plan.served:
                self._cached_bank = weakref.ref(plan.served)
                self._prefixes = PrefixStore(self._cache_bytes)
                self._replies = EarlierReplies()
            # The prompt's last token is left, since that gives the first logits.
            known = self._prefixes.longest([plan.owner, (plan.task, EVERYONE)], plan.prompt.ids[:-1])
            run.past = known.head(known.length, len(plan.prompt.ids) - known.length)
            run.sequence.reused_tokens = run.past.length

    def _release(self) -> None:
        for run in self._running:
            if not run.done.done() and (run.sequence.response or run.sequence.is_cancelled):
                if self._cached_bank() is run.sequence.plan.served:
                    self._keep(run)
                run.done.set_result(None)

    def _keep(self, run: _Run) -> None:
        """Only the bank's own schemas pass between senders, since reuse shows in `usage` and in the time taken."""
        plan = run.sequence.plan
        public = plan.prompt.ids[: plan.prompt.preamble if plan.sender.scope == EVERYONE else plan.public_tokens]
        if 0 < len(public) <= run.past.length:
            self._prefixes.keep_start((plan.task, EVERYONE), public, run.past)
        if plan.sender.may_return:
            self._prefixes.keep(plan.owner, run.tokens, run.past)
            self._replies.keep(plan, run.sequence.ids)

    def _step(self, served: ServedBank, runs: list[_Run]) -> None:
        room = PROMPT_TOKENS
        fed: list[tuple[_Run, Feed]] = []
        # The shortest goes first, so that a long prompt does not hold up the later ones.
        for run in sorted(runs, key=lambda run: len(run.tokens) - run.past.length):
            _take_preamble(run, runs)
            if any(_common_preamble(run, other) > run.past.length for other, _ in fed):
                continue  # That one is about to compute it.
            new = run.tokens[run.past.length :]
            task = run.sequence.plan.task
            if len(new) <= max(room, 1):
                guess = self._guess(run, len(runs)) if run.guesses else []
                fed.append((run, Feed(run.past, new + guess, task, 1 + len(guess))))
            elif room > 0:
                fed.append((run, Feed(run.past, new[:room], task, 0)))
            room -= len(new)
        if not fed:
            return
        self.passes += 1
        found = forward(served.router, [feed for _, feed in fed], served.decoder)
        answered = []
        coming = []
        for (run, feed), logits in zip(fed, found, strict=True):
            if feed.wanted:
                with run.failing_alone():
                    coming.append(run.sampler.for_host(logits, feed.guess))
                    answered.append((run, feed))
        for (run, feed), rows in zip(answered, to_host(coming), strict=True):  # the one wait for the device
            with run.failing_alone():
                run.sampler.advance(rows, feed.guess)
                run.past.length = len(run.tokens) - 1

    def _guess(self, run: _Run, replies: int) -> list[int]:
        """A guess is worth its tokens if it is likely enough to save this reply's share of a pass."""
        plan = run.sequence.plan
        pass_tokens = CPU_PASS_TOKENS if plan.served.router.model.device.type == "cpu" else ACCELERATOR_PASS_TOKENS
        try:
            run.speculator = run.speculator or Speculator(plan, self._replies)
            run.speculator.begin(run.sequence.ids, pass_tokens / replies)
            following = run.speculator.following if self.looks_up else None
            return run.sequence.guess(following, GUESSED_TOKENS * self.skips_forced)
        except Exception:  # Guesses read a client's text and schemas, and an error here would fail the whole pass.
            logger.exception("A guess failed, so this reply goes on without any.")
            run.guesses = False
            return []


def _common_preamble(run: _Run, other: _Run) -> int:
    """The tokens of its schemas and system text that a run may take from another, while it lacks some."""
    ours = run.sequence.plan
    theirs = other.sequence.plan
    if ours.task != theirs.task or run.past.length >= ours.prompt.preamble:
        return 0
    length = ours.prompt.preamble if ours.sender.scope == theirs.sender.scope else theirs.public_tokens
    return shared_length(ours.prompt.ids[:length], theirs.prompt.ids)


def _take_preamble(run: _Run, runs: list[_Run]) -> None:
    """Copy it from a reply under way that has computed all that the two have in common."""
    for other in runs:
        length = _common_preamble(run, other)
        if run.past.length < length <= other.past.length:
            run.past = other.past.head(length, len(run.tokens) - length)
            run.sequence.reused_tokens = length
