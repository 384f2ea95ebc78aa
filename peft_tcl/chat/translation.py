"""Messages and tools of any dialect, in OpenAI's form. What no dialect knows is left for the checks to name."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .dialects import DIALECTS, Call, Hosted, Medium, Part, Result, Text, Thought
from .lookup import Object, as_list, as_object, at, decoded, text_at
from .messages import Note, json_text, refuse_media, role_of, turns_of
from .responses import HOSTED, chat_messages, is_item
from .tagged_calls import untagged

CUT_SHORT = "a reply that was cut short or failed, by its finish reason, is not learned"
MAX_WRAPPERS = 4  # around one message or tool

_SIGNS = (
    *('"tool_use"', '"tool_result"', '"tool-call"', '"toolUse"', '"function_call_output"', '"parts"', '"kwargs"'),
    *('"additional_kwargs"', '"role": "tool", "content": {"', "<tool_call>", "<tools>"),
)
_SOURCES = ("source", "base64", "mimeType")  # of a block that holds a medium
_PLAIN = {"role", "content", "name", "tool_calls", "tool_call_id", "weight", "refusal", "reasoning_content"}
_BOOKKEEPING = {
    *("cache_control", "providerOptions", "providerMetadata", "provider_specific_fields", "thinking_blocks"),
    *("finish_reason", "stop_reason", "stop_sequence", "usage", "usage_metadata", "model", "index", "logprobs"),
    *("parsed", "phase", "is_error", "system", "reasoning_details", "event.name", "gen_ai.system"),
}
_UNFINISHED = {  # the finish reasons of all providers, in lower case and with letters only
    *("length", "maxtokens", "maxoutputtokens", "modellength", "modelcontextwindowexceeded", "pauseturn"),
    *("contentfilter", "contentfiltered", "guardrailintervened", "refusal", "safety", "recitation", "blocklist"),
    *("prohibitedcontent", "spii", "language", "incomplete", "inprogress", "queued", "cancelled", "abort"),
    *("error", "failed", "malformedfunctioncall", "unexpectedtoolcall", "malformedtooluse", "malformedmodeloutput"),
    "schemaenforcementfailed",
}

Reading = TypeVar("Reading")


class Translation(NamedTuple):
    turns: list[Object]
    tools: list[Any]  # those that were defined among the messages


def openai_messages(messages: object, note: Note) -> Translation:
    """Messages in OpenAI's form, which are yet to be checked. Translating them again changes nothing.

    Example:
        >>> parts = [{"type": "tool_result", "tool_use_id": "a", "content": "9"}]
        >>> openai_messages([{"role": "user", "content": parts}], print).turns
        [{'role': 'tool', 'tool_call_id': 'a', 'content': '9'}]
    """
    given = turns_of(messages)
    if any(is_item(turn) for turn in given if "type" in turn):
        given = list(chat_messages(given, note))
    turns: list[Object] = []
    tools: list[Any] = []
    system: object = None
    for number, turn in enumerate(given, 1):
        try:
            is_plain = _is_plain(turn)
            turn = turn if is_plain else unwrapped(turn)
            system = turn.get("system") or system  # Pydantic AI repeats its instructions in every request.
            if _is_definition(turn, turns):
                tools.append(decoded(turn["content"]))
            else:
                turns += [turn] if is_plain else _translated(turn, note)
        except ValueError as error:
            raise ValueError(f"turn {number} {error}") from None
    if system:
        turns = _translated({"role": "system", "content": system}, note) + turns
    turns, listed = untagged(turns, note)
    return Translation(turns, [*tools, *listed])


def openai_tools(tools: object) -> object:
    """A list of tools in OpenAI's forms, which is yet to be checked. Anything but a list or one tool stays as it is."""
    found = decoded(tools)
    if not isinstance(found, list | tuple | Mapping):
        return tools
    found = as_list(found)
    for _ in range(MAX_WRAPPERS):
        entries = [_tools_in(decoded(tool)) for tool in found]
        if all(each is None for each in entries):
            break
        found = [item for tool, each in zip(found, entries, strict=True) for item in ([tool] if each is None else each)]
    return found


def needs_translation(messages: str) -> bool:
    """A quick look at JSON text for the common dialects. Any other is translated when the text is used."""
    return any(sign in messages for sign in _SIGNS)


def unwrapped(turn: Object) -> Object:
    """A message with its `role` and `content` at the top, if some dialect knows where they are."""
    if _is_plain(turn):
        return turn
    weight = turn.get("weight")
    for _ in range(MAX_WRAPPERS):
        inner = _first_reading(dialect.message(turn) for dialect in DIALECTS)
        if inner is None:
            break
        turn = inner
    return turn if weight is None else {**turn, "weight": weight}


def read_part(given: object) -> Part | None:
    """One part of a message's content, if some dialect knows it."""
    if isinstance(given, str):
        return Text(given)
    if not isinstance(given, Mapping):
        return None
    part = _own_part(given)
    if part is None and given.get("type") in ("text", "input_text", "output_text"):
        return Text(given["text"]) if isinstance(given.get("text"), str) else None
    return part


def is_unfinished(finish_reason: object) -> bool:
    """Whether a finish reason of any provider, or the first of a list of them, says that the reply is not whole."""
    reason = "".join(map(str, as_list(finish_reason)[:1])).lower()
    return re.sub("[^a-z]", "", reason).removeprefix("finishreason") in _UNFINISHED


def _first_reading(readings: Iterator[Reading | None]) -> Reading | None:
    return next((reading for reading in readings if reading is not None), None)


def _own_part(given: Object) -> Part | None:
    return _first_reading(dialect.part(given) for dialect in DIALECTS)


