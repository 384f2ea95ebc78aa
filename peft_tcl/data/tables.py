"""Check the records of one table, of any file type, and hand on its examples."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from peft_tcl.chat.layouts import Fields, Merge
from peft_tcl.chat.records import RejectedRow
from peft_tcl.data.columns import Columns
from peft_tcl.data.examples import ExampleBuilder, TextExample, is_blank
from peft_tcl.data.records import BrokenRecord, Record, Records, Table
from peft_tcl.data.tasks import identifier

logger = logging.getLogger(__name__)


class NamedTable(NamedTuple):
    table: Table
    name: str  # for messages
    default_task: str | None  # of its examples, if it has no task column


class TableReader:
    """Reads one file, sheet or Hub dataset. With `skip_broken`, a few broken rows are left out and do not raise."""

    def __init__(self, source: NamedTable, columns: Columns, skip_broken: bool) -> None:
        self.source = source
        self.columns = columns
        self.skip_broken = skip_broken
        self.notes = source.table.notes
        self._builder = lru_cache(maxsize=256)(partial(ExampleBuilder, columns=columns))
        self._first: ExampleBuilder | None = None  # of the first row
        self._first_place = ""

    def examples(self) -> Iterator[tuple[str, TextExample]]:
        """Yield the place and the example of each row that is not blank. The warnings come at the end."""
        kept = 0
        rejected = 0
        for record in self._merged(self.source.table.records):
            where = f"{self.source.name}, {record.place}"
            try:
                example = self._example(record, where)
            except RejectedRow:
                rejected += 1
            except ValueError as error:
                if not self.skip_broken:
                    raise ValueError(f"{where}: {error}") from None
                self.notes.skip(where, str(error))
            else:
                kept += 1
                yield where, example
        self.notes.check(kept + rejected + self.notes.skipped)
        self.notes.warn(logger)
        if self._first is None or not kept:
            required = list(self.columns.required)
            raise ValueError(f"{self.source.name} has no examples. Add at least one, with the columns {required}.")
        has_other_columns = len(self._first.header) > len(self._first.copied) + len(self._first.fields)
        if "task" in self.columns.required and "task" not in self._first.copied and has_other_columns:
            logger.warning(
                "%s has no 'task' column, so all its examples belong to the task %r. "
                "If another column holds the task, name it with --task-column.",
                self.source.name,
                self.source.default_task,
            )

    def _merged(self, records: Records) -> Records:
        """The records that are not blank. Those of a layout with `merge` come last, as the rows that it makes."""
        held: dict[Merge, list[Fields]] = defaultdict(list)
        for record in records:
            if isinstance(record, BrokenRecord):
                yield record
                continue
            if all(map(is_blank, record.cells)):
                continue
            try:
                builder = self._builder(record.header)
            except ValueError as error:
                yield BrokenRecord(record.place, str(error))
                continue
            if builder.layout and builder.layout.merge:
                row = {name: record.cells[index] for name, index in (builder.copied | builder.fields).items()}
                held[builder.layout.merge].append(row | {"place": record.place})
            else:
                yield record
        for merge, rows in held.items():
            for row in merge(rows):
                place = str(row.pop("place"))
                yield Record.from_dict(place, {self.columns.titles.get(name, name): row[name] for name in row})

    def _example(self, record: Record | BrokenRecord, where: str) -> TextExample:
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
        example = builder.build(record, self.notes, where)
        if not has_task and "task" in self.columns.wanted and default_task is not None:
            example["task"] = identifier(default_task)
        return example
