"""Messages and tools in the one form that the package uses, from the many in which people write them."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, NotRequired, TypedDict

from .lookup import decoded
from .nesting import check_depth, containers
from .notes import Notes

MAX_NAME = 256  # characters, of a function or an argument
MAX_CALLS = 256  # in one turn
MAX_KEYS = 1_000  # of one object in a call's arguments
MALFORMED = "invalid_json"  # the one argument of an earlier call whose own are no JSON object. It holds their text.


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """A call as Transformers' templates want it: OpenAI's, with the arguments parsed."""

    id: str
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    """One turn. `weight` is present only as 0, on an assistant turn that is not to be learned."""

    role: str
    content: str
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    weight: NotRequired[int]


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: dict[str, Any]


class Tool(TypedDict):
    """A function that the model may call, with a JSON schema of its arguments."""

    type: Literal["function"]
    function: Function


_ROLES: dict[str, str] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "gpt", "chatgpt", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "training")  # OpenAI's, and Axolotl's two.
_SPELLED = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_READ = {"role", "content", "name", "tool_call_id", *_WEIGHTS}
_ASSISTANTS = {"tool_calls", "function_call", "refusal", *_REASONING}
_BOOKKEEPING = {"id", "type", "status", "timestamp", "created", "created_at", "annotations", "metadata"}
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}  # Type to key.
_API_PARTS = (  # types that no record of a user's own would have
    *("input_text", "image_url", "input_image", "input_audio", "input_file", "input_video_reference"),
)
_PART_HINTS = {"annotations", "cache_control", "prompt_cache_breakpoint"}
_MEDIA_PARTS = ("image", "audio", "video", "file", "document")

Note = Callable[[str], None]


def checked_messages(
    messages: object, notes: Notes | None = None, where: str = "", is_prompt: bool = False
) -> list[Message]:
    """A new list of `Message`s from OpenAI's or Transformers' messages, or from JSON text of them.

    Checking the result again changes nothing. Fields that are not honoured are added to `notes`, under `where`.
    If it `is_prompt`, and so is not learned, a call's arguments may be any text, as a model may have written.

    Raises:
        ValueError: A turn is malformed, or holds what is not text. The message counts turns from 1.

    Example:
        >>> checked_messages([{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}])
        [{'role': 'system', 'content': 'Be brief.'}]
    """

    def note(what: str) -> None:
        if notes is not None:
            notes.add(what, where)

    checked: list[Message] = []
    calls = _Calls(is_prompt)
    turns = turns_of(messages)
    # Arrow gives each struct the keys of all its kin. The user's turns then have null calls, and calls null arguments.
    is_merged = any(turn.get(key, "") is None for turn in turns for key in ("tool_calls", "function_call"))
    for number, turn in enumerate(turns, 1):
        try:
            check_depth(turn)
            message = _message(turn, note)
            if message["role"] == "assistant":
                made = calls.made_in(turn, is_merged, note)
                if made:
                    message["tool_calls"] = made
            elif message["role"] == "tool":
                follows_reply = bool(checked) and checked[-1]["role"] in ("assistant", "tool")
                message["tool_call_id"], message["name"] = calls.answered_by(turn, follows_reply, note)
        except ValueError as error:
            raise ValueError(f"turn {number} {error}") from None
        checked.append(message)
    return checked


def checked_tools(tools: object, notes: Notes | None = None, where: str = "") -> list[Tool]:
    """A new list of `Tool`s from OpenAI's tools, its older `functions` or flat ones, or from JSON text of them.

    A tool that is not a function, such as `web_search`, is left out and added to `notes`; without `notes` it raises.
    """
    if isinstance(tools, str):
        tools = parsed_json(tools, "the list of tools") if tools.strip() else None
    if isinstance(tools, Mapping):
        tools = [tools]
    if not isinstance(tools, list | tuple | None):
        raise ValueError(f"the tools are {tools!r:.80}. Give a list of JSON schemas of functions.")
    functions: dict[str, Function] = {}
    for number, item in enumerate(tools or (), 1):
        tool = _mapping(item, f"tool {number}")
        kind = tool.get("type") or "function"
        if kind != "function":
            if notes is None:
                raise ValueError(f"tool {number} has the type {kind!r:.40}. Only functions can be called; remove it.")
            notes.add(f"tools of the type {kind!r:.40} are left out, since only functions can be called", where)
            continue
        try:
            function = _function(_mapping(tool.get("function") or tool, "has a 'function' that"))
        except ValueError as error:
            raise ValueError(f"tool {number} {error}") from None
        if functions.setdefault(function["name"], function) != function:
            raise ValueError(f"tool {number} is a second, different {function['name']!r}. Rename or remove one.")
    return [{"type": "function", "function": function} for function in functions.values()]


def with_results_as_text(messages: Sequence[Any]) -> list[Any]:
    """For the messages of a request, where a result's list is always parts. In a log it may be data that looks so."""

    def is_text(part: object) -> bool:
        return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)

    found = []
    for turn in messages:
        parts = turn.get("content") if isinstance(turn, Mapping) and role_of(turn.get("role")) == "tool" else None
        if parts and isinstance(parts, list) and all(map(is_text, parts)):
            turn = {**turn, "content": "\n".join(part["text"] for part in parts)}
        found.append(turn)
    return found


