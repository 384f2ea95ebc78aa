"""`train --dry-run`: what would be learned, from the very examples that training would get."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Mapping
from itertools import groupby
from logging.handlers import BufferingHandler
from typing import TYPE_CHECKING, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..kernels.losses import IGNORE
from ..utils.options import overridden
from .discovery import with_found_tasks
from .output import Result, printable, table

if TYPE_CHECKING:
    from ..data.discovery.api import Discovery
    from ..training.examples import Row
    from ..training.inputs import Task

LEGEND = "«Replies» are learned, and ‹requests› with prompt_loss_weight. The rest is only read."  # noqa: RUF001
_MARKS = {"read": ("", ""), "request": ("‹", "›"), "reply": ("«", "»")}  # noqa: RUF001


class Plan(NamedTuple):
    tasks: list[Task]  # encoded
    tokenizer: PreTrainedTokenizerBase
    rows: Mapping[str, int]  # of each task
    found: Discovery | None = None


def dry_run(plan: Callable[[str], Plan], update: bool = False) -> Result:
    """`plan` gets a scratch folder. It has to read the data too, since its warnings are the report."""
    warnings = BufferingHandler(capacity=10**9)
    warnings.setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, overridden(logging.getLogger("peft_tcl"), handlers=[warnings]):
        tasks, tokenizer, rows, found = plan(scratch)
    notes = [record.getMessage() for record in warnings.buffer]
    for task in tasks:
        called = task.toolset.called if task.toolset else {}
        held = [f"{name}.{key}" for name, copied in called.items() for key in copied]
        if held:
            notes.append(f"In {task.name!r}, these arguments will copy what was said: {', '.join(held)}.")
    counts = {task.name: _counts(task, rows[task.name]) for task in tasks}
    example = marked(_most_telling(tasks[0]), tokenizer) if tasks else ""
    keys = ("rows", "skipped", "sequences", "tokens", "learned_tokens", "tools")
    body = [
        [name, *(", ".join(cell) or None if isinstance(cell, list) else cell for cell in map(each.get, keys))]
        for name, each in counts.items()
    ]
    lines = [table(["task", "rows read", *(key.replace("_", " ") for key in keys[1:])], body), ""]
    lines += [*(f"- {printable(note)}" for note in notes), ""] if notes else ["Nothing is cut or skipped.", ""]
    if tasks:
        lines += [printable(f"An example of {tasks[0].name!r}. {LEGEND}"), "", *map(printable, example.split("\n")), ""]
    findings = [
        {"task": task.name, "kind": each.kind, "count": each.count, "place": each.place}
        for task in tasks
        for each in task.findings
    ]
    data = {"tasks": counts, "notes": notes, "findings": findings, "example": example}
    return with_found_tasks(Result(data, [*lines, "Nothing was trained or saved."]), found, update)


def _counts(task: Task, rows: int) -> dict[str, int | list[str]]:
    learned = sum(label != IGNORE for row in task.train for label in row["labels"][row["prompt_length"] :])
    counts = {"rows": rows, "skipped": task.notes.skipped, "sequences": len(task.train), "learned_tokens": learned}
    return {**counts, "tokens": sum(task.train["length"]), "tools": list(task.toolset.called if task.toolset else ())}


def _most_telling(task: Task) -> Row:
    """Of the first few, the one with the most replies."""

    def replies(row: Row) -> int:
        return sum(is_learned for is_learned, _ in groupby(label != IGNORE for label in row["labels"]))

    return max(task.train.select(range(min(5, len(task.train)))), key=replies)


def marked(row: Row, tokenizer: PreTrainedTokenizerBase) -> str:
    def kind(index: int) -> str:
        return "read" if row["labels"][index] == IGNORE else "request" if index < row["prompt_length"] else "reply"

    runs = ((name, [row["input_ids"][index] for index in run]) for name, run in groupby(range(row["length"]), kind))
    return "".join(tokenizer.decode(ids, clean_up_tokenization_spaces=False).join(_MARKS[name]) for name, ids in runs)
