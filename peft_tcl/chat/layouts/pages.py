"""A page of an API's answer, or another envelope around rows in some layout of traces."""

from collections.abc import Iterator

from ..lookup import first, objects
from ..messages import Note
from ..traces.spans import Span
from . import Fields, TraceLayout, find_trace_layout, folded, register_trace_layout


def spans(row: Fields, note: Note) -> Iterator[Span]:
    for item in objects(first(row, "data", "runs", "requests", "trace", "standardloggingobject")):
        layout = find_trace_layout(folded(item))
        if layout is None or layout.spans is spans:
            raise ValueError(f"it lists objects with the keys {list(item)!r:.120}, which are no trace in a known form.")
        yield from layout.spans(folded(item), note)


KEYS = (
    *(("data", name) for name in ("meta", "object", "total")),
    ("runs",),
    ("requests",),
    ("trace",),
    ("standardloggingobject",),
)
register_trace_layout(TraceLayout("page", KEYS, spans, priority=80))
