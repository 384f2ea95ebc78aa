"""Find the learned tool, or the learned argument, that a caller now has under another name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from .budget import spend
from .messages import Function
from .schemas import Schema

ALIKE = 0.6  # the least likeness of a tool and the one that it may be a renaming of
ALIKE_ARGUMENT = 0.25
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_NAMESPACE = re.compile(r"^.*(?:__|[.:/])(?=.)")  # as in `mcp__rides__book`
_VERSION = re.compile(r"(?:[_-]v|V)\d+$")
_FILLERS = frozenset(("a", "an", "the", "of", "for", "to", "in", "on", "by", "and", "or", "get"))


@dataclass(frozen=True)
class Words:
    """Those of a tool or an argument: in its name, in its description, and in what it takes."""

    name: frozenset[str]
    description: frozenset[str]
    contents: frozenset[str]

    @classmethod
    def of_tool(cls, function: Function) -> Self:
        contents = [
            text for key, part in properties_of(function["parameters"]).items() for text in (key, *_texts(part))
        ]
        return cls(words_in(_plain(function["name"])), words_in(function.get("description", "")), words_in(*contents))

    @classmethod
    def of_argument(cls, name: str, part: Schema) -> Self:
        return cls(
            words_in(name), words_in(str(part.get("description", ""))), words_in(*map(str, part.get("enum", ())))
        )

    def likeness(self, other: Words) -> float:
        """From 0 to 1: the mean of the two best overlaps, so that any one of the three may have been rewritten."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        overlaps = sorted((_overlap(ours, theirs) for ours, theirs in pairs), reverse=True)
        return (overlaps[0] + overlaps[1]) / 2


def words_in(*texts: str) -> frozenset[str]:
    """`bookRide`, `book_ride` and "Book a ride" share two."""
    return frozenset(word.casefold() for text in texts for word in _WORD.findall(text)) - _FILLERS


def properties_of(schema: Schema) -> dict[str, Schema]:
    return {key: part if isinstance(part, dict) else {} for key, part in schema.get("properties", {}).items()}


def renamed_tools(new: Iterable[Function], missing: Iterable[Function]) -> dict[str, str]:
    """For each of the `new` tools that is like one of the `missing` ones, that one's name."""
    known = [(function, Words.of_tool(function)) for function in missing]
    scores: dict[tuple[str, str], float] = {}
    for function in new:
        words = Words.of_tool(function)
        for old, old_words in known:
            score = words.likeness(old_words) + is_same_tool(function, old)
            if score >= ALIKE:
                scores[function["name"], old["name"]] = score
    return _best_pairs(scores)


def is_same_tool(new: Function, old: Function) -> bool:
    """Beyond doubt: it has the same description, or the same name in another style or version, or with a namespace."""
    if old.get("description") and new.get("description") == old.get("description"):
        return True
    names = [_VERSION.sub("", function["name"]) for function in (new, old)]
    has_one_namespace = bool(_NAMESPACE.match(names[0])) != bool(_NAMESPACE.match(names[1]))
    without = [_NAMESPACE.sub("", name) for name in names]
    return _is_same_name(*names) or (has_one_namespace and _is_same_name(*without))


def is_same_argument(key: str, schema: Schema, old_key: str, learned: Schema) -> bool:
    """Beyond doubt: it has the same description, which no other has, or the same name in another style."""
    learned_parts = properties_of(learned)
    part = schema["properties"][key]
    descriptions = [each.get("description") for each in learned_parts.values()]
    description = part.get("description") if isinstance(part, dict) else None
    is_described_alike = description and description == learned_parts[old_key].get("description")
    return _is_same_name(key, old_key) or bool(is_described_alike and descriptions.count(description) == 1)


def renamed_arguments(schema: Schema, learned: Schema) -> dict[str, str]:
    """For each argument that `learned` has under another name, that name."""
    ours = properties_of(schema)
    theirs = properties_of(learned)
    new = {key: part for key, part in ours.items() if key not in theirs}
    missing = {key: part for key, part in theirs.items() if key not in ours}
    scores: dict[tuple[str, str], float] = {}
    old_words = {old: Words.of_argument(old, part) for old, part in missing.items()}
    is_alone = len(new) == len(missing) == 1
    for key, part in new.items():
        spend(len(missing) * (10 + len(key) // 10 + len(theirs) // 4))
        words = Words.of_argument(key, part)
        for old, old_part in missing.items():
            score = words.likeness(old_words[old])
            score += is_same_argument(key, schema, old, learned)
            # A required argument that is the only one to change has been renamed, whatever its words.
            is_required = is_alone and key in schema.get("required", ()) and old in learned.get("required", ())
            if part.get("type") == old_part.get("type") and (score >= ALIKE_ARGUMENT or is_required):
                scores[key, old] = score
    return _best_pairs(scores)


def _best_pairs(scores: Mapping[tuple[str, str], float]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for new, old in sorted(scores, key=scores.__getitem__, reverse=True):
        if new not in pairs and old not in pairs.values():
            pairs[new] = old
    return pairs


def bare_name(name: str) -> str:
    """Without its namespace, its version and its style."""
    return _letters(_plain(name))


def _plain(name: str) -> str:
    return _VERSION.sub("", _NAMESPACE.sub("", name))


def _is_same_name(first: str, second: str) -> bool:
    return _letters(first) == _letters(second)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _texts(part: Schema) -> list[str]:
    return [str(part.get("description", "")), *map(str, part.get("enum", ()))]


def _overlap(first: frozenset[str], second: frozenset[str]) -> float:
    return 2 * len(first & second) / (len(first) + len(second)) if first and second else 0.0
