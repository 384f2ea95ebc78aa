"""The requests to a model that one trace holds."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from ..dialects import Response
from ..exchanges import (
    FAILED,
    Logged,
    exchange_fields,
    has_system,
    read_request,
    read_response,
    system_turns,
    text_response,
)
from ..lookup import Object, as_list, as_object, at, decoded, first, objects, text_at
from ..messages import Note, role_of
from ..responses import joined_turn
from ..translation import is_unfinished
from .spans import Span

NO_CONTENT = "a generation whose messages were not recorded is left out; turn on the capture of content in the tracer"
NO_GENERATION = "a trace without a request to a model is left out"
ONLY_ENDS = "a trace without generations is learned from its own input and output, which may lack the calls between"
REBUILT = "a generation whose input was not recorded is taken to continue the generation before it"
TOO_DEEP = "a value is nested too deeply. Flatten it."

_RAISE_LIMIT = "Raise the tracer's limit on the length of a value."
_HIDDEN = ("redacted-by-litellm", "__REDACTED__", "<truncated due to size exceeding limit>")
_SHORTENED = ("litellm_truncated", "truncated by litellm")
_ENVELOPE = {"role", "usage", "usage_metadata", "finish_reason", "finishReason", "tool_calls", "toolCalls", "choices"}

Fields = dict[str, Any]


def requests_in(spans: Iterable[Span], note: Callable[[Span, str], None]) -> Iterator[tuple[Span, Fields | ValueError]]:
    """Each generation of a trace in order of time, with the fields of its row or with why it cannot be read.

    Args:
        spans: All that the rows of a source say of one trace.
        note: Is told of a span, and what of it is left out.
    """
    trace = _Trace(spans)
    generations = trace.generations()
    if not generations:
        note(trace.spans[0], trace.spans[0].remark or NO_GENERATION)
    found: list[tuple[Span, Fields | ValueError]] = []
    for span in generations:
        try:
            fields = trace.fields_of(span, partial(note, span))
        except ValueError as error:
            found.append((span, error))
        except RecursionError:
            found.append((span, ValueError(TOO_DEEP)))
        else:
            found += [] if fields is None else [(span, fields)]
    yield from found  # Only now, since a later block may have been added to an earlier reply.


class _Trace:
    def __init__(self, spans: Iterable[Span]) -> None:
        self.by_id: dict[str, Span] = {}
        for span in spans:
            if self.by_id.setdefault(span.id, span) is not span:
                self.by_id[span.id].add(span)
        self.spans = sorted(self.by_id.values(), key=lambda span: span.time)
        self.session = next((span.session for span in self.spans if _is_session(span.session)), "")
        self.unused_tools = [span for span in self.spans if span.kind == "tool"]
        self.last: dict[str, Fields] = {}  # the last generation under each parent
        self.callers: dict[str, Fields] = {}  # the last generation that made a call, by its id

    def generations(self) -> list[Span]:
        """Where a framework and a client both trace one request, the inner span is nearer to what the model saw."""
        generations = [span for span in self.spans if span.kind == "generation"]
        if not any(span.inputs or span.events or span.outputs for span in generations):
            agents = [span for span in self.spans if span.kind == "agent" and _has_dialogue(span)]
            return agents[:1] or generations[:1]
        asked = {span.id for span in generations if span.inputs or span.events}
        outer = {each.id for span in generations if span.id in asked for each in self._wrappers(span)}
        inner = [span for span in generations if span.id not in outer]
        # One without an input adds nothing to a generation around it that has one.
        return [
            span for span in inner if span.id in asked or asked.isdisjoint(each.id for each in self._wrappers(span))
        ]

    def fields_of(self, span: Span, note: Note) -> Fields | None:
        if span.fault:
            raise ValueError(span.fault)
        if span.is_batch and not span.remark:
            _check_batch(span)
        if (span.is_batch or span.failed) and not (span.inputs or span.events or span.remark):
            note(FAILED)
            return None
        recorded = str([span.inputs[:1], span.outputs[:1]])
        if span.remark or not (span.inputs or span.events or span.outputs) or any(map(recorded.__contains__, _HIDDEN)):
            note(span.remark or NO_CONTENT)
            return None
        if span.kind == "agent":
            note(ONLY_ENDS)
        response = _response(span, note)
        if any(map(str(response.messages).__contains__, _SHORTENED)):
            response = replace(response, finish_reason="length")
        elif any(map(recorded.__contains__, _SHORTENED)):
            note("the logger has shortened a request, and its reply is learned from what is left")
        request = _request(span, note)
        earlier = self.last.pop(span.parent, None)
        if request is None:
            return self._rebuilt(span, earlier, response, note)
        self._complete(request, span, note)
        previous = span.session if span.session.startswith("resp_") else ""  # as Microsoft's Agent Framework has it
        logged = Logged(session=self.session or span.trace, id=span.response_id, previous=previous, time=span.time)
        fields = exchange_fields(request, response, note, logged)
        self._put_after_call(fields)
        return self._remembered(span, fields)

    def _wrappers(self, span: Span) -> Iterator[Span]:
        """The spans around one, as far as a tool or an agent, whose requests are their own."""
        seen = {span.id}
        while span.parent in self.by_id and span.parent not in seen:
            span = self.by_id[span.parent]
            if span.kind in ("tool", "agent"):
                return
            seen.add(span.id)
            yield span

    def _complete(self, request: Fields, span: Span, note: Note) -> None:
        """Add the instructions and the tools that are recorded apart, or only on the span that the request is in."""
        sources = [span]
        parent = self.by_id.get(span.parent)
        if parent and not (has_system(request) and request["tools"]):
            asked = [turn.get("content") for turn in request["messages"] if role_of(turn.get("role")) == "user"]
            outer = _quietly(parent)
            if outer and outer["messages"] and outer["messages"][-1].get("content") in asked:
                sources.append(parent)
        for source in sources:
            if source.system and not has_system(request):
                request["messages"] = [*system_turns(source.system, note), *request["messages"]]
            request["tools"] = request["tools"] or request.get("functions") or source.tools
            for other in _readings(source.inputs) if not (has_system(request) and request["tools"]) else ():
                if has_system(other) and not has_system(request):
                    request["messages"] = [other["messages"][0], *request["messages"]]
                request["tools"] = request["tools"] or other["tools"]

    def _put_after_call(self, fields: Fields) -> None:
        """Where the provider keeps the history, a request may begin with the result of an earlier generation's call."""
        turns = [turn for turn in fields["messages"] if role_of(turn.get("role")) != "system"]
        caller = self.callers.get(text_at(turns[0], "tool_call_id")) if turns else None
        if caller is None:
            return
        fields["messages"] = [*caller["messages"], *turns]
        fields["logged"] = replace(fields["logged"], previous=caller["logged"].previous)

    def _rebuilt(self, span: Span, earlier: Fields | None, response: Response, note: Note) -> Fields | None:
        """Claude's Agent SDK records each block of a reply as a generation, and no input that can be read."""
        last = earlier["messages"][-1] if earlier and earlier["logged"].length else {}
        if not span.inputs and not last:
            note(NO_CONTENT)
            return None
        if earlier is None or not last:
            raise _unreadable(span)
        calls = objects(last.get("tool_calls"))
        results = self._results(calls, span.time)
        request = earlier | {"messages": [*earlier["messages"], *results]}
        fields = exchange_fields(request, replace(response, continues_prefill=False), note, earlier["logged"])
        reply = fields["messages"][len(request["messages"]) :]
        if calls and len(results) == len(calls):
            note(REBUILT)
            fields["logged"] = replace(fields["logged"], id=response.id)
            return self._remembered(span, fields)
        if results or not span.parent or len(reply) != 1 or not reply[0].get("tool_calls"):
            raise _unreadable(span)
        note(REBUILT)
        earlier["messages"][-1] = joined_turn(last, reply[0])
        self._remembered(span, earlier)
        return None

    def _results(self, calls: list[Object], time: float) -> list[Object]:
        """The results of those calls that were run before a `time`."""
        results: list[Object] = []
        for call in calls:
            fitting = [span for span in self.unused_tools if span.time <= time and span.outputs and _ran(span, call)]
            if fitting:
                self.unused_tools.remove(fitting[0])
                output = fitting[0].outputs[0]
                content = at(output, "content") if as_object(output).keys() == {"content"} else output
                results.append({"role": "tool", "tool_call_id": call.get("id"), "content": content})
        return results

    def _remembered(self, span: Span, fields: Fields) -> Fields:
        self.last[span.parent] = fields
        if fields["logged"].length:
            calls = objects(fields["messages"][-1].get("tool_calls"))
            self.callers |= {text_at(call, "id"): fields for call in calls if text_at(call, "id")}
        return fields


