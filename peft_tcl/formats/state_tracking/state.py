"""A task's state, and the notation of a change to it: `FindBus; to city: Ely; date:; fare?`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from .calls import REQUESTED, Call
from .dialogues import Dialogue

_ITEM = r"; ([^;:?\\]+)(?:(\?)|:((?:[^;\\]|\\.)*))"
_ITEM_PATTERN = re.compile(_ITEM)
_CHANGE_PATTERN = re.compile(rf'([^\s()",=;:?\\]+)((?:{_ITEM})*)')


@dataclass(frozen=True)
class State:
    """What the user wants of one task after a turn.

    Attributes:
        task: The task's name.
        intent: What to call. None if this turn calls nothing, as after "no, thanks".
        slots: Every value that holds, from this turn or an earlier one.
        requested: The slots that the user asks about in this turn.

    Example:
        >>> State("taxi", "Ride", {"to_city": "Ely"}, requested=("fare",)).calls
        (Call(name='Ride', slots=(('to_city', 'Ely'), ('fare', '?'))),)
    """

    task: str
    intent: str | None = None
    slots: dict[str, str] = field(default_factory=dict)
    requested: tuple[str, ...] = ()

    @property
    def calls(self) -> tuple[Call, ...]:
        """The state as the benchmark has it: one call or none, with `?` for the requested slots."""
        slots = self.slots | dict.fromkeys(self.requested, REQUESTED)
        return () if self.intent is None else (Call(self.intent, tuple(slots.items())),)


@dataclass(frozen=True)
class Exchange:
    """A user's turn, the state after it, the API's result, and the reply."""

    user: str
    state: State
    result: tuple[Call, ...] = ()
    reply: str = ""


def one_line(text: str) -> str:
    """Only a line's start can hold a tag, so text with no line break cannot pose as one."""
    return " ".join(text.encode(errors="replace").decode().split())


def label(slot: str) -> str:
    """`to_city` as `to city`: fewer tokens, and words that the model knows."""
    return slot.replace("_", " ")


def escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace(";", "\\;")


def write_change(before: State, after: State, said: str = "") -> str:
    """The intent, new values in the order in which `said` has them, removals and requests. Empty for no call."""
    if after.intent is None:
        return ""
    said = said.lower()
    new = [(slot, value) for slot, value in after.slots.items() if before.slots.get(slot) != value]
    new.sort(key=lambda item: (said.rfind(item[1].lower()) % (len(said) + 1), item[0]))
    return "; ".join(
        [
            after.intent,
            *(f"{label(slot)}: {escaped(value)}" for slot, value in new),
            *(f"{label(slot)}:" for slot in sorted(before.slots) if slot not in after.slots),
            *(f"{label(slot)}?" for slot in after.requested),
        ]
    )


def apply_change(before: State, change: str) -> State | None:
    """The state after a change, or None if the text is no change."""
    if not change.strip():
        return State(before.task, None, before.slots)
    match = _CHANGE_PATTERN.fullmatch(change.strip())
    if match is None:
        return None
    slots = dict(before.slots)
    requested = []
    for name, asked, written in _ITEM_PATTERN.findall(match[2]):
        slot = name.replace(" ", "_")
        if asked:
            requested.append(slot)
        elif value := one_line(re.sub(r"\\(.)", r"\1", written)):
            slots[slot] = value
        else:
            slots.pop(slot, None)
    return State(before.task, match[1], slots, tuple(dict.fromkeys(requested)))


def whole_items(change: str) -> str:
    """A change that was cut short, without its last item."""
    separators = [match.start() for match in re.finditer(r"\\.|;", change) if match[0] == ";"]
    return change[: max(separators, default=0)]


def write_result(intent: str | None, result: Sequence[Call]) -> str:
    parts = [intent] if intent else []
    for act in result:
        parts += [act.name, *(f"{label(slot)}: {escaped(value)}" for slot, value in act.slots)]
    return one_line("; ".join(parts))


def annotated_exchanges(dialogue: Dialogue) -> Iterator[Exchange]:
    """A dialogue with its gold states. A state has one intent, so of several calls in a turn the last counts."""
    state = State(dialogue.task)
    for user, system in dialogue.exchanges():
        if user.calls:
            given = {slot: one_line(value) for slot, value in user.calls[-1].slots}
            requested = tuple(slot for slot, value in given.items() if value == REQUESTED)
            # A request hides the slot's value from the annotation, and does not remove it.
            values = given | {slot: state.slots.get(slot, "") for slot in requested}
            slots = {slot: value for slot, value in values.items() if value}
            state = State(dialogue.task, user.calls[-1].name, slots, requested)
        else:
            state = State(dialogue.task, None, state.slots)
        yield Exchange(one_line(user.text), state, system.calls, one_line(system.text))


def exchanges_of(task: str, dialogues: Sequence[Dialogue]) -> list[list[Exchange]]:
    """Those of each dialogue in which the user speaks."""
    if not all(isinstance(dialogue, Dialogue) for dialogue in dialogues):
        raise TypeError(f"Task {task!r} needs a list of Dialogue objects. See load_dialogues and read_dialogues.")
    exchanges = [list(annotated_exchanges(replace(dialogue, task=task))) for dialogue in dialogues]
    return [each for each in exchanges if each]
