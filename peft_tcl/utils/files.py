"""Files that change whole or not at all."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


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
