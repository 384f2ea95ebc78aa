"""Write the record: a line of JSON for each exchange, in a file for each day and server process."""

from __future__ import annotations

import json
import logging
import os
import queue
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path

from ..data.server_record import day_of, file_name

logger = logging.getLogger(__name__)

AUDITS = ".audits"  # a folder in the record, with a file for each version of a task and a line for each audit
RESPONSES = ".responses"  # another, with a folder for each day of the responses that clients may refer to
RESPONSE_DAYS = 30  # as in OpenAI's API
MAX_WAITING_BYTES = 64 << 20  # for a disk that does not answer
EXPIRY_SECONDS = 3600
CLOSING_SECONDS = 2


def make_private_folder(folder: Path) -> None:
    if not folder.parent.is_dir():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def append(path: Path, content: bytes) -> None:
    """Add all of it or none to a file that only its owner can read. The file may have been deleted meanwhile."""

    def private(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)

    with open(path, "ab", buffering=0, opener=private) as file:
        written = file.write(content)
        if written < len(content):
            file.truncate(file.tell() - written)
            raise OSError(f"There is no room for more in {path}.")


class Recorder:
    """It writes in a thread of its own, so that no request waits for the disk or fails with it.

    Args:
        days: A file is deleted once its day is more than so many days ago.
        on_line: Is told of each line whether it was written.
    """

    def __init__(self, folder: Path, days: int, on_line: Callable[[bool], None]) -> None:
        self._folder = folder
        self._days = days
        self._on_line = on_line
        self._paths: dict[date, Path] = {}
        self._lines: queue.SimpleQueue[tuple[date, bytes] | None] = queue.SimpleQueue()
        self._given_bytes = 0  # Only the caller's thread changes this, and only the writing one the next.
        self._done_bytes = 0
        self._is_failing = False
        self._prepare()
        self._thread = threading.Thread(target=self._work, name="peft_tcl record", daemon=True)
        self._thread.start()

    def add(self, when: datetime, fields: Mapping[str, object]) -> None:
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
        line = text.encode(errors="backslashreplace") + b"\n"  # For half a character, that is JSON's own escape.
        if self._given_bytes - self._done_bytes > MAX_WAITING_BYTES:
            return self._ended("the disk does not keep up")
        self._given_bytes += len(line)
        self._lines.put((when.date(), line))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(CLOSING_SECONDS)

    def _prepare(self) -> None:
        """A folder that has other things in it keeps its mode, since others may need those."""
        if self._folder.exists() and not self._folder.is_dir():
            raise ValueError(f"{self._folder} is a file. Pass a folder to --record.")
        make_private_folder(self._folder)
        if not os.access(self._folder, os.W_OK | os.X_OK):
            raise PermissionError(f"{self._folder} cannot be written to. Pass another folder to --record.")
        if all(day_of(path.name) or path.name in (AUDITS, RESPONSES) for path in self._folder.iterdir()):
            with suppress(PermissionError):  # It is another's, such as a mounted volume.
                self._folder.chmod(0o700)
        self._expire()

    def _work(self) -> None:
        expired_at = time.monotonic()
        while True:
            with suppress(queue.Empty):
                entry = self._lines.get(timeout=EXPIRY_SECONDS)
                if entry is None:
                    return
                self._write(*entry)
            if time.monotonic() - expired_at >= EXPIRY_SECONDS:
                expired_at = time.monotonic()
                self._expire()

    def _write(self, day: date, line: bytes) -> None:
        try:
            make_private_folder(self._folder)
            append(self._path_of(day), line)
        except OSError as error:
            self._ended(str(error))
        else:
            self._ended(None)
        self._done_bytes += len(line)

    def _path_of(self, day: date) -> Path:
        """The name of a file that was moved or deleted is not used again, since a bank knows its lines by that."""
        if day not in self._paths or not self._paths[day].exists():
            self._paths[day] = self._folder / file_name(day, secrets.token_hex(4))
        return self._paths[day]

    def _ended(self, failure: str | None) -> None:
        if failure and not self._is_failing:
            logger.error(f"Exchanges are not being recorded, and are still answered: {failure}")
        self._is_failing = failure is not None
        self._on_line(failure is None)

    def _expire(self) -> None:
        today = datetime.now(UTC).date()
        self._expire_responses(today)
        names = []
        with suppress(OSError):  # as when the folder is gone, which writing to it reports
            names = os.listdir(self._folder)
        for name in names:
            day = day_of(name)
            if day is None or (today - day).days <= self._days:
                continue
            try:
                (self._folder / name).unlink(missing_ok=True)
            except OSError as error:
                logger.error(f"A file of the record is past its age, and cannot be deleted: {error}")
            else:
                logger.info(f"Deleted {name}, which is older than --record-days {self._days}.")

    def _expire_responses(self, today: date) -> None:
        for folder in self._folder.glob(f"{RESPONSES}/*"):
            try:
                if (today - date.fromisoformat(folder.name)).days > min(self._days, RESPONSE_DAYS):
                    shutil.rmtree(folder)
            except (ValueError, FileNotFoundError):  # It is not ours, or another server has deleted it.
                continue
            except OSError as error:
                logger.error(f"Stored responses are past their age, and cannot be deleted: {error}")
