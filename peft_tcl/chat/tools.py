"""What a task knows of its tools: their schemas, given or inferred, and which arguments copy what was said."""

from __future__ import annotations

import copy
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..bank.manifest import CHAT, TOOLS
from ..bank.tasks import Bank
from ..privacy.grounding import unsaid_identifiers
from ..privacy.identifiers import Identifier
from ..privacy.sharing import LEAST_FOR_TEXT, is_plain, whole_conversations
from .messages import FunctionCall, Message, Note, Tool
from .notes import some_of
from .records import Conversation
from .schemas import Schema, arguments_fault, objects_in, reorder, schema_fault, unlisted, widen

# An argument is held to what was said if so many different calls had it, so many of their values were said, and at
# most the last share were unsaid and seen only once, which is how often a new one is to be expected.
LEAST_CALLS = 20
SAID_SHARE = 0.8
OPEN_SHARE = 0.05
SAID_CHARACTERS = 20_000  # the end of a conversation that values can be copied from


@dataclass(frozen=True)
class Toolset:
    """What a task that was learned from conversations keeps in its bank.

    Attributes:
        tools: The schemas, with the arguments in the order in which the model writes them. Those that its logs only
            listed are never in its prompt. They tell a renamed tool from a new one, and serve a later correction.
        called: For each tool that the task learned to call, the text arguments that copy words of the conversation,
            each with the values that it often took though nobody had said them, as `2` for "two".
        parallel: Whether a turn had several calls.
        inferred: The tools whose schemas come from their calls.
        loosened: For a tool whose schema decoding cannot follow in full, the level of `loosened` that it follows.
        in_prompt: Whether the model reads the schemas in its prompt, as it did in training.
        shared: The unsaid values and identifiers that so many conversations had that they are no customer's own.
    """

    tools: list[Tool] = field(default_factory=list)
    called: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    parallel: bool = False
    inferred: list[str] = field(default_factory=list)
    loosened: dict[str, int] = field(default_factory=dict)
    in_prompt: bool = False
    shared: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, bank: Bank | None, task: str) -> Toolset | None:
        """None for a task of prompts and completions."""
        info = bank.manifest.task_info.get(task, {}) if bank is not None else {}
        return (
            cls(info[TOOLS], **{key: value for key, value in info[CHAT].items() if key in cls.__dataclass_fields__})
            if CHAT in info
            else None
        )

    @classmethod
    def union(cls, toolsets: Collection[Toolset]) -> Toolset:
        """For one model that has learned all of these tasks. Of two learned tools with one name, the later counts."""
        tools = {tool["function"]["name"]: tool for each in toolsets for tool in each.tools}
        tools |= {tool["function"]["name"]: tool for each in toolsets for tool in each.only(each.called).tools}
        called = {name: copied for each in toolsets for name, copied in each.called.items()}
        levels = {name: each.loosened.get(name, 0) for each in toolsets for name in each.called}
        parallel = any(each.parallel for each in toolsets)
        in_prompt = any(each.in_prompt for each in toolsets)
        shared = sorted({value for each in toolsets for value in each.shared})
        return cls(list(tools.values()), called, parallel, [], levels, in_prompt, shared)

    @classmethod
    def given(cls, tools: list[Tool]) -> Toolset:
        """Tools that were not learned, and are known by their schemas alone."""
        return cls(tools, {tool["function"]["name"]: {} for tool in tools}, parallel=True, in_prompt=True)

    def only(self, names: Collection[str]) -> Toolset:
        """With calls of these tools alone."""
        tools = [tool for tool in self.tools if tool["function"]["name"] in names]
        return replace(self, tools=tools, called={name: each for name, each in self.called.items() if name in names})

    def as_info(self) -> dict[str, object]:
        return {TOOLS: self.tools, CHAT: {key: value for key, value in vars(self).items() if key != "tools"}}

    @property
    def schemas(self) -> dict[str, Schema]:
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.tools}

    def fault_of(self, call: FunctionCall, is_closed: bool = False) -> str | None:
        """Why a call is not valid, if it is not."""
        schema = self.schemas.get(call["name"])
        return "there is no such tool" if schema is None else arguments_fault(schema, call["arguments"], is_closed)

    def unsaid_identifiers(self, arguments: object, history: Sequence[Message]) -> list[Identifier]:
        """Those that come from neither the conversation nor the schemas, and so may be another customer's."""
        return unsaid_identifiers(arguments, [self.tools, self.shared, *_contents(history)])

    def ordered(self, message: Message) -> Message:
        """The message with its calls' arguments in the schemas' order, so that a task learns one order."""
        if "tool_calls" not in message:
            return message
        calls = copy.deepcopy(message["tool_calls"])
        schemas = self.schemas
        for function in (call["function"] for call in calls):
            schema = schemas.get(function["name"], {})
            for part, value in objects_in(schema, function["arguments"], schema):
                for key in [*(key for key in part["properties"] if key in value), *unlisted(part, value)]:
                    value[key] = value.pop(key)
        return {**message, "tool_calls": calls}


