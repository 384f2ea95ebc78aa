"""Find the values that a conversation never gave, of arguments that the logs nearly always copy from it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher, get_close_matches
from typing import NamedTuple

from ...chat.messages import Function
from ...chat.notes import counted
from ...chat.subschemas import subschemas
from .findings import Finding
from .logs import Call, Logs, plain_words

LEAST_CALLS = 20  # that have an argument, before anything is concluded about it
COPIED_SHARE = 0.8  # of its values, if the conversation gave another one that the argument takes elsewhere
ALWAYS_COPIED_SHARE = 0.95  # if it gave none
MOST_WORDS = 8  # of a value. A longer one is the assistant's own wording.
LEAST_LETTERS = 3  # of a word's short form, as in "Chi-town"
SPELLED_ALIKE = 0.8  # two words, by difflib's ratio
MISSPELLED = 0.9  # two whole values

_FILLERS = frozenset(("the", "and", "for", "you", "can", "are", "not", "all", "any", "one", "was", "has", "but", "let"))

# What is worked out and not copied: a code such as "JFK", a small number, a sum, a date or a time.
_COMPUTED = re.compile(r"[A-Z]{2,4}|\W?\d{1,4}|\W?[\d,]+[.,]\d+|\d{4}-\d\d-\d\d.*|\d\d?[/.]\d\d?[/.]\d+|\d\d?:\d\d.*")


class Value(NamedTuple):
    call: Call
    key: str
    text: str
    words: str  # in `plain_words`, with a space on each side


def unsaid_values(logs: Logs, calls: list[Call], tools: Mapping[str, Function]) -> Iterator[Finding]:
    """A value is not held against its call if it may be the full form of something said, as "New York" is of "NYC"."""
    choices = {name: _choices(tools[name]) for name in {call.name for call in calls} & tools.keys()}
    by_argument: dict[tuple[str, str], list[Value]] = defaultdict(list)
    for call in calls:
        for key, text in _texts(call.arguments, ""):
            words = _spaced(text)
            if words.strip() and text not in choices.get(call.name, ()) and not _COMPUTED.fullmatch(text):
                by_argument[call.name, key].append(Value(call, key, text, words))
    found = [value for values in by_argument.values() for value in _unsaid(logs, values)]
    if found:
        first = min(found, key=lambda value: value.call.row)
        wrong = list(dict.fromkeys(value.call for value in found))
        what = f"{counted(len(wrong), 'call')} with a value that the conversation never gave"
        detail = f"in {first.call.name!r}, {first.key!r} is {first.text!r:.80}, and elsewhere it copies what was said"
        fix = "Correct the value, or put its source in a message"
        yield Finding("unsaid_value", len(wrong), logs.place_of(first.call), what, detail, fix, wrong)


def _unsaid(logs: Logs, values: list[Value]) -> Iterator[Value]:
    """Among those of one argument."""
    if len(values) < LEAST_CALLS:
        return
    unsaid = [value for value in values if not _is_said(value, logs.said_before(value.call))]
    share = 1 - len(unsaid) / len(values)
    if share < COPIED_SHARE:
        return
    known = {value.words for value in values}
    for value in unsaid:
        said = logs.said_before(value.call)
        others = {each for each in known.intersection(_runs(said)) if not _is_variant(each, value.words)}
        for other in sorted(others, key=lambda each: (-len(each), each)):
            said = said.replace(other, " ")  # "San Jose" is no sign of "San Diego".
        words = value.words.split()
        if len(words) > MOST_WORDS or _resembles(words, set(said.split())):
            continue
        used = "".join(_spaced(text) for _, text in _texts(value.call.arguments, ""))
        if share >= ALWAYS_COPIED_SHARE or any(other not in used for other in others):
            yield value


def _spaced(text: str) -> str:
    return f" {' '.join(plain_words(text))} "


def _is_said(value: Value, said: str) -> bool:
    return value.words.replace(" ", "") in said.replace(" ", "")


def _is_variant(other: str, words: str) -> bool:
    """A part of the value, or a misspelling that a call has copied. Two codes that differ in a digit are not."""
    has_digits = any(map(str.isdigit, words))
    return other in words or (not has_digits and SequenceMatcher(None, other, words).ratio() > MISSPELLED)


def _resembles(words: list[str], said: set[str]) -> bool:
    """Whether one of a value's words was said, cut short or misspelt, or the initials of several were."""
    initials = "".join(word[0] for word in words)
    if any(len(word) > 1 and word in (initials, initials[-2:]) for word in said):
        return True
    if len(initials) > 1 and any(word[:-1] == initials and word not in _FILLERS for word in said):  # as "NYC"
        return True
    telling = [word for word in said - _FILLERS if len(word) >= LEAST_LETTERS]
    for word in set(words) - _FILLERS:
        if word.isalpha():
            if any(word.startswith(each) for each in telling) or get_close_matches(word, telling, 1, SPELLED_ALIKE):
                return True
        elif word in telling:
            return True
    return False


def _runs(said: str) -> Iterator[str]:
    words = said.split()
    for start in range(len(words)):
        for length in range(1, MOST_WORDS + 1):
            yield f" {' '.join(words[start : start + length])} "


def _texts(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Each text or whole number within a value, with the path to it."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield key, str(value)


def _choices(tool: Function) -> set[str]:
    """The values that its schema gives."""
    parts = list(subschemas(tool["parameters"]))
    given = [part[keyword] for part in parts for keyword in ("const", "default") if keyword in part]
    return set(map(str, [*given, *(value for part in parts for value in part.get("enum", ()))]))
