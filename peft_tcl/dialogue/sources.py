"""Where a corpus's files come from: the user's folder, or a download."""

import logging
import lzma
import os
import tarfile
import zlib
from collections import defaultdict
from pathlib import Path

from .cache import cache_folder, whole_folder
from .corpora import clinc150, multiwoz, sgd, taskmaster
from .corpora.files import Files, blob_hash, download

logger = logging.getLogger(__name__)

_CORPORA = {"sgd": sgd, "taskmaster": taskmaster, "multiwoz": multiwoz, "clinc150": clinc150}


def locate(corpora: list[str], data_dir: str | os.PathLike[str] | None) -> dict[str, Files]:
    """The files of those corpora that `data_dir` holds, with a warning for what it lacks. `None` downloads them all.

    Raises:
        FileNotFoundError: `data_dir` is not a folder, or holds none of the corpora.
    """
    if data_dir is None:
        return {corpus: _download(corpus) for corpus in corpora}
    folder = Path(data_dir).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"data_dir {folder} is not a folder. Pass the corpus's folder, or none to download it.")
    found = {corpus: files for corpus in corpora if (files := _search(corpus, folder)).paths}
    absent = [_describe_absence(corpus, folder) for corpus in corpora if corpus not in found]
    if not found:
        raise FileNotFoundError(f"{' '.join(absent)} Pass another data_dir (--data-dir), or none to download.")
    for message in absent:
        logger.warning("%s Going on without it.", message)
    for corpus, files in found.items():
        if files.missing:
            logger.warning(
                "The %s corpus in %s is partial, so examples may differ from the full benchmark's. Missing files: %s.",
                corpus,
                folder,
                _shortened(files.missing),
            )
    return found


def _download(corpus: str) -> Files:
    folder = cache_folder() / "downloads" / corpus
    download(corpus, folder)
    return _CORPORA[corpus].find(folder)


def _search(corpus: str, folder: Path) -> Files:
    reader = _CORPORA[corpus]
    for candidate in (*(folder / name for name in reader.FOLDERS), folder):
        files = reader.find(candidate)
        if files.paths:
            return files
    for name in reader.FOLDERS:
        for archive in (folder / f"{name}.tar.xz", folder / f"{name}.tar.gz"):
            if archive.is_file():
                return _search(corpus, _unpack(archive))
    return Files({})


def _unpack(archive: Path) -> Path:
    folder = cache_folder() / "unpacked" / blob_hash(archive)
    if not folder.is_dir():
        logger.info("Unpacking %s into %s.", archive, folder)
        try:
            with whole_folder(folder) as unpacked, tarfile.open(archive) as tar:
                tar.extractall(unpacked, filter="data")
        except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{archive} is not a whole tar archive ({error}). Get a fresh copy.") from error
    return folder


def _describe_absence(corpus: str, folder: Path) -> str:
    reader = _CORPORA[corpus]
    return (
        f"Found no {corpus} corpus in {folder}. Expected {reader.LAYOUT}, "
        f"there or in a subfolder named {' or '.join(reader.FOLDERS)}."
    )


def _shortened(names: tuple[str, ...]) -> str:
    """Join the names, writing numbered files of one folder as `train/dialogues_{001,002}.json`."""
    numbers = defaultdict(list)
    for name in names:
        start, marker, number = name.partition("dialogues_")
        numbers[start + marker].append(number.removesuffix(".json"))
    return ", ".join(start + (f"{{{','.join(group)}}}.json" if any(group) else "") for start, group in numbers.items())
