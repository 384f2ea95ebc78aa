"""One row of a dataset, in any registered layout, as a checked conversation."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from .exchanges import Logged, system_turns
from .layouts import LAYOUTS, MEDIA, UNUSED, VERDICTS, Fields, find_layout
from .layouts.common import Turns, as_structure, filled_fields, given_turns, is_messages, object_field
from .messages import Message, Note, Tool, checked_messages, checked_tools, without_nulls
from .notes import Notes
from .translation import openai_messages, openai_tools


@dataclass(frozen=True)
class Conversation:
    """Checked messages, the tools that were on offer, and keyword arguments for the chat template.

    Those with one `dialogue_id` are parts or branches of one conversation, unless it is empty.
    """

    messages: list[Message]
    tools: list[Tool]
    template_options: dict[str, object]
    dialogue_id: str = ""


class RejectedRow(ValueError):
    """A sound row with nothing to learn, such as a bad example. It is in the notes, and does not count as broken."""


def layout_of(columns: Collection[str]) -> str | None:
    """Return the name of the layout that has these `columns`, such as "alpaca", or None."""
    layout = find_layout(columns)
    return layout.name if layout else None


def conversation_of(row: Mapping[str, object], notes: Notes, where: str) -> Conversation:
    """Return the conversation in a row.

    Args:
        row: The cells by column. Lists and objects may be JSON text.
        notes: Gets a note for each thing that is not honoured.
        where: The row's place, for those notes.

    Raises:
        RejectedRow: The row's `label` is false, or it is a logged request that failed.
        ValueError: The row is malformed, has nothing to learn, or needs more than text. The message leaves out `where`.

    Example:
        >>> row = {"instruction": "Name the colour.", "input": "lemon", "output": "yellow"}
        >>> conversation_of(row, Notes(), "").messages
        [{'role': 'user', 'content': 'Name the colour.\\nlemon'}, {'role': 'assistant', 'content': 'yellow'}]
    """
    fields = row_fields(row, partial(notes.add, where=where))
    logged: Logged | None = fields.get("logged")
    if logged and logged.previous:
        raise ValueError("the request continues an earlier response. Read the whole log with `read_examples`.")
    conversation = checked_conversation(fields, notes, where)
    if logged:
        messages = conversation.messages
        asked = len(messages) - logged.response_length(messages)
        _mute(messages[:asked] if logged.only_response else [])
        if not any(message["role"] == "assistant" and "weight" not in message for message in messages):
            raise RejectedRow("the request has no reply to learn. Delete it.")
    if row.get("messages") and row.get("dialogue_id"):
        return replace(conversation, dialogue_id=str(row["dialogue_id"]))
    return conversation


def row_fields(row: Mapping[str, object], note: Note) -> Fields:
    """The first half of `conversation_of`: a row's fields, with the `messages` that its layout makes of them."""
    fields = filled_fields(row)
    layout = find_layout(fields)
    if layout is None:
        raise ValueError(_why_no_layout(row, fields))
    return fields | layout.read(fields, note)


def checked_conversation(fields: Fields, notes: Notes, where: str) -> Conversation:
    """The second half. A request that is `logged` need have nothing to learn."""
    note = partial(notes.add, where=where)
    check_fields(fields, note)
    turns, defined = openai_messages(_all_turns(fields, note), note)
    messages = checked_messages(turns, notes, where)
    _mute_empty_replies(messages, note)
    if "logged" not in fields:
        _mute_unjudged(messages, fields, note)
        _check_learnable(messages)
    _check_prompted(messages)
    if _is_false(fields.get("parallel_tool_calls")) and any(len(turn.get("tool_calls", ())) > 1 for turn in messages):
        note("several calls in one turn are learned, although 'parallel_tool_calls' is false")
    listed = openai_tools(fields.get("tools") or fields.get("functions"))
    tools = checked_tools(listed or openai_tools(defined), notes, where)
    return Conversation(messages, tools, without_nulls(object_field(fields, "chat_template_kwargs")))


