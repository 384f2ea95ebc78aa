"""Group tools into tasks, by what they are asked for, by their definitions, and by being called together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.feature_extraction.text import TfidfTransformer

from peft_tcl.chat.messages import Function
from peft_tcl.chat.renaming import Words, is_same_tool, renamed_tools
from peft_tcl.data.discovery.clustering import clusters
from peft_tcl.data.discovery.general_tools import confirming_tools, helper_tools, is_general_by_name, wanted_tools
from peft_tcl.data.discovery.known import Known
from peft_tcl.data.discovery.log import Log
from peft_tcl.data.discovery.tool_use import ToolUse, tool_meanings
from peft_tcl.data.discovery.words import Embed, Floats, described, name_subjects, stem, subject_words, word_counts
from peft_tcl.utils.grouping import grouped

# Chosen on samples of SGD's validation dialogues that change domain, as one log and in monthly parts.
REQUESTS, DEFINITION = 0.3, 0.7  # the shares of two tools' likeness
ARGUMENTS = 0.4  # what counts of two definitions' likeness beyond that of their names and descriptions
SAME_CONVERSATION, SAME_REQUEST = 0.25, 0.3  # what being called together adds to it
RENAMED = 0.15  # and what it adds if one looks like the other under a new name
TOGETHER = 0.31  # the least mean affinity between the tools of two groups that are one task
SHARED_WORDS = 0.3  # the cosine of two definitions that plainly share words
FED = 0.6  # the share of a group's conversations in which it takes another's results, for the two to be one
FED_ALIKE = 0.25  # the same if their tools' names share a subject, of the rarer group's conversations
NEAR = 0.26  # the least for a group that is too small to be a task to join another


@dataclass(frozen=True)
class ToolGroups:
    """`labels` has the task of each tool but the `general` ones, and `meanings` the mean of its requests."""

    labels: dict[int, int]
    general: set[int]
    meanings: dict[int, Floats]


def group_tools(log: Log, functions: Sequence[Function], known: Known, embed: Embed, least: int) -> ToolGroups:
    """A known task keeps its tools, and draws their group with them."""
    general = {tool for tool, function in enumerate(functions) if is_general_by_name(function)}
    general |= {tool for tool, owners in known.owners.items() if len(owners) > 1}
    use = ToolUse.of(log, len(functions), general)
    if not use.leads:
        return ToolGroups({}, general, {})
    meanings = tool_meanings(log, use, embed)
    owners = {tool: labels[0] for tool, labels in known.owners.items()}
    remembered = {tool: known.means[label] for tool, label in owners.items() if label in known.means}
    wording = _wording(functions)
    likeness = DEFINITION * wording + REQUESTS * _meaning(len(functions), remembered | meanings)
    wanted = wanted_tools(functions, meanings, embed)
    serving = confirming_tools(use, meanings, embed) | helper_tools(use, functions, likeness, owners, wanted)
    # A few calls are no reason to take a tool from the task that has learned it.
    general |= {tool for tool in serving if tool not in owners or len(use.leads[tool]) >= least}

    use = ToolUse.of(log, len(functions), general)
    # A new domain is often used beside an old one. That counts only if their tools share words too.
    is_known = np.isin(np.arange(len(functions)), list(owners))
    trust = np.where(is_known[:, None] == is_known, 1.0, (wording / SHARED_WORDS).clip(max=1))
    affinity = likeness + SAME_CONVERSATION * trust * use.in_conversations.beyond_chance
    affinity += SAME_REQUEST * use.in_requests.beyond_chance
    tools = sorted({*use.leads, *owners} - general)
    groups = _with_renamings(tools, functions, use, affinity)
    groups = _with_fed_ones_joined(groups, log, functions)
    groups = _with_small_ones_joined(groups, use, affinity, owners, least)
    labels = _labelled(groups, affinity, owners, len(known.names))
    return ToolGroups(labels, general, {tool: meanings[tool] for tool in labels if tool in meanings})


def _wording(functions: Sequence[Function]) -> Floats:
    """`(tools, tools)`: how alike the definitions' words are.

    A bus and a flight both take two cities and a date. So arguments count for less than names and descriptions.
    """
    whole = _cosines(chain.from_iterable(vars(Words.of_tool(each)).values()) for each in functions)
    subjects = _cosines(subject_words(described(each)) for each in functions)
    return np.minimum(whole, subjects + ARGUMENTS * (whole - subjects))


def _cosines(documents: Iterable[Iterable[str]]) -> Floats:
    rows = TfidfTransformer().fit_transform(word_counts(" ".join(map(stem, words)) for words in documents))
    return (rows @ rows.T).toarray()


def _meaning(tools: int, meanings: Mapping[int, Floats]) -> Floats:
    """`(tools, tools)`: the cosines of the requests' means, and 0 for a tool without one."""
    cosines = np.zeros((tools, tools), np.float32)
    if meanings:
        rows = np.stack(list(meanings.values()))
        cosines[np.ix_(list(meanings), list(meanings))] = rows @ rows.T
    return cosines


