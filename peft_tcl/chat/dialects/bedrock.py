"""Amazon Bedrock's Converse API, which Strands Agents also speaks."""

from typing import Any

from ..lookup import Object, as_object, at, first, text_at
from ..messages import Note, json_text
from . import Call, Dialect, Medium, Part, Response, Result, Text, Thought, register_dialect


def part(block: Object) -> Part | None:
    if len(block) != 1:
        return None
    [(kind, value)] = block.items()
    if kind == "toolUse":
        return Call(at(value, "toolUseId"), at(value, "name"), at(value, "input"))
    if kind == "toolResult":
        content = at(value, "content")
        if isinstance(content, list):
            content = [_result_block(as_object(each)) for each in content]
        return Result(at(value, "toolUseId"), None, content, at(value, "status") == "error")
    if kind == "reasoningContent":
        return Thought(text_at(at(value, "reasoningText"), "text"))
    if kind == "cachePoint":
        return Text("")
    if kind in ("image", "document", "video") and at(value, "source"):
        return Medium(kind)
    return Text(value) if kind == "text" and isinstance(value, str) else None


def _result_block(block: Object) -> Object:
    if "json" in block or "text" in block:
        return {"type": "text", "text": json_text(block["json"]) if "json" in block else block["text"]}
    kind = next(iter(block), "")
    return {"type": kind, **as_object(block.get(kind))}


def tools(tool: Object) -> list[Any] | None:
    if "cachePoint" in tool:
        return []
    spec = as_object(tool.get("toolSpec"))
    return [{**spec, "inputSchema": None, "parameters": at(spec, "inputSchema", "json")}] if spec else None


def request(body: Object, note: Note) -> Object | None:
    return {**body, "tools": at(body, "toolConfig", "tools")} if body.get("toolConfig") else None


def response(body: Object) -> Response | None:
    message = at(body, "output", "message")
    return Response([message], text_at(body, "stopReason")) if first(message, "role") else None


register_dialect(Dialect(part=part, tools=tools, request=request, response=response))
