"""One writer at a time for a folder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accelerate.utils import gather_object
from filelock import FileLock, Timeout

LOCK = ".lock"


@contextmanager
def locked(folder: str | Path, wait_seconds: float = 0) -> Iterator[None]:
    """Be the folder's only writer, or raise. A thread may nest this, and the system ends it if the process dies."""
    if Path(folder).is_file():
        raise ValueError(f"{folder} is a file. Pass a folder to write to.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    lock = FileLock(Path(folder).resolve() / LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it to end, or use another folder.") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows keeps a file that is open
                os.unlink(lock.lock_file)
        lock.release()


@contextmanager
def locked_by_run(folder: str | Path, writes: bool) -> Iterator[None]:
    """`locked` for all processes of one run: the one that `writes` holds the lock, and all raise if it cannot."""
    with ExitStack() as stack:
        failure = None
        try:
            if writes:
                stack.enter_context(locked(folder))
        except (ValueError, OSError) as error:
            failure = error
        for failed in filter(None, gather_object([failure])):
            raise failed
        yield
