"""The client's side of a request: its body, its leaving, and a response that is sent as it comes."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from .errors import Refusal

BODY_SECONDS = 30


async def read_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(
        413, f"The request is larger than {limit} bytes, which is this server's limit.", "request_too_large"
    )
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive whole within {BODY_SECONDS} s.") from None
    return bytes(body)


async def dropped(request: Request) -> None:
    """Returns once the client has gone, or has its whole response."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


@contextmanager
def until_dropped(request: Request) -> Iterator[None]:
    """Cancel the block when the client goes. AnyIO's cancelling lets the HTTP client close its connections."""
    with anyio.CancelScope() as scope:
        watching = asyncio.ensure_future(dropped(request))
        watching.add_done_callback(lambda _: scope.cancel())
        try:
            yield
        finally:
            watching.cancel()


class Outlet:
    """Where a response goes. If it has begun and gets no `end`, the connection is broken, as the client then sees."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_begun = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, content: bytes) -> None:
        if content:
            await self._send({"type": "http.response.body", "body": content, "more_body": True})

    async def end(self, content: bytes = b"") -> None:
        await self._send({"type": "http.response.body", "body": content})

    async def whole(self, status: int, headers: list[tuple[bytes, bytes]], content: bytes) -> None:
        length = [(b"content-length", b"%d" % len(content))] if content else []
        await self.begin(status, [*headers, *length])
        await self.end(content)


class LiveResponse(Response):
    """A response whose status is not known yet. `work` writes all of it."""

    def __init__(self, work: Callable[[Outlet], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._work(Outlet(send))
