"""Save a bank so that nothing is lost, in a folder or on the Hub."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import ModelCard
from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..utils.files import flush, flush_names, move_in, replace_together, settle
from ..utils.locks import locked
from ..utils.options import overridden
from .archive import FOLDER, INDEX, STAGING, late_index, stamp_of
from .card import CARD_NAME, merge_into_card, write_card
from .detached import DetachedBank
from .displaced import overwriting
from .files import read_weights, save_tokenizer
from .manifest import Manifest
from .migrations.tasks import migrate
from .tasks import Bank, require_bank

BANK_FILES = (SAFETENSORS_WEIGHTS_NAME, CONFIG_NAME, CARD_NAME)
_INDEX = Path(FOLDER, INDEX)


def save_bank(
    model: PeftModel | DetachedBank,
    folder: str | Path,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    is_scratch: bool = False,
) -> list[str]:
    """`save_pretrained`, but a kill or a full disk leaves the old bank or the new one. Returns the files' names.

    A checkpoint `is_scratch`: it gets no versions, replaces whatever is there, and leaves the bank as its run has it.
    """
    folder = Path(folder)
    if not is_scratch:
        migrate(require_bank(model))
    try:
        with locked(folder), staging_in(folder) as staging:
            _stage(model, tokenizer, staging, folder / CARD_NAME)
            differing = _other_shape(folder)
            if differing:
                raise ValueError(f"{folder} holds another bank, made with {differing}. Save to another folder.")
            return commit(require_bank(model), folder, with_versions=not is_scratch)
    except (SafetensorError, OSError) as error:
        raise OSError(f"The bank cannot be saved in {folder}, and nothing there is lost: {error}") from error


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """An empty folder for the files that `commit` is to move into this locked one."""
    _clear_staging(folder)  # of a save that was killed
    (folder / STAGING).mkdir()
    try:
        yield folder / STAGING
    finally:
        _clear_staging(folder)


def _clear_staging(folder: Path) -> None:
    settle(folder)
    index = late_index(folder)
    if index:
        move_in(index, folder / _INDEX)
    (folder / STAGING / _INDEX).unlink(missing_ok=True)  # first, since without its weights it would count
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def commit(bank: Bank, folder: Path, with_versions: bool) -> list[str]:
    """Move a bank's staged files into its folder, and return their names.

    The weights decide which bank a kill leaves. They replace an old bank's first, since they also load beside its
    config, and in a first save they come last, so that a folder with weights is a whole bank. The record of versions
    follows the weights, and is read from where it is staged until then.
    """
    staging = folder / STAGING
    names = sorted(flush(staging), key=lambda name: name != SAFETENSORS_WEIGHTS_NAME)
    has_weights = SAFETENSORS_WEIGHTS_NAME in names  # and not a pickle
    replaces = (folder / SAFETENSORS_WEIGHTS_NAME).exists()
    with overwriting(bank, folder) if with_versions and has_weights else nullcontext():
        if not has_weights or _other_shape(folder):
            replace_together(folder, staging, old=())
        else:
            for name in names if replaces else reversed(names):
                move_in(staging / name, folder / name)
            _clear_staging(folder)
    flush_names(folder.parent)
    if has_weights and not with_versions:
        bank.archive.stamps[folder.resolve()] = stamp_of(folder)
    return names


def _stage(
    model: PeftModel | DetachedBank, tokenizer: PreTrainedTokenizerBase | None, staging: Path, card: Path
) -> None:
    """Write the files side by side, whatever the adapter's name. What its user wrote in the `card` is kept."""
    bank = require_bank(model)
    with overridden(bank.archive, is_staging=True):
        model.save_pretrained(staging, save_embedding_layers=bank.has_own_embeddings or _is_resized(model))
    for subfolder in [path for path in staging.iterdir() if path.is_dir()]:  # PEFT's, for a name other than "default"
        for name in (SAFETENSORS_WEIGHTS_NAME, CONFIG_NAME):
            (subfolder / name).rename(staging / name)
        shutil.rmtree(subfolder)
        write_card(staging)
    if tokenizer is not None:
        save_tokenizer(tokenizer, staging)
    if card.is_file():
        merge_into_card(staging, ModelCard.load(card))
        write_card(staging)


def _is_resized(model: PeftModel | DetachedBank) -> bool:
    """Whether the vocabulary has another size than the base model's files say. PEFT would ask the Hub at each save."""
    config = require_bank(model).config
    if isinstance(model, DetachedBank) or not config.base_model_name_or_path:
        return False
    try:
        place = {"revision": config.revision, "local_files_only": True}
        saved = PreTrainedConfig.get_config_dict(config.base_model_name_or_path, **place)[0]
    except (OSError, ValueError):
        return False
    size = (saved.get("text_config") or saved).get("vocab_size")
    return size not in (None, model.config.get_text_config().vocab_size)


def _other_shape(folder: Path) -> dict[str, object]:
    """The settings of the folder's bank beside which the staged weights would not load."""
    if not (folder / SAFETENSORS_WEIGHTS_NAME).exists():
        return {}
    try:
        old = json.loads((folder / CONFIG_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}  # what is there does not load as it is
    new = json.loads((folder / STAGING / CONFIG_NAME).read_bytes())
    structure = Manifest.in_weights(read_weights(folder / STAGING / SAFETENSORS_WEIGHTS_NAME)).structure
    keys = [*structure, "target_modules", "layers_to_transform"]
    return {key: old[key] for key in keys if key in old and old[key] != new.get(key)}
