"""Schemas that are made to do harm, and seeded random ones. `PEFT_TCL_TEST_FUZZ=50` tries 50 times as many."""

import copy
import os
from random import Random

TEXT = {"type": "string"}


def seeds(count):
    return range(count * int(os.environ.get("PEFT_TCL_TEST_FUZZ", 1)))


def listing(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def chain(length, link, end=TEXT):
    """An argument `v` whose schema is `link` of a reference to the next, `length` times over."""
    definitions = {str(level): link(ref(level + 1)) for level in range(length)}
    return listing(v=ref(0)) | {"$defs": definitions | {str(length): end}}


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


def matching(pattern):
    return listing(v={"type": "string", "pattern": pattern})


# Each with what its refusal says.
REFUSED = {
    "3,000 references": (chain(3000, lambda to: to), "objects, and the limit is 1,500"),
    "1,000 references": (chain(1000, lambda to: to), "chain of more than 64 references"),
    "references to data": (
        listing(v={"$ref": "#/default/0"}) | {"default": [{"$ref": f"#/default/{n + 1}"} for n in range(999)] + [{}]},
        "chain of more than 64 references",
    ),
    "doubling allOf": (chain(30, lambda to: {"allOf": [to, to]}), "apply more than 2,000 parts"),
    "doubling if": (chain(30, lambda to: {"if": to, "then": to}), "apply more than 2,000 parts"),
    "a loop": (chain(2, lambda to: to, ref(0)), "refers to itself without end"),
    "a loop at the root": ({"anyOf": [{"$ref": "#"}]}, "refers to itself without end"),
    "2,000 properties": (listing(**{f"p{n}": TEXT for n in range(2000)}), "objects, and the limit"),
    "2,000 booleans": (listing(**{f"p{n}": True for n in range(2000)}), "objects, and the limit"),
    "a long enum": (listing(v={"enum": list(range(30_000))}), "values, and the limit"),
    "a long description": (listing(v={"description": "a " * 200_000}), "characters, and the limit"),
    "a million items": (listing(v={"type": "array", "minItems": 10**6}), "greater than the maximum"),
    "a million letters": (listing(v={"type": "string", "minLength": 10**6}), "greater than the maximum"),
    "nesting": (nested(40, lambda inner: listing(v=inner), TEXT), "more than 64 levels"),
    "nested counts": (matching("^((a{1000}){1000}){1000}$"), "symbols once written out"),
    "nested pluses": (matching("(" * 30 + "a" + ")+" * 30), "symbols once written out"),
    "unevaluated patterns": (
        {"patternProperties": {"^(a|a)+$": TEXT}, "unevaluatedProperties": False},
        "cannot be checked together",
    ),
    "another draft's keyword": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "$defs": {"a": {"required": True}}},
        "not of type 'array'",
    ),
    "a malformed target": (listing(v={"$ref": "#/x"}) | {"x": {"properties": 1}}, "not of type 'object'"),
    "many listings": (
        listing(**{f"p{n}": {"properties": {}} | ref("all") for n in range(250)})
        | {"$defs": {"all": {"anyOf": [{} for _ in range(980)]}}},
        "too many steps",
    ),
}

