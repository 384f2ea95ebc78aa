"""Find the data files in a folder or a zip archive."""

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from peft_tcl.data.file_types import FILE_TYPES, folder_suffixes
from peft_tcl.data.files import File
from peft_tcl.data.size_limits import damaged_archive

logger = logging.getLogger(__name__)

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def files_at(path: Path, encoding: str | None, suffixes: Sequence[str] = ()) -> list[File]:
    """The file at `path`, or the data files in that folder or archive by name, with `task2` before `task10`.

    A folder with none of its own gives those of its subfolders. `suffixes` narrows the types that are taken from it.
    """
    suffixes = suffixes or folder_suffixes()
    subfolders = []
    if path.is_dir():
        entries = sorted(entry for entry in path.iterdir() if _is_visible(entry.name))
        subfolders = [entry for entry in entries if entry.is_dir()]
        files = [File(entry, encoding) for entry in entries if not entry.is_dir()]
    elif path.suffix.lower() == ".zip":
        files = [File(path, encoding, member) for member in _members(path)]
        if len(files) == 1:
            return files
    else:
        return [File(path, encoding)]
    kept, skipped = _data_files(files, suffixes)
    if kept and subfolders:
        names = ", ".join(each.name for each in subfolders)
        logger.warning("%s has data files of its own, so its subfolders are not read: %s.", path, names)
    elif subfolders:
        nested = [File(entry, encoding, subfolder=each.name) for each in subfolders for entry in _files_below(each)]
        kept, skipped = _data_files([*files, *nested], suffixes)
    if not kept:
        raise ValueError(f"{path} has no data files. Put one file a task in it: {', '.join(suffixes)}.")
    _check_names(kept, path)
    if skipped:
        logger.warning("%s: skipped what is not a data file: %s.", path, ", ".join(sorted(skipped)))
    return kept


def _data_files(files: list[File], suffixes: Sequence[str]) -> tuple[list[File], set[str]]:
    """With those in archives, and then the names of the other files."""
    kept = []
    skipped = set()
    for file in sorted(files, key=_natural_order):
        entry = Path(file.name)
        if entry.suffix.lower() == ".zip" and entry.is_file():
            kept += [replace(each, subfolder=file.subfolder) for each in files_at(entry, file.encoding, suffixes)]
        elif file.suffix in suffixes and FILE_TYPES[file.suffix].is_data(file):
            kept.append(file)
        else:
            skipped.add(entry.name)
    return kept, skipped


def _files_below(folder: Path) -> Iterator[Path]:
    for entry in folder.iterdir():
        if _is_visible(entry.name) and entry.is_file():
            yield entry
        elif _is_visible(entry.name) and entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from _files_below(entry)


def _check_names(files: list[File], folder: Path) -> None:
    names = {name for file in files for name in (file.stem, *Path(file.name).relative_to(folder).parent.parts)}
    splits = {_SPLITS[name.lower()] for name in names if name.lower() in _SPLITS}
    if len(splits) > 1:
        raise ValueError(
            f"{folder} has files or folders named after the splits {sorted(splits)}, and a folder is read as one set "
            "of examples. Pass one of them; or, if these are names of tasks, rename them and give them a task column."
        )
    stems = Counter((Path(file.name).parent if file.subfolder else None, file.stem) for file in files)
    for (_, stem), count in stems.items():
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
    name = f"{file.subfolder} {Path(file.name).parent} {file.stem}" if file.subfolder else file.stem
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name
