"""Google's Gemini API and Agent Development Kit. Their keys are in camel case on the wire, and snake case in Python."""

import re
from collections.abc import Mapping
from typing import Any

from ..lookup import Object, as_list, as_object, at, first, objects, text_at
from ..messages import Note, without_nulls
from . import Call, Dialect, Hosted, Medium, Part, Response, Result, Text, Thought, as_text_parts, register_dialect

_BUILT_IN = ("google_search", "google_search_retrieval", "code_execution", "url_context", "retrieval", "google_maps")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")  # text on the wire


def message(content: Object) -> Object | None:
    """OpenTelemetry's and Pydantic AI's messages have `parts` too."""
    if content.get("parts") is None or content.get("content") or "kind" in content:
        return None
    rest = {key: value for key, value in content.items() if key != "parts"}
    return rest | {"role": content.get("role") or "user", "content": as_text_parts(as_list(content["parts"]))}


def part(given: Object) -> Part | None:
    if "type" in given:
        return None
    call = _get(given, "function_call")
    result = _get(given, "function_response")
    if call:
        return Call(at(call, "id"), at(call, "name"), at(call, "args"))
    if result:
        return Result(at(result, "id"), at(result, "name"), at(result, "response"))
    if _get(given, "inline_data") or _get(given, "file_data"):
        return Medium("file")
    if _get(given, "executable_code") or _get(given, "code_execution_result"):
        return Hosted()
    if given.get("thought") is True:
        return Thought(text_at(given, "text"))
    filled = {_camel(key) for key, value in given.items() if value is not None}
    is_text = filled and filled <= {"text", "thought", "thoughtSignature"} and not given.get("thought")
    return Text(text_at(given, "text")) if is_text else None


def tools(tool: Object) -> list[Any] | None:
    functions = [
        {
            "name": each.get("name"),
            "description": each.get("description"),
            "parameters": _get(each, "parameters_json_schema") or _schema(without_nulls(each.get("parameters"))),
        }
        for each in objects(_get(tool, "function_declarations"))
    ]
    built_in = [{"type": name} for name in _BUILT_IN if _get(tool, name) is not None]
    return [*functions, *built_in] or None


def request(body: Object, note: Note) -> Object | None:
    if body.get("contents") is None:
        return None
    config = {**body, **as_object(body.get("config"))}
    contents = body["contents"]
    items = contents if isinstance(contents, list) else [contents]
    is_one_turn = not any(isinstance(item, Mapping) and "parts" in item for item in items)
    system = _get(config, "system_instruction")
    return {
        "messages": [{"role": "user", "parts": items}] if is_one_turn else items,
        "system": system.get("parts") if isinstance(system, Mapping) else system,
        "tools": config.get("tools"),
    }


def response(body: Object) -> Response | None:
    candidates = objects(body.get("candidates"))
    is_adk = at(body, "content", "parts") is not None or (body.get("error_code") and "error_message" in body)
    is_gemini = _get(body, "usage_metadata") and _get(body, "prompt_feedback")
    if not is_adk and not is_gemini and not any(at(each, "content", "parts") or _reason(each) for each in candidates):
        return None
    chosen = candidates[0] if candidates else body
    parts = as_list(at(chosen, "content", "parts"))
    if _get(chosen, "grounding_metadata"):
        parts = [*parts, {"type": "server_tool_use"}]
    reason = "incomplete" if chosen.get("partial") else _reason(chosen) or text_at(chosen, "error_code")
    messages = [{"role": "assistant", "content": parts}] if parts else []
    return Response(messages, reason, text_at(body, "response_id", "responseId"), len(candidates) or 1)


def _reason(candidate: Object) -> str:
    return text_at(candidate, "finish_reason", "finishReason")


def _schema(given: Any) -> Any:
    """JSON Schema for Google's subset of OpenAPI."""
    if not isinstance(given, Mapping):
        return given
    schema = {_camel(key): value for key, value in given.items()}
    schema.pop("propertyOrdering", None)
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()
        if schema["type"] == "type_unspecified":
            del schema["type"]
        elif schema.pop("nullable", False):
            schema["type"] = [schema["type"], "null"]
            if isinstance(schema.get("enum"), list):
                schema["enum"] = [*schema["enum"], None]
    if "properties" in schema:
        schema["properties"] = {name: _schema(each) for name, each in as_object(schema["properties"]).items()}
    if "items" in schema:
        schema["items"] = _schema(schema["items"])
    if "anyOf" in schema:
        schema["anyOf"] = [_schema(each) for each in as_list(schema["anyOf"])]
    return schema | {name: int(schema[name]) for name in _COUNTS if text_at(schema, name).isdecimal()}


def _get(value: Object, name: str) -> Any:
    return first(value, name, _camel(name))


def _camel(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


register_dialect(Dialect(message, part, tools, request, response))