def check_schemas(tools: Iterable[Tool]) -> None:
    for function in (tool["function"] for tool in tools):
        fault = schema_fault(function["parameters"])
        if fault:
            raise ValueError(f"The parameters of {function['name']!r:.80} are no JSON schema: {fault}")


class ToolSurvey:
    """Reads a task's conversations one at a time, and gives its `Toolset`.

    The task's own tools are those that its learned turns call. Rows may list others, and other turns call them.
    Corrections `are_few`: their unsaid values have to be allowed, and say nothing of how often there are new ones.
    """

    def __init__(self, are_few: bool = False) -> None:
        self.are_few = are_few
        self.given: dict[str, Tool] = {}
        self.arguments: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.unsaid: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self.unsaid_in: dict[str, set[int]] = defaultdict(set)  # the rows, by a value or an identifier's key
        self.requests: list[str] = []  # all that the user says in each row
        self.dialogue_ids: list[str] = []
        self.identifiers: dict[str, str] = {}  # the text of each such key
        self.seen: set[int] = set()  # a log may repeat a conversation's earlier turns
        self.parallel = False
        # By tool, until it is known which are the task's own. Each `Note` has the place at which it was seen.
        self.unusable: dict[str, tuple[Note, str]] = {}
        self.changed: dict[str, Note] = {}

    def add(self, conversation: Conversation, note: Note) -> None:
        row = len(self.requests)
        self.requests.append("".join(turn["content"] for turn in conversation.messages if turn["role"] == "user"))
        self.dialogue_ids.append(conversation.dialogue_id)
        for tool in conversation.tools:
            name = tool["function"]["name"]
            if self.given.get(name) != tool:
                fault = schema_fault(tool["function"]["parameters"])
                if fault:
                    self.unusable.setdefault(name, (note, fault))
                    continue
                if name in self.given:
                    self.changed.setdefault(name, note)
                self.given[name] = tool
        for index, message in enumerate(conversation.messages):
            calls = message.get("tool_calls", []) if message.get("weight", 1) else []
            if calls:
                self.parallel |= len(calls) > 1
                said = _joined(said_pieces(conversation.messages[:index]))
            for function in (call["function"] for call in calls):
                mark = hash((said, json.dumps(function)))
                if mark in self.seen:
                    continue
                self.seen.add(mark)
                self.arguments[function["name"]].append(function["arguments"])
                for key, value in function["arguments"].items():
                    if isinstance(value, str):
                        is_unsaid = not value or _joined(pieces(value)) not in said
                        self.unsaid[function["name"], key][value] += is_unsaid
                        if is_unsaid:
                            self.unsaid_in[value].add(row)
                for each in unsaid_identifiers(function["arguments"], _contents(conversation.messages[:index])):
                    self.unsaid_in[each.key].add(row)
                    self.identifiers[each.key] = each.text

    def toolset(self, earlier: Toolset | None, note: Note) -> Toolset:
        """`earlier` is what the task knew before, if it is being trained further."""
        earlier = earlier or Toolset()
        tools = copy.deepcopy({tool["function"]["name"]: tool for tool in earlier.tools} | self.given)
        called = dict(earlier.called)
        whole = whole_conversations(self.requests, self.dialogue_ids)
        often = {value for value, rows in self.unsaid_in.items() if len({whole[row] for row in rows}) >= LEAST_FOR_TEXT}
        inferred = sorted({*earlier.inferred, *(self.arguments.keys() - tools.keys())} - self.given.keys())
        misfits: dict[str, str] = {}
        for name, calls in self.arguments.items():
            tool = tools.setdefault(name, {"type": "function", "function": {"name": name, "parameters": {}}})
            schema = tool["function"]["parameters"]
            for arguments in calls if name in inferred else ():
                widen(schema, arguments)
            fault = next(
                filter(None, (arguments_fault(schema, arguments, is_closed=True) for arguments in calls)), None
            )
            if fault:
                misfits[name] = fault
            reorder(schema, calls, earlier.schemas.get(name, {}))
            called[name] = self._copied(name, earlier.called.get(name), {*often, *earlier.shared})
        self._note_schemas(called.keys(), misfits, note)
        parallel = self.parallel or earlier.parallel
        held = {value for copied in called.values() for values in copied.values() for value in values}
        identifiers = {self.identifiers[key] for key in often & self.identifiers.keys()}
        shared = sorted({*earlier.shared, *(often & held), *identifiers})
        return replace(
            earlier, tools=list(tools.values()), called=called, parallel=parallel, inferred=inferred, shared=shared
        )

    def _note_schemas(self, own: Collection[str], misfits: dict[str, str], note: Note) -> None:
        """One line for each kind of trouble, however many of the task's `own` tools have it."""
        unusable = [name for name in self.unusable if name in own]
        if unusable:
            note_there, fault = self.unusable[unusable[0]]
            note_there(f"the parameters of {some_of(unusable)} are no JSON schema, and are not used: {fault}")
        changed = [name for name in self.changed if name in own]
        if changed:
            note_there = self.changed[changed[0]]
            note_there(f"the schema of {some_of(changed)} changes between conversations, and the last one is kept")
        if misfits:
            fault = next(iter(misfits.values()))
            note(
                f"some calls of {some_of(misfits)} do not fit its schema, and cannot be generated as learned: {fault}. "
                "Give each version of a tool its own name, or rewrite the older calls"
            )

    def _copied(self, name: str, earlier: dict[str, list[str]] | None, shared: set[str]) -> dict[str, list[str]]:
        """An argument that needs a rare value is left free, since a bank does not store one."""
        copied = dict(earlier or {})
        for (tool, key), unsaid in self.unsaid.items():
            if tool == name and (earlier is None or key in earlier):
                calls = sum(key in arguments for arguments in self.arguments[name])
                known = copied.pop(key, [])
                new = sum(count == 1 for value, count in unsaid.items() if value not in known)
                is_said = calls >= LEAST_CALLS and unsaid.total() <= (1 - SAID_SHARE) * calls
                is_correction = earlier is not None and self.are_few
                is_held = is_correction or ((earlier is not None or is_said) and new <= OPEN_SHARE * calls)
                needed = {value for value, count in unsaid.items() if count > (0 if is_correction else 1)}
                if is_held and all(value in shared or is_plain(value) for value in needed.difference(known)):
                    copied[key] = sorted(needed.union(known))
        return copied


