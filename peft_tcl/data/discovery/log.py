"""What discovery reads of a dataset: each of the assistant's turns, with its request and the tools that it calls."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from peft_tcl.chat.messages import Function, FunctionCall, Tool, checked_tools
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import Conversation, RejectedRow, conversation_of
from peft_tcl.chat.renaming import Words
from peft_tcl.chat.schemas import schema_fault
from peft_tcl.data.discovery.words import word_counts
from peft_tcl.privacy.sharing import whole_conversations
from peft_tcl.training.conversations import rows_of

logger = logging.getLogger(__name__)

CHARACTERS = 600  # that are kept of a request's end, and of a reply's start
SAME_TOOL = 0.8  # the least likeness of two definitions under one name, for them to be versions of one tool
MAX_NAMESAKES = 8
LAST_RESULTS, GIVEN_CHARACTERS = 8, 4000  # how far back an argument's origin is looked for
NO_TASK = -1
_COMMONPLACE = re.compile(r".{0,2}|\d+[-:/][-\d:/T ]+|true|false", re.IGNORECASE)  # as counts, dates and times are

Integers = NDArray[np.int64]


class Turn(NamedTuple):
    """One message of the assistant. `request` is what the user has said since the one before, which may be nothing."""

    request: str
    reply: str
    tools: tuple[int, ...]  # positions in a `ToolIndex`
    is_learned: bool
    feeds: tuple[tuple[int, int], ...]  # an earlier tool whose result gave an argument, and the tool that takes it


class ToolIndex:
    """Numbers the tools that are called. Two that share a name and little else are different tools."""

    def __init__(self) -> None:
        self.functions: list[Function] = []
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_outline: dict[tuple[str, ...], int] = {}

    def position(self, function: Function) -> int:
        outline = (function["name"], function.get("description", ""), *_arguments(function))
        if outline not in self._by_outline:
            if schema_fault(function["parameters"]):  # which training reports
                function = {**function, "parameters": {}}
            self._by_outline[outline] = self._find_or_add(function)
        return self._by_outline[outline]

    def _find_or_add(self, function: Function) -> int:
        namesakes = self._by_name[function["name"]]
        if namesakes:
            words = Words.of_tool(function)
            likeness = {tool: words.likeness(Words.of_tool(self.functions[tool])) for tool in namesakes}
            best = max(likeness, key=likeness.__getitem__)
            is_undescribed = not (function.get("description") and self.functions[best].get("description"))
            if likeness[best] >= SAME_TOOL or is_undescribed or len(namesakes) == MAX_NAMESAKES:
                return best
        namesakes.append(len(self.functions))
        self.functions.append(function)
        return namesakes[-1]


@dataclass(frozen=True)
class Log:
    """The `turns` of a dataset's sound rows, one conversation after another. A pair is a conversation of one turn.

    Attributes:
        rows: For each conversation, its position in the dataset.
        starts: Where each conversation begins in `turns`, and at last their number.
    """

    dataset: Dataset
    rows: list[int]
    starts: Integers
    turns: list[Turn]
    dialogue_ids: list[str]

    @classmethod
    def of(cls, dataset: Dataset, tools: ToolIndex, what: str) -> Log:
        """Broken rows are left out with a warning, unless they are many."""
        notes = Notes()
        rows = []
        starts = [0]
        turns: list[Turn] = []
        dialogue_ids = []
        for position, (row, where) in enumerate(rows_of(dataset, what)):
            try:
                conversation = read_conversation(row, notes, where)
                turns += _turns_in(conversation, tools)
            except RejectedRow:
                continue
            except ValueError as error:
                notes.skip(where, str(error))
                continue
            rows.append(position)
            dialogue_ids.append(conversation.dialogue_id)
            starts.append(len(turns))
        notes.check(len(dataset))
        notes.warn(logger)
        if not rows:
            raise ValueError(f"{what} has nothing to learn. Give it at least one example with a reply.")
        return cls(dataset, rows, np.array(starts), turns, dialogue_ids)

    def span(self, conversation: int) -> range:
        """The positions of a conversation's turns."""
        return range(self.starts[conversation], self.starts[conversation + 1])

    @cached_property
    def conversation_of(self) -> Integers:
        """For each turn."""
        return np.repeat(np.arange(len(self.rows)), np.diff(self.starts))

    @cached_property
    def is_learned(self) -> NDArray[np.bool_]:
        return np.array([turn.is_learned for turn in self.turns])

    @cached_property
    def words(self) -> csr_matrix:
        """`(turns, hashed words)`, of the request and the reply."""
        return word_counts(f"{turn.request} {turn.reply}" for turn in self.turns)

    @cached_property
    def wholes(self) -> Integers:
        """For each conversation, the one that it repeats, begins or is a branch of, and else itself."""
        return np.array(whole_conversations(self._requests, self.dialogue_ids))

    @cached_property
    def is_beginning(self) -> NDArray[np.bool_]:
        """For each conversation, whether another row goes on from it, or is its trunk."""
        texts = self._requests
        return np.array([text != texts[whole] for text, whole in zip(texts, self.wholes, strict=True)])

    @cached_property
    def _requests(self) -> list[str]:
        spans = map(self.span, range(len(self.rows)))
        return ["".join(f"{turn.request}\n" for turn in self.turns[span.start : span.stop]) for span in spans]

    def size(self, turns: Integers) -> int:
        """How many conversations have something to learn among these turns."""
        conversations = np.unique(self.conversation_of[turns[self.is_learned[turns]]])
        is_beginning = self.is_beginning[conversations]
        whole = conversations[~is_beginning]
        return len(whole) + len(np.setdiff1d(self.wholes[conversations[is_beginning]], self.wholes[whole]))


