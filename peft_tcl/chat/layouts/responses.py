"""A row that has the `input` of a request to OpenAI's Responses API beside the response, or beside its `output`."""

from collections.abc import Iterator

from ..lookup import as_list, at, decoded, first
from ..messages import Note
from ..traces.spans import Span
from . import Fields, TraceLayout, register_trace_layout

_NAMES = {"previousresponseid": "previous_response_id", "toolchoice": "tool_choice", "createdat": "created_at"}


def spans(row: Fields, note: Note) -> Iterator[Span]:
    body = {_NAMES.get(name, name): decoded(cell) for name, cell in row.items() if cell not in (None, "")}
    items = first(body, "input", "inputitems")
    if at(items, "object") == "list":  # as the API lists a stored response's items: the last first
        items = as_list(at(items, "data"))[::-1]
    if items is None:
        raise ValueError("the response has no 'input', which the API does not return. Log the request's beside it.")
    output = first(body, "response", "output")
    if isinstance(items, str) and isinstance(output, str) and "instructions" not in body:
        raise ValueError(
            "there is no 'prompt' column, and 'input' holds plain text. Name the columns of plain examples with "
            "--prompt-column and --completion-column."
        )
    is_own = "response" not in body and any(at(item, "type") for item in as_list(output))
    response = body | {"object": "response"} if is_own else output
    yield Span("", "", kind="generation", inputs=[body | {"input": items}], outputs=[response])


KEYS = (("input", "output"), ("input", "response"), ("inputitems", "output"), ("object", "output"))
register_trace_layout(TraceLayout("responses", KEYS, spans, priority=70))
