"""A Python function as a tool's schema. What its signature and docstring leave open comes from the logs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import get_type_hints

from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
from transformers.utils.chat_template_utils import parse_google_format_docstring

from ..chat import messages
from ..chat.renaming import properties_of
from ..chat.schemas import Schema
from ..chat.strict import NULL, not_null
from .functions import Function

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def tool_of(name: str, function: Function, learned: messages.Function | None) -> messages.Tool:
    """`learned` is the tool of that name in the bank, if there is one."""
    known: messages.Function = learned or {"name": name, "parameters": {"type": "object", "properties": {}}}
    docstring = inspect.getdoc(function) if inspect.isroutine(function) else None
    summary, descriptions, _ = parse_google_format_docstring(docstring or "")
    parameters = _parameters(function, known["parameters"], descriptions or {})
    description = known.get("description") or summary
    if description:
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _parameters(function: Function, learned: Schema, descriptions: Mapping[str, str]) -> Schema:
    try:
        signature = inspect.signature(function).parameters.values()
    except ValueError:  # Many built-in functions have none.
        return learned
    hints = _hints(function)
    known = properties_of(learned)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature)
    properties = dict(known) if takes_any else {}
    definitions: dict[str, Schema] = {}
    needed = []
    for parameter in (each for each in signature if each.kind in _NAMED):
        key = parameter.name
        is_needed = parameter.default is parameter.empty
        own = _schema_of(hints[key]) if key in hints else {}
        is_private = own is None or key.startswith("_")
        if is_private and not is_needed and key not in known:
            continue
        own = own or {}
        definitions |= own.pop("$defs", {})
        if key in descriptions:
            own["description"] = descriptions[key]
        # In the strict form null stands for leaving out, so a required argument that could be null still can.
        old = known.get(key, {})
        is_required = is_needed or key in learned.get("required", ())
        merged = _merged(not_null(old), not_null(own))
        if not_null(old) != old and merged == not_null(old):
            properties[key] = old
        elif is_required and (not_null(own) != own or not_null(old) != old):
            properties[key] = {"anyOf": [merged, NULL]}
        else:
            properties[key] = merged
        needed += [key] if is_needed else []
    schema = learned | {"properties": properties} if properties or known else dict(learned)
    required = [key for key in dict.fromkeys([*learned.get("required", ()), *needed]) if key in properties]
    if required or known:
        schema["required"] = required
    if definitions:
        schema["$defs"] = learned.get("$defs", {}) | definitions
    return schema


def _hints(function: Function) -> dict[str, type]:
    try:
        return get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # a type that is imported only for type checkers, or a `partial`
        return {}


def _schema_of(hint: type) -> Schema | None:
    """None for a type that JSON cannot give, such as a connection."""
    try:
        return TypeAdapter(hint).json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation):
        return None


def _merged(learned: Schema, own: Schema) -> Schema:
    """A hint such as `str` or `dict` says less than the logs' schema, and so changes nothing in it."""
    is_same_type = own.get("type") in (None, learned.get("type")) and own.keys().isdisjoint(("$ref", "anyOf"))
    if not is_same_type:
        return {key: learned[key] for key in ("description",) if key in learned} | own
    return own | learned | {key: own[key] for key in ("enum", "const") if key in own}
