"""Keep responses and their items by id, for the requests that refer to them."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from ..record import RESPONSES, append, make_private_folder
from .ids import day_in

logger = logging.getLogger(__name__)

MEMORY_BYTES = 64 << 20  # for the bank's, and as many for the upstream's, which so push out none of the bank's
ENTRY_BYTES = 200  # that Python needs beside the content
DISK_SECONDS = 1  # that an answer waits for its files


class _Recent:
    """The entries that were used last."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: str, content: bytes) -> None:
        with self._lock:
            self.remove(key)
            self._entries[key] = content
            self._bytes += len(key) + len(content) + ENTRY_BYTES
            while self._bytes > MEMORY_BYTES:
                self.remove(next(iter(self._entries)))

    def remove(self, key: str) -> bool:
        """Whether it was there."""
        with self._lock:
            if key not in self._entries:
                return False
            self._bytes -= len(key) + len(self._entries.pop(key)) + ENTRY_BYTES
            return True


class Store:
    """The upstream keeps its own, so those are only a cache. No one else has the bank's.

    Args:
        record: The record's folder. The bank's are moved there, for other servers and for after a restart. No copy
            stays in memory, where it would outlast its expiry, or its deletion by another server.
    """

    def __init__(self, record: str | Path | None) -> None:
        self._folder = Path(record).expanduser().absolute() / RESPONSES if record else None
        self._own = _Recent()
        self._upstreams = _Recent()
        self._is_failing = False
        # In the event loop's own threads, a disk that does not answer would stop every request.
        self._writer = ThreadPoolExecutor(1, "peft_tcl responses")

    def get(self, key: str) -> bytes | None:
        """It may wait for the disk."""
        path = self._path(key)
        content = self._memory(key).get(key)
        if content is None and path:
            with suppress(OSError):
                return path.read_bytes()
        return content

    def remember(self, entries: Mapping[str, bytes]) -> None:
        """In memory only."""
        for key, content in entries.items():
            self._memory(key).put(key, content)

    async def keep(self, entries: Mapping[str, bytes]) -> None:
        """On the disk, unless that is full or does not answer, which fails no request."""
        self.remember(entries)
        if self._folder and entries:
            writing = asyncio.get_running_loop().run_in_executor(self._writer, self._write, list(entries))
            await asyncio.wait([writing], timeout=DISK_SECONDS)

    def remove(self, key: str) -> None:
        """It may wait for the disk."""
        self._memory(key).remove(key)
        path = self._path(key)
        if path:
            path.unlink(missing_ok=True)

    def _memory(self, key: str) -> _Recent:
        return self._own if day_in(key) else self._upstreams

    def _path(self, key: str) -> Path | None:
        """Only an id of our making ever becomes a path."""
        day = day_in(key)
        return self._folder / day / key if self._folder and day else None

    def _write(self, keys: Iterable[str]) -> None:
        try:
            for key in keys:
                self._move_to_disk(key)
        except OSError as error:
            if not self._is_failing:
                logger.error(f"Responses are kept only in memory, where a restart loses them: {error}")
            self._is_failing = True
        else:
            self._is_failing = False

    def _move_to_disk(self, key: str) -> None:
        """It may be deleted before or while it is written."""
        path = self._path(key)
        content = self._own.get(key)
        if path and content:
            make_private_folder(path.parent)
            append(path, content)
            if not self._own.remove(key):
                path.unlink(missing_ok=True)
