"""A turn that asks for things of several tasks, such as "Yes, book it. And what is the weather there?"

It is cut into parts, and each task reads its part as a turn of its own. Which part is in hand follows from the calls
that the conversation has had since, so a caller keeps no state and runs each call as usual.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from ..chat.messages import Message
from .router import RoutedOutput

CUT = re.compile(r"(?<=[.!?;\u061f\u0964])\s+|(?<=[\u3002\uff01\uff1f])\s*(?=\S)|,?\s+(?=(?:and|then|also) )")
QUOTED = re.compile(r'"[^"]*"|\u201c[^\u201d]*\u201d|\u00ab[^\u00bb]*\u00bb|(?<!\w)\'.*?\'(?!\w)')
PART_IN_ID = re.compile(r"_part(\d)$")
MAX_CHARACTERS, MAX_CLAUSES = 1000, 8  # A longer turn is a document, and is left whole.
LEAST_BYTES = 13  # of a clause that brings up a task
SURE = 0.85  # the confidence of its route by itself. `benchmarks/routing_quality.py dispatch` measures it.

Route = Callable[[Sequence[Sequence[Message]]], list[RoutedOutput]]


@dataclass(frozen=True)
class Part:
    """Some of a turn.

    Attributes:
        is_request: It would bring its task up by itself, as "Yes, please" or "Thanks" do not.
        rest: What follows it in the turn, if that may still be about it, as "Make it three seats" can be.
    """

    text: str
    routed: RoutedOutput
    is_request: bool = True
    rest: str = ""


def last_ask(messages: Sequence[Message]) -> int | None:
    """The place of the user's last turn."""
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=None)


def parts_of(messages: Sequence[Message], route: Route, callers: Collection[str]) -> list[Part]:
    """The parts of the user's last turn, if they are for two or more of the `callers`. Otherwise none."""
    ask = last_ask(messages)
    if ask is None or len(messages[ask]["content"]) > MAX_CHARACTERS:
        return []
    history = list(messages[:ask])
    text = messages[ask]["content"].strip()
    unquoted = QUOTED.sub(lambda quote: "_" * len(quote[0]), text)
    starts = [0, *(cut.end() for cut in CUT.finditer(unquoted))]
    if not 1 < len(starts) <= MAX_CLAUSES:
        return []
    clauses = [text[start:end].rstrip(", ") for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    claims = _claims(clauses, route, callers)
    if not any(claims[1:]) or not clauses[0].strip():
        return []

    routes: dict[int, RoutedOutput] = {}  # by the clause that opens a part
    for place, claim in enumerate(claims):
        if place and (claim is None or claim in [routed.task for routed in routes.values()]):
            continue
        before = [_said(" ".join(clauses[:place]))] if place else []
        (routed,) = route([[*history, *before, _said(clauses[place])]])
        if not place or routed.task == claim:
            routes[place] = routed
    parts = []
    for (start, routed), end in zip(routes.items(), [*list(routes)[1:], len(clauses)], strict=True):
        has_afterthought = any(place not in routes for place in range(end, len(clauses)))
        rest = " ".join(clauses[end:]) if has_afterthought else ""
        parts.append(Part(" ".join(clauses[start:end]), routed, routed.task in claims[start:end], rest))
    has_history = any(message["role"] == "user" for message in history)
    if len(parts) > 1 and not (parts[0].is_request or (has_history and parts[0].routed.task in callers)):
        parts = [replace(parts[1], text=f"{parts[0].text} {parts[1].text}"), *parts[2:]]  # It was a greeting.
    return parts if len(parts) > 1 else []


def _claims(clauses: Sequence[str], route: Route, callers: Collection[str]) -> list[str | None]:
    """For each clause, the task that it clearly brings up."""
    long = [clause for clause in clauses if len(clause.encode()) >= LEAST_BYTES]
    routed = dict(zip(long, route([[_said(clause)] for clause in long]), strict=True))
    sure = {clause: out.task for clause, out in routed.items() if out.confidence >= SURE and out.task in callers}
    return [sure.get(clause) for clause in clauses]


def progress(
    done: Sequence[Message], parts: Sequence[Part], tools_of: Callable[[str | None], Collection[str]]
) -> list[list[Message]]:
    """The messages since the turn, shared out among its parts as far as the one in hand.

    A message with a later part's call begins that part, and its text is the earlier part's last word. The call's id
    names its part. Where a client has changed the ids, its tool does.
    """
    shares: list[list[Message]] = [[]]
    for message in done:
        calls = message.get("tool_calls", [])
        names = {call["function"]["name"] for call in calls}
        open_parts = range(len(shares) - 1, len(parts))
        owner = next((index for index in open_parts if names & {*tools_of(parts[index].routed.task)}), 0)
        if calls and (marked := PART_IN_ID.search(calls[0]["id"])):
            owner = min(int(marked[1]), len(parts) - 1)
        if owner >= len(shares):
            if message["content"]:
                shares[-1].append({"role": "assistant", "content": message["content"]})
            shares += [[] for _ in range(owner + 1 - len(shares))]
            message = {**message, "content": ""}
        shares[-1].append(message)
    return shares


def as_turns(parts: Sequence[Part], shares: Sequence[Sequence[Message]]) -> list[Message]:
    """Each part with its share of the messages. One that has none is read together with the next."""
    turns: list[Message] = []
    unanswered: list[str] = []
    for index, (part, share) in enumerate(zip(parts, shares, strict=False)):
        unanswered.append(part.text)
        if share or index == len(shares) - 1:
            turns += [_said(" ".join([*unanswered, part.rest]).rstrip()), *share]
            unanswered = []
    return turns


def marked_id(call_id: str, part: int) -> str:
    """A call's id, from which `progress` can tell its part."""
    return f"{call_id}_part{part}" if part > 0 else call_id


def _said(text: str) -> Message:
    return {"role": "user", "content": text}
