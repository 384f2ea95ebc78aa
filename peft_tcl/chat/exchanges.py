"""A logged request and its response, in any dialect, as the fields of a row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .dialects import DIALECTS, Call, Response, as_text_parts
from .lookup import Object, as_list, as_object, at, decoded, seconds, text_at, unquoted
from .messages import Message, Note, checked_messages, json_text, role_of
from .responses import chat_messages, is_item, joined_turn
from .translation import CUT_SHORT, is_unfinished, openai_messages, read_part, unwrapped

FAILED = "a request that failed, or whose response is not in the log, has no reply to learn"

_OPTIONS = ("tools", "functions", "parallel_tool_calls", "chat_template_kwargs", "documents", "response_format")
_ERROR_KEYS = {"error", "id", "type", "status", "status_code", "code", "object", "request_id", "message", "detail"}


@dataclass(frozen=True, slots=True)
class Logged:
    """Says that a row is one request of a log, to be merged with those that repeat its turns.

    A layout's `read` returns it under `logged`, with `messages` that end with the response if there is one. A response
    with the weight 0 is not learned, even where a later request repeats it.

    Args:
        only_response: Learn a turn of the history only where it is another request's learned response.
        length: How many messages the response has. By default it is the last one, if that is the assistant's.
        session: Whose request it is, such as a session's or a user's id.
        id: The response's own id.
        previous: The id, or a `call_key`, of a response whose turns the provider put before the request's own.
        thread: The id of a stored conversation, whose turns it put there.
        time: When it was made, in seconds, or 0. It orders the conversations, and the requests of a `thread`.
    """

    only_response: bool = False
    length: int | None = None
    session: str = ""
    id: str = ""
    previous: str = ""
    thread: str = ""
    time: float = 0

    def response_length(self, messages: Sequence[Message]) -> int:
        if self.length is not None:
            return self.length
        return int(bool(messages) and messages[-1]["role"] == "assistant")


def read_request(given: object, note: Note) -> dict[str, Any] | None:
    """The body of a chat completion, for the request of any API or a list of messages. None if it is neither."""
    body = decoded(given)
    if at(body, "body") and not at(body, "messages"):
        body = decoded(at(body, "body"))
    if isinstance(body, Mapping) and not _is_message(body):
        readings = (dialect.request(body, note) for dialect in DIALECTS)
        body = next(filter(None, readings), body)
    elif isinstance(body, list | tuple | Mapping):
        body = {"messages": body}
    else:
        return None
    messages = as_list(body.get("messages"))
    if len(messages) == 1 and isinstance(messages[0], list) and not _is_pair(messages[0]):  # LangChain's batch of one
        messages = messages[0]
    messages = [{"role": each[0], "content": each[1]} if _is_pair(each) else decoded(each) for each in messages]
    if not messages and isinstance(body.get("prompt"), str):
        messages = [{"role": "user", "content": body["prompt"]}]
    if not any(map(_is_message, messages)):
        return None
    turns, defined = openai_messages(messages, note)
    request = {**body, "messages": turns, "tools": body.get("tools") or defined}
    if body.get("system") and not has_system(request):
        request["messages"] = [*system_turns(body["system"], note), *turns]
    return request


def read_response(given: object) -> Response | None:
    """The response of any API, or the messages or parts of a reply. None for text, and for data that may be a reply."""
    body = decoded(given)
    if isinstance(body, Mapping) and "body" in body and body.keys() <= {"body", "status_code", "request_id", "headers"}:
        status = text_at(body, "status_code")
        return read_response(body["body"]) if status[:1] in ("", "2") else Response([])
    if isinstance(body, Mapping):
        response = next(filter(None, (dialect.response(body) for dialect in DIALECTS)), None)
        if response is None and body.get("error") and body.keys() <= _ERROR_KEYS:
            return Response([])
        if response is not None:
            return response
        body = body["messages"] if isinstance(body.get("messages"), list) else [body]
    if not isinstance(body, list | tuple) or not body:
        return None
    if all(map(_is_message, body)) and any(map(_is_reply, body)):
        return Response(list(body))
    if all(at(each, "tool_calls") or at(each, "function_call", "name") for each in body):
        return Response([{"content": None, **as_object(each), "role": "assistant"} for each in body])
    parts = [read_part(each) if at(each, "type") or at(each, "toolCallId") else None for each in body]
    if any(isinstance(part, Call) for part in parts) or all(part is not None for part in parts):
        return Response([{"role": "assistant", "content": list(body)}])
    return None


def exchange_fields(request: Object, response: Response, note: Note, logged: Logged) -> dict[str, Any]:
    """The row of a request from `read_request` and its response. `logged` has what the log says beside them."""
    repeated = response.request
    history: list[Object] = list(request["messages"])
    if repeated.get("instructions") and not has_system(request):
        history = [*system_turns(repeated["instructions"], note), *history]
    reply = reply_of(response, note)
    if reply and history and role_of(history[-1].get("role")) == "assistant":
        last = history[-1]
        if _is_same(last, reply[-1]):  # The logger wrote the list after the reply was added to it.
            history.pop()
        elif response.continues_prefill and all(isinstance(each.get("content"), str) for each in (last, reply[0])):
            reply[0] = {**reply[0], "content": history.pop()["content"] + reply[0]["content"]}
    fields = {name: request.get(name) for name in _OPTIONS}
    fields["tools"] = fields["tools"] or repeated.get("tools")
    choice = request.get("tool_choice")
    fields["tool_choice"] = "auto" if at(choice, "type") == "auto" else choice
    said = {**repeated, **{name: value for name, value in request.items() if value}}
    user = text_at(said, "user", "safety_identifier") or text_at(said.get("metadata"), "user_id")
    thread = text_at(said.get("conversation"), "id") or text_at(said, "conversation")
    logged = replace(
        logged,
        length=len(reply),
        session=logged.session or user,
        id=response.id or logged.id,
        previous=text_at(said, "previous_response_id") or logged.previous or _answered_call(history, thread),
        thread=thread,
        time=logged.time or seconds(response.time),
    )
    filled = {name: value for name, value in fields.items() if value or value is False}
    return filled | {"messages": [*history, *reply], "logged": logged}


def reply_of(response: Response, note: Note) -> list[Object]:
    """The turns of a response. One that is cut short is kept with the weight 0, to be known again in later requests."""
    is_cut = is_unfinished(response.finish_reason)
    turns = openai_messages(response.messages, note).turns
    asked = [index for index, turn in enumerate(turns) if role_of(turn.get("role")) == "user"]
    turns = turns[asked[-1] + 1 :] if asked else turns  # An agent's output may be its whole conversation.
    choices = response.choices
    if len(turns) > 1 and all(role_of(turn.get("role")) == "assistant" for turn in turns):
        # They are the pieces of one reply, or else choices, each of which has its own words.
        if sum(bool(turn.get("content")) for turn in turns) > 1 and not _has_items(response):
            choices = len(turns)
            turns = turns[:1]
        while len(turns) > 1:
            turns[:2] = [joined_turn(*turns[:2])]
    if choices > 1:
        note("only the first of a response's 'choices' is learned")
    if is_cut and turns:
        if all(turn.get("weight") != 0 for turn in turns):  # Else its message has said so too.
            note(CUT_SHORT)
        turns = [{**turn, "weight": 0} for turn in turns]
    elif not turns:
        note(FAILED)
    if any(turn.get("weight") == 0 for turn in turns):
        try:
            checked_messages(turns)
        except ValueError:  # Its call ends in the middle.
            return []
    return turns


def text_response(given: object) -> Response:
    """A reply that is logged as its text or its data alone."""
    content = unquoted(given)
    text = content if isinstance(content, str) else json_text(content)
    return Response([{"role": "assistant", "content": text}])


def call_key(call_id: str) -> str:
    """Stands for the id of the response that made this call."""
    return f"call {call_id}"


def has_system(request: Object) -> bool:
    return any(role_of(turn.get("role")) == "system" for turn in request["messages"][:1])


def system_turns(system: object, note: Note) -> list[Object]:
    """The turns of instructions that are given apart: text, parts, or messages."""
    parts = decoded(system)
    if isinstance(parts, list) and parts and all(map(_is_message, parts)):
        return openai_messages(chat_messages(parts, note), note).turns
    if isinstance(system, list):
        parts = as_text_parts(system)
    is_parts = isinstance(parts, list) and all(read_part(part) is not None for part in parts)
    return openai_messages([{"role": "system", "content": parts if is_parts else system}], note).turns


def _answered_call(history: list[Object], thread: str) -> str:
    """A request that begins with a result continues the response that made the call, even if it names none."""
    opening = next((turn for turn in history if role_of(turn.get("role")) != "system"), {})
    call_id = text_at(opening, "tool_call_id")
    return call_key(call_id) if call_id and not thread else ""


def _has_items(response: Response) -> bool:
    return any(at(message, "type") == "message" for message in response.messages)


def _is_message(value: object) -> bool:
    if not isinstance(value, Mapping):
        return False
    turn = unwrapped(value)
    has_content = not turn.keys().isdisjoint(("content", "tool_calls", "function_call"))
    return is_item(value) or (has_content and isinstance(turn.get("role"), str))


def _is_reply(message: Object) -> bool:
    return is_item(message) or role_of(unwrapped(message).get("role")) == "assistant"


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and role_of(value[0]) is not None


def _is_same(one: Object, other: Object) -> bool:
    return all((one.get(key) or None) == (other.get(key) or None) for key in ("content", "tool_calls"))