def check_text(text: str) -> None:
    """Refuse a lone surrogate, which no tokenizer takes. The message wants a subject before it: "holds half of..."."""
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"holds half of a character, {text[error.start]!r}. Restore the other half or delete it, "
            "and check that the text is UTF-8."
        ) from None


def turns_of(messages: object) -> list[Mapping[str, Any]]:
    """The items of a list of messages, or of JSON text of one, as mappings that are otherwise unchecked."""
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = parsed_json(messages, "the list of messages")
    if not isinstance(messages, list | tuple):
        raise ValueError(f"the messages are {messages!r:.80}. Give a list of messages with 'role' and 'content'.")
    return [_mapping(turn, f"turn {number}") for number, turn in enumerate(messages, 1)]


def parsed_json(text: str, what: str) -> Any:
    """The value of JSON text. `what` is the subject of the error's sentence."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error}). Check its quotes, commas and brackets.") from None


def json_text(value: object) -> str:
    """A value as a model learns to write it: JSON on one line, with letters unescaped."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"holds a value that JSON cannot express ({error}). Write it as text.") from None


def without_nulls(value: Any) -> Any:
    """A copy without the keys whose value is None, at any depth."""
    check_depth(value, "a value")
    return _without_nulls(value)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _mapping(value: object, what: str) -> Mapping[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parsed_json(value, what)
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise ValueError(f"{what} is {value!r:.80}. Write it as an object, in curly brackets.")
    return value


def _message(turn: Mapping[str, Any], note: Note) -> Message:
    """All of a turn but its calls."""
    given = turn.get("role")
    role = role_of(given)
    if role is None and isinstance(given, str) and given.strip():
        note(f"turns of the role {given!r:.40} are read and not learned; a reply needs the role 'assistant'")
        role = _text(given)
    if role is None:
        found = "no 'role'" if given is None else f"the role {given!r:.40}"
        raise ValueError(f"has {found}. Give it one of system, user, assistant and tool.")
    if turn.keys().isdisjoint(("content", *_ASSISTANTS)):
        raise ValueError(f"has no 'content', only {list(turn)!r:.80}. Put its text under 'content'.")
    for key in turn:
        if key in _READ or key in _BOOKKEEPING or not turn[key] or (role == "assistant" and key in _ASSISTANTS):
            continue
        if str(key).removesuffix("s") in _MEDIA_PARTS:
            refuse_media(key)
        if key in ("tool_calls", "function_call"):
            raise ValueError(f"has {key!r} and the role {given!r}. Only the assistant calls tools; change the role.")
        note(f"{key!r:.40} in {role} turns is not used")

    content, reasoning = _content(turn.get("content"), role)
    message: Message = {"role": role, "content": content}
    if role != "tool" and turn.get("name"):
        message["name"] = _text(turn["name"])
    if role == "assistant":
        if turn.get("refusal"):
            message["content"] = "\n".join(filter(None, [content, _text(turn["refusal"])]))
        reasoning = next((_content(turn[key], role)[0] for key in _REASONING if turn.get(key)), reasoning)
        if reasoning:
            message["reasoning_content"] = reasoning
    weight = next((turn[key] for key in _WEIGHTS if turn.get(key) is not None), None)
    if weight is not None:
        weight = _SPELLED.get(weight.strip().lower(), weight) if isinstance(weight, str) else weight
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise ValueError(f"has the weight {weight!r:.40}. Give it 1 to be learned, or 0 not to be.")
        if role == "assistant" and not weight:
            message["weight"] = 0
        elif role != "assistant" and weight:
            note(f"{role} turns are not learned as replies, whatever their weight")
        elif weight not in (0, 1):
            note("weights other than 0 count as 1")
    return message


def _content(content: object, role: str) -> tuple[str, str]:
    """A turn's text, and any reasoning among its parts. What is neither text nor parts is data, and becomes JSON."""
    if content is None or (content == [] and role != "tool"):
        return "", ""
    if not isinstance(content, list | tuple):
        return _text(content), ""
    parts = [part.model_dump() if hasattr(part, "model_dump") else part for part in content]
    if not any(_is_part(part, role) for part in parts):
        return _text(parts), ""
    texts = []
    thoughts = []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(kind, str):
            raise ValueError(f"has the part {part!r:.60}, with no 'type'. Give it the type 'text', or remove it.")
        elif kind in _TEXT_PARTS and isinstance(part.get(_TEXT_PARTS[kind]), str):
            texts.append(part[_TEXT_PARTS[kind]])
        elif kind in _REASONING and role == "assistant":
            thoughts.append(_content(part.get(kind) or part.get("text"), role)[0])
        elif _medium(kind) in _MEDIA_PARTS:
            refuse_media(kind)
        else:
            raise ValueError(
                f"has a part of the type {kind!r:.40} that cannot be read. Put text under 'text', calls under "
                "'tool_calls', and each result in a turn with the role 'tool'."
            )
    return _text("\n".join(texts)), "\n".join(thoughts)


def _is_part(part: object, role: str) -> bool:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str):
        return False
    if role == "tool":  # A result may well list records whose "type" is "file" or "text".
        keys = {key for key, value in part.items() if value is not None} - {"type", *_PART_HINTS}
        return keys == {_TEXT_PARTS.get(kind)} or kind in _API_PARTS
    return kind in (*_TEXT_PARTS, *_REASONING, "tool_use", "tool_result") or _medium(kind) in _MEDIA_PARTS


