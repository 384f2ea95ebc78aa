"""jsonschema's validators, with exact decimals and with every step charged to the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from functools import cache
from typing import Any

from jsonschema import Draft3Validator, Draft201909Validator, Draft202012Validator, ValidationError, validators
from jsonschema.protocols import Validator
from referencing import Registry
from referencing.jsonschema import specification_with

from .budget import spend
from .patterns import matches
from .subschemas import Schema, subschemas

Keyword = Callable[[Validator, Any, Any, Schema], Iterable[ValidationError] | None]


def validator_of(schema: Schema) -> Validator:
    """With a registry of its own, it fetches no `$ref` from the network."""
    draft = draft_of(schema)
    root = specification_with(draft.META_SCHEMA["$schema"]).create_resource(schema)
    registry: Registry[Any] = Registry().with_resource(root.id() or "", root).crawl()  # or it would at each `$ref`
    return _charged_draft(draft)(schema, registry=registry)  # type: ignore[arg-type]


def draft_of(schema: Schema) -> type[Validator]:
    """The draft that a schema names, from the fourth on, or else the latest that has its keywords."""
    named = validators.validator_for({"$schema": str(schema.get("$schema"))}, default=Draft202012Validator)
    if named not in (Draft3Validator, Draft202012Validator):
        return named
    has_tuples = any(isinstance(part.get("items"), list) for part in subschemas(schema))
    return Draft201909Validator if has_tuples else Draft202012Validator


@cache
def _charged_draft(draft: type[Validator]) -> type[Validator]:
    keywords = draft.VALIDATORS | {
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
    }
    charged = validators.extend(draft, {name: _charged(name, keyword) for name, keyword in keywords.items()})
    stock_evolve = charged.evolve

    def evolve(validator: Validator, **changes: Any) -> Validator:
        """It is called for each part that is entered. At a `$schema`, it would go back to the stock keywords."""
        part = changes.get("schema", validator.schema)
        spend(12 + (len(part) // 10 if isinstance(part, dict) else 0))
        if isinstance(part, dict) and "$schema" in part:
            changes["schema"] = {key: value for key, value in part.items() if key != "$schema"}
        return stock_evolve(validator, **changes)

    charged.evolve = evolve
    return charged


def _charged(name: str, keyword: Keyword) -> Keyword:
    def apply(validator: Validator, rule: Any, value: Any, schema: Schema) -> Iterator[ValidationError]:
        spend(20 if name.lower().endswith("ref") else 2 + _length(rule) + _length(value) // 4)
        if name in ("uniqueItems", "unevaluatedItems", "unevaluatedProperties"):  # which may compare all pairs
            spend(_length(value) ** 2 // 4)
        for error in keyword(validator, rule, value, schema) or ():
            spend(8 + len(error.message) // 20)
            yield error

    return apply


def _length(value: object) -> int:
    return len(value) if isinstance(value, dict | list) else 0


def _multiple_of(validator: Validator, step: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Of the decimals that JSON has. In binary, 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    spend(len(str(value)) + len(str(step)))
    is_finite = all(isinstance(number, int) or math.isfinite(number) for number in (value, step))
    if not is_finite or Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Validator, pattern: str, value: object, schema: Schema) -> Iterator[ValidationError]:
    """A pattern in a dialect that cannot be read rules nothing out."""
    if isinstance(value, str) and matches(pattern, value) is False:
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, parts: Schema, value: object, schema: Schema) -> Iterator[ValidationError]:
    for pattern, part in parts.items():
        for key, item in value.items() if isinstance(value, dict) else ():
            is_matched = matches(pattern, key)
            if is_matched is None:
                yield ValidationError(f"its schema names properties by {pattern!r:.80}, which cannot be read")
            elif is_matched:
                yield from validator.descend(item, part, path=key)


def _additional_properties(validator: Any, part: object, value: object, schema: Schema) -> Iterator[ValidationError]:
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in schema.get("properties", ()):
            continue
        if any(matches(pattern, key) for pattern in schema.get("patternProperties", ())):
            continue
        if part is False:
            yield ValidationError(f"Additional properties are not allowed ({key!r} was unexpected)")
        else:
            yield from validator.descend(item, part, path=key)
