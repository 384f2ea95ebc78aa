"""What each of the user's corrections asks for."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from datasets import Dataset

from ...chat.layouts import FIELDS
from ...chat.layouts.common import is_messages
from ...chat.messages import Message, checked_messages, parsed_json
from ...chat.notes import Notes
from ...chat.prompts import prompt_messages
from ...chat.records import Conversation, RejectedRow, conversation_of
from ..conversations import is_pair, rows_of
from ..examples import form_of

REQUEST_FIELDS = {"prompt", "messages", "tools", "functions", "parallel_tool_calls", "chat_template_kwargs"}


@dataclass(frozen=True)
class Correction:
    """One row of the corrections.

    Attributes:
        request: The messages before the corrected reply. Empty for token ids.
        example: The row to learn, as a dataset of its own. None if it only says where the request belongs.
        taught: If that is a conversation, its messages, in which the replies that are not to be learned weigh 0.
    """

    place: str
    request: list[Message]
    example: Dataset | None = None
    taught: list[Message] = field(default_factory=list)


def corrections_in(dataset: Dataset, what: str, notes: Notes) -> list[Correction]:
    """Every row is meant, so a broken one raises, where training would skip it."""
    if not isinstance(dataset, Dataset) or not len(dataset) or "input_ids" in dataset.column_names:
        form_of(dataset, what)  # which refuses all but the last
        return [Correction(f"{what}, row {row}", [], dataset.select([row])) for row in range(len(dataset))]
    found = list(_read(dataset, what, notes))
    if not found:
        raise ValueError(f"{what} has nothing to learn: {' '.join(notes.lines())}")
    _check_consistent(found)
    return found


def _read(dataset: Dataset, what: str, notes: Notes) -> Iterator[Correction]:
    for row, where in rows_of(dataset, what):
        try:
            request = request_alone(row)
            if request is not None:
                yield Correction(where, request)
            else:
                yield _with_reply(conversation_of(row, notes, where), row, where)
        except RejectedRow:
            continue
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None


def request_alone(row: Mapping[str, object]) -> list[Message] | None:
    """The request in a row that has no reply to it."""
    filled = {name: value for name, value in row.items() if name in FIELDS and value not in (None, "", [])}
    given = filled.get("messages") or filled.get("prompt")
    if given is None or filled.keys() - REQUEST_FIELDS:
        return None
    if "messages" not in filled and not is_messages(given):
        return prompt_messages(given, "the prompt")
    turns = parsed_json(given, "the conversation") if isinstance(given, str) else given
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) and turn.get("role") for turn in turns):
        return None
    messages = checked_messages(turns)
    return messages if messages and messages[-1]["role"] == "user" else None


def _with_reply(conversation: Conversation, row: Mapping[str, object], where: str) -> Correction:
    """Its calls and its last reply are corrections. The wording of its other replies is only how it got there."""
    messages = conversation.messages
    last = max(index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1))
    taught: list[Message] = [
        {**turn, "weight": 0} if turn["role"] == "assistant" and index < last and "tool_calls" not in turn else turn
        for index, turn in enumerate(messages[: last + 1])
    ]
    is_text = is_pair(conversation) and not row.get("messages") and not conversation.template_options
    example = (
        as_pair(taught) if is_text else as_log(Conversation(taught, conversation.tools, conversation.template_options))
    )
    return Correction(where, messages[:last], Dataset.from_list([{**example, "place": where}]), taught)


def as_pair(messages: Sequence[Message]) -> dict[str, str]:
    return {"prompt": messages[0]["content"], "completion": messages[1]["content"]}


def as_log(conversation: Conversation) -> dict[str, str]:
    columns = {"messages": conversation.messages, "tools": conversation.tools}
    return {
        name: json.dumps(each)
        for name, each in (columns | {"chat_template_kwargs": conversation.template_options}).items()
    }


def _check_consistent(corrections: Sequence[Correction]) -> None:
    replies: dict[str, Correction] = {}
    for each in (each for each in corrections if each.taught):
        first = replies.setdefault(json.dumps(each.request), each)
        if gist(first.taught[-1]) != gist(each.taught[-1]):
            raise ValueError(f"{each.place} gives another reply to the request of {first.place}. Keep one of the two.")


def gist(reply: Message) -> object:
    return reply["content"], [call["function"] for call in reply.get("tool_calls", ())]
