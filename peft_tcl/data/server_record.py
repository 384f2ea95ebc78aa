"""Read the record that `serve --record` writes: its files, its exchanges, and those of them that are examples."""

from __future__ import annotations

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal

from peft_tcl.chat.layouts import OPTIONS
from peft_tcl.chat.layouts.server_record import FORMAT, MARK
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import conversation_of
from peft_tcl.data.columns import Columns
from peft_tcl.data.examples import conversation_example
from peft_tcl.data.files import File
from peft_tcl.data.records import Record, Records, Table

logger = logging.getLogger(__name__)

Exchange = Mapping[str, Any]  # a line of the record
Choice = Literal["all", "sample", "corrections"]

_NAME = re.compile(r"traffic-(\d{4}-\d\d-\d\d)-[0-9a-f]{8}\.jsonl", re.ASCII)
_START = f'{{"{MARK}":'.encode()
_NEEDED: dict[Choice, tuple[str, str]] = {  # the field that must be true, and what the other exchanges are
    "sample": ("in_sample", "outside the fair sample"),
    "corrections": ("is_correction", "with no wrong reply of a task about its own tools"),
}


def file_name(day: date, writer: str) -> str:
    """`writer` is eight hexadecimal digits, which keep the files of several processes apart."""
    return f"traffic-{day.isoformat()}-{writer}.jsonl"


def day_of(name: str) -> date | None:
    """None unless a server gave the file this name."""
    found = _NAME.fullmatch(name)
    with suppress(ValueError):
        return date.fromisoformat(found[1]) if found else None
    return None


def is_record(file: File) -> bool:
    """By its name, since its only line may be torn, or else by its start, since it may be a copy."""
    if file.path is None or not file.path.is_file():  # A pipe can be read only once.
        return False
    if day_of(file.stem + file.suffix):
        return True
    with file.open() as stream:
        return stream.read(len(_START)) == _START


def has_record(path: Path) -> bool:
    """Whether a file is a record, or a folder has one."""
    entries = path.iterdir() if path.is_dir() else [path]
    return any(is_record(File(entry)) for entry in entries if not entry.name.startswith("."))


def exchanges_in(files: Iterable[File]) -> Iterator[tuple[str, Exchange]]:
    """The place and the fields of each whole line. A server may be writing, or have been killed while it was."""
    notes = Notes()
    for file in files:
        with suppress(FileNotFoundError), file.open() as stream:  # A file may have expired since it was listed.
            for number, line in enumerate(stream, 1):
                place = f"{Path(file.name).name}, line {number}"
                exchange = _exchange_in(line)
                if exchange is not None:
                    _check_format(exchange, place)
                    yield place, exchange
                elif line.strip():
                    notes.add("a line of the record is not whole, and is left out", place)
    notes.warn(logger)


def called_names(completion: Mapping[str, Any] | None) -> list[str]:
    """The functions that a recorded reply calls. The upstream may have sent anything."""
    try:
        return [str(call["function"]["name"]) for call in (completion or {})["choices"][0]["message"]["tool_calls"]]
    except (LookupError, TypeError):
        return []


def record_table(files: Sequence[File]) -> Table:
    """All days as one table, since a day's file may have nothing to learn, and its name is no task."""
    return Table(Record.from_dict(place, exchange) for place, exchange in exchanges_in(files))


def with_chosen_exchanges(table: Table, name: str, columns: Columns, choice: Choice) -> Table:
    """The table, in which a record's exchanges are left out or made examples. Other rows stay as they are."""
    return Table(_chosen(table.records, name, columns, choice), table.sheet, table.notes)


def _chosen(records: Records, name: str, columns: Columns, choice: Choice) -> Records:
    left_out: Counter[str] = Counter()
    kept = 0
    for record in records:
        if not isinstance(record, Record) or MARK not in record.header:
            yield record
            continue
        exchange = dict(zip(record.header, record.cells, strict=True))
        _check_format(exchange, f"{name}, {record.place}")
        labels = _labels(exchange, name, columns)
        reason = _why_left_out(exchange, choice)
        row = {key: exchange.get(key) for key in (MARK, "request", "response")}
        example = None if reason else _example(row, is_alone=choice == "corrections")
        if example is None:
            left_out[reason or "that cannot be learned, as with an image or a reply at its token limit"] += 1
        else:
            kept += 1
            yield Record.from_dict(record.place, example | labels)
    listing = "; ".join(f"{count:,} {reason}" for reason, count in left_out.most_common())
    if left_out and not kept:
        raise ValueError(f"{name} has no exchange to use. Left out: {listing}.")
    if left_out:
        logger.warning(f"{name}: {kept:,} exchanges are used. Left out: {listing}.")


def _labels(exchange: Exchange, name: str, columns: Columns) -> dict[str, object]:
    """The task column, if the user has added one under another title."""
    title = columns.titles.get("task", "task")
    if title != "task":
        return {title: exchange[title]} if title in exchange else {}
    if "task" in columns.required:
        raise ValueError(
            f"{name} is a server's record, whose `task` is the router's guess and no label. "
            "Pass --discover-tasks to `train` or `data`, which sorts it into tasks."
        )
    return {}


def _why_left_out(exchange: Exchange, choice: Choice) -> str | None:
    if not exchange.get("response"):
        return "that the bank answered" if exchange.get("source") == "local" else "that failed or were cut"
    if not exchange.get("request"):
        return "whose request was too large, no JSON, or rested on turns that only the upstream has"
    field, others = _NEEDED.get(choice, (MARK, ""))
    return None if exchange.get(field) else others


def _example(row: dict[str, Any], is_alone: bool) -> dict[str, Any] | None:
    """None if it cannot be read. That is no fault of the user's, so it must not stop the reading of the others.

    A correction `is_alone`, and not merged with its conversation, whose other turns may be other tasks'.
    """
    try:
        conversation = conversation_of(row, Notes(), "")
        example = conversation_example({}, conversation)
    except (ValueError, RecursionError):
        return None
    return {name: example[name] for name in ("messages", *OPTIONS) if name in example} if is_alone else row


def _exchange_in(line: bytes) -> Exchange | None:
    """Where files were joined, a whole line may follow a torn one with no break between them."""
    for start in dict.fromkeys([0, max(line.rfind(_START), 0)]):
        with suppress(ValueError, RecursionError):
            found = json.loads(line[start:])
            return found if isinstance(found, dict) and MARK in found else None
    return None


def _check_format(exchange: Exchange, place: str) -> None:
    if str(exchange[MARK]) != str(FORMAT):
        raise ValueError(f"{place}: the record has the format {exchange[MARK]!r:.20}. Upgrade peft-tcl to read it.")
