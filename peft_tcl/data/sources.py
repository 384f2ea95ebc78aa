"""Tell what kind of source a name is, and read it."""

import logging
import os
import re
import secrets
import tempfile
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from datasets import Dataset

from peft_tcl.data.arrow import hub_records
from peft_tcl.data.columns import Columns
from peft_tcl.data.examples import TextExample
from peft_tcl.data.file_types import FILE_TYPES, folder_suffixes
from peft_tcl.data.files import COMPRESSIONS, File
from peft_tcl.data.folders import files_at
from peft_tcl.data.records import Table
from peft_tcl.data.repeats import RepeatedRows
from peft_tcl.data.server_record import Choice, is_record, record_table, with_chosen_exchanges
from peft_tcl.data.spool import IN_MEMORY_BYTES, gather
from peft_tcl.data.tables import NamedTable, SourceReader
from peft_tcl.data.tasks import warn_of_twin_tasks

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)


def read_examples(
    source: str | os.PathLike[str],
    *,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
    required: Sequence[str] = ("task", "prompt", "completion"),
    optional: Sequence[str] = (),
    encoding: str | None = None,
    skip_broken: bool = False,
    places: bool = False,
    exchanges: Choice = "all",
) -> Dataset:
    """Read examples as a dataset of string columns, in the source's order and with the text as it was typed.

    Single pairs, as in Alpaca or Rasa, come as `prompt` and `completion`. Conversations of any layout come in their
    stead as JSON text under `messages`, with `tools` and the like beside it; the trainer checks their turns. Where a
    source has both, a row has None in the other's columns. The requests in a log or in traces are merged into their
    conversations, with each turn learned once, and come in order of time if the log has times. The branches of one
    conversation share a `dialogue_id`. Blank rows are skipped, and whatever is not honoured is logged as a warning.
    A pair may hold up to 100,000 characters, and a conversation 1,000,000.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Parquet, Excel or Rasa YAML file, which may be compressed; a folder or
            zip archive of such files; a Hub dataset id (`owner/name[:config]`); or `"-"` for JSON Lines on standard
            input. A file with no task column is one task, named after the file; so is a Hub dataset, and so is each
            subfolder of a folder that has no data files of its own.
        split: The split of a Hub dataset. Other sources ignore it.
        columns: The source's name for any of our columns or for `messages`, such as `{"prompt": "Question"}`. Case,
            spaces, hyphens and underscores need not match.
        required: The columns that every row must fill. Only a `prediction` may be an empty string.
        optional: The columns to return if the source has them, with an empty string where a row has no value.
        encoding: The encoding of text files. UTF-8, UTF-16 and Windows-1252 are recognised without it.
        skip_broken: Leave out broken rows with a warning, if they are one row or up to a tenth of their file.
        places: Add the column `place`, with values such as "rides.jsonl, line 12".
        exchanges: Which of a server's record to take: `"all"` that the upstream answered, the fair `"sample"` of those,
            or the `"corrections"` of the bank's wrong replies. A record has no tasks, so do not require `task`.

    Returns:
        The examples. Beyond 8 MB, they lie in a temporary file.

    Raises:
        FileNotFoundError: `source` does not exist.
        ValueError: The source is empty, broken or ambiguous. The message names the file, the line and the fix.

    Example:
        >>> _ = Path("taxi.csv").write_text("Question;Completion\\nWhich cab?;007\\n")
        >>> read_examples("taxi.csv", columns={"prompt": "question"})[0]
        {'task': 'taxi', 'prompt': 'Which cab?', 'completion': '007'}
    """
    wanted = Columns(required, optional, columns or {})
    repeats = RepeatedRows()
    tables = array("L")  # the number of each example's table
    times = array("d")

    def examples(reader: SourceReader) -> Iterator[TextExample]:
        first_places: dict[str, str] = {}  # of each task
        chosen = (
            each._replace(table=with_chosen_exchanges(each.table, each.name, wanted, exchanges))
            for each in _tables(source, split, wanted, encoding)
        )
        for example, place, table, is_merged, time in reader.examples(chosen):
            if "task" in example:
                first_places.setdefault(example["task"], place)
            if places:
                example["place"] = place
            if "completion" in required:
                repeats.add(example, is_merged)
            tables.append(table)
            times.append(time)
            yield example
        warn_of_twin_tasks(first_places)

    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as scratch:
        reader = SourceReader(wanted, skip_broken, scratch)
        dataset = gather(examples(reader), wanted)
    if not dataset.column_names:
        causes = reader.notes.lines()
        raise ValueError(f"{source} has no examples{': ' + causes[0] if causes else '. Add at least one'}.")
    repeated = repeats.numbers()
    if repeated:
        logger.warning(
            "%s: %s rows are the start of a longer row, and are learned as part of that.", source, f"{len(repeated):,}"
        )
    is_in_order = all(earlier <= later for earlier, later in pairwise(zip(tables, times, strict=True)))
    if is_in_order and not repeated:
        return dataset
    kept = [number for number in range(len(tables)) if number not in repeated]
    order = sorted(kept, key=lambda number: (tables[number], times[number]))  # Logs came last, and in any order.
    return dataset.select(order, new_fingerprint=secrets.token_hex(8))


def _tables(source: str | os.PathLike[str], split: str, columns: Columns, encoding: str | None) -> Iterator[NamedTable]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    # A source's name stands in for its task only where a task is demanded, or where files are told apart by it.
    needs_task = "task" in columns.required
    if name == "-":
        yield from _file_tables(File(None, encoding), columns, names_task=False)
    elif name and path.exists():
        files = files_at(path, encoding)
        is_alone = not path.is_dir() and len(files) == 1
        records = list(filter(is_record, files))
        if records:
            yield NamedTable(record_table(records), name, None, is_alone=False)
        for file in (file for file in files if file not in records):
            yield from _file_tables(file, columns, names_task=needs_task or not is_alone, is_alone=is_alone)
    elif isinstance(source, str) and _could_be_hub_id(source):
        table = Table(hub_records(name, split, columns))
        yield NamedTable(table, f"{name} ({split})", path.name if needs_task else None)
    else:
        raise FileNotFoundError(
            f"{name or repr(name)}: no such file or folder. Check the path, or give a Hub dataset as owner/name."
        )


def _file_tables(file: File, columns: Columns, names_task: bool, is_alone: bool = True) -> Iterator[NamedTable]:
    if file.suffix not in FILE_TYPES:
        known = ", ".join(folder_suffixes())
        raise ValueError(f"{file.name}: cannot read {file.suffix} files. Save it as one of {known}.")
    for table in FILE_TYPES[file.suffix].read(file, columns):
        name = f"{file.name} ({table.sheet})" if table.sheet else file.name
        task = (table.sheet or file.task) if names_task else None
        yield NamedTable(table, name, task, is_alone and not table.sheet, is_part=bool(file.subfolder))


def _could_be_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix and path.suffix.lower() in (*FILE_TYPES, *COMPRESSIONS, ".zip")
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name and not path.parent.is_dir()
