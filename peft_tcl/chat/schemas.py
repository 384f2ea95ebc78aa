"""JSON Schemas of tools' arguments: checking values, inferring a schema, and ordering its properties."""

from __future__ import annotations

import copy
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from typing import Any

from jsonschema.exceptions import UnknownType
from jsonschema.protocols import Validator
from referencing.exceptions import Unresolvable

from .budget import TooCostly, bounded, spend
from .cache_scope import current_scope
from .nesting import check_depth
from .schema_limits import check_schema
from .subschemas import (
    ALTERNATIVES,
    DEFINITIONS,
    IN_PLACE,
    REMARKS,
    applied,
    array_items,
    item_at,
    merge_objects,
    subschemas,
    types_of,
    under,
)
from .validation import validator_of

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# What jsonschema raises where an `$id` or a dynamic reference leads it in a circle, or to what is no schema.
_UNUSABLE = (RecursionError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError, UnknownType)

Schema = dict[str, Any]


def closed(schema: Schema) -> Schema:
    """A copy in which an object that lists its properties has no others, unless it says so.

    An empty list is a function without arguments at the root, and a free-form object anywhere else.
    """
    root: Schema = json.loads(json.dumps({"type": "object", **schema}))
    merge_objects(root)
    stay_open = {id(each) for part in subschemas(root) for each in _partial_listings(part, root)}
    for part in subschemas(root):
        lists = bool(part.get("properties")) or (part is root and "properties" in part)
        says = "additionalProperties" in part or part.get("unevaluatedProperties", False) is not False
        if lists and "object" in types_of(part) and not says and id(part) not in stay_open:
            for name in (name for each in applied(part, root) for name in each.get("required", ())):
                part["properties"].setdefault(name, {})
            part["additionalProperties"] = False
    return root


def _partial_listings(part: Schema, root: Schema) -> list[Schema]:
    """What describes this part's value with only some of its properties: a condition, or one of several listings."""
    conditions = [each for key in ("if", "not") for held in under(part, key, root) for each in subschemas(held)]
    groups = [under(part, key, root) for key in ALTERNATIVES if key in part]
    groups += [[each] for key in IN_PLACE if key not in ALTERNATIVES for each in under(part, key, root)]
    own = [[part]] if "properties" in part else []
    if len(own) + len(groups) < 2:
        return conditions
    listings = own + [[each for branch in group for each in _listings(branch, root)] for group in groups]
    if sum(map(bool, listings)) < 2:
        return conditions
    return conditions + [each for group in listings for each in group]


def _listings(schema: object, root: Schema) -> list[Schema]:
    return [part for part in applied(schema, root) if "properties" in part]


def loosened(schema: Schema, level: int) -> Schema:
    """Level 1 drops patterns, formats and `multipleOf`, and lets a whole number be `2.0`. 2 takes any object."""
    if level != 1:
        return {"type": "object"} if level else schema
    loose = copy.deepcopy(schema)
    for part in subschemas(loose):
        for keyword in ("pattern", "format", "multipleOf"):
            part.pop(keyword, None)
        if part.get("type") == "integer":
            part["type"] = "number"
    return loose


def arguments_fault(schema: Schema, arguments: object, is_closed: bool = False) -> str | None:
    if not isinstance(arguments, dict):
        return f"{arguments!r:.160} is not of type 'object'"
    try:
        with bounded():
            check_depth(arguments, "it")
            errors = _validator(schema, is_closed).iter_errors(arguments)
            return next((f"{error.message:.200}" for error in errors), None)
    except TooCostly:
        return "checking it against its schema takes too many steps"
    except Unresolvable as error:
        return f"its schema refers to {error.ref!r:.200}, which it does not hold"
    except _UNUSABLE as error:
        return f"its schema cannot be applied ({error!s:.160})"


@bounded()
def fits(part: Schema | bool, value: object, root: Schema) -> bool:
    """Whether a value is valid under one part of the schema `root`."""
    return not _broken_keywords(part, value, root)


def _broken_keywords(part: Schema | bool, value: object, root: Schema) -> list[str]:
    try:
        errors = _validator(root, False).evolve(schema=part).iter_errors(value)
        return [str(error.validator) for error in errors]
    except TooCostly:
        raise
    except (Unresolvable, *_UNUSABLE):
        return ["$ref"]