def _tools_in(tool: object) -> list[Any] | None:
    if not isinstance(tool, Mapping) or "function" in tool:
        return None
    return _first_reading(dialect.tools(tool) for dialect in DIALECTS)


def _is_plain(turn: Object) -> bool:
    """Whether it is in OpenAI's form already, as most turns are."""
    if not turn.keys() <= _PLAIN or turn.get("role") in (None, "function_call"):
        return False
    content = turn.get("content")
    calls = turn.get("tool_calls") or []
    is_text = content is None or (isinstance(content, str) and not content.startswith('[{"'))
    return is_text and isinstance(calls, list) and all(isinstance(call, dict) and "function" in call for call in calls)


def _is_definition(turn: Object, earlier: list[Object]) -> bool:
    """Langfuse's handler for LangChain appends each tool's schema to the messages, in the role of a result."""
    if turn.get("role") != "tool" or turn.get("tool_call_id") or turn.get("name"):
        return False
    if earlier and (earlier[-1].get("tool_calls") or earlier[-1].get("function_call")):
        return False
    tool = as_object(turn.get("content"))
    function = as_object(tool.get("function")) or tool
    has_schema = tool.get("type") == "function" or not function.keys().isdisjoint(("parameters", "input_schema"))
    is_built_in = isinstance(turn.get("content"), Mapping) and "type" in tool
    return ("name" in function and has_schema) or is_built_in or bool(_tools_in(tool))


def _translated(given: Object, note: Note) -> list[Object]:
    """The turns of one message. Each result among its parts is a turn of its own."""
    turn = {key: value for key, value in given.items() if key not in _BOOKKEEPING}
    role = role_of(turn.get("role"))
    content = turn.get("content")
    if role == "assistant":
        if is_unfinished(given.get("finish_reason") or given.get("stop_reason")):
            note(CUT_SHORT)
            turn["weight"] = 0
        if isinstance(turn.get("tool_calls"), list):
            turn["tool_calls"] = [_listed_call(call) for call in turn["tool_calls"]]
        if turn.get("tool_calls"):
            turn.setdefault("content", None)
    if not isinstance(content, list | tuple):
        return [turn | {"content": _as_error(content)} if given.get("is_error") else turn]
    parts = [read_part(part) for part in content]
    results = [_result_turn(part) for part in parts if isinstance(part, Result)]
    if role == "tool" and not results:
        return [turn | {"content": _result_content(content, bool(given.get("is_error")))}]
    known = [raw for raw, part in zip(content, parts, strict=True) if part is not None and not isinstance(raw, str)]
    if not known or (None in parts and not any(at(raw, "type") or at(raw, "part_kind") for raw in known)):
        return [turn]  # It is data, or only has parts that the checks know.
    turn |= _from_parts(list(zip(content, parts, strict=True)), turn, note)
    if role == "assistant":
        return [turn, *results]
    if results and role == "tool":
        turn = {"role": "user", "content": turn["content"]}
    return [*results, turn] if turn["content"] or not results else results


def _from_parts(parts: list[tuple[Any, Part | None]], turn: Object, note: Note) -> dict[str, Any]:
    """The fields of a turn that its parts give."""
    fields: dict[str, Any] = {}
    known = [part for _, part in parts]
    for part in known:
        if isinstance(part, Medium):
            refuse_media(part.kind)
    texts = [part for part in known if isinstance(part, Text) and part.text]
    text = ("" if any(part.is_fragment for part in texts) else "\n").join(part.text for part in texts)
    unknown = [raw for raw, part in parts if part is None]
    fields["content"] = [*([{"type": "text", "text": text}] if text else []), *unknown] if unknown else text
    thoughts = [part.text for part in known if isinstance(part, Thought) and part.text]
    if thoughts and not turn.get("reasoning_content"):
        fields["reasoning_content"] = "\n".join(thoughts)
    calls = [_call(part) for part in known if isinstance(part, Call)]
    if calls and not turn.get("tool_calls"):  # LangChain has each call in both places.
        fields["tool_calls"] = calls
    if any(isinstance(part, Hosted) for part in known):
        note(HOSTED)
        fields["weight"] = 0
    return fields


def _listed_call(given: Any) -> Any:
    part = _own_part(given) if isinstance(given, Mapping) and "function" not in given else None
    return _call(part) if isinstance(part, Call) else given


def _call(call: Call) -> Object:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _result_turn(result: Result) -> Object:
    turn = {"role": "tool", "tool_call_id": result.id, "content": _result_content(result.content, result.is_error)}
    return turn | {"name": result.name} if result.name else turn


def _result_content(content: object, is_error: bool) -> object:
    """A list of text blocks as its text. A result may well be a list of records that only look like blocks."""
    if isinstance(content, list) and content:
        for block in content:
            if text_at(block, "type") in ("image", "document") and not as_object(block).keys().isdisjoint(_SOURCES):
                refuse_media(text_at(block, "type"))
        if all(map(_is_text_block, content)):
            content = "\n".join(text_at(block, "text") for block in content)
    return _as_error(content) if is_error else content


def _is_text_block(block: object) -> bool:
    if not isinstance(block, Mapping) or block.get("type") not in ("text", "input_text", "output_text"):
        return False
    filled = {key for key, value in block.items() if value is not None}
    return filled - {"cache_control", "citations", "annotations"} == {"type", "text"}


def _as_error(content: object) -> str:
    """A chat has no flag for a call that failed, so the result says it."""
    text = content if isinstance(content, str) else json_text(content) if content else ""
    return text if text.lower().startswith("error") else f"Error: {text}".strip()