def read_conversation(row: Mapping[str, object], notes: Notes, where: str) -> Conversation:
    """As `conversation_of`. A list of tools that every row repeats is checked only once."""
    text = row.get("tools")
    tools = _sound_tools(text) if isinstance(text, str) else None
    if not tools:
        return conversation_of(row, notes, where)
    return replace(conversation_of({**row, "tools": None}, notes, where), tools=tools)


@lru_cache(maxsize=1024)
def _sound_tools(text: str) -> list[Tool] | None:
    try:
        return checked_tools(text)
    except ValueError:
        return None


def _turns_in(conversation: Conversation, tools: ToolIndex) -> list[Turn]:
    listed = {tool["function"]["name"]: tool["function"] for tool in conversation.tools}

    callers: dict[str, int] = {}  # the tool of each call, by its id
    results: list[_Result] = []
    turns = []
    request = ""
    given = ""  # by the user, and in arguments
    for message in conversation.messages:
        if message["role"] == "user":
            request = f"{request} {message['content']}".strip()[-CHARACTERS:]
            given = given[-GIVEN_CHARACTERS:] + message["content"]
        elif message["role"] == "tool" and message["tool_call_id"] in callers:
            results = [
                *results[1 - LAST_RESULTS :],
                _Result(callers[message["tool_call_id"]], message["content"], given),
            ]
        elif message["role"] == "assistant":
            called = []
            feeds = []
            for call in message.get("tool_calls", ()):
                function = call["function"]
                tool = callers[call["id"]] = tools.position(listed.get(function["name"]) or _implied(function))
                called.append(tool)
                feeds += [(result.tool, tool) for result in results if result.tool != tool and result.feeds(function)]
                given = given[-GIVEN_CHARACTERS:] + str(function["arguments"])
            reply = message["content"][:CHARACTERS]
            turns.append(Turn(request, reply, tuple(called), "weight" not in message, tuple(feeds)))
            request = ""
    return turns


class _Result(NamedTuple):
    """What a tool returned, and what had been `given` to the assistant or by it until then."""

    tool: int
    text: str
    given: str

    def feeds(self, call: FunctionCall) -> bool:
        """Whether it brought up one of the call's arguments, under that argument's name, as an order's id."""
        values = ((key, str(value)) for key, value in call["arguments"].items() if isinstance(value, str | int))
        return any(
            key in self.text and value in self.text and value not in self.given and not _COMMONPLACE.fullmatch(value)
            for key, value in values
        )


def _implied(call: FunctionCall) -> Function:
    """The definition of a tool that its row does not list."""
    return {"name": call["name"], "parameters": {"properties": {key: {} for key in call["arguments"]}}}


def _arguments(function: Function) -> list[str]:
    properties = function["parameters"].get("properties")
    return sorted(properties) if isinstance(properties, dict) else []
