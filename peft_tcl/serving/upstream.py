"""The connection to the upstream: the OpenAI-compatible endpoint that gets whatever the bank does not answer."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import unquote

import anyio
import httpx2
from fastapi import Request

from .access import is_loopback
from .errors import Refusal
from .json_members import with_members
from .settings import ServeSettings

CONNECT_SECONDS = 10
IDLE_SECONDS = 4  # of a kept connection. Uvicorn, and so vLLM, closes one after 5.
# The paths whose model `upstream_model` replaces.
GENERATING = ("chat/completions", "completions", "responses", "responses/compact", "responses/input_tokens")
# A client's key may be in any header, so only these are sent on.
SENT_ON = (
    *("accept", "content-type", "content-encoding", "user-agent", "via"),
    *("openai-beta", "idempotency-key", "x-client-request-id", "traceparent", "tracestate"),
)
# These describe the connection, the body as it travelled, or the upstream's own site.
NOT_RETURNED = (
    *(b"connection", b"keep-alive", b"proxy-", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"content-length", b"content-encoding", b"content-digest", b"content-md5", b"date", b"server"),
    *(b"set-cookie", b"alt-svc", b"strict-transport-security", b"access-control-", b"x-peft-tcl-"),
)
MIN_HIDDEN_CHARACTERS = 8  # A shorter key is a placeholder, such as "none", and may be a word of an error's message.

Headers = list[tuple[bytes, bytes]]


class Upstream:
    """Nothing is retried, since the clients do that, and no redirect is followed."""

    def __init__(self, settings: ServeSettings) -> None:
        self._url = httpx2.URL(str(settings.upstream))
        self._key = (settings.upstream_api_key or "").strip()
        self._model = settings.upstream_model
        self._timeout = settings.upstream_timeout
        self._via = f"1.1 peft-tcl-{secrets.token_hex(4)}"
        self._client = httpx2.AsyncClient(
            timeout=httpx2.Timeout(self._timeout, connect=min(self._timeout, CONNECT_SECONDS)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=IDLE_SECONDS),
            trust_env=not (self._url.host == "localhost" or is_loopback(self._url.host)),  # for HTTPS_PROXY
        )
        self.close = self._client.aclose

    @asynccontextmanager
    async def asked(self, request: Request, body: bytes) -> AsyncIterator[httpx2.Response]:
        """Its response to a client's request, still unread. A failure of the connection is a `Refusal`."""
        outgoing = self._outgoing(request, body)
        try:
            response = await self._client.send(outgoing, stream=True)
            try:
                yield response
            finally:
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except httpx2.TimeoutException as error:
            raise Refusal(504, "The upstream did not answer in time.", "upstream_timeout") from error
        except httpx2.HTTPError as error:
            cause = self.without_key(f"{type(error).__name__}: {error}".encode()).decode()
            raise Refusal(502, f"The connection to the upstream failed ({cause:.300}).", "upstream_failed") from error

    def without_key(self, content: bytes) -> bytes:
        """Some providers quote the key that they refuse."""
        return content.replace(self._key.encode(), b"***") if len(self._key) >= MIN_HIDDEN_CHARACTERS else content

    def headers_of(self, response: httpx2.Response) -> Headers:
        """Those that the client gets."""
        headers = [(name.lower(), self.without_key(value)) for name, value in response.headers.raw]
        return [(name, value) for name, value in headers if not name.startswith(NOT_RETURNED)]

    def _outgoing(self, request: Request, body: bytes) -> httpx2.Request:
        """Not built by the HTTP client, which would add the cookies that other requests have been given."""
        headers = [(name, value) for name, value in request.headers.raw if name.decode("latin-1") in SENT_ON]
        if any(self._via.encode() in value for _, value in headers):
            raise Refusal(508, "The upstream leads back to this server. Correct --upstream.", "upstream_loop")
        headers.append((b"via", self._via.encode()))
        if self._key:
            headers.append((b"authorization", f"Bearer {self._key}".encode()))
        path = request.scope["raw_path"].decode("latin-1").partition("/v1/")[2]
        if self._model and request.method == "POST" and path in GENERATING:
            body = with_members(body, {"model": self._model})
        url = self._url_of(path, request.scope["query_string"])
        return httpx2.Request(request.method, url, headers=headers, content=body)

    def _url_of(self, path: str, query: bytes) -> httpx2.URL:
        """Always under the upstream's own path, since the key must reach nothing else on its host."""
        unknown = Refusal(404, "There is no such path under /v1/.")
        if not path or ".." in unquote(path):
            raise unknown
        root = self._url.raw_path.decode().partition("?")[0].rstrip("/") or "/v1"
        queries = b"&".join(filter(None, [self._url.query, query]))
        try:
            return self._url.copy_with(path=f"{root}/{path}", query=queries or None)
        except (httpx2.InvalidURL, UnicodeError):
            raise unknown from None
