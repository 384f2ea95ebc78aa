"""JSON Schemas of tools' arguments: checking values, inferring a schema, and ordering its properties."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}

Schema = dict[str, Any]


def closed(schema: Schema) -> Schema:
    """A copy in which an object that lists its properties has no others, unless it says so."""

    def close(part: object) -> object:
        if not isinstance(part, dict):
            return list(map(close, part)) if isinstance(part, list) else part
        copied = {key: value if key in ("enum", "const", "default") else close(value) for key, value in part.items()}
        lists = part.get("type") == "object" and "properties" in part and not {"allOf", "anyOf", "oneOf"} & set(part)
        return {"additionalProperties": False, **copied} if lists else copied

    result = close({"type": "object", **schema})
    assert isinstance(result, dict)
    return result


def loosened(schema: Schema, level: int) -> Schema:
    """Level 1 drops what holds text to a pattern or a format, and lets a whole number be `2.0`. 2 takes any object."""

    def loosen(part: dict[str, Any]) -> dict[str, Any]:
        kept = {
            key: value for key, value in part.items() if key not in ("pattern", "format") or not isinstance(value, str)
        }
        return kept | ({"type": "number"} if part.get("type") == "integer" else {})

    return [schema, json.loads(json.dumps(schema), object_hook=loosen), {"type": "object"}][level]


def arguments_fault(schema: Schema, arguments: object, is_closed: bool = False) -> str | None:
    # With a registry of its own, the validator fetches no `$ref` from the network.
    validator = Draft202012Validator(closed(schema) if is_closed else {"type": "object", **schema}, registry=Registry())
    try:
        return next((f"{error.message:.200}" for error in validator.iter_errors(arguments)), None)
    except re.error:  # a pattern in a dialect that Python lacks
        return arguments_fault(loosened(schema, 1), arguments, is_closed)
    except Unresolvable as error:
        return f"its schema refers to {error.ref!r}, which it does not hold"


def schema_fault(schema: Schema) -> str | None:
    try:
        Draft202012Validator.check_schema(schema, format_checker=None)
    except SchemaError as error:
        return f"at {error.json_path}, {error.message:.200}"
    return None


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
    """Each object within `value`, with the part of the schema that lists its properties."""
    if not isinstance(schema, dict):
        return
    if (ref := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))) is not None:
        schema = root.get(ref[1], {}).get(ref[2], {})
    for branch in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        if isinstance(value, dict | list) and branch is not schema:
            yield from objects_in(branch, value, root)
    if isinstance(value, dict) and "properties" in schema:
        yield schema, value
        for key, item in list(value.items()):
            yield from objects_in(schema["properties"].get(key), item, root)
    for item in value if isinstance(value, list) else ():
        yield from objects_in(schema.get("items"), item, root)


def unlisted(schema: Schema, value: Mapping[str, object]) -> list[str]:
    return [key for key in value if key not in schema["properties"]]


def reorder(schema: Schema, calls: Sequence[dict[str, Any]], earlier: Schema) -> None:
    """Put a schema's properties in the order that most of the calls have, or that the task has learned `earlier`."""
    parts: dict[int, tuple[Schema, Counter[tuple[str, str]]]] = {}
    for part, value in (pair for arguments in calls for pair in objects_in(schema, arguments, schema)):
        parts.setdefault(id(part), (part, Counter()))[1].update(combinations(value, 2))
    for part, before in parts.values():
        if part is schema:
            before.update(dict.fromkeys(combinations(earlier.get("properties", ()), 2), len(calls) + 1))
        left, part["properties"] = dict(part["properties"]), {}
        while left:
            first = min(left, key=lambda key: sum(max(before[other, key] - before[key, other], 0) for other in left))
            part["properties"][first] = left.pop(first)


def order_as(schema: object, learned: object) -> None:
    if isinstance(schema, dict) and isinstance(learned, dict):
        for key, part in schema.items():
            order_as(part, learned.get(key))
        for key in [*(key for key in learned if key in schema), *(key for key in schema if key not in learned)]:
            schema[key] = schema.pop(key)
