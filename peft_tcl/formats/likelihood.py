"""The chance that the model gave to a reply."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

from ..chat.messages import Message
from ..chat.replies import Response
from ..chat.syntax import Syntax

PROSE_WORDS = 6  # from which an argument is taken for free wording, as is any sentence

Step = tuple[int, dict[int, float]]  # a generated token, and the chances of the likeliest ones in its place, if known


def of_tokens(steps: Sequence[Step]) -> float:
    """The chance of exactly this reply. A token outside the likeliest counts as the least of them."""
    return math.prod(top.get(token, min(top.values())) for token, top in steps if top)


def of_calls(syntax: Syntax, history: Sequence[Message], response: Response, steps: Sequence[Step]) -> float:
    """The chance of exactly these calls. Wording that could as well be another is left out: any text before the
    calls, and arguments that are prose of the model's own.
    """
    assert syntax.calls is not None
    ids = [token for token, _ in steps]
    text = syntax.decode(ids)
    before = len(text) - len(syntax.split(text)[1]) + len(response.text)
    start = max(text.find(syntax.calls.trigger, before), 0)
    free = [(0, start)] if text[:start].removeprefix(syntax.answer).strip() else []
    arguments = [json.loads(call["function"]["arguments"]) for call in response.message["tool_calls"]]
    for value in _prose_in(arguments, history):
        for written in (json.dumps(value, ensure_ascii=False)[1:-1], value):
            place = text.find(written, start)
            if place >= 0:
                free.append((place, place + len(written) + 1))  # and the choice to end there
    if not free:
        return of_tokens(steps)
    edges = [len(syntax.decode(ids[:count])) for count in range(len(ids) + 1)]
    return of_tokens(steps_outside(steps, edges, free))


def steps_outside(steps: Sequence[Step], edges: Sequence[int], free: Sequence[tuple[int, int]]) -> list[Step]:
    """Those whose text, between two of the `edges`, touches none of the `free` spans."""
    spans = zip(steps, edges, edges[1:], strict=False)
    return [step for step, first, last in spans if not any(first < b and a < last for a, b in free)]


def _prose_in(value: object, history: Sequence[Message]) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _prose_in(item, history)
    elif isinstance(value, str) and is_prose(value, history):
        yield value


def is_prose(value: str, history: Sequence[Message]) -> bool:
    """Whether an argument is in the model's own words."""
    words = len(value.split())
    is_sentence = value.endswith(("\u3002", "\uff01", "\uff1f")) or (words > 1 and value.endswith((".", "!", "?")))
    return (words >= PROSE_WORDS or is_sentence) and not any(value in message["content"] for message in history)
