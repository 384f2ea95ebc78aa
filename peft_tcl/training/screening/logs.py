"""What screening needs of a task's conversations, gathered in one pass."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any

from ...chat.messages import Function, Message
from ...chat.records import Conversation
from ...chat.tools import pieces, texts_of
from ...utils.grouping import grouped
from ..conversations import is_pair
from .failures import errors_in
from .questions import question_before

REQUEST_CHARACTERS = 300  # of the end of all that the user has said


@dataclass(slots=True, eq=False)
class Call:
    """A call in a turn that is to be learned.

    Attributes:
        row: The position of its conversation among the readable ones.
        listed: Its tool as that row lists it.
        error: Its result, if that is an error.
        request: The user's last words before it.
    """

    row: int
    name: str
    arguments: dict[str, Any]
    listed: Function | None
    error: str | None
    request: str
    said_length: int  # of its row's `words`, as far as this call


@dataclass(slots=True, eq=False)
class Reply:
    """A turn that is to be learned. `history` and `text` are hashes, and only the reply of a pair has the second."""

    row: int
    turn: int
    history: int
    text: int | None
    question: str | None  # to which the user has just said yes or no
    calls: list[Call]


@dataclass(slots=True)
class Row:
    place: str
    content: int  # a hash
    has_tools: bool
    has_one_request: bool
    words: str  # all of its text in `plain_words`, if it has calls


@dataclass
class Logs:
    """A task's rows and learned turns.

    Attributes:
        listed: Each tool as it was last listed.
        last_seen: The last row that lists or calls each tool.
        lists, called_together: The sets of tools that one row lists, and that one row calls.
    """

    rows: list[Row] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    listed: dict[str, Function] = field(default_factory=dict)
    last_seen: dict[str, int] = field(default_factory=dict)
    lists: set[frozenset[str]] = field(default_factory=set)
    called_together: set[frozenset[str]] = field(default_factory=set)

    @property
    def calls(self) -> list[Call]:
        return [call for reply in self.replies for call in reply.calls]

    def add(self, conversation: Conversation, place: str) -> None:
        row = len(self.rows)
        messages = conversation.messages
        listed = self._list(conversation)
        called = frozenset(call["function"]["name"] for turn in messages for call in turn.get("tool_calls", ()))
        self.lists.add(frozenset(listed))
        self.called_together.add(called)
        self.last_seen |= dict.fromkeys([*listed, *called], row)
        errors = errors_in(messages)
        is_one_pair = is_pair(conversation)
        history = hash(frozenset(listed))
        words = " "
        asked = ""
        for turn, message in enumerate(messages):
            words += _words_of({"role": message["role"], "content": message["content"]}) if called else ""
            functions = [call["function"] for call in message.get("tool_calls", ())]
            if message["role"] == "assistant" and message.get("weight", 1):
                calls = [
                    Call(row, each["name"], each["arguments"], listed.get(each["name"]), error, asked, len(words))
                    for each, error in zip(functions, errors.get(turn, ()), strict=True)
                ]
                text = hash(message["content"].strip()) if is_one_pair else None
                self.replies.append(Reply(row, turn, history, text, question_before(messages, turn), calls))
            elif message["role"] == "user":
                asked = f"{asked} {message['content']}"[-REQUEST_CHARACTERS:]
            words += _words_of({**message, "content": ""}) if functions else ""
            history = hash((history, message["role"], message["content"].strip(), repr(functions)))
        content = hash((history, *(message.get("weight") for message in messages)))
        has_one_request = sum(message["role"] == "user" for message in messages) == 1
        self.rows.append(Row(place, content, bool(listed), has_one_request, words))

    def _list(self, conversation: Conversation) -> dict[str, Function]:
        """The row's tools. Rows that list a tool alike, one after another, share one copy of it."""
        for function in (tool["function"] for tool in conversation.tools):
            if self.listed.get(function["name"]) != function:
                self.listed[function["name"]] = function
        return {tool["function"]["name"]: self.listed[tool["function"]["name"]] for tool in conversation.tools}

    def said_before(self, call: Call) -> str:
        return self.rows[call.row].words[: call.said_length]

    def place_of(self, item: Call | Reply) -> str:
        return self.rows[item.row].place


def by_tool(calls: list[Call]) -> dict[str, list[Call]]:
    return grouped((call.name, call) for call in calls)


def plain_words(text: str) -> list[str]:
    """In lower case, and without accents or punctuation."""
    if text.isascii():
        return re.findall(r"[a-z\d]+", text.lower())
    letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return [piece for piece in pieces(letters.casefold().replace("_", " ")) if piece.isalnum()]


def _words_of(message: Message) -> str:
    return "".join(f"{word} " for word in plain_words(" ".join(texts_of(message))))
