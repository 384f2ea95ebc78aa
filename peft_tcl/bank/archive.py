"""The record of a bank's versions, in memory and in its folder `versions/`.

`history.json` has a `Line` for each of its `tasks`. `DIGEST.safetensors` has one task's rows, as `BLOCK.PART` with 0
for the shared parts, and the manifest of a bank with that task alone. `HASH.json` has corrections, as token ids and
labels. A save moves the history in after the weights, so after a kill in between it is read from `.saving/versions/`.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from peft.utils import SAFETENSORS_WEIGHTS_NAME

from ..utils.files import move_in, write_whole

FOLDER, INDEX = "versions", "history.json"
STAGING = ".saving"  # in a bank's folder, where a save writes its files before it moves them in
FORMAT_VERSION = 1
KEPT_VERSIONS = 10  # of each task, beside its present one
KEPT_DELETED = 100  # tasks
_FILE = re.compile(r"[0-9a-f]{32}\.(safetensors|json)")
_PARTIAL = re.compile(rf"\.({_FILE.pattern}|{INDEX})\..+")  # what a killed save leaves

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Version:
    """One state of a task.

    Attributes:
        number: From 1, in the order in which they were made.
        digest: Of the task's weights and of all that routes to it.
        change: What made it, such as `train` or `correct`. It is `unknown` if that was not recorded.
        date: In UTC, if known.
        data: A fingerprint of the examples that the change learned from.
        scores: The losses of its training, or the counts of its correction.
        parent: The digest of the version that it replaced.
        corrections: The file with the corrections that it has learned.
    """

    number: int
    digest: str
    change: str
    date: str | None = None
    data: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    parent: str | None = None
    corrections: str | None = None

    @property
    def file(self) -> str:
        return f"{self.digest}.safetensors"

    @property
    def files(self) -> list[str]:
        return [self.file, *filter(None, [self.corrections])]


@dataclass(frozen=True)
class Line:
    """A task's versions. `head` is the digest of the one that it has, or had at `position` when it was deleted."""

    versions: tuple[Version, ...] = ()
    head: str | None = None
    position: int = 0

    def find(self, digest: str | None) -> Version | None:
        return next((each for each in self.versions if each.digest == digest), None)

    def with_head(self, version: Version) -> Line:
        """With this version as its latest, less the oldest if there are then too many. Its parent is the last to go."""
        others = [each for each in self.versions if each.digest != version.digest]
        kept = sorted(others, key=lambda each: each.digest == version.parent)[-KEPT_VERSIONS:]
        number = max(version.number, *(each.number + 1 for each in self.versions), 1)
        versions = (*(each for each in others if each in kept), replace(version, number=number))
        return replace(self, versions=versions, head=version.digest)

    def after(self, earlier: Line) -> Line:
        """One line, in which this one's versions follow those of another under the same name."""
        line = earlier
        for version in self.versions:
            if not earlier.find(version.digest):
                line = line.with_head(replace(version, parent=version.parent or earlier.head))
        return replace(line, head=self.head or earlier.head, position=self.position)


