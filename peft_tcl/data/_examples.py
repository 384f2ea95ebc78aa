"""Check rows of any format and gather them as examples."""

import datetime
import decimal
import logging
import math
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import islice

import pyarrow as pa

from peft_tcl.data._columns import Columns, Row, fold

logger = logging.getLogger(__name__)

MAX_EXAMPLE_CHARACTERS = 100_000
BATCH_ROWS = 2048  # At four bytes a character, a batch stays under the 2 GiB of one Arrow string array.

_IDENTIFIERS = ("task", "kind", "dialogue_id")


def check_rows(
    rows: Iterable[Row], columns: Columns, *, source: str, default_task: str | None
) -> Iterator[dict[str, str]]:
    """Yield the example in each row that is not blank. `default_task` serves a source with no task column."""
    header: tuple[str, ...] | None = None
    positions: dict[str, int] = {}
    first: Row | None = None
    has_task = False
    tasks: dict[str, str] = {}  # Where each first appears.
    for row in rows:
        if all(map(_is_blank, row.cells)):
            continue
        try:
            if row.header != header:
                header, positions = row.header, columns.locate(row.header)
            if first is None:
                first, has_task = row, "task" in positions
            if "task" in columns.required and ("task" in positions) != has_task:
                raise ValueError(
                    f"this example has {'no' if has_task else 'a'} task, unlike that of {first.place}. "
                    "Give every example a task."
                )
            example = _example(row, positions, columns)
            if "task" in columns.theirs and "task" not in positions:
                if default_task is not None:
                    example["task"] = identifier(default_task)
                elif "task" in columns.required:
                    raise ValueError("there is no 'task' column. Add it, or name the one to use with --task-column.")
        except ValueError as error:
            raise ValueError(f"{source}, {row.place}: {error}") from None
        if "task" in example:
            tasks.setdefault(example["task"], row.place)
        yield example
    if first is None:
        raise ValueError(f"{source} has no examples. Add at least one, with the columns {list(columns.required)}.")
    _warn_of_similar_tasks(tasks, source)
    if "task" in columns.required and not has_task and len(first.header) > len(positions):
        logger.warning(
            "%s has no 'task' column, so all its examples belong to the task %r. "
            "If another column holds the task, name it with --task-column.",
            source,
            default_task,
        )


def gather(examples: Iterator[dict[str, str]], columns: Columns) -> pa.Table:
    """Build a table of strings, with each wanted column that any example has."""
    schema = pa.schema([(name, pa.string()) for name in columns.theirs])
    present: set[str] = set()
    batches = []
    while batch := list(islice(examples, BATCH_ROWS)):
        present.update(*batch)
        batches.append(pa.record_batch([[row.get(name, "") for row in batch] for name in schema.names], schema=schema))
    return pa.Table.from_batches(batches, schema).select([name for name in schema.names if name in present])


def _example(row: Row, positions: dict[str, int], columns: Columns) -> dict[str, str]:
    example = {}
    size = 0
    for name, index in positions.items():
        cell, title = row.cells[index], row.header[index]
        # A model may answer with nothing, and that answer is scored like any other.
        if name in columns.required and _is_blank(cell) and not (name == "prediction" and isinstance(cell, str)):
            raise ValueError(f"{title!r} is empty. Fill it in, or delete the example.")
        text = _text(cell, title)
        size += len(text)
        example[name] = identifier(text) if name in _IDENTIFIERS else text
    if size > MAX_EXAMPLE_CHARACTERS:
        raise ValueError(
            f"the example has {size:,} characters, and the limit is {MAX_EXAMPLE_CHARACTERS:,}. Shorten or split it."
        )
    return example


def identifier(text: str) -> str:
    """Remove the differences that nobody can see, which would make two tasks of one."""
    return unicodedata.normalize("NFC", text.strip())


def _warn_of_similar_tasks(places: dict[str, str], source: str) -> None:
    spellings: dict[str, str] = {}
    for task, place in places.items():
        earlier = spellings.setdefault(fold(unicodedata.normalize("NFKC", task)).rstrip("."), task)
        if earlier != task:
            logger.warning(
                "%s, %s: %r is a different task from %r. If they are one, spell them alike.",
                source,
                place,
                task,
                earlier,
            )


def _is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _text(cell: object, title: str) -> str:
    if isinstance(cell, str):
        try:
            cell.encode()
        except UnicodeEncodeError as error:
            raise ValueError(
                f"{title!r} holds half of a character, {cell[error.start]!r}. Restore the other half, or delete it."
            ) from None
        return cell
    if _is_blank(cell):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, int | float | decimal.Decimal | datetime.date | datetime.time):
        return str(cell)
    kind = "an object" if isinstance(cell, tuple | dict) else f"a {type(cell).__name__} value"
    raise ValueError(f"{title!r} holds {kind} where text is expected. Write it as one string.")
