"""A bank's files, one at a time: read with errors that name them, and written whole or not at all."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from .manifest import damaged


def read_weights(path: str | Path) -> dict[str, torch.Tensor]:
    """The file's tensors. They are mapped and not read, so this is quick for a file of any size."""
    try:
        return load_file(path)
    except SafetensorError as error:
        raise damaged(f"{path} is truncated or is no safetensors file ({error})") from error


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step, once its new content is on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        flush(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    with path.open("r+b" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())
