"""Serve in front of an upstream: answer a request from the bank where that is proved, and relay all the rest."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial

import httpx2
from fastapi import Request, Response

from .answers import LOCAL, UPSTREAM, Answer, stamp_headers
from .chat_wire import is_finished
from .connection import LiveResponse, Outlet, until_dropped
from .errors import Refusal
from .handover import Attempt, HandOver, Reason
from .json_members import with_members
from .ledger import Exchange, Ledger
from .protocol import ChatRequest
from .service import Service
from .upstream import Headers, Upstream
from .wire import Json, StreamReader, Wire

logger = logging.getLogger(__name__)

MAX_AUDITS = 256  # that wait for the upstream
CLOSING_SECONDS = 2  # for those, and for the bank's work under `shadow`
JSON = (b"content-type", b"application/json")
STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Gateway:
    def __init__(self, service: Service, ledger: Ledger) -> None:
        self._settings = service.settings
        self._metrics = service.metrics
        self._ledger = ledger
        self._upstream = Upstream(service.settings)
        self.handover = HandOver(service, ledger.audits)
        self._later: set[asyncio.Task[None]] = set()  # work that no client waits for

    def exchange(self, request: Request, wire: Wire) -> Response:
        """For a request that the bank may answer, and that is recorded."""
        return LiveResponse(partial(self._exchange, request, wire))

    def other(self, request: Request, body: bytes) -> Response:
        """For any other, which is only relayed."""

        async def relay(outlet: Outlet) -> None:
            with until_dropped(request):
                await self._relay(request, body, outlet)

        return LiveResponse(relay)

    async def close(self) -> None:
        if self._later:
            await asyncio.wait(self._later, timeout=CLOSING_SECONDS)
        for task in self._later:
            task.cancel()
        await asyncio.gather(*self._later, return_exceptions=True)
        await self._upstream.close()

    async def _exchange(self, request: Request, wire: Wire, outlet: Outlet) -> None:
        """The exchange is settled once, whatever becomes of it: here, or at the end of the work that outlasts it."""
        asked = None
        with suppress(Refusal):  # The upstream may honour what the bank cannot, or does not know.
            asked = wire.request()
        exchange = self._ledger.begin(wire.fields)
        later = None
        try:
            with until_dropped(request):
                if self._settings.shadow:
                    later = self._spawn(self._try(exchange, asked, wire.size))
                else:
                    await self._try(exchange, asked, wire.size)
                if asked and not later and exchange.attempt and exchange.attempt.has_passed:
                    exchange.is_drawn &= len(self._later) < MAX_AUDITS
                    later = self._spawn(self._audit(request, wire, exchange)) if exchange.is_drawn else None
                    await self._answer(asked, wire, outlet, exchange)
                else:
                    await self._relay(request, wire.forwarded(), outlet, exchange, wire)
        finally:
            if later and not later.done():
                later.add_done_callback(lambda _: self._ledger.settle(exchange))
            else:
                self._ledger.settle(exchange)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._later.add(task)
        task.add_done_callback(self._later.discard)
        return task

    async def _try(self, exchange: Exchange, asked: ChatRequest | None, size: int) -> None:
        with self._metrics.trying.time():
            attempt = await self.handover.attempt(asked, size) if asked else Attempt(Reason.UNSUPPORTED)
        exchange.attempt = attempt
        if attempt.reply:
            exchange.bank_response = Answer([attempt.reply], is_chat=True, copies=1).whole()

    async def _answer(self, asked: ChatRequest, wire: Wire, outlet: Outlet, exchange: Exchange) -> None:
        """Even a stream is sent in one piece, now that it is known to be the answer."""
        assert exchange.attempt and exchange.attempt.reply and exchange.bank_response
        exchange.source = LOCAL
        exchange.status = 200
        exchange.outcome = "complete"
        headers = _headers_of(self._stamp(exchange), exchange.attempt.reason)
        if not asked.stream:
            whole = await wire.whole(exchange.bank_response)
            return await outlet.whole(200, [JSON, *headers], json.dumps(whole).encode())
        answer = Answer([exchange.attempt.reply], is_chat=True, copies=1)
        chunks = [*answer.first_chunks(), *answer.last_chunks(0)]
        if asked.stream_options.include_usage:
            chunks = [*(each | {"usage": None} for each in chunks), answer.chunk() | {"usage": answer.usage()}]
        events = "".join(map(wire.chunk, chunks)) + await wire.ended()
        await outlet.whole(200, [*STREAM, *headers], events.encode())

    async def _audit(self, request: Request, wire: Wire, exchange: Exchange) -> None:
        """Ask the upstream too, after the client has been given the bank's answer."""
        try:
            async with self._upstream.asked(request, wire.forwarded()) as response:
                self._metrics.upstream.labels(response.status_code).inc()
                content = await response.aread()
        except Refusal as refusal:
            self._metrics.upstream.labels(refusal.code).inc()
            return
        if response.is_success and _is_stream(response):
            streamed = wire.reader()
            streamed.feed(content + b"\n")
            exchange.response = streamed.completion
        elif response.is_success:
            exchange.response = wire.completion_in(content)

    def _stamp(self, exchange: Exchange) -> Json:
        """Under `shadow` the reply does not wait for the bank, and so says nothing of it."""
        attempt = None if self._settings.shadow else exchange.attempt
        return {
            "source": exchange.source,
            "task": attempt and attempt.task,
            "confidence": attempt and attempt.confidence,
        }

    async def _relay(
        self, request: Request, body: bytes, outlet: Outlet, exchange: Exchange | None = None, wire: Wire | None = None
    ) -> None:
        stamp = self._stamp(exchange) if exchange else {"source": UPSTREAM}
        reason = exchange.attempt.reason if exchange and exchange.attempt and not self._settings.shadow else None
        own_headers = _headers_of(stamp, reason)
        try:
            async with self._upstream.asked(request, body) as response:
                self._metrics.upstream.labels(response.status_code).inc()
                headers = [*self._upstream.headers_of(response), *own_headers]
                if not response.is_success:
                    content = self._upstream.without_key(await response.aread())
                    _failed(exchange, response.status_code)
                    await outlet.whole(response.status_code, headers, content)
                elif exchange is None or wire is None:
                    await _relay_bytes(response, headers, outlet)
                elif _is_stream(response):
                    await _relay_stream(response, headers, outlet, exchange, wire.reader(stamp))
                else:
                    await _relay_whole(response, headers, outlet, exchange, wire, stamp)
        except Refusal as refusal:
            self._metrics.upstream.labels(refusal.code or refusal.status).inc()
            logger.warning(str(refusal))
            if not outlet.has_begun:
                _failed(exchange, refusal.status)
                self._metrics.errors.labels(refusal.status).inc()
                await outlet.whole(refusal.status, [JSON, *own_headers], json.dumps(refusal.body).encode())


