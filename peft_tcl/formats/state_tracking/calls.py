"""The notation of API calls and their results: `Intent(slot="value",other="?")`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

REQUESTED = "?"  # The value of a slot that the user asks about.

# A quote ends a value only before a comma or the closing bracket, because SGD's values hold bare ones (5 o"clock).
# Every quantifier is possessive, so a failed match never backtracks and parsing is linear in the text.
_SLOT = r'([^()",=]*+)=\s*+"((?:[^"\\]++|\\.|"(?!\s*+[,)]))*+)"\s*+'
_SLOT_PATTERN = re.compile(_SLOT, re.DOTALL)
_CALL_PATTERN = re.compile(rf'([^\s()",=]++)\s*+\(\s*+(?P<slots>(?:{_SLOT}(?:,{_SLOT})*+)?+\))\s*+', re.DOTALL)
_NEEDS_ESCAPE = re.compile(r'"(?=\s*+[,)])|\\(?=["\\]|\Z)')
_ESCAPED = re.compile(r'\\(["\\])')


@dataclass(frozen=True, slots=True)
class Call:
    """An API call, or one act of an API's result.

    Attributes:
        name: The intent or the act.
        slots: `(slot, value)` pairs in order. A slot can occur twice, as when a system offers two areas.
    """

    name: str
    slots: tuple[tuple[str, str], ...] = ()


def format_calls(calls: Iterable[Call]) -> str:
    """Write calls in the benchmark's notation.

    Values may hold any text: a double quote or a backslash that could be misread gets a backslash before it. Names are
    written as they are, so `parse_calls` reads back those with no white space, round brackets, quotes, commas or `=`.

    Args:
        calls: The calls, each with its slots in order.

    Returns:
        Their text, separated by spaces.

    Example:
        >>> format_calls([Call("FindBus", (("to", "Fresno"), ("fare", "?")))])
        'FindBus(to="Fresno",fare="?")'
    """
    return " ".join(f"{call.name}({','.join(_format_slot(*slot) for slot in call.slots)})" for call in calls)


def parse_calls(text: str) -> list[Call]:
    """Read text that consists of calls. No string makes this raise.

    Args:
        text: Calls in the benchmark's notation. White space between the parts is ignored.

    Returns:
        The calls. Any other text, such as a call cut short, gives an empty list.

    Example:
        >>> parse_calls('FindBus(to="Fresno") Bye()')
        [Call(name='FindBus', slots=(('to', 'Fresno'),)), Call(name='Bye', slots=())]
    """
    text = text.strip()
    calls = []
    position = 0
    while position < len(text):
        match = _CALL_PATTERN.match(text, position)
        if match is None:
            return []
        slots = _SLOT_PATTERN.findall(match["slots"])
        calls.append(Call(match[1], tuple((slot.strip(), _ESCAPED.sub(r"\1", value)) for slot, value in slots)))
        position = match.end()
    return calls


def check_name(name: object) -> None:
    """Raise unless an intent or a slot can have this name, in this notation and in the stateful one."""
    if not (isinstance(name, str) and name.isprintable() and re.fullmatch(r'[^\s()",=;:?\\]+', name)):
        raise ValueError(
            f'{name!r:.60} cannot name an intent or a slot. Use _ for a space, and none of ( ) " , = ; : ? \\.'
        )


def value_text(value: object, slot: str) -> str:
    """A single value as text. True and False are spelled as SGD spells them."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        raise ValueError(f"{slot!r} holds a list or an object where text is expected. Write it as one string.")
    return str(value)


def result_calls(result: Mapping[str, Mapping[str, object]]) -> tuple[Call, ...]:
    """An API's result, from a mapping of each act to its slots. A slot that is None is left out.

    >>> result_calls({"OFFER": {"seats": 2}})
    (Call(name='OFFER', slots=(('seats', '2'),)),)
    """
    if not isinstance(result, Mapping) or not all(isinstance(slots, Mapping) for slots in result.values()):
        raise ValueError(f'The result is {result!r:.80}. Map each act to its slots, as in {{"OFFER": {{"fare": 5}}}}.')
    return tuple(
        Call(
            str(act), tuple((str(slot), value_text(value, slot)) for slot, value in slots.items() if value is not None)
        )
        for act, slots in result.items()
    )


def _format_slot(slot: str, value: str) -> str:
    escaped = _NEEDS_ESCAPE.sub(r"\\\g<0>", value)
    return f'{slot}="{escaped}"'
