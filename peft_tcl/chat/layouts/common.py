"""What several layouts need to turn cells into turns."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..dialects import Response
from ..exchanges import Logged, exchange_fields, read_request, read_response, reply_of
from ..lookup import decoded
from ..messages import Note, parsed_json, role_of, turns_of, without_nulls
from ..translation import openai_messages, unwrapped
from . import FIELDS, REPLIES, Fields

Turns = list[Mapping[str, Any]]

_STORED = ("previous_response_id", "conversation", "user", "safety_identifier", "metadata")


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
    value = decoded(fields.get(name) or {})
    if isinstance(value, str):
        value = parsed_json(value, repr(name))
    if not isinstance(value, Mapping):
        raise ValueError(f"{name!r} is {value!r:.60}. Write it as an object, in curly brackets.")
    return value


def request_fields(fields: Fields, name: str, note: Note = lambda what: None) -> Fields:
    """The fields of the request, to any provider, that lies in the field `name`."""
    given = decoded(fields.get(name))
    request = read_request(given if isinstance(given, list) else object_field(fields, name), note)
    if request is None:
        raise ValueError(
            f"{name!r} has no 'messages', 'input' or 'contents'. Give it the body of a request to a model."
        )
    kept = {
        name: cell for name, cell in filled_fields(request).items() if name not in ("system", "prompt") and cell != []
    }
    return kept | {name: request[name] for name in _STORED if request.get(name)}


def as_turns(value: object, role: str) -> Turns:
    """Messages as they are, and anything else as one turn of `role`."""
    if not is_messages(value):
        return [] if value is None else [{"role": role, "content": value}]
    turns = given_turns(as_structure(value))
    if isinstance(value, str):
        return turns
    # A list that Arrow has merged with those of other rows may be too short to show it.
    return [{"content": None} | without_nulls(turn) for turn in turns]


def given_turns(messages: object) -> Turns:
    """Messages with their `role` and `content` at the top. Their parts are translated later, all at once."""
    messages = decoded(messages)
    return [unwrapped(turn) for turn in turns_of([messages] if isinstance(messages, Mapping) else messages)]


def unlearned(turns: Turns) -> Turns:
    """Turns that the model reads and does not learn to write."""
    return [{**turn, "weight": 0} for turn in turns]


def log_turns(log: object, fields: Fields, note: Note) -> Turns:
    """The turns of a list of messages, followed by the row's reply unless they end with one."""
    turns = given_turns(log)
    if not turns or role_of(turns[-1].get("role")) != "assistant":
        return [*turns, *reply_turns(fields, note)]
    # `chosen` gets no note: some preference datasets repeat the chosen conversation as `messages`.
    if not fields.keys().isdisjoint(("completion", "output", "response", "choices")):
        note("a reply beside messages that end with the assistant's turn is not used")
    return turns


def logged_request(fields: Fields, note: Note, only_response: bool = False) -> Fields:
    """A request's `messages` and then its response, marked as one request of a log."""
    turns, tools = openai_messages(given_turns(fields.get("messages")), note)
    request = {**fields, "messages": turns, "tools": fields.get("tools") or tools}
    response = _api_response(fields)
    if response is None:
        whole = log_turns(turns, fields, note)
        ends_with_reply = bool(turns) and role_of(turns[-1].get("role")) == "assistant"
        asked = len(turns) - ends_with_reply
        request["messages"] = whole[:asked]
        response = Response(whole[asked:])
    if "system" in fields:  # The row's own is put first later.
        response = replace(response, request={**response.request, "instructions": None})
    return exchange_fields(request, response, note, Logged(only_response))


def reply_turns(fields: Fields, note: Note) -> Turns:
    """The reply in a column of its own: text, data, messages, or the response of a provider's API."""
    name = next((name for name in REPLIES if name in fields), None)
    if name is None:
        return []
    response = _api_response(fields)
    if response is not None:
        return reply_of(response, note)
    cell = fields[name]
    if not is_messages(cell) and without_nulls(cell) != cell:
        note(f"null keys in {name!r} are left out, since Arrow adds them; write JSON text to keep them")
        cell = without_nulls(cell)
    return as_turns(cell, "assistant")


def _api_response(fields: Fields) -> Response | None:
    name = next((name for name in REPLIES if name in fields), None)
    if name == "choices":
        response = read_response({"choices": fields[name]})
        if response is None:
            raise ValueError("the response has no 'message' in its 'choices'. Log whole replies, not streamed pieces.")
        return response
    return read_response(fields[name]) if name == "response" else None


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())
