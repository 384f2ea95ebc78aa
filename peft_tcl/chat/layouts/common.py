"""What several layouts need to turn cells into turns."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..messages import Note, checked_messages, parsed_json, turns_of, without_nulls
from . import FIELDS, REPLIES, Fields, Logged

Turns = list[Mapping[str, Any]]
FAILED = "a request that failed has no reply to learn"


def filled_fields(row: Mapping[str, object]) -> Fields:
    """The cells of a row that are not blank, in the columns that some layout looks at."""
    return {name: cell for name, cell in row.items() if name in FIELDS and not _is_blank(cell)}


def is_messages(value: object) -> bool:
    """Tell messages, or JSON text of them, from text and from data that is to be learned as JSON."""
    value = as_structure(value)
    first = as_structure(value[0]) if isinstance(value, list | tuple) and value else value
    if not isinstance(first, Mapping):
        return False
    if first.get("from") in ("system", "human", "gpt", "function_call", "observation"):
        return "value" in first
    has_role = first.get("role") in ("system", "developer", "user", "assistant", "tool")
    return has_role and not first.keys().isdisjoint(("content", "tool_calls", "function_call"))


def as_structure(value: object) -> Any:
    """The list or object of which `value` is JSON text, or else `value` itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return parsed_json(value, "")
    return value


def object_field(fields: Mapping[str, object], name: str) -> Mapping[str, Any]:
    """The object in a field, which may be JSON text. It is empty if the field is absent."""
    value = fields.get(name) or {}
    if isinstance(value, str):
        value = parsed_json(value, repr(name))
    if not isinstance(value, Mapping):
        raise ValueError(f"{name!r} is {value!r:.60}. Write it as an object, in curly brackets.")
    return value


def request_fields(fields: Fields, name: str) -> Fields:
    """The fields of the request for a chat completion that lies in the field `name`."""
    request = object_field(fields, name)
    request = object_field(request, "body") or request
    if not request.get("messages"):
        raise ValueError(f"{name!r} has no 'messages'. Give it the body of a request for a chat completion.")
    return filled_fields(request)


def openai_turns(messages: object) -> Turns:
    """Messages with ShareGPT's names changed to OpenAI's. Either kind turns up in any layout."""
    turns = []
    for turn in turns_of([messages] if isinstance(messages, Mapping) else messages):
        if turn.get("role") is None and "from" in turn:
            rest = {key: value for key, value in turn.items() if key not in ("from", "value", "markdown")}
            turn = rest | {"role": turn["from"], "content": turn.get("value")}
        if turn.get("role") == "function_call":
            turn = {**turn, "role": "assistant", "content": "", "tool_calls": turn.get("content")}
        turns.append(turn)
    return turns


def as_turns(value: object, role: str) -> Turns:
    """Messages as they are, and anything else as one turn of `role`."""
    if not is_messages(value):
        return [] if value is None else [{"role": role, "content": value}]
    turns = openai_turns(as_structure(value))
    if isinstance(value, str):
        return turns
    # A list that Arrow has merged with those of other rows may be too short to show it.
    return [{"content": None} | without_nulls(turn) for turn in turns]


def unlearned(turns: Turns) -> Turns:
    """Turns that the model reads and does not learn to write."""
    return [{**turn, "weight": 0} for turn in turns]


def log_turns(log: object, fields: Fields, note: Note) -> Turns:
    """The turns of a list of messages, followed by the row's reply unless they end with one."""
    turns = openai_turns(log)
    if not turns or turns[-1].get("role") not in ("assistant", "gpt"):
        return [*turns, *reply_turns(fields, note)]
    # `chosen` gets no note: some preference datasets repeat the chosen conversation as `messages`.
    if not fields.keys().isdisjoint(("completion", "output", "response", "choices")):
        note("a reply beside messages that end with the assistant's turn is not used")
    return turns


def logged_request(fields: Fields, note: Note, only_response: bool = False) -> Fields:
    """A request's `messages` and then its response, marked as one request of a log."""
    response = as_structure(fields.get("response"))
    response = response if isinstance(response, Mapping) else {}
    identity = response.get("id") or object_field(response, "body").get("id") or ""
    history = openai_turns(fields.get("messages"))
    turns = log_turns(history, fields, note)
    logged = Logged(only_response, len(turns) - len(history) or None, id=str(identity))
    return {"messages": turns, "logged": logged}


def reply_turns(fields: Fields, note: Note) -> Turns:
    """The reply in a column of its own: text, data, messages, or the response of OpenAI's API."""
    name = next((name for name in REPLIES if name in fields), None)
    if name is None:
        return []
    cell = fields[name]
    reply = as_structure(cell)
    if name == "choices":
        return _first_choice(reply, note)
    if name == "response" and isinstance(reply, Mapping):
        reply = object_field(reply, "body") or reply
        if reply.get("error"):
            note(FAILED)
            return []
        if "choices" in reply:
            return _first_choice(reply["choices"], note)
    if not is_messages(reply) and without_nulls(cell) != cell:
        note(f"null keys in {name!r} are left out, since Arrow adds them; write JSON text to keep them")
        cell = without_nulls(cell)
    return as_turns(cell, "assistant")


def _first_choice(choices: Any, note: Note) -> Turns:
    first = as_structure(choices[0]) if isinstance(choices, list | tuple) and choices else None
    if not isinstance(first, Mapping) or not first.get("message"):
        raise ValueError("the response has no 'message' in its 'choices'. Log whole replies, not streamed pieces.")
    if len(choices) > 1:
        note("only the first of a response's 'choices' is learned")
    if first.get("finish_reason") in ("length", "content_filter"):
        return cut_short(turns_of([first["message"]]), note)
    return turns_of([first["message"]])


def cut_short(response: Turns, note: Note) -> Turns:
    """A response that is not learned. It is kept, to be known again in a later request, unless a call is broken."""
    note("a reply that was cut short is not learned")
    try:
        checked_messages(response)
    except ValueError:
        return []
    return unlearned(response)


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
