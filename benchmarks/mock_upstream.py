"""A stand-in for a hosted model, which answers as OpenAI's API does, or fails as a request tells it to."""

import asyncio
import json
from collections import deque
from collections.abc import Callable

from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

WORDS = {"role": "assistant", "content": "The upstream says so."}
USAGE = {"prompt_tokens": 7, "completion_tokens": 5, "total_tokens": 12}


def told(behaviour: str) -> dict[str, str]:
    """The header that chooses a behaviour of `MockUpstream`. It is one that our server sends on."""
    return {"x-client-request-id": behaviour}


def chunks_of(message: dict) -> list[dict]:
    """In pieces of three characters, with the usage last."""

    def pieces(text):
        return [text[start : start + 3] for start in range(0, len(text), 3)]

    deltas = [{"role": "assistant"}, *({"content": piece} for piece in pieces(message["content"] or ""))]
    for index, call in enumerate(message.get("tool_calls") or ()):
        function = call["function"]
        deltas.append({"tool_calls": [{"index": index, **call, "function": function | {"arguments": ""}}]})
        for piece in pieces(function["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    choices = [[{"index": 0, "delta": delta, "finish_reason": None}] for delta in deltas]
    choices.append([{"index": 0, "delta": {}, "finish_reason": _finish_reason(message)}])
    head = {"id": "up-1", "object": "chat.completion.chunk", "created": 1, "model": "large"}
    return [*(head | {"choices": each} for each in choices), head | {"choices": [], "usage": USAGE}]


def _finish_reason(message: dict) -> str:
    return "tool_calls" if message.get("tool_calls") else "stop"


class MockUpstream:
    """An ASGI app. A request is `told` one of these, or else answered at once.

    - a status, such as `429`: that error, with `Retry-After`, and quoting the key.
    - `slow`: the answer, after `slow_seconds`.
    - `silent`: nothing, until the caller leaves.
    - `stalls`, `breaks`, `ends`: half a stream, and then silence, a broken connection, or a clean end.

    Attributes:
        reply: Gives the assistant's message for a request's messages.
        seen: The last requests, each with its body.
        left: How many callers have left a request that was silent or had stalled.
    """

    def __init__(self, reply: Callable[[list[dict]], dict] = lambda messages: WORDS, slow_seconds: float = 0.3):
        self.reply = reply
        self.slow_seconds = slow_seconds
        self.seen: deque[tuple[Request, bytes]] = deque(maxlen=100)
        self.left = 0

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        body = await request.body()
        self.seen.append((request, body))
        behaviour = request.headers.get("x-client-request-id", "")
        if behaviour == "slow":
            await asyncio.sleep(self.slow_seconds)
        if behaviour in ("stalls", "breaks", "ends"):
            await send(
                {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}
            )
            events = self._events(json.loads(body))
            half = "".join(events[: len(events) // 2]).encode()
            await send({"type": "http.response.body", "body": half, "more_body": behaviour != "ends"})
        if behaviour in ("silent", "stalls"):
            await receive()
            self.left += 1
        elif behaviour not in ("breaks", "ends"):
            await self._response(request, body, behaviour)(scope, receive, send)

    def _response(self, request: Request, body: bytes, behaviour: str) -> Response:
        headers = {"x-request-id": "r1", "set-cookie": "visitor=1"}
        if behaviour.isdigit():
            error = {"message": f"No luck with {request.headers.get('authorization')}.", "code": "mock"}
            return JSONResponse({"error": error}, int(behaviour), headers | {"Retry-After": "7"})
        if not request.url.path.endswith("/chat/completions"):
            return JSONResponse({"object": "list", "data": [{"id": "large", "embedding": [0.5]}]}, headers=headers)
        try:
            asked = json.loads(body)
        except ValueError:
            return JSONResponse({"error": {"message": "That is no JSON."}}, 400)
        if asked.get("stream"):

            async def events():
                for each in self._events(asked):
                    yield each

            return StreamingResponse(events(), headers=headers, media_type="text/event-stream")
        message = self.reply(asked["messages"])
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(message)}
        head = {"id": "up-1", "object": "chat.completion", "created": 1, "model": "large"}
        return JSONResponse(head | {"choices": [choice], "usage": USAGE}, headers=headers)

    def _events(self, asked: dict) -> list[str]:
        return [
            *(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks_of(self.reply(asked["messages"]))),
            "data: [DONE]\n\n",
        ]
