"""Tell what kind of source a name is, and read it."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from datasets import Dataset

from peft_tcl.data._arrow import hub_blocks, parquet_blocks
from peft_tcl.data._bulk import Examples
from peft_tcl.data._columns import Columns
from peft_tcl.data._delimited import delimited_items
from peft_tcl.data._examples import SourceCheck
from peft_tcl.data._files import COMPRESSIONS, JSON, SUFFIXES, YAML, File, files_at, standard_input
from peft_tcl.data._json import json_items
from peft_tcl.data._layout import Example
from peft_tcl.data._rasa import NLU_KEY, rasa_rows
from peft_tcl.data._rows import Item
from peft_tcl.data._spool import gather
from peft_tcl.data._tasks import warn_of_twin_tasks
from peft_tcl.data._text import text_blocks, whole_text

logger = logging.getLogger(__name__)

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": "\t,;|"}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", re.ASCII)

Part = tuple[SourceCheck, Iterator[Item]]  # A file, a sheet or a Hub dataset.
NewCheck = Callable[[str, str | None], SourceCheck]  # From a part's name and its default task.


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
) -> Dataset:
    """Read examples as a dataset of string columns, in the source's order and with the text as it was typed.

    Single pairs, as in Alpaca or Rasa, come as `prompt` and `completion`. Conversations of any layout come in their
    stead as JSON text under `messages`, with `tools` and the like beside it; the trainer checks their turns. Where a
    source has both, a row has None in the other's columns. Blank rows are skipped, and whatever is not honoured is
    logged as a warning. A pair may hold up to 100,000 characters, and a conversation 1,000,000.

    Args:
        source: A JSON Lines, JSON, CSV, TSV, Parquet, Excel or Rasa YAML file, which may be compressed; a folder or
            zip archive of such files; a Hub dataset id (`owner/name[:config]`); or `"-"` for JSON Lines on standard
            input. A file with no task column is one task, named after the file; so is a Hub dataset.
        split: The split of a Hub dataset. Other sources ignore it.
        columns: The source's name for any of our columns or for `messages`, such as `{"prompt": "Question"}`. Case,
            spaces, hyphens and underscores need not match.
        required: The columns that every row must fill. Only a `prediction` may be an empty string.
        optional: The columns to return if the source has them, with an empty string where a row has no value.
        encoding: The encoding of text files. UTF-8, UTF-16 and Windows-1252 are recognised without it.
        skip_broken: Leave out broken rows with a warning, if they are one row or up to a tenth of their file.
        places: Add the column `place`, with values such as "rides.jsonl, line 12".

    Raises:
        FileNotFoundError: `source` does not exist.
        ValueError: The source is empty, broken or ambiguous. The message names the file, the line and the fix.

    Example:
        >>> _ = Path("taxi.csv").write_text("Question;Completion\\nWhich cab?;007\\n")
        >>> read_examples("taxi.csv", columns={"prompt": "question"})[0]
        {'task': 'taxi', 'prompt': 'Which cab?', 'completion': '007'}
    """
    wanted = Columns(required, optional, columns or {})
    new_check = partial(SourceCheck, columns=wanted, skip_broken=skip_broken, places=places)
    return gather(_examples(_parts(source, split, wanted, encoding, new_check), source), wanted)


def _examples(parts: Iterator[Part], source: str | os.PathLike[str]) -> Iterator[Example | Examples]:
    tasks: dict[str, str] = {}
    is_empty = True
    for check, items in parts:
        yield from check.examples(items)
        tasks |= {task: place for task, place in check.tasks.items() if task not in tasks}
        is_empty = False
    if is_empty:
        raise ValueError(f"{source} has no examples. Add at least one.")
    warn_of_twin_tasks(tasks)


def _parts(
    source: str | os.PathLike[str], split: str, columns: Columns, encoding: str | None, new_check: NewCheck
) -> Iterator[Part]:
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))
    # A source's name stands in for its task only where a task is demanded, or where files are told apart by it.
    named = "task" in columns.required
    if name == "-":
        yield from _file_parts(standard_input(), None, columns, encoding, new_check)
    elif name and path.exists():
        files = files_at(path)
        is_folder = path.is_dir() or len(files) > 1
        for file in files:
            if is_folder and file.suffix in YAML and not NLU_KEY.search(_text(file, encoding)):
                logger.warning("%s: skipped, since it is not Rasa's NLU data.", file.name)
            else:
                yield from _file_parts(file, file.stem if named or is_folder else None, columns, encoding, new_check)
    elif isinstance(source, str) and _could_be_hub_id(source):
        yield new_check(f"{name} ({split})", path.name if named else None), hub_blocks(name, split, columns)
    else:
        raise FileNotFoundError(
            f"{name or repr(name)}: no such file or folder. Check the path, or give a Hub dataset as owner/name."
        )


def _could_be_hub_id(name: str) -> bool:
    path = Path(name)
    is_file_name = path.suffix.lower() in (*SUFFIXES, *_DELIMITERS, *COMPRESSIONS, ".zip")
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name and not path.parent.is_dir()


def _file_parts(
    file: File, task: str | None, columns: Columns, encoding: str | None, new_check: NewCheck
) -> Iterator[Part]:
    check = new_check(file.name, task)
    if file.suffix == ".xlsx":
        from peft_tcl.data._excel import sheets  # openpyxl takes a while to import.

        with file.open(seekable=True) as content:
            found = sheets(content, file.name, columns, file.size())
            for title, rows in found.items():
                yield check if len(found) == 1 else new_check(f"{file.name} ({title})", task and title), rows
    elif file.suffix in YAML:
        header = (columns.theirs.get("prompt", "prompt"), columns.theirs.get("completion", "completion"))
        yield check, rasa_rows(_text(file, encoding), file.name, header, check.notes)
    elif file.suffix in (*SUFFIXES, *_DELIMITERS, ""):  # A pipe, such as /dev/stdin, has no suffix.
        yield check, _items(file, columns, encoding)
    else:
        raise ValueError(f"{file.name}: cannot read {file.suffix} files. Save it as one of {', '.join(SUFFIXES)}.")


def _items(file: File, columns: Columns, encoding: str | None) -> Iterator[Item]:
    with file.open(seekable=file.suffix == ".parquet") as content:
        if file.suffix == ".parquet":
            yield from parquet_blocks(content, file.name, columns, file.size())
        elif file.suffix in (*JSON, ""):
            yield from json_items(text_blocks(content, file.name, encoding), file.name)
        else:
            blocks = text_blocks(content, file.name, encoding)
            yield from delimited_items(blocks, file.name, columns, _DELIMITERS[file.suffix])


def _text(file: File, encoding: str | None) -> str:
    with file.open(seekable=True) as content:
        return whole_text(content, file.name, encoding)
