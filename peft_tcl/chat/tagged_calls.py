"""Calls, results and schemas that a dataset spells as text in tags, as Hermes and Qwen do."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from .lookup import Object, as_object, decoded, objects
from .messages import Note, role_of

_SENTENCE_END = re.compile(r"(?<=[.:!?\n])(?=\s)")
_TAG = re.compile(r"</?tool(?:s|_call|_response)>")


def untagged(turns: list[Object], note: Note) -> tuple[list[Object], list[Any]]:
    """The turns with real calls and results, and the tools that the system text listed.

    Example:
        >>> reply = {"role": "assistant", "content": '<tool_call>{"name": "stop", "arguments": {}}</tool_call>'}
        >>> untagged([reply], print)[0]
        [{'role': 'assistant', 'content': '', 'tool_calls': [{'name': 'stop', 'arguments': {}}]}]
    """
    found: list[Object] = []
    tools: list[Any] = []
    for turn in turns:
        text = turn.get("content")
        role = role_of(turn.get("role"))
        if not isinstance(text, str) or "<tool" not in text:
            found.append(turn)
        elif role == "assistant":
            found.append(_with_calls(turn, text, note))
        elif role == "system":
            rest, listed = _listed_tools(text, note)
            found += [{**turn, "content": rest}] if rest else []
            tools += listed
        else:
            follows_call = bool(found) and bool(found[-1].get("tool_calls") or found[-1].get("role") == "tool")
            found += _results(turn, text) if follows_call else [turn]
    return found, tools


def _split(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside the tags, and that within each pair."""
    *closed, rest = text.split(f"</{tag}>")
    outside = []
    inside = []
    for piece in closed:
        before, opening, content = piece.rpartition(f"<{tag}>")
        if opening and content.strip():
            outside.append(before)
            inside.append(content.strip())
        else:
            outside.append(f"{piece}</{tag}>")
    return "".join([*outside, rest]).strip(), inside


def _value(text: str) -> Any:
    """Hermes's datasets have Python's quotes in places."""
    value = decoded(text)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return value


def _with_calls(turn: Object, text: str, note: Note) -> Object:
    rest, spelled = _split(text, "tool_call")
    calls = [_value(each) for each in spelled]
    if "<tool_call>" not in text:
        return turn
    if "<tool_call>" in rest or not all(isinstance(call, Mapping) and "name" in call for call in calls):
        note("a <tool_call> tag that holds no JSON with a 'name' is learned as text")
        return turn
    return {**turn, "content": rest, "tool_calls": turn.get("tool_calls") or calls}


def _results(turn: Object, text: str) -> list[Object]:
    rest, spelled = _split(text, "tool_response")
    if not spelled:
        return [turn]
    results: list[Object] = []
    for each in spelled:
        named = as_object(_value(each))
        result = {
            "role": "tool",
            "content": each,
            "tool_call_id": turn.get("tool_call_id") if len(spelled) == 1 else None,
        }
        if named.keys() == {"name", "content"}:
            result |= named
        results.append(result)
    return [*results, {"role": "user", "content": rest}] if rest else results


def _listed_tools(text: str, note: Note) -> tuple[str, list[Any]]:
    """The chat template lists the tools and says how to call them, so what the system text says of that goes."""
    rest, listings = _split(text, "tools")
    tools = []
    for listing in listings:
        whole = _value(listing)
        tools += objects([_value(line) for line in listing.splitlines()] if isinstance(whole, str) else whole)
    if not tools or not all("name" in as_object(tool.get("function") or tool) for tool in tools):
        return text, []
    note("the tools in a system turn's <tools> tags are read as schemas, and its sentences about tags are left out")
    sentences = _SENTENCE_END.split(_split(rest, "tool_call")[0])
    return "".join(sentence for sentence in sentences if not _TAG.search(sentence)).strip(), tools
