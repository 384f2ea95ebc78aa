"""The input and output files of OpenAI's Batch API and Anthropic's Message Batches, joined by `custom_id`."""

from collections.abc import Iterator

from ..lookup import at, first, text_at
from ..messages import Note
from ..traces.spans import Span
from . import Fields, TraceLayout, register_trace_layout

_CHATS = ("/completions", "/responses", "/messages")


def spans(row: Fields, note: Note) -> Iterator[Span]:
    identity = text_at(row, "customid")
    if not identity:
        raise ValueError("'custom_id' is empty, so the request and its response cannot be joined. Fill it in.")
    url = text_at(row, "url")
    is_chat = not url or url.endswith(_CHATS)
    status = text_at(row.get("response"), "status_code")
    has_failed = status[:1] not in ("", "2") or at(row, "result", "type") not in (None, "succeeded")
    output = None if has_failed else at(row, "result", "message") or row.get("response")
    yield Span(
        f"custom_id {identity}",
        identity,
        kind="generation",
        inputs=[first(row, "body", "params", "request")],
        outputs=[output],
        remark="" if is_chat else f"a request to {url!r:.40} is no chat, and is left out",
        is_batch=True,
    )


KEYS = tuple(("customid", name) for name in ("body", "params", "response", "result", "error"))
register_trace_layout(TraceLayout("batch", KEYS, spans, priority=55))
