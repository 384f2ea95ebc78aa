"""The steps of discovery, from logs to a named group for each of their turns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from peft_tcl.chat.messages import Function
from peft_tcl.data.discovery.boundaries import Subjects, with_boundaries_placed, without_false_detours
from peft_tcl.data.discovery.known import Known
from peft_tcl.data.discovery.log import NO_TASK, Integers, Log
from peft_tcl.data.discovery.names import unique_name, words_of_requests, words_of_tools
from peft_tcl.data.discovery.tool_groups import ToolGroups, group_tools
from peft_tcl.data.discovery.topics import Topics, find_topics, opening_of
from peft_tcl.data.discovery.turns import TurnModel
from peft_tcl.data.discovery.words import Embed
from peft_tcl.utils.grouping import grouped
from peft_tcl.utils.seeds import sampled

MAX_NAMING_REQUESTS = 2000

Status = Literal["new", "known", "too small"]


@dataclass(frozen=True)
class Sorting:
    """The `status` of each group by its name, and for each split the group of every turn. It has no user's text."""

    status: dict[str, Status]
    labels: dict[str, list[int]]  # positions in `status`

    def tasks(self, split: str) -> list[str]:
        names = list(self.status)
        return [names[label] for label in self.labels[split]]


def sort_turns(
    logs: Mapping[str, Log], functions: Sequence[Function], known: Known, embed: Embed, least: int
) -> Sorting:
    """The first log decides what the groups are, and has called the `functions`. The others are only sorted."""
    log = next(iter(logs.values()))
    tools = group_tools(log, functions, known, embed, least)
    first_topic = max([len(known.names) - 1, *tools.labels.values()]) + 1
    by_label = grouped((tools.labels[tool], meaning) for tool, meaning in tools.meanings.items())
    centres = {label: np.stack(meanings) for label, meanings in by_label.items()}
    centres |= {label: np.vstack([own, *by_label.get(label, ())]) for label, own in known.centres.items()}
    without_calls = _without_calls(log, _by_calls(log, tools, NO_TASK))
    topics = find_topics(log, without_calls, centres, embed, first_topic, least)
    unseen = max([first_topic - 1, *topics.requests.values()]) + 1  # the label of tools that only later logs call

    sure = {split: _sure_labels(each, tools, topics, unseen) for split, each in logs.items()}
    model = TurnModel.learned(log, next(iter(sure.values())), unseen + 1)
    subjects = Subjects.of(log, next(iter(sure.values())), functions, tools, embed)
    labels = {}
    for split, each in logs.items():
        by_words = model.labels(each, sure[split])
        checked = without_false_detours(each, by_words, sure[split], subjects)
        labels[split] = with_boundaries_placed(each, checked, sure[split], model.weights, subjects)
    own = next(iter(labels.values()))
    used = list(dict.fromkeys(np.concatenate(list(labels.values())).tolist()))
    turns = {label: np.flatnonzero(own == label) for label in used}
    sizes = {label: log.size(turns[label]) for label in used}
    new = sorted((label for label in used if label >= len(known.names)), key=lambda label: -sizes[label])
    names = dict(enumerate(known.names)) | _names(log, {label: turns[label] for label in new}, functions, tools, known)

    def status(label: int) -> Status:
        return "known" if label < len(known.names) else "new" if sizes[label] >= least else "too small"

    positions = {label: position for position, label in enumerate(used)}
    return Sorting(
        {names[label]: status(label) for label in used},
        {split: [positions[label] for label in each.tolist()] for split, each in labels.items()},
    )


def _by_calls(log: Log, tools: ToolGroups, unseen: int) -> Integers:
    """For each turn, the task of the first tool that it calls, general ones aside."""
    calls = ((tools.labels.get(tool, unseen) for tool in turn.tools if tool not in tools.general) for turn in log.turns)
    return np.array([next(labels, NO_TASK) for labels in calls])


def _without_calls(log: Log, labels: Integers) -> list[int]:
    return np.flatnonzero(np.maximum.reduceat(labels, log.starts[:-1]) == NO_TASK).tolist()


def _sure_labels(log: Log, tools: ToolGroups, topics: Topics, unseen: int) -> Integers:
    labels = _by_calls(log, tools, unseen)
    for conversation in _without_calls(log, labels):
        found = topics.labels(log, conversation)
        labels[list(found)] = list(found.values())
    return labels


def _names(
    log: Log, groups: Mapping[int, Integers], functions: Sequence[Function], tools: ToolGroups, known: Known
) -> dict[int, str]:
    """Earlier groups choose first."""
    own_tools = grouped((label, functions[tool]) for tool, label in tools.labels.items())
    common = words_of_requests({label: _requests(log, turns) for label, turns in groups.items()})
    names: dict[int, str] = {}
    for label in groups:
        words = words_of_tools(own_tools.get(label, ()))
        names[label] = unique_name(words or common[label], 1 if words else 2, [*known.names, *names.values()])
    return names


def _requests(log: Log, turns: Integers) -> list[str]:
    """The first request among these turns of each of some different conversations."""
    _, firsts = np.unique(log.wholes[log.conversation_of[turns]], return_index=True)
    chosen = sampled(turns[firsts].tolist(), MAX_NAMING_REQUESTS, "names")
    return [log.turns[max(at, opening_of(log, log.conversation_of[at]))].request for at in chosen]
