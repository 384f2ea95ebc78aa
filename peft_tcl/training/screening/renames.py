"""Find the tools and arguments that the logs have under an earlier name as well as their present one.

To take two tools for one is worse than to miss a renaming, so each needs several signs to agree.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

from ...chat.budget import TooCostly, bounded
from ...chat.messages import Function, FunctionCall
from ...chat.notes import counted, some_of
from ...chat.renaming import (
    ALIKE,
    Words,
    bare_name,
    is_same_argument,
    is_same_tool,
    properties_of,
    renamed_arguments,
)
from ...chat.strict import relaxed
from ...chat.tools import Toolset
from .findings import HOW_TO_LEARN, Finding
from .logs import Call, Logs, by_tool, plain_words

LEAST_TO_SUSPECT = 3  # calls under each name
LEAST_TO_COMPARE = 10  # different requests for each name
MOST_COMPARED = 500
# How well a classifier tells the requests for one name from those for the other, as the area under its ROC curve.
SAME_REQUESTS = 0.75
OTHER_REQUESTS = 0.95
OVERLAP = 0.1  # of each name's calls, which may lie on the other's side of the change
USUAL_SHARE = 0.25  # of a tool's calls, for an argument that it must have under both names


@dataclass
class Renames:
    """`names` has the present name for each earlier one, and `tools` each tool's present form."""

    names: dict[str, str] = field(default_factory=dict)
    tools: dict[str, Function] = field(default_factory=dict)

    def present(self, call: FunctionCall, listed: Function | None) -> FunctionCall:
        """A call as it would be made today. `listed` is its tool as its own row has it."""
        name = self.names.get(call["name"], call["name"])
        keys = _renamed_keys(listed, self.tools[name]) if listed and name in self.tools else {}
        if not call["arguments"].keys().isdisjoint(keys.values()):
            keys = {}
        return {"name": name, "arguments": {keys.get(key, key): value for key, value in call["arguments"].items()}}


def _renamed_keys(old: Function, new: Function) -> dict[str, str]:
    """For each argument that has beyond doubt been renamed, its new name."""
    if properties_of(old["parameters"]).keys() <= properties_of(new["parameters"]).keys():
        return {}
    schema = relaxed(new["parameters"])
    old_schema = relaxed(old["parameters"])
    try:
        with bounded():
            pairs = renamed_arguments(schema, old_schema).items()
    except TooCostly:
        return {}
    return {old_key: key for key, old_key in pairs if is_same_argument(key, schema, old_key, old_schema)}


