"""Vercel's AI SDK, in versions 4 and 5."""

from typing import Any

from ..lookup import Object, as_object, first, objects, text_at
from . import Call, Dialect, Hosted, Part, Response, Result, Thought, register_dialect


def part(given: Object) -> Part | None:
    kind = text_at(given, "type")
    if kind == "redacted-reasoning":
        return Thought("")
    if "toolCallId" not in given or "toolName" not in given:
        return None
    if given.get("providerExecuted"):
        return Hosted()
    if kind not in ("tool-result", "tool-error"):
        return Call(given["toolCallId"], given["toolName"], first(given, "input", "args"))
    output = first(given, "output", "result", "error")
    typed = as_object(output) if "output" in given else {}
    is_error = kind == "tool-error" or bool(given.get("isError")) or text_at(typed, "type").startswith("error")
    content = typed["value"] if "type" in typed and "value" in typed else output
    return Result(given["toolCallId"], given["toolName"], content, is_error)


def tools(tool: Object) -> list[Any] | None:
    """MCP's tools have an `inputSchema` too."""
    schema = tool.get("inputSchema")
    return [{**tool, "inputSchema": None, "parameters": schema}] if schema else None


def response(body: Object) -> Response | None:
    calls = objects(body.get("toolCalls"))
    if not calls and not ("text" in body and "finishReason" in body):
        return None
    message = {"role": "assistant", "content": body.get("text"), "tool_calls": calls}
    return Response([message | {"reasoning_content": text_at(body, "reasoningText")}], text_at(body, "finishReason"))


register_dialect(Dialect(part=part, tools=tools, response=response))
