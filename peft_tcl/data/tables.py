"""Check the records of a source's tables, of any file type, and hand on their examples."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from peft_tcl.chat.layouts import Fields, Merge
from peft_tcl.chat.merging import RequestLog
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import RejectedRow
from peft_tcl.data.columns import Columns
from peft_tcl.data.examples import ExampleBuilder, Request, TextExample, conversation_example, is_blank
from peft_tcl.data.records import BrokenRecord, Record, Table
from peft_tcl.data.tasks import identifier

logger = logging.getLogger(__name__)


class NamedTable(NamedTuple):
    table: Table
    name: str  # for messages
    default_task: str | None  # of its examples, if it has no task column
    is_alone: bool = True  # Among the files of a folder, or the sheets of a file, a name is meant as a task.


class PlacedExample(NamedTuple):
    example: TextExample
    where: str
    table: int  # the number of its table


class SourceReader:
    """Reads the tables of one source. A log may spread a conversation over them, so its examples come last."""

    def __init__(self, columns: Columns, skip_broken: bool) -> None:
        self.columns = columns
        self.skip_broken = skip_broken
        self.notes = Notes()  # of all tables, so that each kind takes one line
        self.log: RequestLog[tuple[TextExample, int]] = RequestLog(self.notes)
        self.held: dict[Merge, list[Fields]] = defaultdict(list)  # the rows of layouts with `merge`
        self.holders: dict[str, tuple[TableReader, str]] = {}  # the table and the place in it, of each such row

    def examples(self, tables: Iterable[NamedTable]) -> Iterator[PlacedExample]:
        """Yield the example of each row that is not blank. The warnings come at the end."""
        waiting = []
        for number, table in enumerate(tables):
            reader = TableReader(table, number, self)
            yield from reader.examples()
            if reader.has_held_rows:
                waiting.append(reader)
            else:
                reader.finish()
        for merge, rows in self.held.items():
            for row in merge(rows):
                reader, place = self.holders[row.pop("place")]
                yield from reader.take(Record.from_dict(place, self._titled(row)))
        for reader in waiting:
            reader.finish()
        for conversation, where, (copied, number) in self.log.conversations():
            try:
                yield PlacedExample(conversation_example(copied, conversation), where, number)
            except ValueError as error:
                if not self.skip_broken:
                    raise ValueError(f"{where}: {error}") from None
                self.notes.skip(where, str(error))
        self.notes.warn(logger)

    def _titled(self, row: Fields) -> Fields:
        return {self.columns.titles.get(name, name): cell for name, cell in row.items()}


class TableReader:
    """Reads one file, sheet or Hub dataset. With `skip_broken`, a few broken rows are left out and do not raise."""

    def __init__(self, source: NamedTable, number: int, whole: SourceReader) -> None:
        self.source = source
        self.number = number
        self.whole = whole
        self.columns = whole.columns
        self.notes = source.table.notes
        self.has_held_rows = False
        self._builder = lru_cache(maxsize=256)(partial(ExampleBuilder, columns=self.columns))
        self._first: ExampleBuilder | None = None  # of the first row
        self._first_place = ""
        self._kept = 0
        self._rejected = 0

    def examples(self) -> Iterator[PlacedExample]:
        """Yield the examples that depend on no other row."""
        for record in self.source.table.records:
            if isinstance(record, Record) and (all(map(is_blank, record.cells)) or self._hold(record)):
                continue
            yield from self.take(record)

    def take(self, record: Record | BrokenRecord) -> Iterator[PlacedExample]:
        """Yield a record's example, unless it is left out or is one request of a log."""
        where = f"{self.source.name}, {record.place}"
        try:
            example = self._example(record, where)
        except RejectedRow:
            self._rejected += 1
            return
        except ValueError as error:
            if not self.whole.skip_broken:
                raise ValueError(f"{where}: {error}") from None
            self.notes.skip(where, str(error))
            return
        self._kept += 1
        if not isinstance(example, Request):
            yield PlacedExample(example, where, self.number)
            return
        conversation, logged, copied = example
        logged = replace(logged, session=copied.get("dialogue_id") or logged.session)
        # Where no task is demanded, a file's name is no reason to part a conversation.
        is_labelled = "task" in self.columns.required or (self._first is not None and "task" in self._first.copied)
        task = copied.get("task") if is_labelled else None
        self.whole.log.add(conversation, logged, where, (copied, self.number), task)

    def finish(self) -> None:
        """Raise if too little could be read, and warn of what could not."""
        self.notes.check(self._kept + self._rejected + self.notes.skipped)
        self.notes.warn(logger)
        if not self._kept and not self.has_held_rows:
            self.whole.notes.warn(logger)
            required = list(self.columns.required)
            raise ValueError(f"{self.source.name} has no examples. Add at least one, with the columns {required}.")
        if self._first is None or "task" not in self.columns.required or "task" in self._first.copied:
            return
        has_other_columns = len(self._first.header) > len(self._first.copied) + len(self._first.fields)
        if has_other_columns and self.source.is_alone:
            logger.warning(
                "%s has no 'task' column, so all its examples belong to the task %r. "
                "If another column holds the task, name it with --task-column.",
                self.source.name,
                self.source.default_task,
            )

    def _hold(self, record: Record) -> bool:
        """Keep a record for its layout's `merge`, if that has one."""
        try:
            builder = self._builder(record.header)
        except ValueError:  # `take` reports it.
            return False
        if builder.layout is None or builder.layout.merge is None:
            return False
        where = f"{self.source.name}, {record.place}"
        row = {name: record.cells[index] for name, index in (builder.copied | builder.fields).items()}
        self.whole.held[builder.layout.merge].append(row | {"place": where})
        self.whole.holders[where] = (self, record.place)
        self.has_held_rows = True
        return True

    def _example(self, record: Record | BrokenRecord, where: str) -> TextExample | Request:
        if isinstance(record, BrokenRecord):
            raise ValueError(record.cause)
        builder = self._builder(record.header)
        if self._first is None:
            self._first = builder
            self._first_place = record.place
        has_task = "task" in builder.copied
        default_task = self.source.default_task
        if "task" in self.columns.required:
            if has_task != ("task" in self._first.copied):
                raise ValueError(
                    f"this example has {'a' if has_task else 'no'} task, unlike that of {self._first_place}. "
                    "Give every example a task."
                )
            if not has_task and default_task is None:
                raise ValueError("there is no 'task' column. Add it, or name the one to use with --task-column.")
        example = builder.build(record, self.whole.notes, where)
        if not has_task and "task" in self.columns.wanted and default_task is not None:
            copied = example.copied if isinstance(example, Request) else example
            copied["task"] = identifier(default_task)
        return example
