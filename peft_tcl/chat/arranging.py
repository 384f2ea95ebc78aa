"""Put a conversation in a shape that its template renders faithfully, alike in training and in use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

from .messages import Message
from .syntax import Syntax

Note = Callable[[str], None]


def arranged(syntax: Syntax, messages: Sequence[Message], note: Note = lambda _: None) -> list[Message]:
    shown = _results_in_order(messages)
    if syntax.template.alternates and (merged := _alternating(shown)) != shown:
        note("the chat template wants turns to alternate, so a speaker's turns are joined and a greeting is left out")
        shown = merged
    if syntax.calls and not syntax.calls.between and (single := _one_call_a_turn(shown)) != shown:
        note("the chat template takes one call a turn, so several are learned one after another")
        shown = single
    if syntax.calls and not syntax.calls.follows_text and (bare := _calls_without_words(shown)) != shown:
        note("the chat template would end the turn at words beside a call, so they are left out")
        shown = bare
    return shown


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Most templates print no ids, so only its place says which call a result answers."""
    result: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = result[-1].get("tool_calls", ()) if result and is_result else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        result += sorted(run, key=lambda message: places.get(message.get("tool_call_id", ""), len(places)))
    return result


def _alternating(messages: Sequence[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        last = result[-1] if result else None
        if message["role"] == "assistant" and "tool_calls" not in message and (not last or last["role"] == "system"):
            continue
        if last and last["role"] == message["role"] != "tool" and "tool_calls" not in last:
            result[-1] = {**message, "content": "\n\n".join(filter(None, [last["content"], message["content"]]))}
        else:
            result.append(message)
    return result


def _calls_without_words(messages: Sequence[Message]) -> list[Message]:
    return [{**message, "content": ""} if "tool_calls" in message else message for message in messages]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """The conversation with each of a turn's calls as a turn of its own, followed by its result."""
    result: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in messages:
        if message["role"] == "tool" and message.get("tool_call_id") in waiting:
            result += [waiting.pop(message["tool_call_id"]), message]
            continue
        result += waiting.values()
        waiting = {}
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            result.append(message)
        for position, call in enumerate(calls if len(calls) > 1 else ()):
            turn: Message = {**message, "tool_calls": [call]}
            waiting[call["id"]] = turn
            if position:
                turn["content"] = ""
                turn.pop("reasoning_content", None)
    return [*result, *waiting.values()]