def _check_batch(span: Span) -> None:
    if len(span.inputs) > 1 or len(span.outputs) > 1:
        raise ValueError(
            f"several requests or responses have the 'custom_id' {span.id!r:.60}, so they cannot be joined. "
            "Read each batch from a folder of its own, or make the ids unique."
        )
    if span.outputs and not span.inputs:
        raise ValueError(
            f"no request has the 'custom_id' {span.id!r:.60}. "
            "Put the batch's input file and its output file in one folder, and pass the folder."
        )


def _is_session(name: str) -> bool:
    return bool(name) and not name.startswith("resp_")


def _ran(tool: Span, call: Object) -> bool:
    if tool.call_id:
        return tool.call_id == call.get("id")
    function = as_object(call.get("function")) or call
    given = [decoded(each) for value in tool.inputs for each in (value, at(value, "input"))]
    return tool.name == function.get("name") and (decoded(first(function, "arguments")) or {}) in (given or [{}])


def _readings(inputs: list[Any]) -> Iterator[Fields]:
    for given in inputs:
        with suppress(ValueError):
            request = read_request(given, lambda what: None)
            if request:
                yield request


def _quietly(span: Span) -> Fields | None:
    return next(_readings(span.inputs), None)


def _has_dialogue(span: Span) -> bool:
    is_asked = _quietly(span) is not None or any(map(_is_text, span.inputs))
    with suppress(ValueError):
        return is_asked and any(_is_text(output) or read_response(output) for output in span.outputs)
    return False


