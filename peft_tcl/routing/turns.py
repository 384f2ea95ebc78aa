"""A conversation as the router reads it: the user's turns, each with what the assistant did around it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import regex

from ..chat.messages import Message, role_of

TURN_CHARACTERS = 4000  # of a turn's end, which is all that is counted of it
SHORT_BYTES, BARE_BYTES = 24, 12  # of UTF-8, which says about as much in any script
SHORT_WORDS = 4
SHORT_ANSWER_CHARACTERS = 60
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")  # scripts
SENTENCE_END = re.compile(r"[.!?\u061f\u0964]\s+|[\u3002\uff01\uff1f]\s*")


@dataclass(frozen=True)
class UserTurn:
    """The user's `text`, the assistant's last words `before` it, and the last tool that was `called` in answer."""

    text: str
    before: str = ""
    called: str | None = None

    @property
    def ending(self) -> str:
        """The text after its first sentence."""
        return "".join(SENTENCE_END.split(self.text, maxsplit=1)[1:])

    @property
    def was_asked(self) -> bool:
        return any(mark in self.before for mark in "?\uff1f\u061f")

    @property
    def is_short(self) -> bool:
        """After a question, a few long words are short too, since they may be a name."""
        has_few_words = len(self.text.split()) <= SHORT_WORDS and not UNSPACED.search(self.text)
        may_be_name = self.was_asked and has_few_words and len(self.text) <= SHORT_ANSWER_CHARACTERS
        return may_be_name or is_short(self.text)


def turns_in(messages: Sequence[Message]) -> list[UserTurn]:
    """System text and the results of tools are no part of them, and nor is a greeting."""
    turns: list[UserTurn] = []
    said = ""
    for message in messages:
        role = role_of(message["role"])
        text = message["content"].strip()[-TURN_CHARACTERS:]
        if role == "user" and text:
            turns.append(UserTurn(text, said))
            said = ""
        elif role == "assistant" and turns:
            said = text or said
            calls = message.get("tool_calls")
            if calls:
                turns[-1] = replace(turns[-1], called=calls[-1]["function"]["name"])
    return turns


def user_turns(messages: Sequence[Message]) -> list[str]:
    return [turn.text for turn in turns_in(messages)]


def is_short(text: str) -> bool:
    return len(text.encode()) <= SHORT_BYTES and len(text.split()) <= SHORT_WORDS


def is_bare(text: str) -> bool:
    return len(text.encode()) <= BARE_BYTES
