"""A task's dataset as it is to be learned, and the report on it."""

from __future__ import annotations

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from datasets import Dataset, concatenate_datasets

from ...chat.messages import Function, Tool
from ...chat.notes import Notes, counted, some_of
from ...chat.records import Conversation
from ...chat.schemas import schema_fault
from ...chat.tools import Toolset
from ..conversations import PLACE, ROWS_AT_A_TIME, conversations
from ..examples import form_of
from .coverage import conflicts, duplicates, one_way_choices, rare_tools
from .findings import Finding
from .logs import Logs
from .misfits import Misfits
from .renames import Renames, RenameSearch, apply_renames, renamed_since
from .values import unsaid_values

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Screening:
    """What was found in a task's logs, and what is done about it.

    Attributes:
        muted: By the position of a readable row, the turns that are not learned.
        replaced: The tools that the rows are to list in another form: those that were renamed or widened.
        own: The listed tools that the task calls, or would but for a fault.
    """

    findings: Sequence[Finding] = ()
    muted: Mapping[int, set[int]] = field(default_factory=dict)
    renames: Renames = field(default_factory=Renames)
    replaced: Mapping[str, Function] = field(default_factory=dict)
    own: Sequence[str] = ()

    @property
    def changes_rows(self) -> bool:
        return bool(self.muted or self.replaced or self.renames.tools or self.renames.names)

    def applied_to(self, dataset: Dataset, what: str, notes: Notes) -> Dataset:
        """The rows as messages, without those that have nothing left to learn. Reading them adds to the `notes`."""
        rows = self._rows(dataset, what, notes)
        parts = []
        while some := list(islice(rows, ROWS_AT_A_TIME)):
            parts.append(Dataset.from_list(some))
        if not parts:
            raise ValueError(f"{what} has nothing to learn. {' '.join(notes.lines())}")
        return concatenate_datasets(parts)

    def renamed(self, dataset: Dataset, what: str) -> Dataset:
        """Other examples of the task, with the names that it learns. None of their turns is left out."""
        if not self.renames.tools and not self.renames.names:
            return dataset
        if form_of(dataset, what) not in ("conversation", "records"):
            return dataset
        notes = Notes()
        renamed = Screening(renames=self.renames).applied_to(dataset, what, notes)
        notes.check(len(dataset))
        notes.warn(logger)
        return renamed

    def with_own_tools(self, toolset: Toolset) -> Toolset:
        """A tool whose calls were all wrong is still this task's, and stays in its prompt."""
        unlearned = [name for name in self.own if name in toolset.schemas and name not in toolset.called]
        return replace(toolset, called=toolset.called | {name: {} for name in unlearned})

    def _rows(self, dataset: Dataset, what: str, notes: Notes) -> Iterator[dict[str, str]]:
        for position, (conversation, place) in enumerate(conversations(dataset, what, notes)):
            messages = conversation.messages
            muted = self.muted.get(position, ())
            for turn in muted:
                messages[turn]["weight"] = 0
            if not muted or any(each["role"] == "assistant" and each.get("weight", 1) for each in messages[1:]):
                tools = self._rename(conversation)
                cells = {"messages": messages, "tools": tools, "chat_template_kwargs": conversation.template_options}
                texts = {name: json.dumps(cell, ensure_ascii=False) for name, cell in cells.items()}
                yield texts | {"dialogue_id": conversation.dialogue_id, PLACE: place}

    def _rename(self, conversation: Conversation) -> list[Tool]:
        """Change its messages in place, and give its tools."""
        names = self.renames.names
        listed = {tool["function"]["name"]: tool["function"] for tool in conversation.tools}
        tools = {names.get(name, name): function for name, function in listed.items()}
        used = set(tools)
        for message in conversation.messages:
            if message["role"] == "tool":
                message["name"] = names.get(message["name"], message["name"])
            for call in message.get("tool_calls", ()):
                call["function"] = self.renames.present(call["function"], listed.get(call["function"]["name"]))
                used.add(call["function"]["name"])
        tools |= {name: function for name, function in self.replaced.items() if name in used}
        return [{"type": "function", "function": {**function, "name": name}} for name, function in tools.items()]


def screen(dataset: Dataset, what: str, earlier: Toolset | None, is_screened: bool = True) -> Screening:
    """`earlier` is what the task knew, if it is being trained further. Unless it `is_screened`, it only reports."""
    earlier = earlier or Toolset()
    logs = Logs(called_together={frozenset(earlier.called)})  # What it has learned as two tools stays two.
    for conversation, place in conversations(dataset, what):
        logs.add(conversation, place)
    usable = {name: tool for name, tool in logs.listed.items() if not schema_fault(tool["parameters"])}
    search = RenameSearch(logs, usable)
    findings = list(apply_renames(logs, search, is_screened))
    renames = search.renames if any(each.kind == "renamed" for each in findings) and is_screened else Renames()

    tools = {each["function"]["name"]: each["function"] for each in earlier.tools}
    tools = {name: tool for name, tool in tools.items() if name not in earlier.inferred} | usable | renames.tools
    findings += renamed_since(logs, earlier)
    findings += _failures(logs)
    worked = [call for call in logs.calls if call.error is None]
    misfits = Misfits(logs, worked, tools, {*logs.listed, *earlier.schemas})
    findings += misfits.findings(is_screened)
    findings += unsaid_values(logs, [call for call in worked if call not in misfits.faults], tools)

    wrong = {call for finding in findings for call in finding.left_out} if is_screened else set()
    muted: dict[int, set[int]] = defaultdict(set)
    learned = []
    for reply in logs.replies:
        if wrong.isdisjoint(reply.calls):
            learned.append(reply)
        else:
            muted[reply.row].add(reply.turn)
    calls = [call for reply in learned for call in reply.calls]
    meant = {call.name for call in logs.calls if call.name in tools and call not in misfits.misnamed}
    own = sorted(meant | {call.name for call in calls})
    findings += conflicts(logs, learned)
    findings += duplicates(logs)
    findings += rare_tools(logs, calls, [name for name in own if name not in earlier.called])
    findings += one_way_choices(logs, learned, tools)
    if not is_screened:
        return Screening(findings)
    replaced = {name: tools[name] for name in renames.names.values() if name in tools} | misfits.widened
    return Screening(findings, dict(muted), renames, replaced, own)


def _failures(logs: Logs) -> Iterator[Finding]:
    failed = [call for call in logs.calls if call.error is not None]
    if failed:
        first = failed[0]
        what = f"{counted(len(failed), 'failed call')} of {some_of(dict.fromkeys(call.name for call in failed))}"
        detail = f"its result is {first.error!r:.100}"
        yield Finding("failed", len(failed), logs.place_of(first), what, detail, "Correct those that matter", failed)
