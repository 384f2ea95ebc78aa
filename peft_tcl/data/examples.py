"""Make an example of one record: a prompt and a completion as text, or a conversation as JSON text."""

import ast
import datetime
import decimal
import json
import math
import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from peft_tcl.chat.exchanges import Logged
from peft_tcl.chat.layouts import FIELDS, OPTIONS, VERDICTS, Fields, find_layout, fold
from peft_tcl.chat.layouts.common import given_turns, is_messages
from peft_tcl.chat.lookup import decoded
from peft_tcl.chat.messages import check_text, json_text
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import Conversation, check_fields, checked_conversation, row_fields
from peft_tcl.chat.traces.spans import Span
from peft_tcl.chat.translation import needs_translation
from peft_tcl.data.columns import PAIR, Columns, identifier
from peft_tcl.data.records import Record

MAX_PAIR_CHARACTERS = 100_000
MAX_CONVERSATION_CHARACTERS = 1_000_000

_IDENTIFIERS = ("task", "kind", "dialogue_id")
_LOGS = ("messages", "conversations", "conversation")
_SCALARS = (str, int, float, decimal.Decimal, datetime.date, datetime.time)
_JSON_STARTS = ("[", "{", '"[', '"{')  # The last two are JSON text inside JSON text.
_LIST_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_PYTHON_LITERAL = re.compile(r"\s*(\[\s*)*[\[{(]\s*'")  # How pandas writes a list into a cell.

TextExample = dict[str, str]  # a row of what `read_examples` returns


class Request(NamedTuple):
    """One request of a log, which becomes an example only once it is merged with the others."""

    fields: Fields  # with `logged`, and yet to be checked
    copied: TextExample  # its columns that belong to no layout