SLOW_PATTERN = "^(a|a)+b|^a{40}$"
# Within the limits of size, each with arguments that take years to check.
COSTLY = {
    "a pattern": (matching(SLOW_PATTERN), {"v": "a" * 40}),
    "a pattern of names": ({"patternProperties": {SLOW_PATTERN: TEXT}}, {"a" * 40: ""}),
    "the other names": ({"additionalProperties": False, "patternProperties": {SLOW_PATTERN: TEXT}}, {"a" * 40: ""}),
    "a pattern under its own draft": (
        listing(v={"$ref": "#/x"})
        | {"x": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": SLOW_PATTERN}},
        {"v": "a" * 40},
    ),
    "doubling with the value": (
        chain(1, lambda to: to, {"type": "array", "allOf": [{"items": ref(1)}, {"items": ref(1)}]}),
        {"v": nested(40, lambda inner: [inner], [])},
    ),
}

_NAMES = ("a", "b", "to", "type", "properties", "required", "$ref", "", "é\n", "a/b")
_SCALARS = (None, True, False, 0, 1, -1, 2.5, 10**30, 1e308, "", "a", "null", "object", "#", "\x00", "(", "<|im_end|>")
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_TEXTS = {
    "$ref": ("#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/enum/0", "#/default", "#a", "a", "#/anyOf/-1", "//["),
    "$id": ("a", "#a", "urn:b", "//[", ""),
    "$schema": [f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 6, 7)] + ["//["],
    "pattern": ("^a+$", "(", "(?x)a", "[[:a:]", r"\p{L}", "(?=a)b", "a{2,1}", "(?u)(?a)", r"\1", "(?<=a+)b", "a{e}"),
    "format": ("date", "email", "x"),
    "type": _TYPES,
    **dict.fromkeys(("$anchor", "$dynamicAnchor", "id", "description"), ("a", "")),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), ("#", "#a")),
}
_HOLD_ONE = ("items", "additionalProperties", "additionalItems", "not", "if", "then", "else", "contains")
_HOLD_ONE += ("propertyNames", "unevaluatedProperties", "unevaluatedItems")
_HOLD_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_HOLD_NAMED = ("properties", "properties", "$defs", "patternProperties", "dependentSchemas", "dependencies")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minimum", "exclusiveMaximum", "multipleOf")


def random_value(random: Random, depth=2):
    kind = random.random()
    if not depth or kind < 0.5:
        return random.choice(_SCALARS)
    if kind < 0.7:
        return [random_value(random, depth - 1) for _ in range(random.randrange(3))]
    return random_object(random, depth)


def random_object(random: Random, depth=3):
    return {name: random_value(random, depth - 1) for name in random.sample(_NAMES, random.randrange(4))}


def random_part(random: Random, depth):
    if random.random() < 0.1:
        return random.random() < 0.7
    part = {}
    for _ in range(random.randrange(4)):
        names = random.sample(_NAMES[:5], random.randrange(3))
        kind = random.randrange(0 if depth else 3, 8)
        if kind == 0:
            part[random.choice(_HOLD_ONE)] = random_part(random, depth - 1)
        elif kind == 1:
            part[random.choice(_HOLD_LIST)] = [random_part(random, depth - 1) for _ in range(1 + len(names))]
        elif kind == 2:
            part[random.choice(_HOLD_NAMED)] = {name: random_part(random, depth - 1) for name in names}
        elif kind == 3:
            part |= {"required": names} if random.random() < 0.5 else {random.choice(_COUNTS): 1 + len(names)}
        elif kind == 4:
            keyword = random.choice(("enum", "const", "default"))
            part[keyword] = [random_value(random) for _ in names] if keyword == "enum" else random_value(random)
        elif kind == 5:
            part["type"] = random.choice([random.choice(_TYPES), [random.choice(_TYPES), "null"]])
        else:
            keyword = random.choice([*_TEXTS, "$ref", "$ref"])
            part[keyword] = random.choice(_TEXTS[keyword])
    return part


def random_schema(random: Random):
    schema = listing(**{name: random_part(random, 2) for name in random.sample(_NAMES, 2)})
    schema["$defs"] = {name: random_part(random, 2) for name in "ab"}
    if random.random() < 0.3 and isinstance(more := random_part(random, 2), dict):
        schema |= more
    return mutated(random, schema) if random.random() < 0.3 else schema


def mutated(random: Random, value):
    """A copy in which one value, at any depth, is another."""
    top = [copy.deepcopy(value)]
    places, waiting = [], [top]
    while waiting:
        holder = waiting.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] if isinstance(holder[key], dict | list) else []
    holder, key = random.choice(places[1:])
    holder[key] = random_value(random)
    return top[0]