@bounded()
def schema_fault(schema: Schema) -> str | None:
    """Why a schema from outside cannot be used, if it cannot."""
    try:
        check_schema(schema)
        closed(schema)  # which is the most work that a schema causes by itself
    except TooCostly:
        return "reading it takes too many steps"
    except ValueError as error:
        return str(error)
    return None


def _validator(schema: Schema, is_closed: bool) -> Validator:
    text = json.dumps(schema)
    spend(len(text) // 50)
    return _cached_validator(text, is_closed, current_scope())


@lru_cache(maxsize=256)
def _cached_validator(text: str, is_closed: bool, scope: str) -> Validator:
    return validator_of(closed(json.loads(text)) if is_closed else json.loads(text))


def widen(schema: Schema, value: object) -> None:
    """Make a schema, which may be empty, take this value too. A property is required while every object has it."""
    if schema and "type" not in schema:
        return
    types = {*([schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", ()))}
    types.add(_TYPES.get(type(value), "null"))
    kept = sorted(types - ({"integer"} if "number" in types else set()))
    schema["type"] = kept[0] if len(kept) == 1 else kept
    if "enum" in schema and value not in schema["enum"]:
        schema["enum"].append(value)
    if isinstance(value, dict):
        required = schema.get("required", [] if "properties" in schema else value)
        properties = schema.setdefault("properties", {})
        schema["required"] = [key for key in required if key in value]
        for key, item in value.items():
            widen(properties.setdefault(key, {}), item)
    for item in value if isinstance(value, list) else ():
        widen(schema.setdefault("items", {}), item)


@bounded()
def objects_in(schema: object, value: object, root: Schema) -> list[tuple[Schema, dict[str, Any]]]:
    """Each object within `value`, with the part of the schema that lists its properties.

    Of several parts for one object, that whose properties are written first comes last.
    """
    return list(_objects_in(schema, value, root))


def _objects_in(schema: object, value: object, root: Schema) -> Iterator[tuple[Schema, dict[str, Any]]]:
    if not isinstance(value, dict | list):
        return
    for part in reversed(_describing(schema, value, root)):
        spend(5 + len(value) + len(part.get("properties", ())) + len(part.get("required", ())))
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from _objects_in(item_at(part, index), item, root)
            continue
        if "properties" in part:
            yield part, value
        for key, item in value.items():
            yield from _objects_in(part.get("properties", {}).get(key, part.get("additionalProperties")), item, root)


def _describing(schema: object, value: dict[str, Any] | list[Any], root: Schema) -> list[Schema]:
    """The parts that apply to a value. Of alternatives, that is the one that fits it best, though it may lack keys."""

    def fitness(branch: Schema) -> tuple[bool, int, int]:
        broken = _broken_keywords(branch, value, root)
        names = {name for part in _listings(branch, root) for name in part["properties"]}
        listed = len(names & value.keys()) if isinstance(value, dict) else 0
        return set(broken) <= {"required"}, listed, -len(broken)

    found = {id(part): part for part in applied(schema, root, ("$ref", "allOf"))}
    waiting = list(found.values())
    while waiting:
        part = waiting.pop(0)
        for keyword in ALTERNATIVES:
            branches = [branch for branch in under(part, keyword, root) if branch.get("type") != "null"]
            chosen = [max(branches, key=fitness)] if len(branches) > 1 else branches
            new = [each for branch in chosen for each in applied(branch, root, ("$ref", "allOf"))]
            waiting += [each for each in new if id(each) not in found]
            found.update((id(each), each) for each in new)
    return list(found.values())


def unlisted(schema: Schema, value: Mapping[str, object]) -> list[str]:
    return [key for key in value if key not in schema["properties"]]


def reorder(schema: Schema, calls: Sequence[dict[str, Any]], earlier: Schema) -> None:
    """Put a schema's properties in the order that most of the calls have, or that the task has learned `earlier`."""
    merge_objects(schema)
    learned = _counterparts(schema, earlier)
    parts: dict[int, tuple[Schema, Counter[tuple[str, str]]]] = {}
    for arguments in calls:
        with suppress(TooCostly):  # Such a call does not fit its schema either.
            for part, value in objects_in(schema, arguments, schema):
                parts.setdefault(id(part), (part, Counter()))[1].update(combinations(value, 2))
    for part, known in learned:
        before = parts.setdefault(id(part), (part, Counter()))[1]
        before.update(dict.fromkeys(combinations(known["properties"], 2), before.total() + 1))
    for part, before in parts.values():
        _sort(part["properties"], _by_majority(part["properties"], before))


def _by_majority(keys: Iterable[str], before: Counter[tuple[str, str]]) -> list[str]:
    """Next comes always the key that the fewest votes put after one of those that are left."""
    against = dict.fromkeys(keys, 0)
    leads: dict[str, list[tuple[str, int]]] = {key: [] for key in against}
    for (first, second), count in before.items():
        lead = count - before[second, first]
        if lead > 0 and first in against and second in against:
            leads[first].append((second, lead))
            against[second] += lead
    order = []
    while against:
        order.append(min(against, key=against.__getitem__))
        del against[order[-1]]
        for key, lead in leads[order[-1]]:
            if key in against:
                against[key] -= lead
    return order


@bounded()
def order_as(schema: object, learned: object) -> None:
    """Give every object's properties the learned order, and put new ones last. The schema takes the same values."""
    if not (isinstance(schema, dict) and isinstance(learned, dict)):
        return
    merge_objects(schema)
    for part, known in _counterparts(schema, learned):
        _sort(part["properties"], known["properties"])
        _sort(part, known)
        for name, each in part["properties"].items():
            if isinstance(each, dict) and isinstance(known["properties"].get(name), dict):
                _sort(each, known["properties"][name])


def _sort(mapping: dict[str, Any], order: Iterable[str]) -> None:
    first = [key for key in order if key in mapping]
    for key in dict.fromkeys([*first, *mapping]):
        mapping[key] = mapping.pop(key)


def _counterparts(schema: Schema, learned: Schema) -> list[tuple[Schema, Schema]]:
    """Each part that lists properties, with the one that `learned` has for the same place in a call.

    Where `learned` has a part inline, a `$ref` is replaced by a copy, since each place may have an order of its own.
    """
    learned = copy.deepcopy(learned)
    merge_objects(learned)
    pairs: dict[tuple[int, int], tuple[Schema, Schema]] = {}
    visited: set[int] = set()
    has_inlined = False
    waiting: list[tuple[object, object]] = [(schema, learned)]
    while waiting:
        place, learned_place = waiting.pop()
        known_parts = applied(learned_place, learned)
        if known_parts and id(learned_place) not in visited and not any("$ref" in each for each in known_parts):
            for part in applied(place, schema, ("allOf", *ALTERNATIVES)):
                has_inlined |= _inline(part, schema)
        visited.add(id(learned_place))
        for part in applied(place, schema):
            known = max(known_parts, key=lambda each: _likeness(part, each), default={})
            if known and (id(part), id(known)) not in pairs:
                pairs[id(part), id(known)] = part, known
                waiting += _inner_places(part, known)
    if has_inlined and not any("$ref" in part for part in subschemas(schema)):
        for keyword in DEFINITIONS:
            schema.pop(keyword, None)
    return [(part, known) for part, known in pairs.values() if "properties" in part and "properties" in known]


def _inline(part: Schema, root: Schema) -> bool:
    """Replace a bare `$ref` by what it points to, and say whether there was one."""
    targets = under(part, "$ref", root) if part.keys() <= {"$ref", *REMARKS} else []
    if not targets or targets[0] is root:
        return False
    target = copy.deepcopy(targets[0])
    del part["$ref"]
    part.update(target | part)
    return True


def _likeness(part: Schema, known: Schema) -> tuple[int, int, int]:
    """The names that two parts share, those of them with the same schema, and their keywords for inner values."""
    own = part.get("properties", {})
    theirs = known.get("properties", {})
    shared = own.keys() & theirs.keys()
    spend(4 + len(shared))
    keywords = part.keys() & known.keys() & {"properties", "additionalProperties"}
    arrays = all({"items", "prefixItems"} & each.keys() for each in (part, known))
    return len(shared), sum(own[name] == theirs[name] for name in shared), len(keywords) + arrays


def _inner_places(part: Schema, known: Schema) -> list[tuple[object, object]]:
    """The two parts' schemas for each property and item."""
    others = known.get("additionalProperties")
    places = [
        (each, known.get("properties", {}).get(name, others)) for name, each in part.get("properties", {}).items()
    ]
    count = 1 + max(len(array_items(each)[0]) for each in (part, known))
    items = [(item_at(part, index), item_at(known, index)) for index in range(count)]
    return [*places, (part.get("additionalProperties"), others), *items]
