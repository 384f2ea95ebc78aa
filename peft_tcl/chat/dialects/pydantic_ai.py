"""Pydantic AI's own messages, as `all_messages_json` writes them."""

from typing import Any

from ..lookup import Object, as_list, objects, text_at
from . import Call, Dialect, Hosted, Medium, Part, Result, Text, Thought, as_text_parts, register_dialect


def message(given: Object) -> Object | None:
    if given.get("kind") not in ("request", "response") or "parts" not in given:
        return None
    if given["kind"] == "response":
        return {"role": "assistant", "content": as_list(given["parts"]), "finish_reason": given.get("finish_reason")}
    system = [given["instructions"]] if given.get("instructions") else []
    content: list[Any] = []
    for each in objects(given["parts"]):
        prompt = each.get("content")
        if each.get("part_kind") == "system-prompt":
            system.append(prompt)
        elif each.get("part_kind") == "user-prompt":
            content += prompt if isinstance(prompt, list) else [prompt]
        else:
            content.append(each)
    return {"role": "user", "content": as_text_parts(content), "system": as_text_parts(system)}


def part(given: Object) -> Part | None:
    kind = text_at(given, "part_kind")
    content = given.get("content")
    if kind == "text":
        return Text(text_at(given, "content"))
    if kind == "thinking":
        return Thought(text_at(given, "content"))
    if kind == "tool-call":
        return Call(given.get("tool_call_id"), given.get("tool_name"), given.get("args"))
    if kind == "retry-prompt" and not given.get("tool_name"):
        return Text(str(content))
    if kind in ("tool-return", "retry-prompt"):
        is_error = kind == "retry-prompt" or given.get("outcome") == "failed"
        return Result(given.get("tool_call_id"), given.get("tool_name"), content, is_error)
    if kind.startswith("builtin-"):
        return Hosted()
    is_medium = kind == "file" or text_at(given, "kind").endswith(("-url", "binary"))
    return Medium("file") if is_medium else None


def tools(tool: Object) -> list[Any] | None:
    if "parameters_json_schema" not in tool:
        return None
    return [
        {"name": tool.get("name"), "description": tool.get("description"), "parameters": tool["parameters_json_schema"]}
    ]


register_dialect(Dialect(message, part, tools))
