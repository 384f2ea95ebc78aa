"""One step of a trace, in the same form for every tracing tool."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from ..lookup import Object

Kind = Literal["generation", "tool", "agent", ""]


@dataclass
class Span:
    """A step, or what one row says of it. Rows with the same `trace` and `id` are joined.

    Args:
        trace: The id of its trace. It is empty if the row says all that there is to know.
        id: Its own id.
        parent: The id of the step that it is part of.
        kind: A generation is one request to a model. It is empty for steps of no other use than their place.
        name: For a tool, the function's name.
        time: When it began, in seconds, or 0.
        session: Whose conversation it is part of.
        inputs: Each form in which its input was recorded, the best first.
        outputs: The same for its output.
        events: OpenTelemetry's events that each hold a message.
        system: Instructions that are recorded apart from the input.
        tools: The same for the tools on offer.
        failed: Whether it ended in an error.
        finish_reason: Why the model stopped, if that is recorded apart from the output.
        has_choices: Whether several answers were asked for.
        response_id: The provider's id for the response.
        call_id: For a tool, the id of the call that it ran.
        fault: Why it cannot be read, if that is known already.
        remark: Why it has nothing to learn, if it is sound.
        is_batch: Whether it is a line of a batch, whose `id` the user chose and may have used twice.
        origin: The caller's own record of where it was read.
    """

    trace: str
    id: str
    parent: str = ""
    kind: Kind = ""
    name: str = ""
    time: float = 0
    session: str = ""
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    events: list[Object] = field(default_factory=list)
    system: Any = None
    tools: Any = None
    failed: bool = False
    finish_reason: Any = None
    has_choices: bool = False
    response_id: str = ""
    call_id: str = ""
    fault: str = ""
    remark: str = ""
    is_batch: bool = False
    origin: Any = None

    def __post_init__(self) -> None:
        self.inputs = filled(self.inputs)
        self.outputs = filled(self.outputs)

    def add(self, other: Span) -> None:
        """Take in what another row says of this step. It is placed where its input is."""
        if (other.inputs or other.events) and not (self.inputs or self.events):
            self.origin = other.origin
        for each in fields(self):
            own = getattr(self, each.name)
            more = getattr(other, each.name)
            if each.name in ("inputs", "outputs", "events"):
                own += [item for item in more if item not in own or each.name == "events"]
            elif not own:
                setattr(self, each.name, more)


def filled(values: list[Any]) -> list[Any]:
    """The values that say something. Exports write an absent one in many ways."""
    return [value for value in values if value not in (None, "", "null", "{}", "[]", '""', {}, []) and value == value]


def reached_limit(tokens: object, limit: object) -> str | None:
    """The finish reason of a reply that has as many tokens as were allowed, for tools that record no reason."""
    return "length" if str(limit).isdecimal() and str(limit) != "0" and str(tokens) == str(limit) else None
