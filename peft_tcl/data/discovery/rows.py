"""Cut a log into the rows that each task learns."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from datasets import Dataset

from peft_tcl.chat.messages import Message, end_of_results
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import Conversation
from peft_tcl.data.columns import Columns
from peft_tcl.data.discovery.log import Log, ToolIndex, read_conversation
from peft_tcl.data.examples import TextExample
from peft_tcl.data.spool import gather
from peft_tcl.data.tasks import split_by_task
from peft_tcl.training.conversations import PLACE, as_turn_of, is_pair, rows_of

_KEPT = ("dialogue_id", "kind", PLACE)


def task_rows(log: Log, tools: ToolIndex, tasks: Sequence[str], wanted: Collection[str]) -> Iterator[TextExample]:
    """A row for each conversation and each of its `wanted` tasks, in the log's order. `tasks` has each turn's."""
    called: dict[str, set[str]] = defaultdict(set)
    for turn, task in zip(log.turns, tasks, strict=True):
        called[task].update(tools.functions[tool]["name"] for tool in turn.tools)
    everything = set().union(*called.values())
    foreign = {task: everything - own for task, own in called.items()}
    numbers = {position: number for number, position in enumerate(log.rows)}
    for position, (row, _) in enumerate(rows_of(log.dataset, "")):
        span = log.span(numbers[position]) if position in numbers else ()
        learning = dict.fromkeys(tasks[at] for at in span if log.turns[at].is_learned and tasks[at] in wanted)
        if not learning:
            continue
        conversation = read_conversation(row, Notes(), "")
        kept = {name: str(row[name]) for name in _KEPT if isinstance(row.get(name), str)}
        for task in learning:
            cells = _pair(row, conversation) or _cut(conversation, [tasks[at] for at in span], task, foreign[task])
            yield {"task": task, **cells, **kept}


def as_tasks(rows: Iterable[TextExample]) -> dict[str, Dataset]:
    dataset = gather(rows, Columns(("task", "prompt", "completion"), ("dialogue_id", "kind"), {}))
    return split_by_task(dataset) if len(dataset) else {}


def _pair(row: Mapping[str, object], conversation: Conversation) -> TextExample | None:
    """A row of a plain prompt and its completion stays one."""
    if not (isinstance(row.get("prompt"), str) and is_pair(conversation)) or conversation.template_options:
        return None
    prompt, completion = conversation.messages
    return {"prompt": prompt["content"], "completion": completion["content"]}


def _cut(conversation: Conversation, tasks: Sequence[str], task: str, foreign: Collection[str]) -> TextExample:
    """The conversation up to the task's last turn, without the tools that only other tasks call."""
    messages = [_as_logged(message) for message in conversation.messages]
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    end = len(messages)
    for index, owner in zip(replies, tasks, strict=True):
        if owner != task:
            messages[index] = as_turn_of(owner, messages[index])
        elif "weight" not in messages[index]:
            end = end_of_results(conversation.messages, index)
    cells = {
        "messages": messages[:end],
        "tools": [tool for tool in conversation.tools if tool["function"]["name"] not in foreign],
        "chat_template_kwargs": conversation.template_options,
    }
    return {name: json.dumps(cell, ensure_ascii=False) for name, cell in cells.items() if cell}


def _as_logged(message: Message) -> dict[str, object]:
    """In OpenAI's form, whose arguments are JSON text."""
    if "tool_calls" not in message:
        return dict(message)
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {"name": call["function"]["name"], "arguments": arguments}})
    return {**message, "tool_calls": calls}
