"""OpenTelemetry's spans and log records: in OTLP's JSON, and as Tempo, Jaeger and the console exporter write them."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..dialects.opentelemetry import EVENT_ROLES
from ..lookup import Object, as_object, at, decoded, first, objects, seconds, text_at
from ..messages import Note
from ..traces.attributes import described
from ..traces.spans import Span
from . import Fields, TraceLayout, folded, register_trace_layout


def spans(row: Fields, note: Note) -> Iterator[Span]:
    resources = objects(first(row, "resourcespans", "batches", "resourcelogs"))
    if not resources and row.keys().isdisjoint(("resourcespans", "batches", "resourcelogs")):
        yield from map(_span, objects(row["spans"]) if "spans" in row else [row])
    for resource in map(folded, resources):
        for scope in map(folded, objects(first(resource, "scopespans", "instrumentationlibraryspans", "scopelogs"))):
            yield from map(_span, objects(scope.get("spans")))
            yield from filter(None, map(_log_record, objects(scope.get("logrecords"))))


def _span(given: Object) -> Span:
    row = folded(given) | folded(as_object(given.get("context")))
    attributes = _attributes(first(row, "attributes", "tags"))
    messages = []
    for event in objects(first(row, "events", "logs")):
        fields = _attributes(first(event, "attributes", "fields"))
        name = text_at(event, "name") or text_at(fields, "event")
        if name in EVENT_ROLES:
            messages.append({**fields, "event": None, "event.name": name})
        elif name.startswith("gen_ai."):  # It holds what later became attributes, or what is too long for them.
            attributes = fields | attributes
    span = described(text_at(row, "traceid"), text_at(row, "spanid"), attributes)
    references = objects(row.get("references"))
    span.parent = text_at(row, "parentspanid", "parentid") or (text_at(references[0], "spanID") if references else "")
    span.name = span.name or text_at(row, "name", "operationname")
    span.time = seconds(first(row, "starttimeunixnano", "starttime"))
    span.events += messages
    span.kind = span.kind or ("generation" if messages else "")
    status = text_at(row.get("status"), "code", "status_code") or text_at(attributes, "otel.status_code")
    span.failed = span.failed or status == "2" or status.upper().endswith("ERROR")
    return span


def _log_record(given: Object) -> Span | None:
    """The older conventions send each message as a log record, with the ids of its span."""
    record = folded(given)
    attributes = _attributes(record.get("attributes"))
    name = text_at(record, "eventname") or text_at(attributes, "event.name")
    if not name.startswith("gen_ai."):
        return None
    if not text_at(record, "spanid") and name in EVENT_ROLES:
        raise ValueError(f"a {name!r} record has no 'spanId', so its request is unknown. Export it with its span.")
    body = as_object(_value(record.get("body")))
    span = described(text_at(record, "traceid"), text_at(record, "spanid"), {**body, **attributes})
    span.time = seconds(record.get("timeunixnano")) or seconds(record.get("observedtimeunixnano"))
    if name in EVENT_ROLES:
        span.kind = "generation"
        span.events = [{**body, "event.name": name}] if body else []
    return span


def _attributes(given: Any) -> dict[str, Any]:
    given = decoded(given)
    if isinstance(given, Mapping):
        return dict(given)
    return {text_at(pair, "key"): _value(pair.get("value")) for pair in objects(given)}


def _value(typed: Any) -> Any:
    """The plain value of OTLP's `AnyValue`."""
    if not isinstance(typed, Mapping):
        return typed
    value = {key: item for key, item in folded(typed).items() if item is not None}
    if "arrayvalue" in value:
        return [_value(item) for item in objects(at(value["arrayvalue"], "values"))]
    if "kvlistvalue" in value:
        return _attributes(at(value["kvlistvalue"], "values"))
    if "intvalue" in value:  # It is written as text, since JSON's numbers lack 64 bits.
        number = text_at(value, "intvalue")
        return int(number) if number.removeprefix("-").isdecimal() else None
    return next(iter(value.values()), None)


KEYS = (
    *(("resourcespans",), ("batches",), ("resourcelogs",), ("traceid", "spans")),
    *(("traceid", "spanid", "attributes"), ("context", "attributes", "starttime")),
)
register_trace_layout(TraceLayout("opentelemetry", KEYS, spans, priority=45))
