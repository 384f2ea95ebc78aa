"""Read a corpus's JSON into typed records, so that an error says where the fault is."""

import json
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import msgspec
from tqdm.auto import tqdm

T = TypeVar("T")


def corpus_error(place: object, problem: object) -> ValueError:
    """The error for a file that does not hold what the official one does."""
    return ValueError(f"{place}: {problem}. Correct the file, or restore it from the official corpus.")


def read_bytes(path: Path, *names: str) -> bytes:
    """The file's content. For a zip archive, the content of its file with one of these names."""
    if path.suffix != ".zip":
        return path.read_bytes()
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                if Path(member).name in names:
                    return archive.read(member)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise corpus_error(path, f"expected a zip archive ({error})") from None
    raise corpus_error(path, f"expected the archive to hold {' or '.join(names)}")


def read_json(path: Path, kind: type[T], member: str = "") -> T:
    """Parse a JSON file, or `member` of a zip archive, as a `kind`. Keys that `kind` lacks are skipped."""
    content = read_bytes(path, member)
    try:
        return msgspec.json.decode(content.decode(json.detect_encoding(content)), type=kind)
    except (UnicodeError, msgspec.DecodeError) as error:
        raise corpus_error(path, error) from None


def with_progress(items: Iterable[T], corpus: str, unit: str = "file") -> Iterable[T]:
    return tqdm(items, desc=f"Reading {corpus}", unit=unit, leave=False, disable=None)


def single_quoted(value: str) -> str:
    """The benchmark writes the double quotes inside a value as single ones."""
    return value.replace('"', "'")
