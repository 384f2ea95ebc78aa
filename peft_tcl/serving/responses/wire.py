"""A request to `/v1/responses`, as the `Wire` that the service and the gateway work with."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from ...chat.responses import chat_request
from ..errors import Refusal
from ..protocol import MAX_MESSAGES, ChatRequest
from ..settings import ServeSettings
from ..wire import Json, event, parsed
from .history import History, entries_of
from .reader import ENDED, StreamedResponse, completion_of
from .request import ResponsesRequest
from .store import Store
from .writer import ResponseWriter

_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_CHAT_NAME = re.compile(r"^messages(?=:)|\bmax_tokens\b|\bresponse_format\b")


class ResponsesWire:
    """Make it with `of`, since it may wait for the disk."""

    def __init__(self, body: bytes, store: Store, settings: ServeSettings) -> None:
        self._body = body
        self._store = store
        self._settings = settings
        self._given = parsed(body) if len(body) <= settings.max_body_bytes else None
        self.fields: Json | None = None
        self.size = len(body)
        self._is_answered = False  # by the bank
        self._asked: ChatRequest | Refusal
        try:
            self._asked = self._read()
        except Refusal as refusal:
            self._asked = refusal
        self._forwarded = History(store, settings.max_forward_bytes).for_upstream(body) if settings.upstream else body

    @classmethod
    async def of(cls, body: bytes, store: Store, settings: ServeSettings) -> ResponsesWire:
        return await asyncio.to_thread(cls, body, store, settings)

    @property
    def is_background(self) -> bool:
        return bool(self._given and self._given.get("background"))

    def request(self) -> ChatRequest:
        if isinstance(self._asked, Refusal):
            raise self._asked
        return self._asked

    def worded(self, refusal: Refusal) -> Refusal:
        message = _CHAT_NAME.sub(lambda name: _NAMES[name[0]], str(refusal))
        return Refusal(refusal.status, message, refusal.code, _NAMES.get(str(refusal.param), refusal.param))

    async def whole(self, completion: Json) -> Json:
        self._writer.add(completion)
        await self._end()
        return self._writer.response

    def chunk(self, chunk: Json) -> str:
        self._writer.add(chunk)
        return self._events()

    async def ended(self) -> str:
        await self._end()
        return self._events()

    def failed(self, refusal: Refusal) -> str:
        self._writer.fail(refusal)
        return self._events()

    def forwarded(self) -> bytes:
        return self._forwarded

    def completion_in(self, content: bytes) -> Json | None:
        response = parsed(content)
        if response is None or "output" not in response:
            return None
        self._remember(response)
        return completion_of(response)

    def reader(self, stamp: Mapping[str, object] | None = None) -> StreamedResponse:
        return StreamedResponse(stamp, self._remember)

    def _read(self) -> ChatRequest:
        """It sets `fields` even for a request that the bank cannot honour, since the upstream may."""
        if len(self._body) > self._settings.max_body_bytes:
            raise Refusal(413, "The request is too large for the bank.", "request_too_large")
        given = self._given or {}
        notes: list[str] = []
        if given and not (given.get("conversation") or given.get("prompt")):
            with suppress(Refusal):  # which is raised below, unless the request has a plainer fault
                self.fields = self._chat_fields(given, notes)
        request = ResponsesRequest.read(self._body)
        fields = self.fields or self._chat_fields(given, notes)
        if notes:
            message = "The input has a built-in or a custom tool's item. Only functions can be read."
            raise Refusal(400, message, "unsupported_parameter", "input")
        self._writer = ResponseWriter(request)
        own: Json = {"prompt_cache_key": request.prompt_cache_key, "stream_options": {"include_usage": True}}
        if given.get("tools") == []:  # which offers none, where without `tools` a task has those that it learned
            own["tools"] = []
        return ChatRequest.read(msgspec.json.encode(fields | own))

    def _chat_fields(self, given: Json, notes: list[str]) -> Json:
        history = History(self._store, self._settings.max_body_bytes)
        items = history.items(given)
        self.size = len(self._body) + history.bytes_read
        if len(items) > MAX_MESSAGES:
            raise Refusal(400, f"The conversation has more than {MAX_MESSAGES} items. Send fewer.", None, "input")
        try:
            return chat_request(given | {"input": items}, notes.append)
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"input: {error!s:.600}", None, "input") from None

    async def _end(self) -> None:
        """It is kept before the client knows that it has ended, and so before that can refer to it."""
        self._is_answered = True
        self._writer.end()
        await self._store.keep(entries_of(self._given or {}, self._writer.response))

    def _events(self) -> str:
        return "".join(event(each, each["type"]) for each in self._writer.events())

    def _remember(self, response: Json) -> None:
        """The upstream's, so that the bank and the record can follow a client that refers to it.

        Not an audit's, whose id no client gets, and which so none could delete.
        """
        if self._given and not (self._is_answered or self._given.get("prompt")) and response.get("status") in ENDED:
            with suppress(RecursionError):
                self._store.remember(entries_of(self._given, response))
