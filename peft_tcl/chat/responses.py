"""OpenAI's Responses API, in the terms of Chat Completions."""

from collections.abc import Mapping
from typing import Any

from .lookup import Object, as_list, as_object, at, decoded, objects, text_at
from .messages import Note

HOSTED = "a reply that rests on a built-in tool, such as the provider's web search, is not learned"

_SAME = ("model", "temperature", "top_p", "parallel_tool_calls", "stream", "user", "metadata", "chat_template_kwargs")
_OWN_TYPES = ("function_call", "function_call_output", "reasoning", "item_reference", "compaction")


def chat_request(body: Object, note: Note | None = None) -> dict[str, Any]:
    """The body of a request to `/v1/chat/completions` that asks for the same as one to `/v1/responses`.

    Args:
        body: The request. Its `previous_response_id` and `conversation` are left to the caller.
        note: As for `chat_messages`.

    Example:
        >>> chat_request({"instructions": "Be brief.", "input": "Hi", "max_output_tokens": 9})
        {'messages': [{'role': 'system', 'content': 'Be brief.'}, {'role': 'user', 'content': 'Hi'}], 'max_tokens': 9}
    """
    instructions = body.get("instructions")
    if isinstance(instructions, str):
        instructions = [{"role": "system", "content": instructions}] if instructions else []
    request: dict[str, Any] = {
        "messages": [*chat_messages(instructions, note), *chat_messages(body.get("input"), note)],
        "tools": chat_tools(body.get("tools")) or None,
        "tool_choice": _tool_choice(body.get("tool_choice")),
        "response_format": _response_format(as_object(at(body, "text", "format"))),
        "max_tokens": body.get("max_output_tokens"),
        **{name: body.get(name) for name in _SAME},
    }
    return {name: value for name, value in request.items() if value is not None}


def chat_messages(items: object, note: Note | None = None) -> list[dict[str, Any]]:
    """The messages of an `input` or an `output`. The items that the model wrote in a row become one assistant turn.

    Args:
        items: A list of items, or the user's text. Chat messages may be among the items.
        note: Is told of a turn that used a built-in tool, which gets the weight 0. Without it, such a turn raises.

    Raises:
        ValueError: An item has no counterpart in a chat.
    """
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[dict[str, Any]] = []
    for number, item in enumerate(map(decoded, as_list(items)), 1):
        if not isinstance(item, Mapping):
            raise ValueError(f"item {number} is {item!r:.60}. Write it as an object, in curly brackets.")
        message = _message(item, number, note)
        if message.get("role") == "assistant" and messages and messages[-1].get("role") == "assistant":
            messages[-1] = joined_turn(messages[-1], message)
        else:
            messages.append(message)
    return messages


def chat_tools(tools: object) -> list[Any]:
    """The tools, with each function in its chat form and outside any namespace. Other tools stay as they are."""
    flat = []
    for tool in as_list(tools):
        flat += as_list(at(tool, "tools")) if at(tool, "type") == "namespace" else [tool]
    return [_nested(tool, "function") if at(tool, "type") == "function" else tool for tool in flat]


def is_item(value: object) -> bool:
    """Whether this is an item of the Responses API that is no message."""
    kind = text_at(value, "type")
    return at(value, "role") is None and (kind in _OWN_TYPES or _is_hosted(kind))


def joined_turn(earlier: Object, later: Object) -> dict[str, Any]:
    """One assistant turn of two pieces."""
    turn = {**earlier, **{key: value for key, value in later.items() if value is not None}}
    contents = [piece["content"] for piece in (earlier, later) if piece.get("content")]
    if len(contents) == 2:
        turn["content"] = [part for each in contents for part in _parts(each)]
    else:
        turn["content"] = contents[0] if contents else None
    if earlier.get("tool_calls"):
        turn["tool_calls"] = [*as_list(earlier["tool_calls"]), *as_list(later.get("tool_calls"))]
    if earlier.get("reasoning_content") and later.get("reasoning_content"):
        turn["reasoning_content"] = f"{earlier['reasoning_content']}\n{later['reasoning_content']}"
    return turn


def _parts(content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _message(item: Object, number: int, note: Note | None) -> dict[str, Any]:
    kind = text_at(item, "type")
    reply: dict[str, Any] = {"role": "assistant", "content": None}
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        return reply | {"tool_calls": [{"id": item.get("call_id"), "type": "function", "function": function}]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if kind == "reasoning":  # Its `summary` is not what the model wrote.
        reasoning = "\n".join(text_at(part, "text") for part in objects(item.get("content")))
        return reply | {"reasoning_content": reasoning} if reasoning else reply
    if _is_hosted(kind) and note:
        note(HOSTED)
        return reply | {"weight": 0}
    # Tools that are added in the middle have a role, and may hold the keys of other services.
    if kind == "additional_tools" or (kind and item.get("role") is None):
        raise ValueError(f"item {number} has the type {kind!r:.40}. Only messages, functions and results can be read.")
    return {key: value for key, value in item.items() if key not in ("type", "id", "status", "phase")}


def _is_hosted(kind: str) -> bool:
    is_part = kind == "tool_call"  # OpenTelemetry's and LangChain's word for a function's call
    return (kind.endswith(("_call", "_output")) and not is_part) or kind.startswith("mcp_")


def _nested(flat: Any, key: str) -> dict[str, Any]:
    """Chat Completions puts beneath a `key` what this API puts beside the type."""
    given = as_object(flat)
    return {"type": key, key: given.get(key) or {name: value for name, value in given.items() if name != "type"}}


def _tool_choice(choice: Any) -> Any:
    if at(choice, "type") == "allowed_tools":
        return _nested({**as_object(choice), "tools": chat_tools(at(choice, "tools"))}, "allowed_tools")
    return _nested(choice, "function") if at(choice, "type") == "function" else choice


def _response_format(given: Object) -> Object | None:
    if given.get("type") == "json_schema":
        return _nested(given, "json_schema")
    return None if given.get("type") in (None, "text") else given
