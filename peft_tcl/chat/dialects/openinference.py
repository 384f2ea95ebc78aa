"""OpenInference's messages, which Arize's instrumentations write for most frameworks."""

from typing import Any

from ..lookup import Object, as_object, at, first, objects, unflattened
from . import Dialect, register_dialect


def message(given: Object) -> Object | None:
    """Also unwraps a choice, which is a `message` with its `finish_reason`."""
    is_flat = any(key.startswith("message.") for key in given)
    inner = as_object(at(unflattened(given) if is_flat else given, "message"))
    if given.get("role") or not inner:
        return None
    turn = dict(inner)
    contents = [_unwrapped(each, "message_content") for each in objects(turn.pop("contents", None))]
    if contents:
        turn["content"] = [{"type": "text"} | each for each in contents if each.get("type") != "tool_use"]
    if turn.get("tool_calls"):
        turn["tool_calls"] = [_unwrapped(call, "tool_call") for call in objects(turn["tool_calls"])]
    name = turn.pop("function_call_name", None)
    arguments = turn.pop("function_call_arguments_json", None)
    if name:
        turn["function_call"] = {"name": name, "arguments": arguments}
    if turn.get("tool_call_id") and turn.get("role") in (None, "user"):  # Anthropic's results are the user's.
        turn["role"] = "tool"
    if turn.keys().isdisjoint(("role", "content", "tool_calls", "function_call")):
        return None
    reason = first(given, "finish_reason", "done_reason")
    return {"role": "assistant", "content": None, "finish_reason": reason} | turn


def tools(tool: Object) -> list[Any] | None:
    schema = at(tool, "tool", "json_schema") or tool.get("tool.json_schema")
    return [schema] if schema else None


def _unwrapped(given: Object, key: str) -> dict[str, Any]:
    is_flat = any(name.startswith(f"{key}.") for name in given)
    return dict(as_object(at(unflattened(given) if is_flat else given, key)) or given)


register_dialect(Dialect(message, tools=tools))
