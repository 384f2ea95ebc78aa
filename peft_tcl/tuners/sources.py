"""Find a saved bank, in a folder or on the Hub, and open it without its base model."""

from __future__ import annotations

import re
from pathlib import Path

from huggingface_hub import file_exists, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from peft import PeftConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME

from .config import BankConfig
from .detached import DetachedBank
from .files import read_weights

_NAME = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"(?P<repo>{_NAME}/{_NAME})(?P<subfolder>(?:/{_NAME})*)/?(?:@(?P<revision>\S+))?")
TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "added_tokens.json", "special_tokens_map.json"),
)


def is_hub_id(source: str | Path) -> bool:
    """Whether `source` is text of the form `user/bank[/sub/folder][@revision]`, and names nothing on this disk."""
    return isinstance(source, str) and bool(_HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: str | Path, token: str | None = None) -> Path:
    """The folder with a bank's files. Those on the Hub are fetched from one commit, and a pickle never is."""
    parts = _HUB_ID.fullmatch(str(source)) if is_hub_id(source) else None
    if parts is None:
        folder = Path(source)
        _check_files(source, folder, is_pickled=(folder / WEIGHTS_NAME).is_file())
        return folder
    repo, revision, prefix = parts["repo"], parts["revision"], f"{parts['subfolder']}/".lstrip("/")
    wanted = [prefix + name for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME, *TOKENIZER_FILES)]
    try:
        folder = Path(snapshot_download(repo, revision=revision, allow_patterns=wanted, token=token), prefix)
    except (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"{source} is no folder here, and cannot be fetched from the Hub. Pass a bank's folder, or its id as "
            f"user/bank[/sub/folder][@revision]; a private one needs `hf auth login`. {error}"
        ) from error
    lacks_weights = not (folder / SAFETENSORS_WEIGHTS_NAME).is_file()
    is_pickled = lacks_weights and file_exists(repo, prefix + WEIGHTS_NAME, revision=revision, token=token)
    _check_files(source, folder, is_pickled)
    return folder


def _check_files(source: str | Path, folder: Path, is_pickled: bool) -> None:
    if is_pickled and not (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        raise ValueError(
            f"{source} has its weights only as the pickle {WEIGHTS_NAME}, which is not read. If you trust it, load it "
            "with PeftModel.from_pretrained and call save_pretrained."
        )
    for name in (CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{source} is no bank: it has no {name}. Pass the folder that `train` wrote.")


def open_bank(source: str | Path, token: str | None = None) -> DetachedBank:
    """A saved bank, with its config, manifest and tensors checked against each other."""
    folder = locate(source, token)
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{folder / CONFIG_NAME} cannot be read: {error}") from error
    if not isinstance(config, BankConfig):
        raise ValueError(f"{source} holds a {type(config).__name__} adapter. Pass a bank that peft_tcl trained.")
    return DetachedBank.of(config, read_weights(folder / SAFETENSORS_WEIGHTS_NAME))
