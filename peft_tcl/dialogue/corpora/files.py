"""The official files of each corpus: their list, their hashes, and their download."""

import hashlib
import json
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import pooch
from tqdm.auto import tqdm


@dataclass(frozen=True)
class Files:
    """What a folder holds of one corpus.

    Attributes:
        paths: Each file found, under the name that the corpus's reader knows it by. Empty if the corpus is not there.
        missing: The names of the files that a whole corpus would also have.
    """

    paths: dict[str, Path]
    missing: tuple[str, ...] = ()


@cache
def download_table() -> dict[str, Any]:
    """For each corpus, the `url` of one commit of its repository, and its `files` with their git blob hashes."""
    return json.loads(resources.files(__package__).joinpath("downloads.json").read_bytes())


def official_files(corpus: str) -> dict[str, str]:
    """Path in the official repository -> git blob hash."""
    return download_table()[corpus]["files"]


def missing_files(corpus: str, found: Container[str]) -> tuple[str, ...]:
    """The official files that are not among those found."""
    return tuple(name for name in official_files(corpus) if name not in found)


def blob_hash(path: Path) -> str:
    """The hash that `git hash-object` gives the file."""
    header = f"blob {path.stat().st_size}\0".encode()
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header, usedforsecurity=False)).hexdigest()


def download(corpus: str, folder: Path) -> None:
    """Fetch into `folder` each official file that is absent from it or has the wrong hash.

    Raises:
        OSError: A file cannot be fetched, or arrives with the wrong hash. The files before it are kept.
    """
    url = download_table()[corpus]["url"]
    hashes = official_files(corpus)
    needed = [name for name in hashes if not (folder / name).is_file() or blob_hash(folder / name) != hashes[name]]
    # Pooch knows only plain hashes. It moves a file into place after its downloader returns, so the check goes there.
    store = pooch.create(path=folder, base_url=url, registry=dict.fromkeys(hashes))

    def fetch_and_check(source: str, temporary: str, store: pooch.Pooch) -> None:
        name = source.removeprefix(url)
        with tqdm(desc=name, total=1, unit="B", unit_scale=True, leave=False, disable=None) as progress:
            pooch.HTTPDownloader(progressbar=progress)(source, temporary, store)
        actual = blob_hash(Path(temporary))
        if actual != hashes[name]:
            raise OSError(f"its git blob hash is {actual}, expected {hashes[name]}")

    for name in needed:
        (folder / name).unlink(missing_ok=True)
        try:
            store.fetch(name, downloader=fetch_and_check)
        except OSError as error:
            raise OSError(
                f"Could not download {url}{name}: {error}. Try again, which keeps the files that have arrived, "
                f"or get the corpus yourself and pass its folder as data_dir (--data-dir)."
            ) from error
