"""A request's way through the server: a place in the queue, a plan, the engine, and the answer."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from .answers import Answer, Json
from .errors import Refusal
from .local import LocalEngine
from .metrics import Metrics
from .planning import Planner
from .protocol import MAX_CHOICES, ChatRequest, CompletionRequest, RouteRequest
from .reload import Reloader, ServedBank
from .remote import RemoteEngine
from .sender import Sender
from .sequence import Plan, SequenceState
from .settings import ServeSettings

logger = logging.getLogger(__name__)

PLANNING_THREADS = 2  # for the small requests, and as many for the large ones, which so hold up no small one
LARGE_BYTES = 32 << 10
Result = TypeVar("Result")
Event = tuple[int, str | BaseException | None]  # of one reply: more text, its failure, or its end


class Engine(Protocol):
    def submit(self, sequence: SequenceState) -> Future[None]:
        """Done once the sequence has its response, or is cancelled."""

    def check(self, served: ServedBank) -> None:
        """Raise a `Refusal` unless it could take a request."""

    def close(self) -> None: ...


def as_refusal(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    logger.error("A request failed.", exc_info=error)
    return Refusal(500, f"The server failed with a {type(error).__name__}. Its log has the cause.")


class Service:
    """Its coroutines all run in one event loop."""

    def __init__(self, settings: ServeSettings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.reloader = Reloader(settings, self.metrics.reloaded)
        self.engine: Engine = LocalEngine(settings) if settings.engine == "local" else RemoteEngine(settings)
        self._small, self._large = (ThreadPoolExecutor(PLANNING_THREADS, "peft_tcl planning") for _ in range(2))
        self._planning_since: dict[int, float] = {}  # by thread, for the small requests
        self._taken = 0
        self._writing: set[asyncio.Task[None]] = set()  # The event loop holds its tasks only weakly.
        self.metrics.under_way.set_function(lambda: self._taken)
        self._watcher = threading.Thread(target=self.reloader.watch, name="peft_tcl watcher", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self.reloader.close()
        self._watcher.join()
        self._small.shutdown(cancel_futures=True)
        self._large.shutdown(cancel_futures=True)
        self.engine.close()

    def check(self) -> None:
        """Raise a `Refusal` unless a request could be served."""
        deadline = time.monotonic() - self.settings.engine_timeout
        if sum(since < deadline for since in self._planning_since.copy().values()) >= PLANNING_THREADS:
            raise Refusal(503, "The router is stuck.", "engine_unreachable")
        if self.reloader.loaded:
            self.engine.check(self.reloader.loaded)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        limit = self.settings.max_batch + self.settings.max_queue
        if count > min(limit, MAX_CHOICES):
            raise Refusal(400, f"A request can ask for at most {min(limit, MAX_CHOICES)} replies.", None, "n")
        if self._taken + count > limit:
            raise Refusal(429, f"The server has {self._taken} replies under way. Try again soon.", "queue_full")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    def planner(self, prompt_cache_key: str = "") -> Planner:
        return Planner(self.reloader.current, self.settings, Sender.of(prompt_cache_key, self.settings))

    async def planned(self, planner: Planner, work: Callable[[Planner], Result], size: int) -> Result:
        pool = self._large if size > LARGE_BYTES else self._small

        def plan() -> Result:
            if pool is self._small:
                self._planning_since[threading.get_ident()] = time.monotonic()
            try:
                with planner.sender.at_work():
                    return work(planner)
            finally:
                self._planning_since.pop(threading.get_ident(), None)

        try:
            return await asyncio.wrap_future(pool.submit(plan))
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"{error!s:.600}") from error

    async def route(self, request: RouteRequest, size: int) -> Json:
        prompt = request.messages or request.prompt
        if prompt is None or (request.messages and request.prompt):
            raise Refusal(400, "Pass either messages or a prompt.", None, "messages")
        with self.places(1):
            routed = await self.planned(self.planner(), lambda planner: planner.route(prompt), size)
        margin = routed.margin if len(routed.scores) > 1 else None
        return {"task": routed.task, "confidence": routed.confidence, "margin": margin, "scores": routed.scores}

    async def generate(
        self, request: ChatRequest | CompletionRequest, size: int, dropped: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Json]:
        """The whole answer, or the chunks of a stream. `size` is the request's, in bytes.

        `dropped()` returns once the client has gone. Nothing comes before the first token, so that an engine's
        failure can still set the status.
        """
        start = time.perf_counter()
        loop = asyncio.get_running_loop()
        planner = self.planner(request.prompt_cache_key)
        with self.places(request.n * (1 if isinstance(request, ChatRequest) else len(request.prompts))):
            plans = await self.planned(planner, partial(_plans, request), size)
        events: asyncio.Queue[Event] = asyncio.Queue()
        share = asyncio.Semaphore(max(self.settings.max_batch // 2, 1))  # which leaves places for other requests

        def tell(index: int, what: str | BaseException | None) -> None:
            loop.call_soon_threadsafe(events.put_nowait, (index, what))

        async def write(index: int) -> None:
            """One reply. A draft that ends in words gives way to the plan that follows it."""
            async with share:
                await asyncio.wrap_future(self.engine.submit(sequences[index]))
                while (draft := sequences[index]).goes_on:
                    plan = await self.planned(planner, partial(_plan_after, request, draft), size)
                    sequences[index] = sequence_of(index, plan)
                    sequences[index].is_cancelled = draft.is_cancelled
                    await asyncio.wrap_future(self.engine.submit(sequences[index]))

        def sequence_of(index: int, plan: Plan) -> SequenceState:
            return SequenceState(plan, partial(tell, index) if request.stream else None)

        def ended(index: int, task: asyncio.Task[None]) -> None:
            error = Refusal(503, "The server is stopping.") if task.cancelled() else task.exception()
            self._writing.discard(task)
            self._taken -= 1
            self.metrics.ended(sequences[index], time.perf_counter() - start, error is not None)
            events.put_nowait((index, error))

        def cancel(_: object = None) -> None:
            for sequence in sequences:
                sequence.is_cancelled = True

        sequences = [sequence_of(index, plan) for index, plan in enumerate(plans)]
        self._taken += len(sequences)  # until the engine is done with each, whatever becomes of this generator
        for index in range(len(sequences)):
            task = asyncio.create_task(write(index))
            task.add_done_callback(partial(ended, index))
            self._writing.add(task)
        (watching := asyncio.ensure_future(dropped())).add_done_callback(cancel)
        try:
            async for each in _answered(
                request, Answer(sequences, isinstance(request, ChatRequest), request.n), events
            ):
                yield each
        finally:
            cancel()
            watching.cancel()


def _plans(request: ChatRequest | CompletionRequest, planner: Planner) -> list[Plan]:
    if isinstance(request, ChatRequest):
        plans = [planner.chat(request)]
    else:
        plans = [planner.completion(request, text) for text in request.prompts]
    seeds = [None if request.seed is None else request.seed + copy for copy in range(request.n)]
    return [replace(plan, sampling=replace(plan.sampling, seed=seed)) for plan in plans for seed in seeds]


def _plan_after(request: ChatRequest | CompletionRequest, draft: SequenceState, planner: Planner) -> Plan:
    assert isinstance(request, ChatRequest) and draft.response is not None
    plan = planner.after(request, draft.plan, draft.response)
    return replace(plan, sampling=draft.plan.sampling, routing_seconds=draft.plan.routing_seconds)


async def _answered(
    request: ChatRequest | CompletionRequest, answer: Answer, events: asyncio.Queue[Event]
) -> AsyncIterator[Json]:
    left = len(answer.sequences)
    chunks = list(answer.first_chunks())
    while left:
        index, what = await events.get()
        if isinstance(what, BaseException):
            raise as_refusal(what)
        if what is None and answer.sequences[index].response is None:
            raise Refusal(499, "The client has gone.")
        left -= what is None
        if request.stream:
            chunks += answer.last_chunks(index) if what is None else [answer.text_chunk(index, what)]
            while chunks:
                yield chunks.pop(0) | ({"usage": None} if request.stream_options.include_usage else {})
    if not request.stream:
        yield answer.whole()
    elif request.stream_options.include_usage:
        yield answer.chunk() | {"usage": answer.usage()}
