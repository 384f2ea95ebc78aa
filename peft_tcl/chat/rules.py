"""Rules in llguidance's Lark for a tool's arguments, as JSON or in a template's own notation."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence

from .notations import CONSTANTS, Notation
from .schemas import Schema
from .subschemas import DEFINITIONS, REMARKS, applied, array_items, resolved, subschemas, types_of
from .template import any_of

Copied = Mapping[str, Sequence[str]]  # the arguments that take what was said, each with the other values that it may

_OBJECT = {"type", "properties", "required", "additionalProperties", "$schema", *DEFINITIONS, *REMARKS}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_BITS = 64  # in the parameter of a rule
_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")


def quoted(text: str) -> str:
    """Text as a literal of a grammar."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Rules:
    """Collects the rules of one grammar. Its methods give expressions, which may name those rules.

    Args:
        notation: None for JSON, which has these `separators`.
        special: The ids of the tokens that no text spells.
        said: The pieces of the conversation, of which a copied value is a run.
    """

    def __init__(
        self, notation: Notation | None, separators: tuple[str, str], special: Mapping[str, int], said: Sequence[str]
    ) -> None:
        self.notation = notation
        self.separators = separators
        self.special = special
        self.said = said
        self._special_tokens = any_of(set(special))
        self._names: dict[object, str] = {}
        self.lines: list[str] = []

    def markup(self, text: str) -> str:
        """Text of the template's, in which a special token is that token."""
        marked = self._special_tokens.sub(lambda token: f"\0<[{self.special[token[0]]}]>\0", text)
        return " ".join(part if index % 2 else quoted(part) for index, part in enumerate(marked.split("\0")) if part)

    def arguments(self, schema: Schema, copied: Copied) -> str:
        """The arguments under a `closed` schema."""
        if self.notation is None:
            return self._json_arguments(_without_false_references(schema), copied)
        return _NotationRules(self, self.notation, schema).arguments(copied)

    def define(self, kind: str, body: str, options: str = "") -> str:
        """The name of a rule with this body, or of a terminal if `kind` is in capitals."""
        if (kind, body) not in self._names:
            self._names[kind, body] = self.new_name(kind)
            self.lines.append(f"{self._names[kind, body]}{options}: {body}")
        return self._names[kind, body]

    def new_name(self, kind: str) -> str:
        name = f"{kind}_{len(self._names)}"
        self._names[name] = name
        return name

    def span(self, chunks: Sequence[str]) -> str:
        """A terminal for a run of the chunks within one line, with no space at its ends."""
        spans = self.define("SPAN", "%regex " + json.dumps({"substring_chunks": chunks}, ensure_ascii=False))
        return rf"({spans} & /[^\s]([^\n]*[^\s])?/)"

    def json_value(self, schema: Schema) -> str:
        style = {
            "whitespace_flexible": False,
            "item_separator": self.separators[0],
            "key_separator": self.separators[1],
        }
        return "%json " + json.dumps(schema | {"x-guidance": style | {"lenient": True, "coerce_one_of": True}})

    def in_any_order(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each member once at most, and every required one. A fixed order would lose those that a model writes late.

        The rule's parameter has a bit for each member that is written, with the required ones first.
        """
        if not 1 < len(members) <= _BITS:
            return _in_order(members, separator)
        names = [self.define("member", member) for member, _ in sorted(members, key=lambda each: not each[1])]
        required = sum(is_required for _, is_required in members)
        rest = self.new_name("rest")
        end = f'"" %if is_ones([0:{required}])' if required else '""'
        later = [f"{separator} {name} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, name in enumerate(names)]
        self.lines.append(f"{rest}::_ : {' | '.join([end, *later])}")
        firsts = " | ".join(f"{name} {rest}::{1 << bit:#x}" for bit, name in enumerate(names))
        return self.define("members", firsts) + ("" if required else "?")

    def _json_arguments(self, schema: Schema, copied: Copied) -> str:
        """An object whose properties come in any order, and of which the `copied` ones take only what was said."""
        refers_to_root = re.search(r'"\$ref": "#(?!/\$defs/|/definitions/)', json.dumps(schema))
        if refers_to_root or set(schema) - _OBJECT or schema.get("additionalProperties") is not False:
            return self.json_value(schema)
        if not set(schema.get("required", ())) <= _possible_properties(schema, schema).keys():
            return self.json_value(schema)
        shared = {key: schema[key] for key in ("$schema", *DEFINITIONS) if key in schema}
        members = []
        for key, part in _possible_properties(schema, schema).items():
            unsaid = _unsaid_values(key, schema, copied)
            if unsaid is None:
                value = self.json_value((part if isinstance(part, dict) else {}) | shared)
            else:
                value = " | ".join(
                    [self._said_json(), *(quoted(json.dumps(each, ensure_ascii=False)) for each in unsaid)]
                )
            name = json.dumps(key, ensure_ascii=False) + self.separators[1]
            members.append((f"{quoted(name)} ({value})", key in schema.get("required", ())))
        return f'"{{" {self.in_any_order(members, quoted(self.separators[0]))} "}}"'

    def _said_json(self) -> str:
        # A line break stays raw, so that no value can reach across one. The quotes belong to the terminal, because
        # llguidance's lexer would not give back a span's end.
        if "said" not in self._names:
            chunks = [piece if piece == "\n" else json.dumps(piece, ensure_ascii=False)[1:-1] for piece in self.said]
            self._names["said"] = self.define("SAID", rf'"\"" {self.span(chunks)} "\""')
        return self._names["said"]


class _NotationRules:
    """Holds names, types, enums, numbers and lengths. Patterns and formats are left to the check of a whole call."""

    def __init__(self, rules: Rules, notation: Notation, root: Schema) -> None:
        self.rules = rules
        self.notation = notation
        self.root = root
        self.comma, self.colon = ('","', ":") if notation.is_uniform else ('", "', ": ")
        self.names: dict[tuple[int, bool], str] = {}

    def arguments(self, copied: Copied) -> str:
        notation = self.notation
        listings = [part for part in applied(self.root, self.root) if "properties" in part]
        separator = quoted(notation.separator) if notation.separator else ""
        excluded = re.escape(notation.after_key[0])
        any_key = rf"{self._text(notation.before_key)} /[^\s{excluded},(){{}}<]+/ {quoted(notation.after_key)}"
        options = []
        for part in listings or [self.root]:
            members = []
            for key, each in self._properties(part).items():
                unsaid = _unsaid_values(key, self.root, copied)
                value = self._value(each, is_argument=True) if unsaid is None else self._copy(unsaid)
                name = quoted(notation.before_key + key + notation.after_key)
                members.append((f"{name} {value}", key in part.get("required", ())))
            members += self._others(part, self.rules.define("KEY", any_key), separator, is_argument=True)
            options.append(self.rules.in_any_order(members, separator))
        return f"({' | '.join(options)})"

    def _properties(self, part: Schema) -> dict[str, Schema | bool]:
        properties = _possible_properties(part, self.root)
        if self.notation.is_uniform:  # as Jinja's `dictsort`
            return dict(sorted(properties.items(), key=lambda item: item[0].lower()))
        return properties

    def _others(self, part: Schema, key: str, separator: str, is_argument: bool) -> list[tuple[str, bool]]:
        """Any number of properties that are not listed, as one optional member."""
        others = True if "patternProperties" in part else part.get("additionalProperties", True)
        if others is False:
            return []
        member = f"{key} {self._value(others, is_argument)}"
        return [(f"{member} ({separator} {member})*", False)]

    def _value(self, part: Schema | bool | None, is_argument: bool = False) -> str:
        """The name of a rule, which a recursive schema can use before it is whole."""
        place = (id(part) if isinstance(part, dict) else 0, is_argument)
        if place not in self.names:
            self.names[place] = self.rules.new_name("value")
            options = self._options(part if isinstance(part, dict) else {}, is_argument)
            self.rules.lines.append(f"{self.names[place]}: {' | '.join(options)}")
        return self.names[place]

    def _options(self, part: Schema, is_argument: bool) -> list[str]:
        constants = [part["const"]] if "const" in part else part.get("enum", [])
        if constants and not any(isinstance(each, dict | list) for each in constants):
            return [self._constant(each, is_argument) for each in constants]
        branches = part.get("anyOf") or part.get("oneOf") or part.get("allOf", [])[:1]
        if "$ref" in part:
            branches = [resolved(part["$ref"], self.root)]
        if branches and "properties" not in part and "type" not in part:
            return [self._value(branch, is_argument) for branch in branches]
        end = self._text(self.notation.after_value) if is_argument else ""
        return [
            self._string(part, is_argument) if kind == "string" else f"{self._literal(kind, part)} {end}"
            for kind in types_of(part) or _ANY_TYPE
        ]

    def _literal(self, kind: str, part: Schema) -> str:
        if kind == "array":
            return self._array(part)
        if kind == "object":
            return self._object(part)
        if kind in ("boolean", "null"):
            return _spellings([None] if kind == "null" else [True, False])
        return self.rules.json_value({"type": kind} | {key: part[key] for key in _BOUNDS if key in part})

    def _array(self, part: Schema) -> str:
        first, others = array_items(part)
        least = int(part.get("minItems", 0))
        most = part.get("maxItems")
        first = (first or ([] if others is False else [others]))[: None if most is None else int(most)]
        items = ""
        if others is not False and (most is None or most > len(first)):
            repeats = f"{max(least - len(first), 0)},{'' if most is None else int(most) - len(first)}"
            items = f"({self.comma} {self._value(others)}){{{repeats}}}"
        for index, each in reversed(list(enumerate(first))):
            items = f"({self.comma if index else ''} {self._value(each)} {items}){'' if index < least else '?'}"
        return f'"[" {items} "]"'

    def _object(self, part: Schema) -> str:
        members = []
        for key, each in self._properties(part).items():
            name = (
                quoted(key + self.colon) if self.notation.is_uniform else f"{self._constant(key)} {quoted(self.colon)}"
            )
            members.append((f"{name} {self._value(each)}", key in part.get("required", ())))
        any_key = r"/[^:{},<]+:/" if self.notation.is_uniform else f"{self._string({}, False)} {quoted(self.colon)}"
        members += self._others(part, any_key, self.comma, is_argument=False)
        return f'"{{" {_in_order(members, self.comma)} "}}"'

    def _delimiters(self, is_argument: bool) -> list[tuple[str, str, bool]]:
        """What may open and close a string here, and whether it has escapes."""
        notation = self.notation
        if not (is_argument or notation.is_uniform):
            return [("'", "'", True), ('"', '"', True)]
        return [(quote, quote, notation.escapes) for quote in notation.quotes] or [("", notation.after_value, False)]

    def _string(self, part: Schema, is_argument: bool) -> str:
        most = part.get("maxLength")
        repeats = f"{{{int(part.get('minLength', 0))},{'' if most is None else int(most)}}}"
        options = []
        for opening, closing, escapes in self._delimiters(is_argument):
            if escapes:
                options.append(self._enclosed(opening, rf"/([^{closing}\\]|\\.){repeats}/", closing))
            elif len(closing) == 1:  # an apostrophe may stand within the text, where it could not be its end
                unclosed = f"/([^{closing}]|{closing}+[^{closing},)])*{closing}*/"
                options.append(self._enclosed(opening, f"({unclosed} & /(?s:.{repeats})/)", closing))
            elif closing in self.rules.special:
                options.append(self._enclosed(opening, f"/(?s:.{repeats})/", closing))
            else:
                text = self.rules.define("text", f"/(?s:.{repeats})/ {quoted(closing)}", "[lazy]")
                options.append(f"{self._text(opening)} {text}")
        return f"({' | '.join(options)})"

    def _constant(self, value: object, is_argument: bool = False) -> str:
        if not isinstance(value, str):
            end = self._text(self.notation.after_value) if is_argument else ""
            return f"{_spellings([value])} {end}"
        options = [
            self._enclosed(opening, self._text(_escaped(value, closing) if escapes else value), closing)
            for opening, closing, escapes in self._delimiters(is_argument)
        ]
        return f"({' | '.join(options)})"

    def _copy(self, unsaid: Sequence[str | None]) -> str:
        options = [self._constant(each, is_argument=True) for each in unsaid]
        for opening, closing, escapes in self._delimiters(is_argument=True):
            chunks = [_escaped(piece, closing) if escapes and piece != "\n" else piece for piece in self.rules.said]
            options.append(self._enclosed(opening, self.rules.span(chunks), closing))
        return f"({' | '.join(options)})"

    def _enclosed(self, opening: str, body: str, closing: str) -> str:
        """Quotes that are text belong to the terminal, because llguidance's lexer gives nothing back."""
        if closing not in self.rules.special:
            return self.rules.define("STRING", f"{self._text(opening)} {body} {quoted(closing)}")
        inner = self.rules.define("STRING", body) if body else ""
        return f"{self.rules.markup(opening)} {inner} {self.rules.markup(closing)}"

    @staticmethod
    def _text(text: str) -> str:
        return quoted(text) if text else ""


def _in_order(members: Sequence[tuple[str, bool]], separator: str) -> str:
    """Members in this order, each with whether it is required. Any up to the first required one may come first."""
    later = [f"({separator} {member}){'' if is_required else '?'}" for member, is_required in members]
    needed = [index for index, (_, is_required) in enumerate(members) if is_required]
    firsts = [
        " ".join([member, *later[index + 1 :]])
        for index, (member, _) in enumerate(members[: min(needed, default=len(members)) + 1])
    ]
    return f"({' | '.join(firsts)}){'' if needed else '?'}" if members else '""'


def _spellings(values: Sequence[object]) -> str:
    words = [word for word, constant in CONSTANTS.items() if any(constant is value for value in values)]
    return f"({' | '.join(map(quoted, words or map(json.dumps, values)))})"


def _escaped(text: str, quote: str) -> str:
    return text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n").replace("\r", "\\r")


def _is_false(part: object, root: Schema) -> bool:
    if not isinstance(part, dict):
        return part is False
    return False in part.get("allOf", ()) or ("$ref" in part and resolved(part["$ref"], root) is False)


def _possible_properties(part: Schema, root: Schema) -> dict[str, Schema | bool]:
    return {key: each for key, each in part.get("properties", {}).items() if not _is_false(each, root)}


def _without_false_references(schema: Schema) -> Schema:
    """llguidance refuses a `$ref` to `false` even where the value may be left out, and takes `allOf: [false]`."""
    for part in subschemas(schema):
        if _is_false(part, schema):
            part.clear()
            part["allOf"] = [False]
    return schema


def _unsaid_values(key: str, schema: Schema, copied: Copied) -> list[str | None] | None:
    """What an argument takes besides what was said, or None if it is not held to that."""
    if key not in copied:
        return None
    types = set()
    for part in applied(schema.get("properties", {}).get(key), schema, ("$ref", "anyOf")):
        said = {name for name, value in part.items() if name not in REMARKS and (name, value) != ("minLength", 1)}
        if said not in ({"type"}, {"anyOf"}, {"$ref"}):
            return None
        types.update(types_of(part))
    if "string" not in types or not types <= {"string", "null"}:
        return None
    return [*copied[key], *[None] * ("null" in types)]