def _is_text(value: object) -> bool:
    """Whether it is words, and neither JSON nor what is left of JSON that was cut."""
    return isinstance(value, str) and not value.lstrip().lstrip('"').startswith(("{", "[{", "[[", "[<", '[\\"', '["'))


def _request(span: Span, note: Note) -> Fields | None:
    """The first form of the input that can be read. Raises the first form's error if none can."""
    events = [event for event in span.events if event.get("event.name") != "gen_ai.choice"]
    errors = []
    for given in [*span.inputs, *([events] if events else [])]:
        try:
            request = read_request(given, note)
        except ValueError as error:
            errors.append(error)
        else:
            if request is not None:
                return request
    if errors:
        raise errors[0]
    text = next((given for given in span.inputs if _is_text(given)), None)
    if text is None:
        return None
    return {"messages": [{**text_response(text).messages[0], "role": "user"}], "tools": None}


def _response(span: Span, note: Note) -> Response:
    if span.failed:
        known = next(filter(None, map(_known_response, span.outputs)), Response([]))
        return replace(known, finish_reason="error")
    choices = [event for event in span.events if event.get("event.name") == "gen_ai.choice"]
    outputs = [*span.outputs, *([choices] if choices else [])]
    known_forms = [response for response in map(_known_response, outputs) if response is not None]
    response = known_forms[0] if known_forms else _bare_response(outputs, note)
    if span.has_choices and len(response.messages) > 1:
        response = replace(response, messages=response.messages[:1], choices=len(response.messages))
    reasons = [span.finish_reason, *(each.finish_reason for each in known_forms)]
    return replace(response, finish_reason="error") if any(map(is_unfinished, reasons)) else response


def _known_response(output: object) -> Response | None:
    with suppress(ValueError):  # `_bare_response` raises it, if no other form can be read.
        return read_response(output)
    return None


def _bare_response(outputs: list[Any], note: Note) -> Response:
    if not outputs:
        return Response([])
    output = outputs[0]
    read_response(output)
    data = decoded(output)
    if isinstance(data, str) and not _is_text(data) and not data.rstrip().endswith(("}", "]")):
        raise ValueError(f"the generation's output is JSON that ends too soon: {data!r:.60}. {_RAISE_LIMIT}")
    if any(isinstance(each, Mapping) and each.keys() & _ENVELOPE for each in as_list(data)[:1]):
        raise ValueError(f"the generation's output is no reply in a known form: {_shape(data)}. Log it as a message.")
    if not isinstance(data, str):
        note("a generation's output that is data, and no message, is learned as JSON text")
    return text_response(output)


def _unreadable(span: Span) -> ValueError:
    given = decoded(span.inputs[0]) if span.inputs else None
    if given is None:
        return ValueError("the generation has an output and no input. Record both.")
    if isinstance(given, str):
        return ValueError(f"the generation's input is not valid JSON: {given!r:.60}. {_RAISE_LIMIT}")
    return ValueError(f"the generation's input holds no messages in a known form: {_shape(given)}. Log the messages.")


def _shape(value: object) -> str:
    """The keys alone, so that spans of one shape share one line."""
    item = next(iter(as_list(value)), None)
    shape = f"the keys {json.dumps(list(item), default=str):.120}" if isinstance(item, Mapping) else "no keys"
    return f"a list whose first item has {shape}" if isinstance(value, list) else f"it has {shape}"
