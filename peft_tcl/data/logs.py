"""Hold the requests and the spans of a source until all are read, since a conversation may span rows and files."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO, Generic, TypeVar

from peft_tcl.chat.exchanges import call_key
from peft_tcl.chat.layouts import Fields
from peft_tcl.chat.lookup import objects, text_at
from peft_tcl.chat.messages import Message, role_of
from peft_tcl.chat.traces.spans import Span

Origin = TypeVar("Origin")


class TraceStore:
    """Spans by their trace. They lie in the caller's temporary `file`, since each repeats its conversation so far."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[str, list[int]] = defaultdict(list)

    def add(self, span: Span) -> None:
        record = pickle.dumps(span)
        self._offsets[span.trace].append(self._file.tell())
        self._file.write(record)

    def traces(self) -> Iterator[list[Span]]:
        """The spans of each trace. Nothing may be added afterwards."""
        for offsets in self._offsets.values():
            yield [self._span_at(offset) for offset in offsets]

    def _span_at(self, offset: int) -> Span:
        self._file.seek(offset)
        span: Span = pickle.load(self._file)
        return span


class Continuations(Generic[Origin]):
    """Requests whose earlier turns the provider kept, and which therefore wait for the response that they name."""

    def __init__(self) -> None:
        self._requests: list[tuple[Fields, Origin]] = []

    def add(self, fields: Fields, origin: Origin) -> None:
        self._requests.append((fields, origin))

    def completed(self, turns_of: Callable[[str], list[Message] | None]) -> Iterator[tuple[Fields | None, Origin]]:
        """Each request with its whole history, or None where that is lost.

        `turns_of` gives the turns as far as the response with an id. It has to know each request once that is yielded.
        """
        waiting: dict[str, list[tuple[Fields, Origin]]] = defaultdict(list)
        last: dict[str, str] = {}  # the response of each thread
        for fields, origin in sorted(self._requests, key=lambda each: each[0]["logged"].time):
            logged = fields["logged"]
            waiting[logged.previous or last.get(logged.thread, "")].append((fields, origin))
            if logged.thread and logged.id and logged.length:
                last[logged.thread] = logged.id
        ready = list(reversed(waiting))
        while ready:
            previous = ready.pop()
            earlier = turns_of(previous) if previous else []
            if earlier is None:
                continue
            for fields, origin in waiting.pop(previous, ()):
                yield _continued(earlier, fields), origin
                ready += [key for key in _keys(fields) if key in waiting]
        for lost in waiting.values():
            yield from ((None, origin) for _, origin in lost)


def _keys(fields: Fields) -> list[str]:
    """What later requests may call this one's response."""
    calls = objects(fields["messages"][-1].get("tool_calls")) if fields["messages"] else []
    return [fields["logged"].id, *(call_key(text_at(call, "id")) for call in calls)]


def _continued(earlier: list[Message], fields: Fields) -> Fields:
    """Instructions are sent anew with each request, and take the place of the earlier ones."""
    turns = fields["messages"]
    has_system = bool(earlier and turns) and role_of(turns[0].get("role")) == "system"
    if has_system:
        earlier = [turns[0], *earlier[earlier[0]["role"] == "system" :]]
    logged = replace(fields["logged"], previous="", thread="")
    return fields | {"messages": [*earlier, *turns[has_system:]], "logged": logged}
