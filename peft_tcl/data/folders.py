"""Find the data files in a folder or a zip archive."""

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from peft_tcl.data.file_types import FILE_TYPES, folder_suffixes
from peft_tcl.data.files import File
from peft_tcl.data.size_limits import damaged_archive

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def files_at(path: Path, encoding: str | None, suffixes: Sequence[str] = ()) -> list[File]:
    """The file at `path`, or the data files in that folder or archive by name, with `task2` before `task10`.

    `suffixes` narrows the types that are taken from a folder.
    """
    suffixes = suffixes or folder_suffixes()
    if path.is_dir():
        files = [File(entry, encoding) for entry in path.iterdir() if _is_visible(entry.name)]
    elif path.suffix.lower() == ".zip":
        files = [File(path, encoding, member) for member in _members(path)]
        if len(files) == 1:
            return files
    else:
        return [File(path, encoding)]
    kept = []
    skipped = []
    for file in sorted(files, key=_natural_order):
        entry = Path(file.name)
        if entry.suffix.lower() == ".zip" and entry.is_file():
            kept += files_at(entry, encoding, suffixes)
        elif file.suffix in suffixes and not entry.is_dir() and FILE_TYPES[file.suffix].is_data(file):
            kept.append(file)
        else:
            skipped.append(entry.name)
    if not kept:
        raise ValueError(f"{path} has no data files. Put one file a task directly in it: {', '.join(suffixes)}.")
    _check_names(kept, path)
    if skipped:
        logger.warning("%s: skipped what is not a data file: %s.", path, ", ".join(sorted(skipped)))
    return kept


def _check_names(files: list[File], folder: Path) -> None:
    stems = Counter(file.stem for file in files)
    splits = {_SPLITS[stem.lower()] for stem in stems if stem.lower() in _SPLITS}
    if len(splits) > 1:
        raise ValueError(
            f"{folder} has files named after the splits {sorted(splits)}, and a folder is read as one set of examples. "
            "Pass one file; or, if these are names of tasks, rename the files and give them a task column."
        )
    for stem, count in stems.items():
        if count > 1:
            logger.warning("%s: all %d files named %r are read. If one is a copy, move it out.", folder, count, stem)


def _members(archive: Path) -> list[str]:
    try:
        with zipfile.ZipFile(archive) as packed:
            names = packed.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise damaged_archive(str(archive), error) from None
    return [name for name in names if name and not name.endswith("/") and all(map(_is_visible, name.split("/")))]


def _is_visible(name: str) -> bool:
    # Office keeps a lock file, `~$name`, beside an open document.
    return not name.startswith((".", "~$", "__MACOSX"))


def _natural_order(file: File) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
