"""Writing a bank's folder so that nothing is lost."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME


def save_bank(model: Any, folder: str | Path) -> None:
    """`save_pretrained`, but the folder's files are replaced only once the new ones are whole.

    The weights go first: they are the authority, so they also load beside the config of the save before.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
        model.save_pretrained(staging, save_embedding_layers=False)
        for name in (SAFETENSORS_WEIGHTS_NAME, CONFIG_NAME):
            os.replace(Path(staging, name), Path(folder, name))


def holds_adapter(folder: str | Path) -> bool:
    return any(Path(folder, name).exists() for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME))


def check_new_folder(folder: str | Path) -> None:
    """Raise unless a bank can be saved there without harm to what the folder holds."""
    if holds_adapter(folder):
        raise ValueError(f"{folder} holds a bank already. Add to it with `train --from`, or pass another --output-dir.")
    if Path(folder, "config.json").exists():
        raise ValueError(f"{folder} holds a model, which would then load with the bank. Pass another --output-dir.")
    Path(folder).mkdir(parents=True, exist_ok=True)
