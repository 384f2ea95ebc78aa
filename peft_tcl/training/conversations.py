"""Datasets of conversations: their rows, and what a task keeps of them beside its weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, compress, islice
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..chat.grammar import decodable
from ..chat.messages import Message
from ..chat.messages import turns_of as message_list
from ..chat.notes import Notes
from ..chat.records import Conversation, RejectedRow, conversation_of
from ..chat.tokens import token_ids
from ..chat.tools import Toolset, ToolSurvey
from ..privacy.sharing import whole_conversations
from ..routing.turns import user_turns

ROWS_AT_A_TIME = 2000
PLACE = "place"  # a column that says where in the user's files a row is
_OWNER = "learned_by"  # in the `metadata` of an assistant's turn: the other task that learns it


def rows_of(dataset: Dataset, what: str) -> Iterator[tuple[dict[str, object], str]]:
    """Each row, and how to name it in a message."""
    for first in range(0, len(dataset), ROWS_AT_A_TIME):
        last = min(first + ROWS_AT_A_TIME, len(dataset))
        part = dataset.select(range(first, last)) if len(dataset) > ROWS_AT_A_TIME else dataset
        for number, row in enumerate(part.to_list(), first):
            is_place = isinstance(place := row.get(PLACE), str) and (", line " in place or ", row " in place)
            yield row, place if is_place else f"{what}, row {number}"


def conversations(dataset: Dataset, what: str = "", notes: Notes | None = None) -> Iterator[tuple[Conversation, str]]:
    """The rows that hold a conversation. The others are recorded in `notes` as skipped."""
    notes = notes or Notes()
    for row, where in rows_of(dataset, what):
        try:
            conversation = conversation_of(row, notes, where)
        except RejectedRow:
            continue
        except ValueError as error:
            notes.skip(where, str(error))
        else:
            _keep_owners(row, conversation.messages)
            yield conversation, where


def is_pair(conversation: Conversation) -> bool:
    """Whether it is no more than a prompt and its completion."""
    messages = conversation.messages
    is_short = [message["role"] for message in messages] == ["user", "assistant"]
    return is_short and not conversation.tools and all(message.keys() == {"role", "content"} for message in messages)


def template_options(dataset: Dataset) -> Mapping[str, object]:
    """Those of the first row."""
    return next((each.template_options for each, _ in conversations(dataset.select(range(1)))), {})


def survey(dataset: Dataset, what: str, earlier: Toolset | None, notes: Notes, are_few: bool = False) -> Toolset | None:
    """What a task learns of its tools. None if it has only pairs, and had nothing else `earlier`."""
    tools = ToolSurvey(are_few)
    is_chat = earlier is not None
    for conversation, where in conversations(dataset, what):
        is_chat = is_chat or not is_pair(conversation)
        tools.add(conversation, partial(notes.add, where=where))
    note = partial(notes.add, where="")
    return decodable(tools.toolset(earlier, note), tools.arguments, note) if is_chat else None


def requests_of(dataset: Dataset) -> Iterator[list[str]]:
    """The user's turns of each conversation, without those that only other tasks answer.

    What is left of two rows of one conversation may look like two conversations, and so may its branches. Such rows
    come as one.
    """
    texts = []
    own_turns = []
    lacks_turns = []
    dialogue_ids = []
    for conversation, _ in conversations(dataset):
        turns = user_turns(conversation.messages)
        has_others = any("metadata" in message for message in conversation.messages)
        texts.append("\n".join(turns))
        own_turns.append(user_turns(_own_requests(conversation.messages)) if has_others else turns)
        lacks_turns.append(has_others)
        dialogue_ids.append(conversation.dialogue_id)
    wholes = whole_conversations(texts, dialogue_ids)
    cut = {*compress(wholes, lacks_turns), *compress(wholes, dialogue_ids)}
    joined: dict[int, Counter[str]] = defaultdict(Counter)
    for whole, own in zip(wholes, own_turns, strict=True):
        if whole in cut:
            joined[whole] |= Counter(own)
        else:
            yield own
    yield from (list(turns.elements()) for turns in joined.values())


def as_turn_of(task: str, reply: Mapping[str, object]) -> dict[str, object]:
    """An assistant's turn as the history of another task than `task`.

    The weight alone would not tell it from a task's own turn that is not learned, whose request the router must count.
    """
    return {**reply, "weight": 0, "metadata": {_OWNER: task}}


def _keep_owners(row: Mapping[str, object], messages: list[Any]) -> None:
    """Give checked messages the marks of `as_turn_of` again, so that a row which is written from them has those."""
    given = row.get("messages")
    if _OWNER in str(given):
        # From the end, since a `system` column comes before the messages.
        for message, turn in zip(reversed(messages), reversed(message_list(given)), strict=False):
            mark = turn.get("metadata")
            if "weight" in message and isinstance(mark, Mapping) and mark.get(_OWNER):
                message["metadata"] = {_OWNER: mark[_OWNER]}


def _own_requests(messages: list[Message]) -> list[Message]:
    """The user's messages, but for those whose replies are all other tasks'."""
    own = []
    waiting: list[Message] = []
    is_answered = False
    for message in messages:
        if message["role"] == "user":
            waiting = [message] if is_answered else [*waiting, message]
            is_answered = False
        elif message["role"] == "assistant":
            is_answered = True
            if "metadata" not in message:
                own += waiting
                waiting = []
    return own


def turns_of(dataset: Dataset, tokenizer: PreTrainedTokenizerBase) -> Iterator[list[list[int]]]:
    """The same as tokens."""
    requests = requests_of(dataset)
    while some := list(islice(requests, ROWS_AT_A_TIME)):
        tokens = iter(token_ids(tokenizer, list(chain.from_iterable(some))))
        yield from (list(islice(tokens, len(turns))) for turns in some)
