"""Limits on what a compressed file may unpack to, since a megabyte can hold gigabytes."""

import io
from typing import IO

FREE_BYTES = 32 << 20  # Any file may unpack to this much.
HELD_RATIO = 50  # to its packed size, of what must be in memory at once: a line, or a file that is read whole
STREAMED_RATIO = 500  # of a file that is read in blocks. Logs that repeat a long prompt pack very well.


def check_unpacked(name: str, unpacked: int, packed: int, ratio: int, what: str = "it") -> None:
    if unpacked > FREE_BYTES + ratio * packed:
        raise ValueError(
            f"{name}: {what} unpacks to more than {ratio} times the file's size. "
            "If you trust the file, unpack it yourself."
        )


class Unpacking(io.RawIOBase):
    """A decompressed stream that raises once it passes those limits. `packed` is the size of its file."""

    def __init__(self, stream: IO[bytes], name: str, packed: int, is_held: bool) -> None:
        self._stream = stream
        self._name = name
        self._packed = packed
        self._ratio = HELD_RATIO if is_held else STREAMED_RATIO
        self._total = 0
        self._line = 0  # the bytes since the last line break

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._total += len(data)
        last_break = max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._line = self._line + len(data) if last_break < 0 else len(data) - last_break
        check_unpacked(self._name, self._line, self._packed, HELD_RATIO, "one line")
        check_unpacked(self._name, self._total, self._packed, self._ratio)
        return len(data)
