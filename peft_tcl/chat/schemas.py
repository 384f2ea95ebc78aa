"""JSON Schemas of tools' arguments: checking values, inferring a schema, and ordering its properties."""

from __future__ import annotations

import copy
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import combinations
from typing import Any

from jsonschema import Draft201909Validator, Draft202012Validator, SchemaError, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.exceptions import Unresolvable

from .subschemas import (
    ALTERNATIVES,
    DEFINITIONS,
    IN_PLACE,
    REMARKS,
    applied,
    array_items,
    item_at,
    merge_objects,
    resolved,
    subschemas,
    types_of,
    under,
)

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}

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
        errors = _validator(json.dumps(schema), is_closed).iter_errors(arguments)
        return next((f"{error.message:.200}" for error in errors), None)
    except re.error as error:
        return f"its schema names properties by {error.pattern!r:.80}, which Python cannot read"
    except Unresolvable as error:
        return f"its schema refers to {error.ref!r}, which it does not hold"
    except RecursionError:
        return "it is nested too deeply, or its schema refers to itself without end"


def fits(part: Schema | bool, value: object, root: Schema) -> bool:
    """Whether a value is valid under one part of the schema `root`."""
    return not _broken_keywords(part, value, root)


def _broken_keywords(part: Schema | bool, value: object, root: Schema) -> list[str]:
    try:
        errors = _validator(json.dumps(root), False).evolve(schema=part).iter_errors(value)
        return [str(error.validator) for error in errors]
    except (re.error, Unresolvable, RecursionError):
        return ["$ref"]


def schema_fault(schema: Schema) -> str | None:
    try:
        _draft(schema).check_schema(schema, format_checker=None)
    except SchemaError as error:
        return f"at {error.json_path}, {error.message:.200}"
    parts = list(subschemas(schema))
    if any("$id" in part for part in parts[1:]):  # references within such a part start from there
        return None
    for ref in (part["$ref"] for part in parts if "$ref" in part):
        if resolved(ref, schema) is None:
            return f"it refers to {ref!r:.200}, which it does not hold"
    return None


def _draft(schema: Schema) -> type[Validator]:
    """The draft that a schema names, or else the latest that has its keywords."""
    named = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)
    has_tuples = any(isinstance(part.get("items"), list) for part in subschemas(schema))
    return Draft201909Validator if named is Draft202012Validator and has_tuples else named


@lru_cache(maxsize=256)
def _validator(text: str, is_closed: bool) -> Validator:
    schema = closed(json.loads(text)) if is_closed else json.loads(text)
    draft: type[Validator] = validators.extend(_draft(schema), {"multipleOf": _multiple_of, "pattern": _pattern})
    for part in subschemas(schema):
        part.pop("$schema", None)  # at which jsonschema would go back to its own keywords
    # With a registry of its own, the validator fetches no `$ref` from the network.
    return draft(schema, registry=Registry())


def _multiple_of(validator: Validator, step: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Of the decimals that JSON has. In binary, 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    is_finite = all(isinstance(number, int) or math.isfinite(number) for number in (value, step))
    if not is_finite or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Validator, pattern: str, value: object, schema: Schema) -> Iterator[ValidationError]:
    """A pattern in a dialect that Python lacks rules nothing out."""
    try:
        if isinstance(value, str) and not re.search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")
    except re.error:
        return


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


def objects_in(schema: object, value: object, root: Schema) -> Iterator[tuple[Schema, dict[str, Any]]]:
    """Each object within `value`, with the part of the schema that lists its properties.

    Of several parts for one object, that whose properties are written first comes last.
    """
    if not isinstance(value, dict | list):
        return
    for part in reversed(_describing(schema, value, root)):
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from objects_in(item_at(part, index), item, root)
            continue
        if "properties" in part:
            yield part, value
        for key, item in list(value.items()):
            yield from objects_in(part.get("properties", {}).get(key, part.get("additionalProperties")), item, root)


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
    for part, value in (pair for arguments in calls for pair in objects_in(schema, arguments, schema)):
        parts.setdefault(id(part), (part, Counter()))[1].update(combinations(value, 2))
    for part, known in learned:
        before = parts.setdefault(id(part), (part, Counter()))[1]
        before.update(dict.fromkeys(combinations(known["properties"], 2), before.total() + 1))
    for part, before in parts.values():
        left, part["properties"] = dict(part["properties"]), {}
        while left:
            first = min(left, key=lambda key: sum(max(before[other, key] - before[key, other], 0) for other in left))
            part["properties"][first] = left.pop(first)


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
    own, theirs = part.get("properties", {}), known.get("properties", {})
    shared = own.keys() & theirs.keys()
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
