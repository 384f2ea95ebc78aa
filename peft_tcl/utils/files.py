"""Files that change whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

_REPLACING = ".replacing"


def write_whole(path: Path, content: bytes | Iterable[str]) -> None:
    """Replace a file in one step, which is on the disk when this returns. Text may come in parts."""
    if not isinstance(content, bytes):
        content = "".join(content).encode(errors="backslashreplace")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        move_in(partial, path)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file, and other errors the partial one
        raise
    finally:
        partial.unlink(missing_ok=True)


def move_in(written: Path, path: Path) -> None:
    """Make a written file take the place of `path`, so that a power cut leaves one of the two there."""
    flush(written)
    path.parent.mkdir(parents=True, exist_ok=True)
    os.replace(written, path)
    flush_names(path.parent)


def flush(path: Path) -> dict[str, int]:
    """Put a file, or all files under a folder, on the disk. Returns their sizes by name."""
    files = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
    for each in files:
        with each.open("r+b" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())
    return {each.relative_to(path).as_posix(): each.stat().st_size for each in files}


def flush_names(folder: Path) -> None:
    with suppress(OSError):  # Windows, and some network file systems, cannot flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_together(folder: Path, staging: Path, old: Collection[str]) -> None:
    """Replace the files named `old` in a locked folder with those in `staging`, so that a kill leaves either set.

    For a moment each name is a link through one link to a folder, and replacing that link changes them all. The folder
    itself stays, since it may be a mount point. Where there are no links, the old files go and then the new ones come.
    """
    work = folder / _REPLACING
    new = flush(staging)
    names = [*dict.fromkeys([*old, *new])]
    for parent in {Path(), *(Path(name).parent for name in names)}:
        (work / "old" / parent).mkdir(parents=True, exist_ok=True)
    staging.rename(work / "new")
    try:
        if _link_old_files(folder, names):
            for name in names:
                _point(folder / name, work / "current" / name, work)
            _point(work / "current", work / "new", work)
        else:
            for name in names:
                (folder / name).unlink(missing_ok=True)
            for name in new:
                move_in(work / "new" / name, folder / name)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Make plain files of the links that `replace_together` has left in a locked folder, as after a kill."""
    work = folder / _REPLACING
    if not work.is_dir():
        return
    for path in [path for path in folder.rglob("*") if path.is_symlink() and not path.is_relative_to(work)]:
        if _REPLACING not in path.readlink().parts:
            continue
        if path.exists():
            move_in(work / "current" / path.relative_to(folder), path)
        else:
            path.unlink()
    for emptied in sorted((path for path in (work / "old").rglob("*") if path.is_dir()), reverse=True):
        with suppress(OSError):  # as when it has files
            (folder / emptied.relative_to(work / "old")).rmdir()
    shutil.rmtree(work)


def _link_old_files(folder: Path, names: Iterable[str]) -> bool:
    """Let `current` lead to the files as they are. False if the file system has no links."""
    if os.name == "nt":  # which cannot replace a link to a folder
        return False
    work = folder / _REPLACING
    try:
        for name in (name for name in names if (folder / name).is_file()):
            (work / "old" / name).hardlink_to((folder / name).resolve())
            flush_names((work / "old" / name).parent)
        _point(work / "current", work / "old", work)
    except OSError:
        return False
    return True


def _point(link: Path, target: Path, work: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    (work / "link").symlink_to(os.path.relpath(target, link.parent))
    os.replace(work / "link", link)
    flush_names(link.parent)