def check_fields(fields: Fields, note: Note) -> None:
    """Refuse a row that needs media or is labelled as bad, and note the fields that cannot be honoured."""
    for name, value in fields.items():
        if isinstance(value, list | str) and value in ([], "[]"):
            continue
        if name in MEDIA:
            raise ValueError(f"the example has {name!r}, and only text can be learned. Delete it, or that column.")
        if name in VERDICTS and _is_false(value):
            note(f"rows whose {name!r} is false are bad examples, and are left out")
            raise RejectedRow(f"its {name!r} is false, so it is an example of what not to say. Delete it.")
        if name in VERDICTS and value in (0, "0"):
            note(f"rows whose {name!r} is 0 are learned too; write false to leave one out")
        if name in UNUSED and (name, value) != ("tool_choice", "auto"):
            note(f"{name!r} is not used: {UNUSED[name]}")


def _why_no_layout(row: Mapping[str, object], fields: Fields) -> str:
    present = [names for layout in LAYOUTS for names in layout.keys if set(names) <= row.keys()]
    if not present:
        return f"the columns {list(row)!r:.200} hold no example. Give it 'messages', or 'prompt' and 'completion'."
    empty = next(name for name in present[0] if name not in fields)
    return f"{empty!r} is empty. Fill it in, or delete the example."


def _all_turns(fields: Fields, note: Note) -> Turns:
    """The messages after LLaMA-Factory's `system` and `history`."""
    turns: Turns = fields["messages"]
    history = _history(as_structure(fields.get("history", [])))
    if "system" not in fields:
        return [*history, *turns]
    if turns and turns[0].get("role") in ("system", "developer"):
        note("'system' is not used where the messages begin with a system turn")
        return [turns[0], *history, *turns[1:]]
    return [*system_turns(fields["system"], note), *history, *turns]


def _history(history: object) -> Turns:
    if is_messages(history):
        return given_turns(history)
    if not isinstance(history, list | tuple) or not all(map(_is_pair, history)):
        raise ValueError(f"'history' is {history!r:.60}. Write it as a list of [prompt, reply] pairs.")
    turns: Turns = []
    for prompt, reply in history:
        turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return turns


def _mute(messages: list[Message]) -> None:
    for message in messages:
        if message["role"] == "assistant":
            message["weight"] = 0


def _mute_unjudged(messages: list[Message], fields: Fields, note: Note) -> None:
    """In LLaMA-Factory's preference data, the verdict is on the last reply, and all before it is the prompt."""
    is_pairwise = "chosen" in fields and "rejected" in fields and not isinstance(as_structure(fields["chosen"]), list)
    is_labelled = "completion" not in fields and any(str(fields.get(name)).lower() == "true" for name in VERDICTS)
    if not is_pairwise and not is_labelled:
        return
    asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    if any(message["role"] == "assistant" and "weight" not in message for message in messages[:asked]):
        note("of a conversation with a preference or a true 'label', only the reply to the last request is learned")
        _mute(messages[:asked])


def _mute_empty_replies(messages: list[Message], note: Note) -> None:
    for message in messages:
        is_empty = not (message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)
        if message["role"] == "assistant" and is_empty and "weight" not in message:
            note("an empty assistant turn is not learned")
            message["weight"] = 0


def _check_learnable(messages: list[Message]) -> None:
    replies = [message for message in messages if message["role"] == "assistant"]
    if not replies:
        raise ValueError("the conversation has no assistant turn to learn. Add the reply, or delete the example.")
    if all("weight" in reply for reply in replies):
        raise ValueError(
            "no assistant turn is to be learned: each is empty, has the weight 0 or is part of the prompt. "
            "Add a reply, or delete the example."
        )


def _check_prompted(messages: list[Message]) -> None:
    if not any(message["content"].strip() for message in messages if message["role"] != "assistant"):
        raise ValueError("the conversation has nothing to reply to. Add the user's turn, or delete the example.")


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _is_false(value: object) -> bool:
    return value is False or (isinstance(value, str) and value.strip().lower() == "false")
