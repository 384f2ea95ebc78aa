"""Writing a folder so that nothing is lost: one writer at a time, and files that change whole or not at all."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from filelock import FileLock, Timeout
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from safetensors import SafetensorError

from .tuners import files
from .tuners.card import CARD_NAME
from .tuners.manifest import Manifest

LOCK = ".lock"
STAGING = ".saving"


@contextmanager
def locked(folder: str | Path) -> Iterator[None]:
    """Be the folder's only writer, or raise. A thread may nest this, and the system ends it if the process dies."""
    if Path(folder).is_file():
        raise ValueError(f"{folder} is a file. Pass a folder to write to.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    lock = FileLock(Path(folder).resolve() / LOCK, is_singleton=True)
    try:
        lock.acquire(blocking=False)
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


def save_bank(model: Any, folder: str | Path, tokenizer: Any = None) -> list[str]:
    """`save_pretrained`, but a kill or a full disk leaves the old bank or the new one. Returns the files' names.

    The weights decide which. They replace an old bank's first, since they also load beside its config, and in a
    first save they come last, so that a folder with weights is a whole bank.
    """
    folder, staging = Path(folder), Path(folder, STAGING)
    with locked(folder):
        shutil.rmtree(staging, ignore_errors=True)  # of a save that was killed
        try:
            staging.mkdir()
            if (folder / CARD_NAME).is_file():
                shutil.copyfile(folder / CARD_NAME, staging / CARD_NAME)  # to be updated, with the user's words kept
            model.save_pretrained(staging, save_embedding_layers=False)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            if replaces := (folder / SAFETENSORS_WEIGHTS_NAME).exists():
                _check_same_shape(folder, staging)
            others = [name for name in flush(staging) if name != SAFETENSORS_WEIGHTS_NAME]
            steps = [[SAFETENSORS_WEIGHTS_NAME], others]
            for names in steps if replaces else reversed(steps):
                for name in names:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    os.replace(staging / name, folder / name)
                _flush_names(folder)
            _flush_names(folder.parent)
        except (SafetensorError, OSError) as error:
            raise OSError(f"The bank cannot be saved in {folder}, and nothing there is lost: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return [SAFETENSORS_WEIGHTS_NAME, *others]


def _check_same_shape(folder: Path, staging: Path) -> None:
    """Two files cannot change at once, so the new weights must load beside the old config."""
    try:
        old = json.loads((folder / CONFIG_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return  # what is there does not load as it is
    new = json.loads((staging / CONFIG_NAME).read_bytes())
    structure = Manifest.in_weights(files.read_weights(staging / SAFETENSORS_WEIGHTS_NAME)).structure
    keys = [*structure, "target_modules", "layers_to_transform"]
    if differing := {key: old[key] for key in keys if key in old and old[key] != new.get(key)}:
        raise ValueError(f"{folder} holds another bank, made with {differing}. Remove it, or save to another folder.")


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one step, which is on the disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_whole(path, text.encode())
    _flush_names(path.parent)


def flush(folder: Path) -> dict[str, int]:
    """Put all files under a folder on the disk, and return their sizes by name."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in paths:
        files.flush(path)
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def _flush_names(folder: Path) -> None:
    with suppress(OSError):  # Windows, and some network file systems, cannot flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def holds_adapter(folder: str | Path) -> bool:
    """A config without weights does not count: it is what a first save leaves if it is killed."""
    return any(Path(folder, name).exists() for name in (SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME))


def check_new_folder(folder: str | Path) -> None:
    """Raise unless a bank can be saved there without harm to what the folder holds."""
    if holds_adapter(folder):
        raise ValueError(f"{folder} holds a bank already. Add to it with `train --from`, or pass another --output-dir.")
    if Path(folder, "config.json").exists():
        raise ValueError(f"{folder} holds a model, which would then load with the bank. Pass another --output-dir.")
    Path(folder).mkdir(parents=True, exist_ok=True)
