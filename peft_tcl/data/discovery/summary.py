"""Tell the user what was found, and what will not be learned."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from peft_tcl.chat.messages import Function
from peft_tcl.data.discovery.log import Log
from peft_tcl.data.discovery.sorting import Sorting, Status
from peft_tcl.routing.turns import is_short
from peft_tcl.utils.seeds import sampled

SAMPLES = 3
LISTED = 8  # groups that a warning names


@dataclass(frozen=True)
class Group:
    """A task, or what is too small to be one. `turns` counts the assistant's that are to be learned."""

    status: Status
    conversations: int
    turns: int
    tools: list[str]  # the most called first
    requests: list[str]  # some that bring it up


def groups_in(log: Log, split: str, sorting: Sorting, functions: Sequence[Function]) -> dict[str, Group]:
    labels = np.array(sorting.labels[split])
    is_first = np.diff(labels, prepend=-1) != 0
    is_first[log.starts[:-1]] = True
    groups = {}
    for label, (name, status) in enumerate(sorting.status.items()):
        turns = np.flatnonzero((labels == label) & log.is_learned)
        calls = Counter(functions[tool]["name"] for at in turns.tolist() for tool in log.turns[at].tools)
        if len(turns):
            tools = [tool for tool, _ in calls.most_common()]
            requests = _samples(log, turns[is_first[turns]].tolist(), turns[:100].tolist())
            groups[name] = Group(status, log.size(turns), len(turns), tools, requests)
    return groups


def _samples(log: Log, openings: list[int], others: list[int]) -> list[str]:
    texts = dict.fromkeys(log.turns[at].request for at in [*sampled(openings, 100, "samples"), *others])
    return sorted(filter(None, texts), key=is_short)[:SAMPLES]


def counted(groups: dict[str, Group], status: Status) -> str:
    """Such as "7 turn(s) of 'alarm' (5), 'train' (2)", or nothing if no group has this status."""
    turns = Counter({name: group.turns for name, group in groups.items() if group.status == status})
    listed = [f"{name!r} ({count:,})" for name, count in turns.most_common(LISTED)]
    listed += [f"{len(turns) - LISTED} more"] if len(turns) > LISTED else []
    return f"{turns.total():,} turn(s) of {', '.join(listed)}" if turns else ""
