"""Limits on what a file may grow to, since a compressed megabyte can hold gigabytes."""

import io
from typing import IO

MAX_RECORD_CHARACTERS = 32 << 20  # of a record that spans lines, with the columns that are not read
FREE_BYTES = 32 << 20  # Any file may unpack to this much.
HELD_RATIO = 50  # to its packed size, of what must be in memory at once: a line, or a file that is read whole
STREAMED_RATIO = 500  # of a file that is read in parts. Logs that repeat a long prompt pack very well.


def check_unfinished(size: int, source: str, line: int) -> None:
    """Refuse the start of a record, which is held until its end has come, if it has too many characters."""
    if size > MAX_RECORD_CHARACTERS:
        raise ValueError(
            f"{source}, line {line}: this record runs on for more than {MAX_RECORD_CHARACTERS:,} characters. "
            "Close its quote or bracket, or write each example as a record of its own."
        )


def check_unpacked(name: str, unpacked: int, packed: int, ratio: int, what: str = "it") -> None:
    """Refuse a file of `packed` bytes that unpacks to more than `ratio` times as many."""
    if unpacked > FREE_BYTES + ratio * packed:
        raise ValueError(
            f"{name}: {what} unpacks to more than {ratio} times the file's size. "
            "If you trust the file, unpack it yourself."
        )


def damaged_archive(name: str, error: Exception) -> ValueError:
    return ValueError(f"{name} cannot be decompressed. Copy it again, or unpack it yourself. ({error})")


class LimitedStream(io.RawIOBase):
    """A decompressed stream that raises once it, or one line of it, is too long for a file of `packed` bytes."""

    def __init__(self, stream: IO[bytes], name: str, packed: int, ratio: int) -> None:
        self._stream = stream
        self._name = name
        self._packed = packed
        self._ratio = ratio
        self._total = 0
        self._line = 0  # the bytes since the last line break

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = self._stream.read(len(buffer))
        except Exception as error:  # Each codec has errors of its own.
            raise damaged_archive(self._name, error) from None
        buffer[: len(data)] = data
        self._total += len(data)
        last_break = max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._line = self._line + len(data) if last_break < 0 else len(data) - last_break
        check_unpacked(self._name, self._line, self._packed, HELD_RATIO, "one line")
        check_unpacked(self._name, self._total, self._packed, self._ratio)
        return len(data)
