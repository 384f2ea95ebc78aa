"""Find the data files in a folder or an archive, and open them whatever their compression."""

import bz2
import gzip
import io
import logging
import lzma
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from peft_tcl.data._unpacking import Unpacking

logger = logging.getLogger(__name__)

JSON = (".jsonl", ".ndjson", ".json")
YAML = (".yml", ".yaml")
SUFFIXES = (*JSON, ".csv", ".tsv", ".parquet", ".xlsx", *YAML)  # Not .txt, which in a folder is more often a note.
COMPRESSIONS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: io.BufferedReader(pa.CompressedInputStream(file, "zstd")),
}
_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


@dataclass(frozen=True)
class File:
    """A file on disk or in an archive. Its stem and suffix are those under any compression.

    `size` gives the bytes that it takes on disk.
    """

    name: str
    raw: Callable[[], AbstractContextManager[IO[bytes]]]
    size: Callable[[], int]
    is_packed: bool = False

    @property
    def compression(self) -> str:
        return suffix if (suffix := PurePath(self.name).suffix.lower()) in COMPRESSIONS else ""

    @property
    def stem(self) -> str:
        return self._inner.stem

    @property
    def suffix(self) -> str:
        return self._inner.suffix.lower()

    @property
    def _inner(self) -> PurePath:
        return PurePath(self.name[: len(self.name) - len(self.compression)])

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """The file's content, decompressed. To be `seekable`, that is held in memory."""
        if not self.compression and not self.is_packed:
            with self.raw() as file:
                yield file
            return
        try:
            with ExitStack() as stack:
                file = stack.enter_context(self.raw())
                if self.compression:
                    file = stack.enter_context(COMPRESSIONS[self.compression](file))
                file = io.BufferedReader(Unpacking(file, self.name, self.size(), is_held=seekable))
                yield io.BytesIO(file.read()) if seekable else file
        except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise _damaged(self.name, error) from None


def standard_input() -> File:
    return File("standard input", lambda: nullcontext(sys.stdin.buffer), lambda: 0)


def files_at(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[File]:
    """The file at `path`, or the data files in that folder or zip archive by name, with `task2` before `task10`."""
    if path.is_dir():
        entries = [entry for entry in path.iterdir() if _is_visible(entry.name)]
        files = [_on_disk(entry) for entry in entries]
        folders = {str(entry) for entry in entries if entry.is_dir()}
    elif path.suffix.lower() == ".zip":
        files, folders = _members(path), set()
        if len(files) == 1:
            return files
    else:
        return [_on_disk(path)]
    kept, skipped = [], []
    for file in sorted(files, key=_natural_order):
        is_archive = file.suffix == ".zip" and not file.compression and not file.is_packed
        if file.name in folders or not (is_archive or file.suffix in suffixes):
            skipped.append(PurePath(file.name).name)
        else:
            kept += files_at(Path(file.name), suffixes) if is_archive else [file]
    _check_names(kept, path, suffixes)
    if skipped:
        logger.warning("%s: skipped what is not a data file: %s.", path, ", ".join(sorted(skipped)))
    return kept


def _check_names(files: list[File], folder: Path, suffixes: tuple[str, ...]) -> None:
    if not files:
        raise ValueError(f"{folder} has no data files. Put one file a task directly in it: {', '.join(suffixes)}.")
    if len(splits := {_SPLITS[stem] for file in files if (stem := file.stem.lower()) in _SPLITS}) > 1:
        raise ValueError(
            f"{folder} has files named after the splits {sorted(splits)}, and a folder is read as one set of examples. "
            "Pass one file; or, if these are names of tasks, rename the files and give them a task column."
        )
    for stem, count in Counter(file.stem for file in files).items():
        if count > 1:
            logger.warning("%s: all %d files named %r are read. If one is a copy, move it out.", folder, count, stem)


def _on_disk(path: Path) -> File:
    return File(str(path), lambda: path.open("rb"), lambda: path.stat().st_size)


def _members(archive: Path) -> list[File]:
    @contextmanager
    def opened(member: str) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(archive) as packed, packed.open(member) as file:
            yield file

    try:
        with zipfile.ZipFile(archive) as packed:
            names = [name for name in packed.namelist() if all(map(_is_visible, name.split("/")))]
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise _damaged(str(archive), error) from None
    size = _on_disk(archive).size
    files = [name for name in names if name and not name.endswith("/")]
    return [File(str(archive / name.lstrip("/")), partial(opened, name), size, is_packed=True) for name in files]


def _is_visible(name: str) -> bool:
    # Office keeps a lock file, `~$name`, beside an open document.
    return not name.startswith((".", "~$", "__MACOSX"))


def _natural_order(file: File) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", file.stem.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], file.name


def _damaged(name: str, error: Exception) -> ValueError:
    return ValueError(f"{name} cannot be decompressed. Copy it again, or unpack it yourself. ({error})")