async def _relay_bytes(response: httpx2.Response, headers: Headers, outlet: Outlet) -> None:
    await outlet.begin(response.status_code, headers)
    async for data in response.aiter_bytes():
        await outlet.write(data)
    await outlet.end()


async def _relay_whole(
    response: httpx2.Response, headers: Headers, outlet: Outlet, exchange: Exchange, wire: Wire, stamp: Json
) -> None:
    content = await response.aread()
    exchange.status = response.status_code
    exchange.response = wire.completion_in(content)
    exchange.outcome = "complete" if is_finished(exchange.response) else "failed"
    await outlet.whole(response.status_code, headers, with_members(content, stamp) if exchange.response else content)


async def _relay_stream(
    response: httpx2.Response, headers: Headers, outlet: Outlet, exchange: Exchange, streamed: StreamReader
) -> None:
    """A client may hang up at the last chunk, so the reply itself tells whether it is whole."""
    exchange.status = response.status_code
    try:
        await outlet.begin(response.status_code, headers)
        async for data in response.aiter_bytes():
            await outlet.write(streamed.feed(data))
        exchange.outcome = "cut"
        await outlet.end(streamed.feed(b"\n")[:-1])
    except httpx2.HTTPError:
        exchange.outcome = "cut"
        raise
    finally:
        exchange.response = streamed.completion
        if is_finished(exchange.response):
            exchange.outcome = "complete"


def _failed(exchange: Exchange | None, status: int) -> None:
    if exchange:
        exchange.status = status
        exchange.outcome = "failed"


def _is_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


def _headers_of(stamp: Json, reason: Reason | None) -> Headers:
    return [(name.encode(), value.encode()) for name, value in stamp_headers(stamp | {"reason": reason}).items()]
