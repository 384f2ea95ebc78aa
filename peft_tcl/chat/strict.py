"""OpenAI's strict form of a schema, in which an optional argument is required and may be null.

A model leaves such an argument out, as it would any optional one, and the null is added to its call afterwards. So it
answers alike whichever form its logs had, and whichever the caller has.
"""

from __future__ import annotations

import copy
import json
from typing import Any

from .schemas import Schema, objects_in
from .subschemas import reachable, subschemas

NULL = {"type": "null"}


def relaxed(schema: Schema) -> Schema:
    """A copy in which a required property is optional if it may be null, or has a default."""
    root: Schema = json.loads(json.dumps(schema))
    for part in [*subschemas(root), *reachable(root, root)]:
        _relax(part)
    return root


def filled(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments that fit the relaxed schema, with the nulls and defaults that `schema` itself requires."""
    arguments = copy.deepcopy(arguments)
    for part, value in objects_in(schema, arguments, schema):
        for key in _left_to_us(part):
            own = part["properties"][key]
            value.setdefault(key, None if _is_nullable(own) else copy.deepcopy(own["default"]))
    return arguments


def unfilled(schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments without the nulls that `filled` would add."""
    arguments = copy.deepcopy(arguments)
    for part, value in objects_in(schema, arguments, schema):
        for key in _left_to_us(part):
            if key in value and value[key] is None:
                del value[key]
    return arguments


def _left_to_us(part: Schema) -> list[str]:
    properties = part.get("properties")
    required = part.get("required")
    if not isinstance(properties, dict) or not isinstance(required, list):
        return []
    own = {key: properties[key] for key in required if isinstance(properties.get(key), dict)}
    return [key for key, each in own.items() if _is_nullable(each) or "default" in each]


def _is_nullable(part: Schema) -> bool:
    return not_null(part) != part


def _relax(part: Schema) -> None:
    """In place, since `not_null` may have made a shallow copy of the part."""
    optional = set(_left_to_us(part))
    if optional:
        part["properties"] |= {key: not_null(part["properties"][key]) for key in optional}
        part["required"][:] = [key for key in part["required"] if key not in optional]


def not_null(part: Schema) -> Schema:
    """The schema less null, if it names null beside something else."""
    for keyword in ("anyOf", "oneOf"):
        branches = part.get(keyword, [])
        others = [branch for branch in branches if branch != NULL]
        if others and len(others) < len(branches):
            rest = {key: value for key, value in part.items() if key != keyword}
            is_single = len(others) == 1 and isinstance(others[0], dict)
            return others[0] | rest if is_single else rest | {keyword: others}
    result = dict(part)
    types = part.get("type")
    if isinstance(types, list) and "null" in types and len(types) > 1:
        if None not in part.get("enum", [None]):
            return part  # whose enum rules null out again
        others = [kind for kind in types if kind != "null"]
        result["type"] = others[0] if len(others) == 1 else others
    elif types is not None:
        return part
    if None in part.get("enum", ()) and len(part["enum"]) > 1:
        result["enum"] = [value for value in part["enum"] if value is not None]
    return result