class ExampleBuilder:
    """Makes examples of the records that have one header. Raises if that lacks a needed column.

    Attributes:
        copied: The position of each wanted column that belongs to no layout, such as the task.
        fields: The position of each column that a layout looks at.
        pair: The fields that hold a plain prompt and completion, if there are any.
    """

    def __init__(self, header: tuple[str, ...], columns: Columns) -> None:
        self.header = header
        self.columns = columns
        positions = columns.locate(header)
        in_layouts = FIELDS.difference(columns.wanted).union(PAIR) if columns.has_layouts else set()
        self.copied = {name: index for name, index in positions.items() if name not in in_layouts}
        self.fields = {name: index for name, index in positions.items() if name in in_layouts}
        self.layout = find_layout(self.fields)
        self.trace_layout = columns.trace_layout(header)
        self.pair = columns.text_pair(self.fields)
        self._has_replies = "completion" in columns.wanted
        self._pair_fields = {"prompt": self.pair.prompt[0]} if self.pair else {}
        self._inputs = self.pair.prompt[1:] if self.pair else ()
        self._verdicts = [name for name in VERDICTS if self._has_replies and name in self.fields]
        self._unused: list[str] = []  # by plain pairs. Each is noted once.
        if self.pair and self._has_replies:
            completions = [name for name in self.pair.completion if name in self.fields]
            if completions:
                self._pair_fields["completion"] = completions[0]
            used = (*self._pair_fields.values(), *self._inputs, *self.pair.context, *VERDICTS)
            self._unused = [name for name in self.fields if name not in used]

    def build(self, record: Record, notes: Notes, where: str) -> TextExample | Request:
        """Raises ValueError, without `where`, if the record is broken, and `RejectedRow` if its label is false."""
        example = self.copied_cells(record)
        fields = {name: record.cells[index] for name, index in self.fields.items() if not _is_void(record.cells[index])}
        if self._is_pair(fields):
            return _limited(example | self._pair(record, fields, notes, where), MAX_PAIR_CHARACTERS)
        if not self.fields:
            return _limited(example, MAX_PAIR_CHARACTERS)
        return self._conversation(example, fields, notes, where)

    def copied_cells(self, record: Record) -> TextExample:
        """The wanted cells that belong to no layout."""
        return {name: self._text(record, name, index) for name, index in self.copied.items()}

    def spans(self, record: Record, notes: Notes, where: str) -> list[Span]:
        """What a record in the `trace_layout` says."""
        assert self.trace_layout is not None
        cells = zip(self.header, record.cells, strict=True)
        row = {fold(title): None if is_blank(cell) else _parsed(cell) for title, cell in cells}
        spans = list(self.trace_layout.spans(row, partial(notes.add, where=where)))
        if not spans and not any(isinstance(decoded(cell), list | dict) for cell in row.values()):
            raise ValueError("there is no 'prompt' column. Add it, or name the one to use with --prompt-column.")
        return spans

    def _is_pair(self, fields: Fields) -> bool:
        if self.pair is None or not fields.keys().isdisjoint(self.pair.context):
            return False
        cells = [fields.get(name) for name in self._pair_fields.values()]
        if any(is_messages(_parsed(cell)) for cell in cells):
            return False
        return None not in cells or find_layout(fields) is None

    def _pair(self, record: Record, fields: Fields, notes: Notes, where: str) -> TextExample:
        example = {name: self._text(record, name, self.fields[field]) for name, field in self._pair_fields.items()}
        for name in self._inputs:
            if name in fields:
                example["prompt"] += "\n" + self._text(record, name, self.fields[name])
        for name in self._verdicts:
            check_fields({name: fields.get(name)}, partial(notes.add, where=where))
        for name in [name for name in self._unused if name in fields]:
            self._unused.remove(name)
            title = self.header[self.fields[name]]
            notes.add(f"the column {title!r} is not used, since only the prompt and the completion are read", where)
        return example

    def _conversation(self, example: TextExample, fields: Fields, notes: Notes, where: str) -> TextExample | Request:
        fields = {name: _parsed(cell) for name, cell in fields.items()}
        options = {name: fields[name] for name in OPTIONS if name in fields}
        others = [name for name in fields if name not in options]
        needs_no_reply = not self._has_replies or (others == ["prompt"] and "completion" not in self.columns.required)
        log = ""
        if needs_no_reply and is_messages(fields.get("prompt")):
            log = _json(fields["prompt"])
        elif len(others) == 1 and others[0] in _LOGS:
            log = _json(fields[others[0]])
        if _LIST_OF_OBJECTS.match(log) and not needs_translation(log):
            # It may be a request with no reply, so its turns are checked by their user.
            return _with_cells(example, {"messages": log, **options})
        self._check_structure(fields)
        row = dict.fromkeys(self.fields) | fields
        if log and "completion" not in self.columns.required:
            return Request({"messages": given_turns(log), **options, "logged": Logged()}, example)
        read = row_fields(row, partial(notes.add, where=where))
        if "logged" in read:
            return Request(read, example)
        return conversation_example(example, checked_conversation(read, notes, where))

    def _check_structure(self, fields: Fields) -> None:
        """A column of plain text may happen to have the name of a log's, as in a table of `request` and `response`."""
        layout = find_layout(fields)
        name = next(names[0] for names in layout.keys if fields.keys() >= {*names}) if layout else ""
        cell = fields.get(name)
        if name in (*_LOGS, "request", "body") and isinstance(cell, str) and not cell.lstrip().startswith(_JSON_STARTS):
            raise ValueError(
                f"{self.header[self.fields[name]]!r} holds text where messages in JSON are expected. If the examples "
                "are plain text, name their columns with --prompt-column and --completion-column."
            )

    def _text(self, record: Record, name: str, index: int) -> str:
        cell = record.cells[index]
        title = self.header[index]
        if is_blank(cell):
            # A model may answer with nothing, and that answer is scored like any other.
            if name in self.columns.required and not (name == "prediction" and isinstance(cell, str)):
                raise ValueError(f"{title!r} is empty. Fill it in, or delete the example.")
            text = cell if isinstance(cell, str) else ""
        elif isinstance(cell, bool):
            text = str(cell).lower()
        elif isinstance(cell, _SCALARS):
            text = str(cell)
        elif isinstance(cell, list | dict) and (name not in ("prompt", *_IDENTIFIERS) or is_messages(cell)):
            try:
                text = json_text(cell)
            except ValueError as error:
                raise ValueError(f"{title!r} {error}") from None
        else:
            kind = "an object" if isinstance(cell, dict) else f"a {type(cell).__name__} value"
            raise ValueError(f"{title!r} holds {kind} where text is expected. Write it as one string.")
        return _checked(identifier(text) if name in _IDENTIFIERS else text, title)


def conversation_example(copied: TextExample, conversation: Conversation) -> TextExample:
    """The example of a conversation, with the `copied` columns. Raises if it is too long."""
    cells: Fields = {"messages": conversation.messages, "tools": conversation.tools}
    if conversation.dialogue_id and not copied.get("dialogue_id"):
        copied = copied | {"dialogue_id": conversation.dialogue_id}
    return _with_cells(copied, cells | {"chat_template_kwargs": conversation.template_options})


def _with_cells(copied: TextExample, cells: Fields) -> TextExample:
    texts = {name: _checked(_json(cell), name) for name, cell in cells.items() if not _is_void(cell)}
    return _limited(copied | texts, MAX_CONVERSATION_CHARACTERS)


def _limited(example: TextExample, limit: int) -> TextExample:
    size = sum(map(len, example.values()))
    if size > limit:
        raise ValueError(f"the example has {size:,} characters, and the limit is {limit:,}. Shorten or split it.")
    return example


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _is_void(cell: object) -> bool:
    return is_blank(cell) or cell in ("[]", [], {})


def _parsed(cell: object) -> object:
    """The list or object that a table's cell spells in Python's syntax, or else the cell."""
    if isinstance(cell, str) and _PYTHON_LITERAL.match(cell):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
    return cell


def _json(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _checked(text: str, title: str) -> str:
    try:
        check_text(text)
    except ValueError as error:
        raise ValueError(f"{title!r} {error}") from None
    return text