class RenameSearch:
    """`usable` has the listed tools whose schemas can be applied. `doubtful` pairs are left as two tools."""

    def __init__(self, logs: Logs, usable: Mapping[str, Function]) -> None:
        self.logs = logs
        self.usable = usable
        self.calls = by_tool([call for call in logs.calls if call.error is None])
        self.renames = Renames(tools=dict(usable))
        self.doubtful: dict[str, str] = {}
        self._functions = {name: _known_by(calls) for name, calls in self.calls.items()}
        self._functions |= _without_placeholders(usable, logs.lists)
        self._usual_keys = {name: _usual_keys(self.calls.get(name, [])) for name in self._functions}
        # By tool, the lists and the rows' sets of calls that have it.
        self._groups: dict[str, set[int]] = defaultdict(set)
        for number, names in enumerate(logs.lists | logs.called_together):
            for name in names:
                self._groups[name].add(number)
        for old, new in sorted(self._pairs(), key=lambda pair: (self._rank(pair[1]), self._rank(pair[0])))[::-1]:
            self._consider(old, new)

    def _rank(self, name: str) -> tuple[bool, int, str]:
        """The present name is one that is offered, and of those the one that the logs have last."""
        is_offered = name in self.logs.listed or not self.logs.rows[self.calls[name][-1].row].has_tools
        return is_offered, self.logs.last_seen[name], name

    def _pairs(self) -> set[tuple[str, str]]:
        """Those worth a look, each with the earlier name first. Logs may have thousands of tools."""
        alike: dict[tuple[str, str], set[str]] = defaultdict(set)
        for name in self._functions:
            alike["name", bare_name(name)].add(name)
            alike["description", self._functions[name].get("description", name)].add(name)
            if len(self.calls.get(name, ())) >= LEAST_TO_SUSPECT:
                for key in self._usual_keys[name] or {""}:
                    alike["argument", key].add(name)
        pairs = {pair for names in alike.values() for pair in combinations(sorted(names, key=self._rank), 2)}
        return {(old, new) for old, new in pairs if old in self.calls}

    def _consider(self, old: str, new: str) -> None:
        names = self.renames.names
        present = names.get(new, new)
        if old in names or not self._groups[old].isdisjoint(self._groups[present]) or not self._takes_alike(old, new):
            return
        is_one = self._is_one_tool(old, new)
        if is_one is None:
            self.doubtful.setdefault(old, new)
        elif is_one:
            names[old] = present
            self.doubtful.pop(old, None)
            self._groups[present] |= self._groups[old]
            if old in self.usable:
                self.renames.tools.setdefault(present, {**self.usable[old], "name": present})

    def _is_one_tool(self, old: str, new: str) -> bool | None:
        """For two that take the same arguments, and that no row has together. None if it is in doubt."""
        before = self._functions[old]
        after = self._functions[new]
        is_same = is_same_tool(after, before)
        if not is_same and not self._follow_each_other(old, new):
            return False
        takes_its_place = self._takes_its_place(old, new)
        if is_same and takes_its_place:
            return True
        separation = self._separation(old, new)
        if separation is None and is_same:
            return True
        if separation is None:
            is_alike = takes_its_place or Words.of_tool(before).likeness(Words.of_tool(after)) >= ALIKE
            return None if is_alike else False
        if separation >= OTHER_REQUESTS:
            return None if takes_its_place else False
        return True if is_same or takes_its_place or separation < SAME_REQUESTS else None

    def _takes_its_place(self, old: str, new: str) -> bool:
        """Whether it has the same schema, and is listed with the same other tools."""
        if old not in self.usable or new not in self.usable:
            return False
        lists = self.logs.lists
        has_same_company = any(old in names and len(names) > 1 and names - {old} | {new} in lists for names in lists)
        return has_same_company and self.usable[old]["parameters"] == self.usable[new]["parameters"]

    def _takes_alike(self, old: str, new: str) -> bool:
        before = self._functions[old]
        after = self._functions[new]
        keys = _renamed_keys(before, after)
        used = {keys.get(key, key) for key in self._usual_keys[old]}
        known = {keys.get(key, key) for key in properties_of(before["parameters"])}
        if is_same_tool(after, before):  # which may have gained arguments
            return used <= properties_of(after["parameters"]).keys()
        return used <= properties_of(after["parameters"]).keys() and self._usual_keys[new] <= known

    def _follow_each_other(self, old: str, new: str) -> bool:
        """In either order, since some exports have the newest row first."""
        first, second = sorted([call.row for call in self.calls.get(name, ())] for name in (old, new))
        if min(len(first), len(second)) < LEAST_TO_SUSPECT:
            return False
        return first[-1 - int(OVERLAP * len(first))] < second[int(OVERLAP * len(second))]

    def _separation(self, old: str, new: str) -> float | None:
        """About 0.5 if users ask alike for both, and 1 for such as `lock` and `unlock`. None with too few requests."""
        sides = [_requests(self.calls.get(name, [])) for name in (old, new)]
        if min(map(len, sides)) < LEAST_TO_COMPARE:
            return None
        # It takes a second to import, and most logs never get here.
        from sklearn.feature_extraction.text import CountVectorizer
        from sklearn.model_selection import StratifiedKFold, cross_val_score
        from sklearn.naive_bayes import MultinomialNB

        counts = CountVectorizer(analyzer=plain_words, binary=True).fit_transform([*sides[0], *sides[1]])
        labels = [label for label, side in enumerate(sides) for _ in side]
        folds = StratifiedKFold(5, shuffle=True, random_state=0)
        return float(cross_val_score(MultinomialNB(), counts, labels, cv=folds, scoring="roc_auc").mean())


def _known_by(calls: list[Call]) -> Function:
    """A tool that is not listed has the arguments of its calls."""
    keys = {key for call in calls for key in call.arguments}
    return {"name": calls[0].name, "parameters": {"properties": {key: {} for key in sorted(keys)}}}


