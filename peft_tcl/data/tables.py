"""Check the records of a source's tables, of any file type, and hand on their examples."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import IO, NamedTuple

from peft_tcl.chat.layouts import Fields, Merge
from peft_tcl.chat.lookup import unquoted
from peft_tcl.chat.merging import RequestLog
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import RejectedRow, checked_conversation
from peft_tcl.chat.traces.generations import TOO_DEEP, requests_in
from peft_tcl.chat.traces.spans import Span
from peft_tcl.data.columns import Columns, identifier
from peft_tcl.data.examples import ExampleBuilder, Request, TextExample, conversation_example, is_blank
from peft_tcl.data.logs import Continuations, TraceStore
from peft_tcl.data.records import BrokenRecord, Record, Records, Table

logger = logging.getLogger(__name__)


class NamedTable(NamedTuple):
    table: Table
    name: str  # for messages
    default_task: str | None  # of its examples, if it has no task column
    is_alone: bool = True  # Among the files of a folder, or the sheets of a file, a name is meant as a task.
    is_part: bool = False  # of a subfolder, whose files are judged together. An export has tiny ones, and empty ones.


class PlacedExample(NamedTuple):
    example: TextExample
    where: str
    table: int  # the number of its table or, if it has a time, of the first with its task's requests
    is_merged: bool = False  # from the requests of a log
    time: float = 0  # in seconds, if the log has it


class Origin(NamedTuple):
    """Where a request was read, and the cells beside it."""

    table: int
    where: str
    copied: TextExample


class SourceReader:
    """Reads the tables of one source. A log may spread a conversation over them, so its examples come last."""

    def __init__(self, columns: Columns, skip_broken: bool, scratch: IO[bytes]) -> None:
        self.columns = columns
        self.skip_broken = skip_broken
        self.notes = Notes()  # of all tables, so that each kind takes one line
        self.readers: list[TableReader] = []
        self.log: RequestLog[Origin] = RequestLog(self.notes)
        self.traces = TraceStore(scratch)
        self.continuations: Continuations[Origin] = Continuations()
        self.held: dict[Merge, list[Fields]] = defaultdict(list)  # the rows of layouts with `merge`
        self.holders: dict[str, tuple[TableReader, str]] = {}  # the table and the place in it, of each such row
        self.first_tables: dict[str | None, int] = {}  # with requests of each task

    def examples(self, tables: Iterable[NamedTable]) -> Iterator[PlacedExample]:
        """Yield the example of each row that is not blank. The warnings come at the end."""
        unfinished: dict[str | None, list[TableReader]] = defaultdict(list)
        for table in tables:
            reader = TableReader(table, len(self.readers), self)
            self.readers.append(reader)
            yield from reader.examples()
            if reader.is_log or table.is_part:
                unfinished[table.default_task].append(reader)
            else:
                reader.finish(reader.rows, reader.notes.skipped)
        yield from self._held_examples()
        for readers in unfinished.values():
            rows = sum(reader.rows for reader in readers)
            skipped = sum(reader.notes.skipped for reader in readers)
            for reader in readers:
                reader.finish(rows, skipped)
        for conversation, _, origin, time in self.log.conversations():
            first = self.first_tables[self.readers[origin.table].task_of(origin)] if time else origin.table
            try:
                yield PlacedExample(conversation_example(origin.copied, conversation), origin.where, first, True, time)
            except ValueError as error:
                self.skip(self.notes, origin.where, error)
        self.notes.warn(logger)

    def skip(self, notes: Notes, where: str, error: ValueError) -> None:
        if not self.skip_broken:
            raise ValueError(f"{where}: {error}") from None
        notes.skip(where, str(error))

    def take_trace(self, spans: list[Span]) -> Iterator[PlacedExample]:
        for span, fields in requests_in(spans, lambda span, what: self.notes.add(what, span.origin.where)):
            reader = self.readers[span.origin.table]
            if isinstance(fields, ValueError):
                self.skip(reader.notes, span.origin.where, fields)
            else:
                yield from reader.take_request(fields, span.origin)

    def _held_examples(self) -> Iterator[PlacedExample]:
        for merge, rows in self.held.items():
            for row in merge(rows):
                reader, place = self.holders[row.pop("place")]
                titled = {self.columns.titles.get(name, name): cell for name, cell in row.items()}
                yield from reader.take(Record.from_dict(place, titled))
        for spans in self.traces.traces():
            yield from self.take_trace(spans)
        for fields, origin in self.continuations.completed(self.log.turns_of):
            if fields is None:
                self.notes.add(
                    "a request is left out, since it continues a response that is not found in the log", origin.where
                )
            else:
                yield from self.readers[origin.table].take_request(fields, origin)


class TableReader:
    """Reads one file, sheet or Hub dataset. With `skip_broken`, a few broken rows are left out and do not raise."""

    def __init__(self, source: NamedTable, number: int, whole: SourceReader) -> None:
        self.source = source
        self.number = number
        self.whole = whole
        self.columns = whole.columns
        self.notes = source.table.notes
        self.is_log = False  # Then what it gives is known only once all tables are read.
        self._builder = lru_cache(maxsize=256)(partial(ExampleBuilder, columns=self.columns))
        self._first: ExampleBuilder | None = None  # of the first row
        self._first_place = ""
        self._kept = 0
        self._rejected = 0

    def examples(self) -> Iterator[PlacedExample]:
        """Yield the examples that depend on no other row."""
        with closing(_each(self.source.table.records)) as records:  # An error closes the file at once.
            for record in records:
                if isinstance(record, Record) and (all(map(is_blank, record.cells)) or self._hold(record)):
                    continue
                yield from self.take(record)

    def take(self, record: Record | BrokenRecord) -> Iterator[PlacedExample]:
        """Yield a record's example, unless it is left out or has to wait for other rows."""
        where = f"{self.source.name}, {record.place}"
        try:
            read = self._read(record, where)
        except RejectedRow:
            self._rejected += 1
            return
        except ValueError as error:
            self.whole.skip(self.notes, where, error)
            return
        except RecursionError:
            self.whole.skip(self.notes, where, ValueError(TOO_DEEP))
            return
        if isinstance(read, Request):
            yield from self.take_request(read.fields, Origin(self.number, where, read.copied))
        elif isinstance(read, list):
            self.is_log = True
            for span in read:
                yield from self.whole.take_trace([span])
        else:
            self._kept += 1
            yield PlacedExample(read, where, self.number)

    def take_request(self, fields: Fields, origin: Origin) -> Iterator[PlacedExample]:
        """Add one request to the log. Only a caller that learns no replies gets it as an example of its own."""
        self.is_log = True
        logged = fields["logged"]
        if logged.previous or logged.thread:
            self.whole.continuations.add(fields, origin)
            return
        try:
            conversation = checked_conversation(fields, self.whole.notes, origin.where)
            example = conversation_example(origin.copied, conversation)
        except RejectedRow:
            self._rejected += 1
            return
        except ValueError as error:
            self.whole.skip(self.notes, origin.where, error)
            return
        self._kept += 1
        if "completion" not in self.columns.required:
            self.whole.log.remember(conversation, logged)
            yield PlacedExample(example, origin.where, self.number)
            return
        logged = replace(logged, session=origin.copied.get("dialogue_id") or logged.session)
        task = self.task_of(origin)
        self.whole.first_tables[task] = min(self.number, self.whole.first_tables.get(task, self.number))
        self.whole.log.add(conversation, logged, origin.where, origin, task)

    def task_of(self, origin: Origin) -> str | None:
        """Where no task is demanded, a file's name is no reason to part a conversation."""
        is_labelled = "task" in self.columns.required or (self._first is not None and "task" in self._first.copied)
        return origin.copied.get("task") if is_labelled else None

    @property
    def rows(self) -> int:
        return self._kept + self._rejected + self.notes.skipped

    def finish(self, rows: int, skipped: int) -> None:
        """Raise if too little could be read, and warn of what could not. The counts are of all files of its name."""
        self.notes.check(rows, skipped - self.notes.skipped)
        self.notes.warn(logger)
        if not self._kept and not self.is_log and not self.source.is_part:
            self.whole.notes.warn(logger)
            required = list(self.columns.required)
            raise ValueError(f"{self.source.name} has no examples. Add at least one, with the columns {required}.")
        first = self._first
        if first is None or "task" not in self.columns.required or "task" in first.copied or first.trace_layout:
            return
        has_other_columns = len(first.header) > len(first.copied) + len(first.fields)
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
        self.is_log = True
        return True

    def _read(self, record: Record | BrokenRecord, where: str) -> TextExample | Request | list[Span]:
        """Of a row's spans, those of a trace are stored, and those that stand alone are returned."""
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
        is_named = not has_task and "task" in self.columns.wanted and default_task is not None
        named = {"task": identifier(default_task or "")} if is_named else {}
        if builder.trace_layout:
            record = record._replace(cells=list(map(unquoted, record.cells)))  # as in Langfuse's CSV
            copied = builder.copied_cells(record) | named
            spans = builder.spans(record, self.whole.notes, where)
            for span in spans:
                span.origin = Origin(self.number, f"{where}, span {span.id!r:.40}" if len(spans) > 1 else where, copied)
                if span.trace:
                    self.whole.traces.add(span)
            return [span for span in spans if not span.trace]
        example = builder.build(record, self.whole.notes, where)
        return Request(example.fields, example.copied | named) if isinstance(example, Request) else example | named


def _each(records: Records) -> Generator[Record | BrokenRecord, None, None]:
    yield from records