class Archive:
    """Each task's line of versions, the last to change last, and where their files are.

    The weights file does not refer to any of this. A version is known by its digest, so the record may be ahead of the
    weights or behind them, after a save by other software, and still never passes one version for another.
    """

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._fault: str | None = None
        self.held: dict[str, bytes] = {}  # the files that this process has made
        self.folders: list[Path] = []  # where the others lie
        self.stamps: dict[Path, Stamp | None] = {}  # each bank's folder as this one last read or wrote it
        self.deleted_memories: set[str] = set()  # digests of examples that have yet to be removed
        self.is_changing = self.is_staging = self.is_replaceable = False

    @classmethod
    def of_folder(cls, bank_folder: Path) -> Archive:
        """A damaged record raises only once it is used, so that the bank still serves."""
        archive = cls()
        folder = bank_folder.resolve()
        archive.stamps[folder], archive.folders = stamp_of(folder), [folder / FOLDER]
        try:
            archive._lines = _lines_in(json.loads(_read_index(folder)))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            archive._fault = (
                f"{folder / FOLDER / INDEX} cannot be read ({error}). Restore it, or move {folder / FOLDER} away to go "
                "on without the earlier versions. The bank itself is sound."
            )
        return archive

    @property
    def lines(self) -> dict[str, Line]:
        if self._fault:
            raise ValueError(self._fault)
        return self._lines

    def put(self, name: str, line: Line | None) -> None:
        """Replace a task's line, or with None remove it."""
        old = self.lines.pop(name, Line())
        if line is not None:
            self.lines[name] = line
        if set(_files_of({name: old})) - set(_files_of({name: line or Line()})):
            wanted = set(_files_of(self.lines))
            self.held = {file: content for file, content in self.held.items() if file in wanted}

    def has(self, file: str) -> bool:
        return file in self.held or self._path(file) is not None

    def read(self, file: str) -> bytes | None:
        return self.held.get(file) or (path.read_bytes() if (path := self._path(file)) else None)

    def _path(self, file: str) -> Path | None:
        return next((folder / file for folder in reversed(self.folders) if (folder / file).is_file()), None)

    def write(self, bank_folder: Path, names: Collection[str]) -> None:
        """Put these tasks' files in a bank's folder, and stage their record beside the new weights."""
        folder = bank_folder.resolve() / FOLDER
        lines = {name: self.lines[name] for name in self.lines if name in names}
        for file in _files_of(lines):
            if (folder / file).is_file() or not self.has(file):
                continue
            folder.mkdir(exist_ok=True)
            partial = folder / f".{file}.{os.getpid()}"
            partial.touch(0o600)  # as private as the weights
            partial.write_bytes(self.read(file) or b"")
            move_in(partial, folder / file)
        if lines or folder.is_dir():
            tasks = {name: asdict(line) for name, line in lines.items()}
            text = json.dumps({"format_version": FORMAT_VERSION, "tasks": tasks}, indent=1)
            write_whole(bank_folder / STAGING / FOLDER / INDEX, [text])
        self.folders = [*(each for each in self.folders if each != folder), folder]

    def sweep(self, bank_folder: Path, names: Collection[str]) -> None:
        """Remove the files that no version of these tasks needs."""
        folder = bank_folder / FOLDER
        wanted = set(_files_of({n: self.lines[n] for n in self.lines if n in names}))
        for path in folder.glob("*"):
            if (_FILE.fullmatch(path.name) and path.name not in wanted) or _PARTIAL.fullmatch(path.name):
                path.unlink()
        if not names and [path.name for path in folder.glob("*")] == [INDEX]:
            shutil.rmtree(folder)


def late_index(bank_folder: Path) -> Path | None:
    """The staged record of a save that has moved its weights in, and has yet to move this, or was killed first."""
    index = bank_folder / STAGING / FOLDER / INDEX
    return index if index.is_file() and not (bank_folder / STAGING / SAFETENSORS_WEIGHTS_NAME).exists() else None


def _read_index(bank_folder: Path) -> bytes:
    index = late_index(bank_folder)
    if index:
        with suppress(FileNotFoundError):
            return index.read_bytes()
    return (bank_folder / FOLDER / INDEX).read_bytes()


def stamp_of(bank_folder: Path) -> Stamp | None:
    """It changes whenever the weights file is written."""
    try:
        found = (bank_folder / SAFETENSORS_WEIGHTS_NAME).stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _files_of(lines: Mapping[str, Line]) -> list[str]:
    return [file for line in lines.values() for version in line.versions for file in version.files]


def _lines_in(saved: Mapping[str, object]) -> dict[str, Line]:
    if saved["format_version"] != FORMAT_VERSION or not isinstance(tasks := saved["tasks"], dict):
        raise ValueError("another release of peft_tcl wrote it")
    lines = {
        name: Line(tuple(Version(**each) for each in line["versions"]), line["head"], int(line["position"]))
        for name, line in tasks.items()
    }
    versions = [version for line in lines.values() for version in line.versions]
    is_sound = all(type(each.number) is int and isinstance(each.scores, dict) for each in versions)
    if not (is_sound and all(map(_FILE.fullmatch, _files_of(lines)))):
        raise ValueError("a version cannot be right")
    return lines
