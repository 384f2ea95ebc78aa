"""LangChain's messages: serialised, dumped as plain objects, or as its tracers rewrite them."""

from ..lookup import Object, as_list, as_object, at, first, objects, text_at
from . import Call, Dialect, Part, Response, as_text_parts, register_dialect

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "function": "tool"}
_KEPT = ("name", "tool_call_id", "weight")


def message(given: Object) -> Object | None:
    kind = text_at(given, "type")
    fields = given
    if given.get("lc") and kind == "constructor":
        kind = "".join(map(str, as_list(given.get("id"))[-1:]))
        fields = as_object(given.get("kwargs"))
    elif "role" not in given and isinstance(given.get("data"), dict):
        fields = given["data"]
    role = _ROLES.get(kind.lower().removesuffix("chunk").removesuffix("message")) or fields.get("role")
    is_own = "role" not in given or not given.keys().isdisjoint(("additional_kwargs", "invalid_tool_calls"))
    if not role or not is_own or "content" not in fields:
        return None
    extra = as_object(fields.get("additional_kwargs"))
    metadata = as_object(fields.get("response_metadata"))
    invalid = [{**call, "type": None, "args": None} for call in objects(fields.get("invalid_tool_calls"))]
    content = fields["content"]
    turn = {
        "role": role,
        "content": as_text_parts(content) if isinstance(content, list) and role != "tool" else content,
        "tool_calls": [*as_list(fields.get("tool_calls")), *invalid] or extra.get("tool_calls"),
        "reasoning_content": extra.get("reasoning_content"),
        "refusal": extra.get("refusal"),
        "audio": extra.get("audio"),
        "is_error": fields.get("status") == "error" or None,
        "finish_reason": "malformed_function_call" if invalid else _reason(metadata) or _reason(fields),
        **{key: fields.get(key) for key in _KEPT},
    }
    if not turn["tool_calls"]:
        turn["function_call"] = extra.get("function_call")
    return {key: value for key, value in turn.items() if value or key in ("content", "weight")}


def part(block: Object) -> Part | None:
    """Content keeps the items of OpenAI's Responses API."""
    is_call = block.get("type") == "function_call" and "name" in block
    return Call(first(block, "call_id", "id"), block["name"], block.get("arguments")) if is_call else None


def response(body: Object) -> Response | None:
    batches = as_list(body.get("generations"))
    choices = objects(batches[0] if batches and isinstance(batches[0], list) else batches)
    if not choices or choices[0].keys().isdisjoint(("message", "text")):
        return None
    chosen = choices[0]
    reply = chosen.get("message") or {"role": "assistant", "content": chosen.get("text")}
    reason = _reason(as_object(first(chosen, "generation_info", "generationInfo")))
    return Response([reply], reason, text_at(at(body, "llm_output"), "id"), len(choices))


def _reason(metadata: Object) -> str:
    reason = text_at(metadata, "finish_reason", "stop_reason", "finishReason", "stopReason", "done_reason")
    return reason or ("incomplete" if metadata.get("status") == "incomplete" else "")


register_dialect(Dialect(message, part, response=response))