def _without_placeholders(tools: Mapping[str, Function], lists: set[frozenset[str]]) -> dict[str, Function]:
    """A description of one word, or one that two tools of a list share, tells nothing about which tool it is."""
    shared = set()
    for names in lists:
        counts = Counter(tools[name].get("description") for name in names if name in tools)
        shared |= {description for description, count in counts.items() if count > 1}
    telling = {}
    for name, tool in tools.items():
        description = tool.get("description", "")
        is_placeholder = description in shared or len(plain_words(description)) < 2
        telling[name] = {"name": name, "parameters": tool["parameters"]} if is_placeholder else tool
    return telling


def _requests(calls: list[Call]) -> list[str]:
    """One for each conversation, since a classifier would know a second by the first."""
    firsts = {call.row: call.request for call in reversed(calls)}
    texts = [text for text in dict.fromkeys(firsts.values()) if plain_words(text)]
    return texts[:: 1 + len(texts) // MOST_COMPARED]


def _usual_keys(calls: list[Call]) -> set[str]:
    counts = Counter(key for call in calls for key in call.arguments)
    return {key for key, count in counts.items() if count > USUAL_SHARE * len(calls)}


def apply_renames(logs: Logs, search: RenameSearch, is_screened: bool) -> Iterator[Finding]:
    """Give the calls their present names, unless the logs are learned as they are."""
    changed: list[tuple[Call, FunctionCall]] = []
    for call in logs.calls:
        present = search.renames.present({"name": call.name, "arguments": call.arguments}, call.listed)
        if present["name"] != call.name or present["arguments"].keys() != call.arguments.keys():
            changed.append((call, present))
    if changed:
        first, present = changed[0]
        outcome = "learned under the present one" if is_screened else "learned as they are"
        what = f"{counted(len(changed), 'call')} with an earlier name of a tool or an argument, {outcome}"
        fix = f"If the two differ, list both in one row's 'tools', or pass {HOW_TO_LEARN}"
        fix = fix if is_screened else "Rename them in the logs"
        others = [old for old in search.renames.names if old != first.name]
        change = _change(first, present) + (f" (also renamed: {some_of(others)})" if others else "")
        yield Finding("renamed", len(changed), logs.place_of(first), what, change, fix)
    if search.doubtful:
        first = min((search.calls[old][0] for old in search.doubtful), key=lambda call: call.row)
        what = f"{counted(len(search.doubtful), 'tool')} that may have been renamed, learned under both names"
        change = f"{first.name!r} gives way to {search.doubtful[first.name]!r}"
        fix = "If they are one tool, rename it in the logs"
        yield Finding("perhaps_renamed", len(search.doubtful), logs.place_of(first), what, change, fix)
    for call, present in changed if is_screened else ():
        if present["arguments"].keys() != call.arguments.keys():
            call.listed = None
        call.name = present["name"]
        call.arguments = present["arguments"]


def renamed_since(logs: Logs, earlier: Toolset) -> Iterator[Finding]:
    """An update cannot merge the two, since the task rehearses its calls under the name that it has learned."""
    missing = [each["function"] for each in earlier.only(earlier.called.keys() - logs.last_seen.keys()).tools]
    firsts = {call.name: call for call in reversed(logs.calls)} if missing else {}
    new = [logs.listed[name] for name in sorted(firsts.keys() & logs.listed.keys() - earlier.schemas.keys())]
    pairs = [(tool["name"], old["name"]) for tool in new for old in missing if is_same_tool(tool, old)]
    if pairs:
        name, old_name = pairs[0]
        what = f"{counted(len(pairs), 'tool')} renamed since the task was learned, which will know both names"
        fix = "Pass today's tools with each request, and only they are called"
        yield Finding(
            "renamed_since", len(pairs), logs.place_of(firsts[name]), what, f"{old_name!r} is now {name!r}", fix
        )


def _change(call: Call, present: FunctionCall) -> str:
    if call.name != present["name"]:
        return f"{call.name!r} is now {present['name']!r}"
    old, new = next(pair for pair in zip(call.arguments, present["arguments"], strict=True) if pair[0] != pair[1])
    return f"{old!r} of {call.name!r} is now {new!r}"
