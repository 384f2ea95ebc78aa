"""Langfuse's traces and observations: from its API, its pages, its batch exports and its exports to blob storage."""

from collections.abc import Iterator

from ..lookup import Object, as_list, as_object, at, first, objects, seconds, text_at
from ..messages import Note
from ..traces.attributes import described
from ..traces.spans import Kind, Span, reached_limit
from . import Fields, TraceLayout, folded, register_trace_layout

_KINDS: dict[str, Kind] = {"GENERATION": "generation", "TOOL": "tool", "AGENT": "agent"}


def spans(row: Fields, note: Note) -> Iterator[Span]:
    """A row is an observation, or a trace that may hold its observations."""
    if "type" in row and "traceid" in row:
        yield _observation(row, "")
        return
    trace = folded(as_object(row["trace"])) if "trace" in row else row
    if objects(trace.get("corrections")):
        note("a trace's 'corrections' are not used; to learn one, pass it to `peft-tcl correct`")
    identity = text_at(trace, "id")
    if identity:
        yield Span(
            identity,
            "trace",
            kind="agent",
            time=seconds(trace.get("timestamp")),
            session=text_at(trace, "sessionid", "userid"),
            inputs=[trace.get("input")],
            outputs=[trace.get("output")],
        )
    for observation in objects(row.get("observations")) or objects(trace.get("observations")):
        yield _observation(folded(observation), identity)


def _other_tables(row: Fields, note: Note) -> Iterator[Span]:
    """An export to blob storage always has scores, and a manifest that lists the files of each run."""
    yield Span("", "", remark="Langfuse's scores and manifests are not read")


def _observation(row: Fields, trace: str) -> Span:
    metadata = _as_map(row.get("metadata"))
    settings = row.get("modelparameters")
    tokens = at(_as_map(row.get("usagedetails")), "output") or row.get("outputusage") or at(row, "usage", "output")
    limit = first(settings, "max_tokens", "max_completion_tokens", "max_output_tokens", "maxTokens")
    definitions = _as_map(row.get("tooldefinitions"))
    span = Span(
        text_at(row, "traceid") or trace,
        text_at(row, "id"),
        parent=text_at(row, "parentobservationid"),
        name=text_at(row, "name"),
        time=seconds(row.get("starttime")),
        session=text_at(row, "sessionid") or text_at(metadata, "thread_id") or text_at(row, "userid"),
        inputs=[row.get("input")],
        outputs=[row.get("output")],
        failed=row.get("level") == "ERROR",
        finish_reason=metadata.get("finish_reason") or at(settings, "finishReason"),
        has_choices=text_at(settings, "n") not in ("", "1"),
    )
    # What came through OpenTelemetry keeps its attributes, nested or with their keys joined.
    joined = {
        key.removeprefix("attributes."): value for key, value in metadata.items() if key.startswith("attributes.")
    }
    told = described(span.trace, span.id, {**joined, **as_object(metadata.get("attributes"))})
    span.add(told)
    # Langfuse also calls a step a generation if it only names a model, as an agent's may.
    if told.kind != "agent":
        span.kind = _KINDS.get(text_at(row, "type").strip().upper(), told.kind)
    if "embed" in text_at(row, "model", "providedmodelname").lower():  # Its older clients log these as generations.
        span.kind = ""
    if told.session.startswith("resp_"):
        span.session = told.session
    named = [{"name": name, **as_object(definition)} for name, definition in definitions.items()]
    span.tools = span.tools or as_list(metadata.get("tools") or at(settings, "tools")) or named
    span.finish_reason = span.finish_reason or reached_limit(tokens, limit)
    return span


def _as_map(value: object) -> Object:
    """Parquet gives a map as pairs."""
    is_pairs = isinstance(value, list) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value)
    return {str(key): item for key, item in as_list(value)} if is_pairs else as_object(value)


KEYS = (
    ("id", "traceid", "type", "starttime"),
    ("id", "traceid", "type", "input"),
    ("observations",),
    ("id", "timestamp", "input", "output", "sessionid"),
)
register_trace_layout(TraceLayout("langfuse", KEYS, spans, priority=45))
OTHER_KEYS = (("traceid", "observationid", "datatype", "value"), ("projectid", "exportsource", "files"))
register_trace_layout(TraceLayout("langfuse-other", OTHER_KEYS, _other_tables, priority=45))
