"""LiteLLM's log records: the standard payload that its callbacks get, and the rows of its spend logs."""

from collections.abc import Iterator

from ..lookup import Object, as_object, at, first, seconds, text_at
from ..messages import Note
from ..traces.spans import Span, filled
from . import Fields, TraceLayout, register_trace_layout

_CHATS = ("completion", "responses", "messages", "generate_content", "pass_through")  # within a `call_type`


def spans(row: Fields, note: Note) -> Iterator[Span]:
    call_type = text_at(row, "calltype")
    settings = as_object(row.get("modelparameters"))
    sent = row.get("proxyserverrequest")
    messages = filled([row.get("messages")])
    # Its `trace_id` and `session_id` are made up for each request, unless the caller gave them.
    yield Span(
        "",
        text_at(row, "id", "requestid"),
        kind="generation",
        time=seconds(row.get("starttime")),
        session=text_at(row, "enduser"),
        inputs=[sent, *(_request(each, settings) for each in messages)],
        outputs=[row.get("response")],
        tools=first(settings, "tools", "functions") or at(sent, "tools"),
        failed=row.get("status") == "failure" or bool(text_at(row, "errorstr")),
        remark="" if not call_type or any(word in call_type for word in _CHATS) else _no_chat(call_type),
    )


def _request(messages: object, settings: Object) -> object:
    if as_object(messages):
        return messages
    is_text = isinstance(messages, str) and not messages.lstrip().startswith("[")
    system = first(settings, "system", "instructions")
    return {**settings, "system": system, "messages": [{"role": "user", "content": messages}] if is_text else messages}


def _no_chat(call_type: str) -> str:
    return f"a record of the 'call_type' {call_type!r:.40} is no chat, and is left out"


KEYS = (("calltype", "messages"), ("calltype", "response"), ("calltype", "requestid"))
register_trace_layout(TraceLayout("litellm", KEYS, spans, priority=15))