def pieces(text: str) -> list[str]:
    """Words and single other characters, those of scripts without spaces too. A copied value is a run of these."""
    return re.findall(r"[^\W\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]+|[\s\S]", text)


def said_pieces(messages: Sequence[Message]) -> list[str]:
    """All text of a conversation, as it is, capitalised and in lower case. Line breaks keep its texts apart."""
    texts = [text for message in messages for text in texts_of(message)]
    said = pieces("\n".join(texts)[-SAID_CHARACTERS:] + "\n")
    return [*said, *(piece[0].upper() + piece[1:] for piece in said), *map(str.lower, said)]


def _contents(messages: Sequence[Message]) -> Iterator[object]:
    for message in messages:
        yield message["content"]
        yield from (call["function"]["arguments"] for call in message.get("tool_calls", ()))


def texts_of(message: Message) -> Iterator[str]:
    """Its words, or the keys and values of its result, and those of its calls' arguments."""
    try:
        yield from _strings(json.loads(message["content"]) if message["role"] == "tool" else message["content"])
    except (ValueError, RecursionError):
        yield message["content"]
    yield from _strings([call["function"]["arguments"] for call in message.get("tool_calls", ())])


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in [*value.values(), *value] if isinstance(value, dict) else value:
            yield from _strings(item)
    else:
        yield str(value)


def _joined(parts: Sequence[str]) -> str:
    return "".join(f"\0{part}\0" for part in parts)
