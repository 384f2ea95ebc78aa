"""OpenAI's Chat Completions and Responses APIs, which most gateways and engines also speak."""

from typing import Any

from ..lookup import Object, as_list, at, first, objects, text_at
from ..messages import Note
from ..responses import chat_request, chat_tools, is_item
from . import Dialect, Response, register_dialect

_REPEATED = ("instructions", "tools", "previous_response_id", "conversation")


def tools(tool: Object) -> list[Any] | None:
    return chat_tools([tool]) if tool.get("type") == "namespace" else None


def request(body: Object, note: Note) -> Object | None:
    given = body.get("input")
    is_input = isinstance(given, str) or any(is_item(item) or "role" in item for item in objects(given))
    if body.get("messages") or not is_input:
        return None
    if isinstance(given, str) and at(next(iter(objects(given)), None), "role"):
        body = {**body, "input": as_list(given)}
    if at(body, "prompt", "id"):
        note("a stored 'prompt' is not in the log, so its text is not learned from")
    kept = {name: body.get(name) for name in ("previous_response_id", "conversation", "safety_identifier")}
    return chat_request(body, note) | kept


def response(body: Object) -> Response | None:
    identity = text_at(body, "id")
    choices = objects(body.get("choices"))
    if choices and not choices[0].keys().isdisjoint(("message", "delta", "finish_reason")):
        chosen = choices[0]
        message = chosen.get("message")
        if not message and isinstance(chosen.get("text"), str):
            message = {"role": "assistant", "content": chosen["text"]}
        if not message and first(chosen, "finish_reason") != "content_filter":
            raise ValueError("the response has no 'message' in its 'choices'. Log whole replies, not streamed pieces.")
        reason = text_at(chosen, "finish_reason")
        return Response(as_list(message), reason, identity, len(choices), time=body.get("created"))
    if body.get("object") == "response" or any(_is_output(item) for item in objects(body.get("output"))):
        request = {name: body[name] for name in _REPEATED if body.get(name)}
        output = as_list(body.get("output"))
        return Response(output, text_at(body, "status"), identity, request=request, time=body.get("created_at"))
    return None


def _is_output(item: Object) -> bool:
    return is_item(item) or (item.get("type") == "message" and item.get("role") == "assistant")


register_dialect(Dialect(tools=tools, request=request, response=response))
