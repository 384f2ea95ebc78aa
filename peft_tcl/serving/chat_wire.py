"""Chat Completions as they pass through: what the bank may make of a request, and a stream as the reply that it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from .errors import Refusal
from .json_members import with_members
from .protocol import ChatRequest

Json = dict[str, Any]

# These tell a provider how to work or what to keep, and change no call.
HINTS = (
    *("reasoning_effort", "verbosity", "prediction", "service_tier", "store", "metadata"),
    *("prompt_cache_retention", "prompt_cache_options"),
)
_TEXTS = ("content", "refusal", "reasoning_content", "reasoning")


def parsed(body: bytes) -> Json | None:
    """None unless it is a JSON object."""
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        return None


def chat_request(fields: Json | None) -> ChatRequest | None:
    """None if the request has anything that the bank cannot honour or does not know, which the upstream may."""
    if fields is None:
        return None
    kept = {name: value for name, value in fields.items() if name not in HINTS}
    if isinstance(kept.get("stream_options"), dict):
        kept["stream_options"] = kept["stream_options"] | {"include_obfuscation": False}
    try:
        return ChatRequest.read(msgspec.json.encode(kept))
    except (Refusal, RecursionError):
        return None


def is_finished(completion: Json | None) -> bool:
    """Whether it is a reply whose choices have all come to an end."""
    choices = completion.get("choices") if completion and not completion.get("error") else None
    if not choices or not isinstance(choices, list):
        return False
    has_messages = all(isinstance(each, dict) and isinstance(each.get("message"), dict) for each in choices)
    return has_messages and all(each.get("finish_reason") not in (None, "", "error") for each in choices)


def event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"


class StreamedReply:
    """Reads a stream's bytes as they pass, and puts its chunks together.

    Args:
        stamp: Members to add to each chunk.
    """

    def __init__(self, stamp: Mapping[str, object] | None = None) -> None:
        self._stamp = stamp
        self.rest = b""  # the start of a line
        self._head: Json = {}
        self._choices: dict[int, Json] = {}
        self._calls: dict[tuple[int, object], Json] = {}  # the latest, by its choice and its index

    def feed(self, data: bytes) -> bytes:
        """The lines that `data` completes, stamped."""
        lines = (self.rest + data).splitlines(keepends=True)
        self.rest = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        return b"".join(map(self._line, lines))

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

    def _line(self, line: bytes) -> bytes:
        data = line.removeprefix(b"data:")
        if data == line or data.strip() in (b"", b"[DONE]"):
            return line
        chunk = parsed(data)
        self.add({"error": True} if chunk is None else chunk)
        return b"data:" + with_members(data, self._stamp) if self._stamp and chunk and "choices" in chunk else line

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