def _with_renamings(tools: list[int], functions: Sequence[Function], use: ToolUse, affinity: Floats) -> list[list[int]]:
    """The clusters of these tools. One that takes over from another is placed as that one is."""
    first = {tool: spans[0].start for tool, spans in use.leads.items()}
    last = {tool: spans[-1].start for tool, spans in use.leads.items()}
    places = {tool: tool for tool in tools}
    for new in sorted(first, key=first.__getitem__):
        alike = [old for old in np.flatnonzero(affinity[new] >= TOGETHER - RENAMED).tolist() if old in places]
        ended = [old for old in alike if last.get(old, -1) < first[new]]
        earlier = {functions[old]["name"]: old for old in ended if functions[old]["name"] != functions[new]["name"]}
        for name in renamed_tools([functions[new]], [functions[old] for old in earlier.values()]).values():
            old = earlier[name]
            affinity[[new, old], [old, new]] += RENAMED
            if is_same_tool(functions[new], functions[old]):
                places[new] = places[old]
    rows = list(places.values())
    numbers = clusters(np.minimum(affinity[np.ix_(rows, rows)], 1), TOGETHER)
    return list(grouped(zip(numbers.tolist(), tools, strict=True)).values())


def _with_fed_ones_joined(groups: list[list[int]], log: Log, functions: Sequence[Function]) -> list[list[int]]:
    """A group that mostly works on another's results is a step of it, unless those results go to other groups too.

    Less is asked if the names share a subject, as `find_events` and `buy_event_tickets` do, or if the descriptions
    share one that no other group has. The latter matters in a log of one domain, where all else is little evidence.
    """
    group_of = {tool: number for number, group in enumerate(groups) for tool in group}
    using = defaultdict(set)
    fed = defaultdict(set)  # the conversations, by the tool that feeds and the group that is fed
    for turn, conversation in zip(log.turns, log.conversation_of.tolist(), strict=True):
        for tool in turn.tools:
            using[group_of.get(tool)].add(conversation)
        for source, tool in turn.feeds:
            if source in group_of and group_of.get(tool, group_of[source]) != group_of[source]:
                fed[source, group_of[tool]].add(conversation)
    subjects = [name_subjects(function) for function in functions]
    words = {tool: set(map(stem, subject_words(described(functions[tool])))) for tool in group_of}
    groups_with = grouped((word, group_of[tool]) for tool, own in words.items() for word in own)

    def is_step(source: int, target: int) -> bool:
        is_named_alike = any(subjects[source] & subjects[tool] for tool in groups[target])
        if is_named_alike or any(set(groups_with[word]) == {group_of[source], target} for word in words[source]):
            return len(fed[source, target]) > FED_ALIKE * min(len(using[target]), len(using[group_of[source]])) + 1
        return len(fed[source, target]) > FED * len(using[target]) + 1

    served = grouped(pair for pair in fed if is_step(*pair))
    joined = DisjointSet(range(len(groups)))
    for source, targets in served.items():
        if len(targets) == 1:
            joined.merge(group_of[source], targets[0])
    return list(grouped((joined[number], tool) for tool, number in group_of.items()).values())


def _with_small_ones_joined(
    groups: list[list[int]], use: ToolUse, affinity: Floats, owned: Collection[int], least: int
) -> list[list[int]]:
    """A rare tool has too few requests to show its subject well, so less is asked of it."""

    def stands(group: Iterable[int]) -> bool:
        return any(tool in owned for tool in group) or sum(len(use.leads[tool]) for tool in group) >= least

    homes = {tool: group for group in groups if stands(group) for tool in group}
    standing = list(homes)
    joined = [group for group in groups if group[0] in homes]
    for group in [group for group in groups if group[0] not in homes]:
        nearness = affinity[np.ix_(group, standing)].mean(0)
        if standing and nearness.max() >= NEAR:
            homes[standing[nearness.argmax()]].extend(group)
        else:
            joined.append(group)
    return joined


def _labelled(groups: list[list[int]], affinity: Floats, owners: Mapping[int, int], first: int) -> dict[int, int]:
    labels: dict[int, int] = {}
    fresh = count(first)
    for group in groups:
        owned = [tool for tool in group if tool in owners]
        if owned:
            labels |= {tool: owners.get(tool, owners[owned[affinity[tool, owned].argmax()]]) for tool in group}
        else:
            labels |= dict.fromkeys(group, next(fresh))
    return labels