def _medium(kind: str) -> str:
    return kind.removeprefix("input_").removesuffix("_url")


def refuse_media(kind: str) -> NoReturn:
    raise ValueError(f"holds {kind!r}, and only text can be read. Describe it in words, or remove it.")


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json_text(value)
    check_text(text)
    return text


def _name(function: Mapping[str, Any]) -> str:
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise ValueError("has a function with no 'name'. Name it.")
    if len(name) > MAX_NAME:
        raise ValueError(f"has a function whose name is longer than {MAX_NAME} characters. Shorten it.")
    return _text(name)


def _function(given: Mapping[str, Any]) -> Function:
    schema = _mapping(given.get("parameters") or given.get("input_schema") or {}, "has a schema that")
    check_depth(schema, "has a schema that")
    parameters = json.loads(_text(_without_nulls(schema))) or {"type": "object", "properties": {}}
    if given.get("description"):
        return {"name": _name(given), "description": _text(given["description"]), "parameters": parameters}
    return {"name": _name(given), "parameters": parameters}


class _Calls:
    """The calls of one conversation so far, which give each result its id and name."""

    def __init__(self, may_be_malformed: bool) -> None:
        self.may_be_malformed = may_be_malformed
        self.count = 0
        self.names: dict[str, str] = {}  # By id.
        self.unnamed: set[str] = set()  # The ids that were made up here.
        self.waiting: list[tuple[str, str]] = []  # The id and name of each call of the last reply without a result.

    def made_in(self, turn: Mapping[str, Any], is_merged: bool, note: Note) -> list[ToolCall]:
        given = turn.get("tool_calls") or turn.get("function_call") or []
        if isinstance(given, str):
            given = parsed_json(given, "has a list of calls that") or []
        items = given if isinstance(given, list | tuple) else [given]
        if len(items) > MAX_CALLS:
            raise ValueError(f"has {len(items):,} calls, and the limit is {MAX_CALLS}. Spread them over several turns.")
        calls: list[ToolCall] = []
        for item in items:
            call = _mapping(item, "has a call that")
            kind = call.get("type") or "function"
            if kind not in ("function", "function_call", "tool_call"):
                raise ValueError(f"has a call of the type {kind!r:.40}. Only calls of functions can be read.")
            function = _mapping(call.get("function") or call, "has a 'function' that")
            name = _name(function)
            if self.may_be_malformed and _is_malformed(function.get("arguments")):
                function = {"name": name, "arguments": {MALFORMED: function["arguments"]}}
            made: FunctionCall = {"name": name, "arguments": _arguments(function, is_merged, note)}
            calls.append({"id": self._id(call.get("id"), name), "type": "function", "function": made})
        self.waiting = [(call["id"], call["function"]["name"]) for call in calls]
        return calls

    def answered_by(self, turn: Mapping[str, Any], follows_reply: bool, note: Note) -> tuple[str, str]:
        """The id and name of the call that a result answers: by its id, else by its name, else the next in order."""
        given, name = (None if turn.get(key) in (None, "") else _text(turn[key]) for key in ("tool_call_id", "name"))
        if given in self.names:
            fitting = [call for call in self.waiting if call[0] == given]
            if not fitting:
                return given, self.names[given]
        else:
            fitting = [call for call in self.waiting if given is None or call[0] in self.unnamed]
            fitting.sort(key=lambda call: call[1] != name)
        if fitting:
            self.waiting.remove(fitting[0])
            return fitting[0]
        if self.waiting or (given and not (name and follows_reply)):
            call = "no call before it" if given is None else f"{given!r:.60}, the id of no call before it"
            raise ValueError(f"is a tool's result for {call}. Add the assistant's call, or correct 'tool_call_id'.")
        note("a tool's result follows no 'tool_calls', so any call before it is learned as plain text")
        return self._id(given, name or "tool"), name or "tool"

    def _id(self, given: object, name: str) -> str:
        self.count += 1
        if given in (None, ""):
            while (identity := f"call{self.count:05d}") in self.names:  # Mistral wants nine letters or digits.
                self.count += 1
            self.unnamed.add(identity)
        else:
            identity = _text(given)
        self.names[identity] = name
        return identity


