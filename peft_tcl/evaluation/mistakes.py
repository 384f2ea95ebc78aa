"""Which tools and which arguments a bank gets wrong."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from .prediction import Row
from .scores import expected_in, gist


class ToolErrors(TypedDict):
    """Each call that was `due` is exact, or has one of the next three faults. A `needless` one stood for no call."""

    tool: str
    due: int
    exact: int
    wrong_arguments: int
    other_tool: int
    not_called: int
    needless: int


class ArgumentErrors(TypedDict):
    """Over the `calls` in which the right tool was called."""

    tool: str
    argument: str
    calls: int
    wrong: int
    missing: int
    extra: int


class _Call(NamedTuple):
    name: str
    arguments: dict[str, str]  # each as JSON


def call_errors(rows: Sequence[Row], column: str) -> tuple[list[ToolErrors], list[ArgumentErrors]]:
    """For each tool, and for each argument that is ever wrong. Those with the most errors come first."""
    tools: dict[str, Counter[str]] = defaultdict(Counter)
    arguments: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        pairs, not_made, not_due = _paired(_calls(expected_in(row)), _calls(gist(row[column])))
        for due, made in pairs:
            tools[due.name]["exact" if due == made else "wrong_arguments"] += 1
            for name in due.arguments | made.arguments:
                if due.arguments.get(name) != made.arguments.get(name):
                    fault = "extra" if name not in due.arguments else "wrong" if name in made.arguments else "missing"
                    arguments[due.name, name][fault] += 1
        for place, due in enumerate(not_made):
            tools[due.name]["other_tool" if place < len(not_due) else "not_called"] += 1
        for made in not_due[len(not_made) :]:
            tools[made.name]["needless"] += 1

    by_tool = [
        ToolErrors(
            tool=tool,
            due=counts.total() - counts["needless"],
            exact=counts["exact"],
            wrong_arguments=counts["wrong_arguments"],
            other_tool=counts["other_tool"],
            not_called=counts["not_called"],
            needless=counts["needless"],
        )
        for tool, counts in sorted(tools.items(), key=lambda item: item[1]["exact"] - item[1].total())
    ]
    by_argument = [
        ArgumentErrors(
            tool=tool,
            argument=name,
            calls=tools[tool]["exact"] + tools[tool]["wrong_arguments"],
            wrong=counts["wrong"],
            missing=counts["missing"],
            extra=counts["extra"],
        )
        for (tool, name), counts in sorted(arguments.items(), key=lambda item: -item[1].total())
    ]
    return by_tool, by_argument


def _calls(found: str | list[str]) -> list[_Call]:
    functions = map(json.loads, found if isinstance(found, list) else ())
    return [
        _Call(each["name"], {name: json.dumps(value) for name, value in each["arguments"].items()})
        for each in functions
    ]


def _paired(due: list[_Call], made: list[_Call]) -> tuple[list[tuple[_Call, _Call]], list[_Call], list[_Call]]:
    """Pairs of equal calls, then pairs of one tool; and what is left of each list."""
    pairs = []
    not_made = list(due)
    not_due = list(made)
    for must_be_equal in (True, False):
        for call in list(not_made):
            fitting = (each for each in not_due if each == call or (not must_be_equal and each.name == call.name))
            partner = next(fitting, None)
            if partner:
                pairs.append((call, partner))
                not_made.remove(call)
                not_due.remove(partner)
    return pairs, not_made, not_due
