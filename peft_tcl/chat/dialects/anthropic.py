"""Anthropic's Messages API."""

from typing import Any

from ..lookup import Object, at, text_at
from . import Call, Dialect, Hosted, Part, Response, Result, Text, Thought, register_dialect


def part(block: Object) -> Part | None:
    kind = text_at(block, "type")
    if kind == "text" and block.get("citations"):
        return Text(text_at(block, "text"), is_fragment=True)
    if kind == "tool_use":
        return Call(block.get("id"), block.get("name"), block.get("input") or block.get("partial_json"))
    if kind == "tool_result":
        return Result(
            block.get("tool_use_id"), None, _result_content(block.get("content")), bool(block.get("is_error"))
        )
    if kind == "redacted_thinking":
        return Thought("")
    if kind.endswith(("_tool_use", "_tool_result")):
        return Hosted()
    if kind == "document" and at(block, "source", "type") == "text":
        return Text(text_at(block["source"], "data"))
    return None


def _result_content(content: object) -> object:
    """A list here is of blocks and never of records, so a text block is its text, whatever else it has."""
    if isinstance(content, list) and all(at(block, "type") == "text" for block in content):
        return "\n".join(text_at(block, "text") for block in content)
    return content


def tools(tool: Object) -> list[Any] | None:
    return [{**tool, "type": "function"}] if tool.get("type") == "custom" and "input_schema" in tool else None


def response(body: Object) -> Response | None:
    if body.get("type") == "error":
        return Response([])
    if "stop_reason" not in body or "content" not in body:
        return None
    message = {key: body.get(key) for key in ("content", "tool_calls", "weight")} | {"role": "assistant"}
    return Response([message], text_at(body, "stop_reason"), text_at(body, "id"), continues_prefill=True)


register_dialect(Dialect(part=part, tools=tools, response=response))
