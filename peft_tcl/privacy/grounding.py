"""Whether the identifiers in a call come from the conversation in hand."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from .identifiers import LEAST_NAMED_DIGITS, Identifier, identifiers_in_data, plain_form


def unsaid_identifiers(arguments: object, conversation: Iterable[object]) -> list[Identifier]:
    """`conversation` has its texts and its JSON data."""
    found = list(identifiers_in_data(arguments))
    said = said_in(conversation) if found else ""
    return [each for each in found if not is_said(each, said)]


def is_said(identifier: Identifier, said: str) -> bool:
    """`said` is as `said_in` gives it. A code may have gained a prefix, as in `ORD-48213`."""
    if identifier.key in said:
        return True
    runs = re.findall(r"\d+", identifier.text) if identifier.kind == "code" else []
    return len(runs) == 1 and len(runs[0]) >= LEAST_NAMED_DIGITS and runs[0] in said


def said_in(values: Iterable[object]) -> str:
    """All of their text in `plain_form`."""
    return "\n".join(plain_form(text) for value in values for text in _texts(as_data(value)))


def as_data(value: object) -> object:
    """The list or object of which `value` is JSON text, or else `value` itself."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _texts(value: object) -> Iterator[str]:
    """Of a mapping, the values also as one text, since an address may be spread over several."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, Mapping):
            yield " ".join(map(str, value))
            yield " ".join(str(item) for item in value.values() if isinstance(item, str | int | float))
            waiting += [item for item in value.values() if isinstance(item, Mapping | list | tuple)]
        elif isinstance(value, list | tuple):
            waiting += value
        else:
            yield str(value)
