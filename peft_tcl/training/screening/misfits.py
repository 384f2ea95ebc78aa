"""Find the calls that break their schema, and tell them from a schema that is out of date."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ...chat.budget import TooCostly
from ...chat.messages import Function
from ...chat.notes import counted, some_of
from ...chat.renaming import properties_of
from ...chat.schemas import Schema, arguments_fault, closed, fits, widen
from ...chat.strict import relaxed
from ...chat.subschemas import merge_objects
from .findings import Finding
from .logs import Call, Logs, by_tool

LEAST_FOR_STALE = 3  # calls that break a schema in one way, before the schema is blamed
STALE_SHARE = 0.1  # of a tool's calls, for each such way
LEAST_FOR_UNLISTED = 5  # conversations that call a tool which no row lists, before the lists are blamed
_UNCHECKED = ("its schema", "checking it")  # how `arguments_fault` begins where the call is not at fault

Breach = tuple[str, str]  # "missing", "unknown" or "value", and the argument


class Misfits:
    """Judges the `calls`, which have not failed, against each tool's present form.

    Attributes:
        faults: Why each of the calls that should not be learned is wrong.
        excused: The same for those that are right, since most calls of their tool break its schema.
        misnamed: The wrong calls that would fit another tool.
        widened: The stale tools, with schemas that take such calls.
    """

    def __init__(self, logs: Logs, calls: list[Call], tools: Mapping[str, Function], known: Collection[str]) -> None:
        """The `known` tools have no schema to go by, and yet exist."""
        self.logs = logs
        self.tools = tools
        self.calls = by_tool(calls)
        self.faults: dict[Call, str] = {}
        self.excused: dict[Call, str] = {}
        self.misnamed: set[Call] = set()
        self.widened: dict[str, Function] = {}
        for name in self.calls:
            if name in tools:
                self._judge_arguments(name)
            elif name not in known:
                self._judge_name(name)

    def findings(self, is_screened: bool) -> Iterator[Finding]:
        if self.faults:
            first = min(self.faults, key=lambda call: call.row)
            what = f"{counted(len(self.faults), 'call')} against the tools' schemas"
            fault = f"in {first.name!r}, {self.faults[first]}"
            fix = "Correct the calls or the schemas"
            yield Finding("schema", len(self.faults), self.logs.place_of(first), what, fault, fix, list(self.faults))
        if self.excused:
            first = min(self.excused, key=lambda call: call.row)
            outcome = "learned, with the schema widened to take them" if is_screened else "learned as they are"
            what = (
                f"{counted(len(self.excused), 'call')} against a schema that most calls break, and that seems out of "
                f"date ({some_of(self.widened)}), {outcome}"
            )
            fault = f"in {first.name!r}, {self.excused[first]}"
            fix = "Put today's schema in the logs' 'tools'"
            yield Finding("stale_schema", len(self.excused), self.logs.place_of(first), what, fault, fix)

    def _judge_name(self, name: str) -> None:
        calls = self.calls[name]
        rows = {call.row for call in calls}
        is_common = len(rows) >= LEAST_FOR_UNLISTED or 2 * len(rows) > len(self.logs.rows)
        if is_common and 2 * sum(map(self._is_another_tools, calls)) <= len(calls):
            return
        self.faults |= {call: "no row lists such a tool" for call in calls if self.logs.rows[call.row].has_tools}

    def _judge_arguments(self, name: str) -> None:
        calls = self.calls[name]
        tool = self.tools[name]
        schema = relaxed(tool["parameters"])
        faults = {}
        for call in calls:
            fault = _fault(tool, schema, call.arguments)
            # A call is right if it fitted the schema of its day.
            if fault and (call.listed in (None, tool) or _fault(call.listed, None, call.arguments)):
                faults[call] = fault
        self.misnamed.update(filter(self._is_another_tools, faults))
        own = [call for call in faults if call not in self.misnamed]
        if 2 * len(own) > len(calls):
            root = closed(schema)
            breaches = {call: _breaches(root, call.arguments) for call in own}
            counts = Counter(breach for each in breaches.values() for breach in each)
            least = max(LEAST_FOR_STALE, STALE_SHARE * len(calls))
            usual = {breach for breach, count in counts.items() if count >= least}
            excused = [call for call in own if breaches[call] <= usual]
            if excused:
                self.excused |= {call: faults.pop(call) for call in excused}
                self.widened[name] = _widened(tool, usual, [call for call in calls if call not in faults])
        self.faults |= faults

    def _is_another_tools(self, call: Call) -> bool:
        """Whether its arguments are those of a far more common tool, so that only its name may be wrong."""
        least = 2 * len(self.calls[call.name])
        others = (tool for name, tool in self.tools.items() if len(self.calls.get(name, ())) > least)
        taking = (tool for tool in others if call.arguments.keys() <= properties_of(tool["parameters"]).keys())
        return bool(call.arguments) and any(not _fault(tool, None, call.arguments) for tool in taking)


def _fault(tool: Function, relaxed_schema: Schema | None, arguments: dict[str, Any]) -> str | None:
    """A call may give the strict form's nulls, or leave them out."""
    schema = tool["parameters"]
    fault = arguments_fault(schema, arguments, is_closed=True)
    if fault is None or fault.startswith(_UNCHECKED):
        return None
    return fault if arguments_fault(relaxed_schema or relaxed(schema), arguments, is_closed=True) else None


def _breaches(root: Schema, arguments: dict[str, Any]) -> set[Breach]:
    """Under a closed schema. A fault that is no single argument's counts as one way."""
    properties = root.get("properties", {})
    found = {("missing", key) for key in root.get("required", ()) if key not in arguments}
    for key, value in arguments.items():
        part = properties.get(key, root.get("additionalProperties", True))
        with suppress(TooCostly):
            if not fits(part, value, root):
                found.add(("value" if key in properties else "unknown", key))
    return found or {("other", "")}


def _widened(tool: Function, breaches: Collection[Breach], calls: list[Call]) -> Function:
    """An argument that was at fault keeps its description, and takes the types that the `calls` give it.

    An enum does not gain their values, since a bank stores no rare ones.
    """
    schema = copy.deepcopy(tool["parameters"])
    merge_objects(schema)
    properties = schema.setdefault("properties", {})
    for way, key in sorted(breaches):
        if way == "missing":
            schema["required"] = [each for each in schema.get("required", ()) if each != key]
        elif way != "other":
            part: Schema = {}
            for call in calls:
                if key in call.arguments:
                    widen(part, call.arguments[key])
            description = properties_of(schema).get(key, {}).get("description")
            properties[key] = part | ({"description": description} if description else {})
    return {**tool, "parameters": schema}
