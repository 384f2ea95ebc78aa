"""Chat Completions as they pass through: what the bank may make of a request, and a stream as the reply that it is."""

from __future__ import annotations

from collections.abc import Mapping

from .errors import Refusal
from .json_members import with_members
from .protocol import ChatRequest
from .settings import ServeSettings
from .wire import Json, StreamReader, event, parsed

_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")


class ChatWire:
    """The `Wire` that has nothing to translate."""

    def __init__(self, body: bytes, settings: ServeSettings) -> None:
        self._body = body
        self.size = len(body)
        self._is_too_large = self.size > settings.max_body_bytes

    @property
    def fields(self) -> Json | None:
        return None if self._is_too_large else parsed(self._body)

    def request(self) -> ChatRequest:
        if self._is_too_large:
            raise Refusal(413, "The request is too large for the bank.", "request_too_large")
        return ChatRequest.read(self._body)

    def worded(self, refusal: Refusal) -> Refusal:
        return refusal

    async def whole(self, completion: Json) -> Json:
        return completion

    def chunk(self, chunk: Json) -> str:
        return event(chunk)

    async def ended(self) -> str:
        return "data: [DONE]\n\n"

    def failed(self, refusal: Refusal) -> str:
        return event(refusal.body)

    def forwarded(self) -> bytes:
        return self._body

    def completion_in(self, content: bytes) -> Json | None:
        found = parsed(content)
        return found if found and "choices" in found and not found.get("error") else None

    def reader(self, stamp: Mapping[str, object] | None = None) -> StreamedReply:
        return StreamedReply(stamp)


def is_finished(completion: Json | None) -> bool:
    """Whether it is a reply whose choices have all come to an end."""
    choices = completion.get("choices") if completion and not completion.get("error") else None
    if not choices or not isinstance(choices, list):
        return False
    has_messages = all(isinstance(each, dict) and isinstance(each.get("message"), dict) for each in choices)
    return has_messages and all(each.get("finish_reason") not in (None, "", "error") for each in choices)


class StreamedReply(StreamReader):
    """Puts a stream's chunks together, and stamps each."""

    def __init__(self, stamp: Mapping[str, object] | None = None) -> None:
        super().__init__(stamp)
        self._head: Json = {}
        self._choices: dict[int, Json] = {}
        self._calls: dict[tuple[int, object], Json] = {}  # the latest, by its choice and its index

    def add(self, chunk: Json) -> None:
        self._head |= {name: chunk[name] for name in ("id", "created", "model", "usage") if chunk.get(name)}
        if chunk.get("error"):
            self._head["error"] = "The stream has an error."
        try:
            for choice in chunk.get("choices") or ():
                self._add_choice(choice)
        except (TypeError, AttributeError):
            self._head["error"] = "A chunk of the stream cannot be read."

    @property
    def completion(self) -> Json | None:
        """As it would have come without `stream`, as far as it has come."""
        choices = list(self._choices.values())
        return self._head | {"object": "chat.completion", "choices": choices} if choices else None

    def read(self, data: bytes) -> bytes:
        chunk = parsed(data)
        self.add({"error": True} if chunk is None else chunk)
        return with_members(data, self.stamp) if self.stamp and chunk and "choices" in chunk else data

    def _add_choice(self, given: Json) -> None:
        index = given.get("index") or 0
        blank = {"index": index, "message": {"role": "assistant", "content": None}, "finish_reason": None}
        choice = self._choices.setdefault(index, blank)
        choice["finish_reason"] = given.get("finish_reason") or choice["finish_reason"]
        message = choice["message"]
        delta = given.get("delta") or {}
        for name in _TEXTS:
            if delta.get(name):
                message[name] = (message.get(name) or "") + delta[name]
        if delta.get("function_call"):
            _extend(message.setdefault("function_call", {"name": "", "arguments": ""}), delta["function_call"])
        for piece in delta.get("tool_calls") or ():
            call = self._calls.get((index, piece.get("index")))
            # Some providers give all calls one index, or none, and tell them apart by their ids.
            if call is None or (piece.get("id") and call["id"] and piece["id"] != call["id"]):
                call = {"id": None, "type": piece.get("type") or "function", "function": {"name": "", "arguments": ""}}
                self._calls[index, piece.get("index")] = call
                message.setdefault("tool_calls", []).append(call)
            call["id"] = call["id"] or piece.get("id")
            _extend(call["function"], piece.get("function") or {})


def _extend(function: Json, piece: Json) -> None:
    if piece.get("name") != function["name"]:  # Some providers repeat the name with every piece.
        function["name"] += piece.get("name") or ""
    function["arguments"] += piece.get("arguments") or ""
