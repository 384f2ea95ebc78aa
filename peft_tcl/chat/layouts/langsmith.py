"""LangSmith's runs: from its SDK, its API and its bulk exports."""

from collections.abc import Iterator
from typing import Any

from ..lookup import as_object, at, first, objects, seconds, text_at
from ..messages import Note
from ..traces.spans import Kind, Span
from . import Fields, TraceLayout, folded, register_trace_layout

_KINDS: dict[str, Kind] = {"llm": "generation", "chat_model": "generation", "tool": "tool", "chain": "agent"}


def spans(row: Fields, note: Note) -> Iterator[Span]:
    waiting = [(row, "", "")]
    while waiting:
        run, trace, parent = waiting.pop()
        span = _span(run, trace, parent)
        yield span
        children = [folded(child) for child in objects(run.get("childruns"))]
        waiting += [(child, span.trace, span.id) for child in reversed(children)]


def _span(run: Fields, trace: str, parent: str) -> Span:
    identity = text_at(run, "id", "runid")
    parent = text_at(run, "parentrunid") or parent
    kind = _KINDS.get(text_at(run, "runtype"), "")
    inputs = as_object(run.get("inputs"))
    prompts = inputs.get("prompts")
    settings = at(run, "extra", "invocation_params")
    return Span(
        text_at(run, "traceid") or trace or parent or identity,
        identity,
        parent=parent,
        kind="" if kind == "agent" and parent else kind,
        name=text_at(run, "name"),
        time=seconds(run.get("starttime")),
        # The run's own `session_id` is its project.
        session=text_at(at(run, "extra", "metadata"), "thread_id", "session_id", "conversation_id"),
        inputs=[prompts[0] if isinstance(prompts, list) and prompts else run.get("inputs")],
        outputs=[_unwrapped(run.get("outputs"))],
        tools=first(settings, "tools", "functions") or at(run, "extra", "options", "tools"),
        failed=bool(text_at(run, "error")) or run.get("status") == "error",
    )


def _unwrapped(outputs: Any) -> Any:
    """A run's outputs are an object, so any other value is put under a key."""
    given = as_object(outputs)
    return given["output"] if given.keys() - {"usage_metadata"} == {"output"} else outputs


register_trace_layout(TraceLayout("langsmith", (("runtype", "inputs"), ("runtype", "outputs")), spans, priority=45))