def _is_malformed(arguments: object) -> bool:
    """Whether it is text that spells no JSON object, or one with `NaN` or half a character."""
    if not isinstance(arguments, str) or arguments.strip() in ("", "null"):
        return False
    found = decoded(arguments)
    try:
        _text(found)
    except ValueError:
        return True
    return not isinstance(found, Mapping)


def _arguments(function: Mapping[str, Any], is_merged: bool, note: Note) -> dict[str, Any]:
    given = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None), None)
    what = f"has a call of {function['name']!r} whose 'arguments'"
    if isinstance(given, str):
        given = decoded(parsed_json(given, what)) if given.strip() else None  # Some loggers encode it twice.
    elif is_merged:
        given = without_nulls(given)
    if not isinstance(given, Mapping | None):
        raise ValueError(f"{what} is {given!r:.60}. Write it as an object, with a key for each argument.")
    given = dict(given or {})
    check_depth(given, what)
    if any(isinstance(each, Mapping) and len(each) > MAX_KEYS for each in containers(given)):
        raise ValueError(f"{what} has an object with more than {MAX_KEYS:,} keys. Write it as a list.")
    arguments: dict[str, Any] = json.loads(_text(given))
    if arguments != given:
        note("arguments that are not JSON values, such as timestamps, are learned as Python prints them")
    return arguments


def end_of_results(messages: Sequence[Message], turn: int) -> int:
    """The position after a turn and its calls' results. A conversation is cut there, since they show a failed call."""
    return next((at for at in range(turn + 1, len(messages)) if messages[at]["role"] != "tool"), len(messages))


def role_of(name: object) -> str | None:
    """System, user, assistant or tool, under any of their usual names."""
    return _ROLES.get(name.strip().lower()) if isinstance(name, str) else None
