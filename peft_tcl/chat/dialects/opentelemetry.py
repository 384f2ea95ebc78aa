"""The messages of OpenTelemetry's conventions for generative AI: typed parts, and the events that came before them."""

from ..lookup import Object, as_object, at, first, objects, text_at
from . import Call, Dialect, Hosted, Medium, Part, Result, Text, Thought, register_dialect

EVENT_ROLES = {
    **{f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")},
    "gen_ai.choice": "assistant",
}
_MEDIA = ("blob", "uri", "binary", "image-url", "audio-url", "video-url", "document-url")


def message(event: Object) -> Object | None:
    name = text_at(event, "event.name")
    if "gen_ai.event.content" in event:  # Semantic Kernel
        return {"event.name": name, "role": event.get("role"), **as_object(event["gen_ai.event.content"])}
    if name in EVENT_ROLES:
        return _event_message(event, EVENT_ROLES[name])
    content = event.get("content")
    calls = objects(content) if isinstance(content, str) and content.startswith('[{"') else []
    if calls and not event.get("tool_call_id") and all(_is_call(call) for call in calls):  # Koog
        return {**event, "role": "assistant", "content": None, "tool_calls": calls}
    return None


def part(given: Object) -> Part | None:
    kind = text_at(given, "type")
    if kind == "text" and "text" not in given and "content" in given:
        return Text(text_at(given, "content"))
    if kind in ("reasoning", "thinking"):
        return Thought(text_at(given, "content", kind, "text"))
    if kind.startswith("server_tool_") or (kind.startswith("tool_call") and given.get("builtin")):
        return Hosted()
    if kind == "tool_call" and "name" in given:
        return Call(_id(given), given["name"], first(given, "arguments", "args"))
    if kind == "tool_call_response":
        content = first(given, "response", "result")
        if at(content, "type") == "function_result":  # Microsoft's Agent Framework
            content = first(content, "result", "exception")
        return Result(_id(given), given.get("name"), content)
    return Medium(text_at(given, "modality") or "file") if kind in _MEDIA else None


def _event_message(event: Object, role: str) -> Object:
    turn = {key: value for key, value in event.items() if "." not in key and key not in ("message", "index")}
    message = event.get("message")
    inner = as_object(message)
    if not inner.keys().isdisjoint(("role", "content", "tool_calls")):
        turn |= {key: value for key, value in inner.items() if value}
    elif message:
        turn["content"] = message
    if role == "tool" and turn.get("id"):
        turn["tool_call_id"] = turn.pop("id")
    if isinstance(turn.get("content"), str) and any(_is_block(each) for each in objects(turn["content"])):
        turn["content"] = objects(turn["content"])
    return {"content": None, **turn, "role": turn.get("role") or role}


def _is_block(given: Object) -> bool:
    """A span's event cannot hold a list of objects, so Strands writes its blocks as JSON text."""
    return len(given) == 1 and not given.keys().isdisjoint(("text", "toolUse", "toolResult"))


def _is_call(call: Object) -> bool:
    return call.keys() == {"id", "type", "function"} and "arguments" in as_object(call["function"])


def _id(given: Object) -> object:
    identity = given.get("id")
    return identity[-1] if isinstance(identity, list) and identity else identity


register_dialect(Dialect(message, part))
