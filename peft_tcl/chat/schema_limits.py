"""What a schema from outside must be before any library sees it: well formed, and within limits of size.

jsonschema's own check takes 0.3 ms a part, and passes over other drafts' keywords and over parts that only a `$ref`
leads to. The rest of the package reads all of those.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from jsonschema import Draft4Validator, Draft202012Validator

from .budget import spend
from .nesting import MAX_DEPTH, containers
from .patterns import MAX_PATTERN_SIZE, pattern_size
from .subschemas import BY_NAME, IN_PLACE, NESTING, Schema, resolved, under
from .validation import draft_of

MAX_OBJECTS = 1_500  # llguidance recurses along references, and overflows its stack at twice as many
MAX_VALUES = 20_000
MAX_CHARACTERS = 250_000
MAX_MINIMUM = 10_000  # of items, characters or properties that a value must have
MAX_APPLIED = 2_000  # the parts that one value is checked against, each as often as it is referred to

_TYPE_NAME = {"enum": ["array", "boolean", "integer", "null", "number", "object", "string"]}
_PART = {"type": ["object", "boolean"]}
_PARTS = {"type": "array", "minItems": 1, "items": _PART}
_NAMES = {"type": "array", "items": {"type": "string"}}
_NAMED_PARTS = {"type": "object", "additionalProperties": _PART}
_TEXT = {"type": "string"}
_NUMBER = {"type": "number"}
_COUNT = {"type": "integer", "minimum": 0}
_SHAPES: dict[str, Schema] = {
    **dict.fromkeys(NESTING, _PART),
    **dict.fromkeys(BY_NAME, _NAMED_PARTS),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _PARTS),
    **dict.fromkeys(("minItems", "minLength", "minProperties", "minContains"), _COUNT | {"maximum": MAX_MINIMUM}),
    **dict.fromkeys(("maxItems", "maxLength", "maxProperties", "maxContains"), _COUNT),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("$schema", "$id", "$anchor", "$dynamicAnchor", "$ref", "$dynamicRef"), _TEXT),
    **dict.fromkeys(("title", "description", "pattern", "format"), _TEXT),
    "type": {"anyOf": [_TYPE_NAME, {"type": "array", "minItems": 1, "maxItems": 7, "items": _TYPE_NAME}]},
    "items": {"anyOf": [_PART, _PARTS]},
    "enum": {"type": "array"},
    "required": _NAMES,
    "dependentRequired": {"type": "object", "additionalProperties": _NAMES},
    "dependencies": {"type": "object", "additionalProperties": {"anyOf": [_PART, _NAMES]}},
    "multipleOf": {"type": "number", "exclusiveMinimum": 0},
    "uniqueItems": {"type": "boolean"},
}
_CHECKS = {keyword: Draft202012Validator(shape) for keyword, shape in _SHAPES.items()}
_DRAFT_4_CHECKS = _CHECKS | {
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _CHECKS["uniqueItems"]),
    "id": _CHECKS["$id"],
}


def check_schema(schema: Schema) -> None:
    """The `ValueError` has a clause about "it"."""
    _check_size(schema)
    parts = _well_formed_parts(schema)
    patterns = [part["pattern"] for part in parts if "pattern" in part]
    patterns += [pattern for part in parts for pattern in part.get("patternProperties", ())]
    for pattern in patterns:
        if pattern_size(pattern) > MAX_PATTERN_SIZE:
            raise ValueError(f"its pattern {pattern!r:.60} has over {MAX_PATTERN_SIZE:,} symbols once written out")
    measured: dict[int, tuple[int, int]] = {}
    for part in parts:
        _measure_applied(part, schema, measured, ())


def _check_size(schema: Schema) -> None:
    try:
        found = list(containers(schema))
    except ValueError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
    objects = [each for each in found if isinstance(each, Mapping)]
    booleans = sum(isinstance(part, bool) for each in objects for part in _listed(each))
    values = sum(map(len, found))
    spend(values + 10 * len(found))  # which stands for the copies that are made of it later, too
    for unit, count, limit in (
        ("objects", len(objects) + booleans, MAX_OBJECTS),
        ("values", values, MAX_VALUES),
        ("characters", len(json.dumps(schema, ensure_ascii=False)), MAX_CHARACTERS),
    ):
        if count > limit:
            raise ValueError(f"it has {count:,} {unit}, and the limit is {limit:,}")
    # For `unevaluatedProperties`, jsonschema matches those patterns itself, with no bound.
    if all(any(key in each for each in objects) for key in ("patternProperties", "unevaluatedProperties")):
        raise ValueError("it has both patternProperties and unevaluatedProperties, which cannot be checked together")


def _listed(part: Mapping[str, Any]) -> list[object]:
    properties = part.get("properties")
    return list(properties.values()) if isinstance(properties, Mapping) else []


def _well_formed_parts(root: Schema) -> list[Schema]:
    """Every part, with those that only a `$ref` leads to."""
    checks = _DRAFT_4_CHECKS if draft_of({"$schema": root.get("$schema")}) is Draft4Validator else _CHECKS
    found: dict[int, Schema] = {}
    waiting = [("$", root)]
    references: list[str] = []
    missing: list[str] = []
    while waiting or references:
        if waiting:
            place, part = waiting.pop()
        else:  # Only now, since a lookup may read the whole schema.
            place = references.pop()
            target = resolved(place, root)
            missing += [place] if target is None else []
            part = target if isinstance(target, dict) else root
        if id(part) in found:
            continue
        found[id(part)] = part
        for keyword in (keyword for keyword in part if keyword in checks):
            has_items = isinstance(part[keyword], dict | list) and keyword != "enum"
            spend(10 * (1 + len(part[keyword])) if has_items else 10)
            for error in checks[keyword].iter_errors(part[keyword]):
                raise ValueError(f"at {place:.200}.{keyword}{error.json_path[1:]:.80}, {error.message:.200}")
        waiting += _inner_parts(place, part)
        references += [part["$ref"]] if "$ref" in part else []
    parts = list(found.values())
    if missing and not any("$id" in part for part in parts[1:]):  # References within such a part start from there.
        raise ValueError(f"it refers to {missing[0]!r:.200}, which it does not hold")
    return parts


def _inner_parts(place: str, part: Schema) -> Iterator[tuple[str, Schema]]:
    for keyword in (keyword for keyword in part if keyword in NESTING):
        held = part[keyword]
        if keyword in BY_NAME:
            inner = {f".{name}": each for name, each in held.items()}
        elif isinstance(held, list):
            inner = {f"[{index}]": each for index, each in enumerate(held)}
        else:
            inner = {"": held}
        yield from ((f"{place:.200}.{keyword}{step}", each) for step, each in inner.items() if isinstance(each, dict))


def _measure_applied(
    part: Schema, root: Schema, measured: dict[int, tuple[int, int]], path: tuple[int, ...]
) -> tuple[int, int]:
    """How many parts describe the same value as this one, and their longest chain. `path` has those that led here."""
    too_long = ValueError(f"it has a chain of more than {MAX_DEPTH} references")
    if id(part) in path:
        raise ValueError("it refers to itself without end")
    if len(path) > MAX_DEPTH:
        raise too_long
    if id(part) not in measured:
        keywords = [keyword for keyword in part if keyword in (*IN_PLACE, "if", "not")]
        inner = [each for keyword in keywords for each in under(part, keyword, root)]
        sizes = [_measure_applied(each, root, measured, (*path, id(part))) for each in inner]
        count = 1 + sum(count for count, _ in sizes)
        chain = 1 + max((chain for _, chain in sizes), default=0)
        if chain > MAX_DEPTH:
            raise too_long
        if count > MAX_APPLIED:
            raise ValueError(f"its references apply more than {MAX_APPLIED:,} parts to one value")
        measured[id(part)] = count, chain
    return measured[id(part)]
