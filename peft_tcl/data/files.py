"""Open a file as bytes or as text, whatever its compression and its encoding."""

import io
import logging
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

import chardet
import fsspec.compression
import fsspec.utils

from peft_tcl.data.size_limits import HELD_RATIO, STREAMED_RATIO, LimitedStream, damaged_archive

logger = logging.getLogger(__name__)

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
SAMPLE_BYTES = 8 << 20  # the start of a file, from which its encoding is told
WRONG_ENCODING = "the text cannot be decoded. Save the file as UTF-8, or name its encoding with --encoding."

# With a free choice, the detector takes a short Windows-1252 file for Baltic or Cyrillic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class File:
    """A file of the user's. Its `stem` and `suffix` are those under any compression.

    Args:
        path: The file on disk, or None for standard input.
        encoding: The encoding of its text, if the user has named one.
        member: Its name within `path`, if that is a zip archive.
        subfolder: The one that it lies in, at any depth, of the folder that the user has named.
    """

    path: Path | None
    encoding: str | None = None
    member: str = ""
    subfolder: str = ""

    @property
    def name(self) -> str:
        return "standard input" if self.path is None else str(self.path / self.member.lstrip("/"))

    @property
    def size(self) -> int:
        """The bytes that it takes on disk."""
        return 0 if self.path is None else self.path.stat().st_size

    @property
    def is_compressed(self) -> bool:
        return PurePath(self.name).suffix.lower() in COMPRESSIONS

    @property
    def stem(self) -> str:
        return self._inner_name.stem

    @property
    def task(self) -> str:
        """That of the examples which name none."""
        return self.subfolder or self.stem

    @property
    def suffix(self) -> str:
        return self._inner_name.suffix.lower()

    @property
    def _inner_name(self) -> PurePath:
        name = PurePath(self.name)
        return name.with_suffix("") if self.is_compressed else name

    @contextmanager
    def open(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """The decompressed bytes. To be `seekable`, those of a compressed file are held in memory."""
        with ExitStack() as stack:
            stream: IO[bytes] = sys.stdin.buffer if self.path is None else stack.enter_context(self.path.open("rb"))
            if not self.member and not self.is_compressed:
                yield stream
                return
            try:
                if self.member:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
            except Exception as error:  # from a damaged header, a password or an unknown method
                raise damaged_archive(self.name, error) from None
            if self.is_compressed:
                decompress = fsspec.compression.compr[fsspec.utils.infer_compression(self.name)]
                stream = stack.enter_context(decompress(stream, mode="rb"))
            ratio = HELD_RATIO if seekable else STREAMED_RATIO
            limited = io.BufferedReader(LimitedStream(stream, self.name, self.size, ratio))
            yield io.BytesIO(limited.read()) if seekable else limited

    @contextmanager
    def open_text(self, seekable: bool = False) -> Iterator[IO[str]]:
        """The text, with a line feed for each line ending.

        Bytes that cannot be decoded stay in it for `is_damaged` to find, so that one bad line need not cost the others.
        """
        stream: Any
        with self.open(seekable) as stream:
            buffered = io.BufferedReader(stream, SAMPLE_BYTES)
            try:
                text = io.TextIOWrapper(buffered, self.encoding or self._detect(buffered.peek()), "surrogateescape")
            except LookupError:
                raise ValueError(
                    f"Unknown encoding {self.encoding!r}. Give --encoding a name such as cp1251."
                ) from None
            try:
                yield text
            except UnicodeError:  # In UTF-16, the lines after a bad byte are lost too.
                raise ValueError(f"{self.name}: {WRONG_ENCODING}") from None
            finally:
                text.detach().detach()  # so that standard input stays open

    def read_text(self) -> str:
        """The whole text, for a format that cannot be read in parts."""
        with self.open_text(seekable=True) as stream:
            text = stream.read()
        damage = _UNDECODED_BYTE.search(text)
        if damage:
            line = text.count("\n", 0, damage.start()) + 1
            raise ValueError(f"{self.name}, line {line}: {WRONG_ENCODING}")
        return text

    def _detect(self, sample: bytes) -> str:
        if len(sample) == SAMPLE_BYTES:  # It may end with half of a character.
            sample = sample.rstrip(bytes(range(128, 256)))
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=SAMPLE_BYTES)["encoding"]
        if encoding in ("Windows-1252", "cp1252"):  # Text in any other code page also passes for this.
            logger.warning("%s is not UTF-8, so it is read as Windows-1252. To override, use --encoding.", self.name)
        return "utf-8" if encoding is None or encoding == "ascii" else encoding


def is_damaged(text: str) -> bool:
    """Whether text from `File.open_text` has bytes that could not be decoded."""
    return not text.isascii() and _UNDECODED_BYTE.search(text) is not None
