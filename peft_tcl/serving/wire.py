"""What the server needs of an API, to answer it with chat completions, to relay it and to record it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec

from .errors import Refusal
from .protocol import ChatRequest

Json = dict[str, Any]


def parsed(body: bytes) -> Json | None:
    """None unless it is a JSON object."""
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def event(content: object, name: str | None = None) -> str:
    """A server-sent event."""
    data = f"data: {json.dumps(content)}\n\n"
    return f"event: {name}\n{data}" if name else data


class StreamReader:
    """Reads a stream's bytes as they pass. A subclass puts its events together.

    Args:
        stamp: Members to add to the reply that an event holds.
    """

    def __init__(self, stamp: Mapping[str, object] | None = None) -> None:
        self.stamp = stamp
        self._rest = b""  # the start of a line

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, stamped."""
        lines = (self._rest + data).splitlines(keepends=True)
        self._rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        return b"".join(map(self._line, lines))

    @property
    def completion(self) -> Json | None:
        """The reply as a chat completion, as far as it has come."""
        raise NotImplementedError

    def read(self, data: bytes) -> bytes:
        """Take an event's data, and give it stamped."""
        raise NotImplementedError

    def _line(self, line: bytes) -> bytes:
        data = line.removeprefix(b"data:")
        if data == line or data.strip() in (b"", b"[DONE]"):
            return line
        return b"data:" + self.read(data)


class Wire(Protocol):
    """One request, in the API that its client speaks."""

    @property
    def fields(self) -> Json | None:
        """The request as a chat completion's, for the record. None if it cannot be read as one."""

    @property
    def size(self) -> int:
        """In bytes, with the earlier turns that it refers to."""

    def request(self) -> ChatRequest:
        """What the bank is asked. A `Refusal` says what it cannot honour."""

    def worded(self, refusal: Refusal) -> Refusal:
        """With this API's names for the parameters."""

    async def whole(self, completion: Json) -> Json:
        """The bank's answer."""

    def chunk(self, chunk: Json) -> str:
        """The events for a chunk of the bank's answer."""

    async def ended(self) -> str:
        """The events after its last chunk."""

    def failed(self, refusal: Refusal) -> str:
        """The events that end a stream which cannot go on."""

    def forwarded(self) -> bytes:
        """The body for the upstream."""

    def completion_in(self, content: bytes) -> Json | None:
        """The upstream's answer as a chat completion. None for an error, which may come with the status 200."""

    def reader(self, stamp: Mapping[str, object] | None = None) -> StreamReader:
        """For the upstream's stream."""
