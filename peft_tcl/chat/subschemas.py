"""Find the way through a JSON Schema: its parts, its references, and what describes one value."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909

from .budget import spend

Schema = dict[str, Any]

MERGED_CHARACTERS = 200_000  # in all, since references can double a schema at every level
REMARKS = {"description", "title", "default", "examples"}  # keywords that rule no value out
DEFINITIONS = ("$defs", "definitions")
ALTERNATIVES = ("anyOf", "oneOf")
IN_PLACE = ("$ref", "allOf", *ALTERNATIVES, "then", "else", "dependentSchemas", "dependencies")
BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS}
_ITEMS = {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
_OTHERS = {"additionalProperties", "unevaluatedProperties", "propertyNames", "if", "not"}
NESTING = {*IN_PLACE, *BY_NAME, *_ITEMS, *_OTHERS} - {"$ref"}
_MERGEABLE = {"type", "properties", "required", "additionalProperties", "allOf", "$ref", *REMARKS}


def resolved(ref: str, root: Schema) -> Schema | bool | None:
    """What a `$ref` points to within `root`, or None if that is no schema. Nothing is fetched."""
    spend(15 + len(ref) // 4)
    if ref != "#" and not ref.startswith("#/"):  # A name is searched for in the whole schema.
        spend(8 * sum(1 for _ in subschemas(root)))
    try:
        target = Registry().resolver_with_root(DRAFT201909.create_resource(root)).lookup(ref).contents
    except (Unresolvable, TypeError, ValueError, AttributeError, LookupError):
        return None
    return target if isinstance(target, dict | bool) else None


def under(part: Schema, keyword: str, root: Schema) -> list[Schema]:
    """The schemas that a keyword holds or refers to, other than `true` and `false`."""
    held = part.get(keyword)
    if keyword == "$ref":
        held = resolved(held, root) if isinstance(held, str) else None
    elif keyword in BY_NAME and isinstance(held, dict):
        held = list(held.values())
    listed = held if isinstance(held, list) else [held]
    spend(1 + len(listed))
    return [each for each in listed if isinstance(each, dict)]


def subschemas(schema: Schema) -> Iterator[Schema]:
    """The schema and every one that is written within it. Data, as in `enum` or `default`, is none."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        spend(len(part) // 10)
        yield part
        waiting += [each for keyword in part if keyword in NESTING for each in under(part, keyword, schema)]


def reachable(schema: object, root: Schema) -> list[Schema]:
    """The schema and every one that describes some of its value, through references too."""
    return applied(schema, root, ("$ref", *NESTING.difference(DEFINITIONS)))


def applied(schema: object, root: Schema, keywords: tuple[str, ...] = IN_PLACE) -> list[Schema]:
    """The schema and those that describe the same value by way of `keywords`, each once and in the written order."""
    found: dict[int, Schema] = {}
    waiting = [schema] if isinstance(schema, dict) else []
    while waiting:
        part = waiting.pop()
        if id(part) not in found:
            found[id(part)] = part
            spend(1 + len(part) // 2)
            waiting += reversed([each for key in part if key in keywords for each in under(part, key, root)])
    return list(found.values())


def types_of(part: Schema) -> list[str]:
    named = part.get("type", [])
    return [named] if isinstance(named, str) else named


def array_items(part: Schema) -> tuple[list[Schema | bool], Schema | bool]:
    """The schemas of an array's first items, and that of all others, whichever draft's keywords say so."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def item_at(part: Schema, index: int) -> Schema | bool:
    first, others = array_items(part)
    return first[index] if index < len(first) else others


def merge_objects(root: Schema) -> None:
    """List in one place the properties that `allOf` spreads over several, so that they can have any order.

    So too those behind a `$ref` at the root. The schema takes the same values as before.
    """
    parts = list(subschemas(root))
    if any("/allOf/" in str(part.get("$ref")) for part in parts):
        return
    defined = [each for key in DEFINITIONS for part in under(root, key, root) for each in subschemas(part)]
    room = MERGED_CHARACTERS
    for part in [*reversed(defined), *reversed(parts)]:  # the inner ones first, so that their copies are merged too
        if room < 0 or not (part is root or "allOf" in part or "properties" in part):
            continue
        own, *others = applied(part, root, ("$ref", "allOf"))
        listings = sum("properties" in each for each in (own, *others))
        if not others or listings < (1 if part is root else 2) or not _can_merge(own, others, root):
            continue
        text = json.dumps(_merged(own, others))
        room -= len(text)
        definitions = {key: part[key] for key in DEFINITIONS if key in part}
        part.clear()
        part.update(json.loads(text) | definitions)


def _can_merge(own: Schema, others: list[Schema], root: Schema) -> bool:
    parts = [own, *others]
    names = {name for part in parts for name in part.get("properties", ())}
    strict = [part for part in parts if "additionalProperties" in part]
    return (
        all(part.keys() <= _MERGEABLE for part in others)
        and not any(each is own for part in others for each in subschemas(part))
        and all(types_of(part) in ([], ["object"]) for part in parts)
        and all(False not in part.get("allOf", ()) for part in parts)
        and all(resolved(part["$ref"], root) not in (False, None) for part in parts if "$ref" in part)
        and all(part.get("properties", {}).keys() == names for part in strict)
        and all(part["additionalProperties"] == strict[0]["additionalProperties"] for part in strict)
        and not (strict and "patternProperties" in own)
    )


def _merged(own: Schema, others: list[Schema]) -> Schema:
    merged: Schema = {}
    properties: dict[str, Any] = {}
    for part in (own, *others):
        for key, value in part.items():
            if key not in ("$ref", "allOf", *DEFINITIONS):
                merged.setdefault(key, value)
        for name, each in part.get("properties", {}).items():
            earlier = properties.get(name, each)
            properties[name] = each if earlier == each else {"allOf": [earlier, each]}
    required = list(dict.fromkeys(name for part in (own, *others) for name in part.get("required", ())))
    return merged | {"properties": properties} | ({"required": required} if required else {})
