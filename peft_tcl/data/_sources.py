"""Tell what kind of source a name is, and read it."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from datasets import Dataset

from peft_tcl.data._arrow import hub_rows, parquet_rows
from peft_tcl.data._columns import Columns, Row
from peft_tcl.data._delimited import delimited_rows
from peft_tcl.data._examples import check_rows, gather
from peft_tcl.data._json import json_rows
from peft_tcl.data._text import decode

logger = logging.getLogger(__name__)

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}
_SUFFIXES = (*_JSON, ".csv", ".tsv", ".parquet")  # Not .txt, which in a folder is more often a note than a task.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)
_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def read_examples(
    source: str | os.PathLike[str],
    *,
    split: str = "train",
    columns: Mapping[str, str] | None = None,
    required: Sequence[str] = ("task", "prompt", "completion"),
    optional: Sequence[str] = (),
    encoding: str | None = None,
) -> Dataset:
    """Read examples as a dataset of string columns, in the source's order and with the text as it was typed.

    Blank rows are skipped. One example may hold up to 100,000 characters.

    Args:
        source: A JSON Lines, JSON, CSV, TSV or Parquet file, a folder of such files, a Hub dataset id
            (`owner/name[:config]`), or `"-"` for JSON Lines on standard input. A file with no task column is one task,
            named after the file; so is a Hub dataset.
        split: The split of a Hub dataset. Other sources ignore it.
        columns: The source's name for any of our columns, such as `{"prompt": "Question"}`. Case, spaces, hyphens
            and underscores need not match.
        required: The columns that every row must fill. Only a `prediction` may be an empty string.
        optional: The columns to return if the source has them, with an empty string where a row has no value.
        encoding: The encoding of text files. UTF-8, UTF-16 and Windows-1252 are recognised without it.

    Raises:
        FileNotFoundError: `source` does not exist.
        ValueError: The source is empty, broken or ambiguous. The message names the file, the line and the fix.

    Example:
        >>> _ = Path("taxi.csv").write_text("Question;Completion\\nWhich cab?;007\\n")
        >>> read_examples("taxi.csv", columns={"prompt": "question"})[0]
        {'task': 'taxi', 'prompt': 'Which cab?', 'completion': '007'}
    """
    wanted = Columns(required, optional, columns or {})
    return Dataset(gather(_examples(source, split, wanted, encoding), wanted))


def _examples(
    source: str | os.PathLike[str], split: str, columns: Columns, encoding: str | None
) -> Iterator[dict[str, str]]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    # A source's name stands in for its task only where a task is demanded, or where files are told apart by it.
    named = "task" in columns.required
    if name == "-":
        rows = json_rows(decode(sys.stdin.buffer.read(), "standard input", encoding), "standard input")
        yield from check_rows(rows, columns, source="standard input", default_task=None)
    elif name and path.is_dir():
        for file in task_files(path):
            rows = _file_rows(file, columns, encoding)
            yield from check_rows(rows, columns, source=str(file), default_task=file.stem)
    elif name and path.exists():
        rows = _file_rows(path, columns, encoding)
        yield from check_rows(rows, columns, source=str(path), default_task=path.stem if named else None)
    elif isinstance(source, str) and _could_be_hub_id(source):
        rows = hub_rows(name, split, columns)
        yield from check_rows(rows, columns, source=f"{name} ({split})", default_task=path.name if named else None)
    else:
        raise FileNotFoundError(
            f"{name or repr(name)}: no such file or folder. Check the path, or give a Hub dataset as owner/name."
        )


def _could_be_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix.lower() in (*_SUFFIXES, *_DELIMITERS)
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name and not path.parent.is_dir()


def task_files(folder: Path) -> list[Path]:
    """Return a folder's data files by name, with `task2` before `task10`."""
    # Office keeps a lock file, `~$name`, beside an open document.
    entries = sorted((path for path in folder.iterdir() if not path.name.startswith((".", "~$"))), key=_natural_order)
    files = [path for path in entries if path.suffix.lower() in _SUFFIXES and not path.is_dir()]
    if not files:
        raise ValueError(f"{folder} has no data files. Put one file a task directly in it: {', '.join(_SUFFIXES)}.")
    if len(splits := {_SPLITS[stem] for path in files if (stem := path.stem.lower()) in _SPLITS}) > 1:
        raise ValueError(
            f"{folder} has files named after the splits {sorted(splits)}, and a folder is read as one set of examples. "
            "Pass one file; or, if these are names of tasks, rename the files and give them a task column."
        )
    if skipped := sorted(path.name for path in {*entries} - {*files}):
        logger.warning("%s: skipped what is not a data file: %s.", folder, ", ".join(skipped))
    return files


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def _file_rows(path: Path, columns: Columns, encoding: str | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return parquet_rows(path, columns)
    if suffix in _DELIMITERS:
        return delimited_rows(decode(path.read_bytes(), str(path), encoding), str(path), columns, _DELIMITERS[suffix])
    if suffix in _JSON or not suffix:  # A pipe, such as /dev/stdin, has no suffix.
        return json_rows(decode(path.read_bytes(), str(path), encoding), str(path))
    raise ValueError(f"{path}: cannot read {suffix} files. Save it as one of {', '.join(_SUFFIXES)}.")
