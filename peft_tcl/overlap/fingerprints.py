"""Hashes of an example that are the same in any file type or layout, and the split that goes by them."""

from __future__ import annotations

import hashlib
import json
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..chat.layouts.common import as_structure
from ..chat.messages import Message
from ..chat.notes import Notes
from ..chat.records import conversation_of
from ..formats.state_tracking.dialogues import Dialogue, turns_to_json
from .places import RecordLine, record_line

HOLDOUT = 0.2  # the share of conversations that is kept out of training, to calibrate on
HELD_OUT = "is_held_out"  # a key of a row that this very run has kept out
_NOT_CONTENT = {"task", "place", "dialogue_id", "kind"}

Example = Mapping[str, object] | Dialogue


@dataclass(frozen=True)
class Fingerprint:
    """What an example is known by. None of this is ever stored.

    Attributes:
        whole: The hash of all its turns.
        literal: That of the text of its cells, by which stored banks may know it.
        calls: For each turn to be learned that calls tools: their names, and a hash of the calls and of the user's
            words before them. That is the same however the conversation is cut into rows.
        rank: From 0 to 1. It is held out under any share above this.
        literal_rank: The same by the text of its cell, by which stored banks may have been split.
        line: Where a server's record has it, unless it is `HELD_OUT`.
    """

    task: object
    whole: int
    literal: int
    calls: Sequence[tuple[frozenset[str], int]] = ()
    rank: float = 1.0
    literal_rank: float = 1.0
    line: RecordLine | None = None


def fingerprint(example: Example) -> Fingerprint:
    """White space, the spelling of JSON, null arguments, the ids of calls and other columns make no difference."""
    if isinstance(example, Dialogue):
        whole = _hash({"turns": turns_to_json(example.turns)})
        return Fingerprint(example.task, whole, whole)
    cells = {key: value for key, value in example.items() if key not in _NOT_CONTENT and value not in (None, "")}
    messages = _messages_of(example)
    turns = [(message["role"], _said(message)) for message in messages]
    content: object = turns
    request: object = turns
    if not turns:  # such as token ids
        content = cells
        request = cells
    elif [role for role, _ in turns] == ["user", "assistant"] and "tool_calls" not in messages[1]:
        request = turns[0][1]
        content = {"prompt": request, "completion": turns[1][1]}
    return Fingerprint(
        task=example.get("task"),
        whole=_hash(content),
        literal=_hash(cells),
        calls=_calls(messages),
        rank=_rank(example.get("dialogue_id") or request),
        literal_rank=_rank(example.get("dialogue_id") or example.get("messages") or example.get("prompt")),
        line=None if example.get(HELD_OUT) else record_line(example),
    )


def is_held_out(row: Mapping[str, object], share: float) -> bool:
    """It goes by the conversation alone, so that copies stay together and a later run learns none that this kept."""
    return fingerprint(row).rank < share


def _messages_of(row: Mapping[str, object]) -> list[Message]:
    """Empty for a row that is no sound conversation or pair."""
    prompt = row.get("prompt")
    completion = row.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str) and not row.get("messages"):
        return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
    with suppress(ValueError):
        return conversation_of(row, Notes(), "").messages
    return []


def _said(message: Message) -> object:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _plain(calls or (as_structure(message["content"]) if message["role"] == "tool" else message["content"]))


def _calls(messages: Sequence[Message]) -> list[tuple[frozenset[str], int]]:
    found = []
    asked = []
    for message in messages:
        if message["role"] == "user" and message["content"].strip():
            asked.append(_said(message))
        elif "tool_calls" in message and message.get("weight", 1):
            names = frozenset(call["function"]["name"] for call in message["tool_calls"])
            found.append((names, _hash([asked, _said(message)])))
    return found


def _plain(value: object) -> object:
    """Without what a change of format may change. A table gives all its rows every key, and may make 2.0 of 2."""
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFKC", value).split())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash(content: object) -> int:
    text = json.dumps(content, sort_keys=True, default=str)
    return int.from_bytes(hashlib.sha256(text.encode()).digest())


def _rank(content: object) -> float:
    return _hash(content) / 2**256
