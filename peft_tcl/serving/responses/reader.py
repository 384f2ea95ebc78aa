"""The upstream's response, whole or streamed, as a chat completion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from ...chat.lookup import as_object, at, objects, text_at
from ...chat.responses import chat_messages
from ..json_members import with_members
from ..wire import Json, StreamReader, parsed

ENDED = ("completed", "incomplete")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_KNOWN_ITEMS = ("message", "function_call", "reasoning")
_COUNTS = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "total_tokens": "total_tokens"}


def completion_of(response: Json) -> Json:
    """Its message has the weight 0 if it rests on what a chat cannot hold, such as the provider's web search."""
    message = _message(response.get("output"))
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(response, message)}
    completion = {"id": response.get("id"), "created": response.get("created_at"), "model": response.get("model")}
    if isinstance(response.get("usage"), dict):
        completion["usage"] = {name: response["usage"].get(theirs) for name, theirs in _COUNTS.items()}
    return completion | {"object": "chat.completion", "choices": [choice]}


def _finish_reason(response: Json, message: Json) -> str | None:
    status = response.get("status")
    if response.get("error") or status in ("failed", "cancelled"):
        return "error"
    if status == "incomplete":
        return "content_filter" if at(response, "incomplete_details", "reason") == "content_filter" else "length"
    if status == "completed":
        return "tool_calls" if message.get("tool_calls") else "stop"
    return None


def _message(output: object) -> Json:
    items = objects(output)
    known = [item for item in items if item.get("type") in _KNOWN_ITEMS]
    message: Json = {"role": "assistant", "content": None}
    turns = []
    with suppress(ValueError):
        turns = chat_messages(known)
    message |= turns[0] if turns else {}
    if len(known) < len(items) or len(turns) > 1:
        message["weight"] = 0
    if isinstance(message["content"], list):
        parts = objects(message["content"])
        for name, key in (("content", "text"), ("refusal", "refusal")):
            message[name] = "\n".join(filter(None, (text_at(part, key) for part in parts))) or None
    return message


class StreamedResponse(StreamReader):
    """The last event has the whole response. Until then, it is the items that are done.

    Args:
        on_end: Gets that response, before the client does.
    """

    def __init__(self, stamp: Mapping[str, object] | None, on_end: Callable[[Json], None]) -> None:
        super().__init__(stamp)
        self._on_end = on_end
        self._response: Json | None = None
        self._items: list[object] = []
        self._has_failed = False

    @property
    def completion(self) -> Json | None:
        if self._response is None:
            return None
        return completion_of(self._whole | ({"status": "failed"} if self._has_failed else {}))

    @property
    def _whole(self) -> Json:
        """Some providers leave the items out of the last event."""
        response = self._response or {}
        return response | {"output": response.get("output") or self._items}

    def read(self, data: bytes) -> bytes:
        event = parsed(data) or {"type": "error"}
        kind = event.get("type")
        self._has_failed |= kind == "error" or bool(event.get("error"))
        if kind == "response.output_item.done":
            self._items.append(as_object(event.get("item")))
        if not isinstance(event.get("response"), dict):
            return data
        self._response = event["response"]
        if kind in _LAST_EVENTS:
            self._on_end(self._whole)
        return with_members(data, {"response": {**event["response"], **self.stamp}}) if self.stamp else data
