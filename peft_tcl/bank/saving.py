"""Save a bank so that nothing is lost, in a folder or on the Hub."""

from __future__ import annotations

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import ModelCard
from peft import PeftModel
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..utils.files import flush, flush_names, move_in
from ..utils.locks import locked
from ..utils.options import overridden
from .card import CARD_NAME, merge_into_card, write_card
from .detached import DetachedBank
from .files import read_weights, save_tokenizer
from .manifest import Manifest
from .overwriting import overwriting
from .tasks import require_bank

BANK_FILES = (SAFETENSORS_WEIGHTS_NAME, CONFIG_NAME, CARD_NAME)
STAGING = ".saving"


def save_bank(
    model: PeftModel | DetachedBank,
    folder: str | Path,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    is_scratch: bool = False,
) -> list[str]:
    """`save_pretrained`, but a kill or a full disk leaves the old bank or the new one. Returns the files' names.

    The weights decide which. They replace an old bank's first, since they also load beside its config, and in a
    first save they come last, so that a folder with weights is a whole bank. A checkpoint `is_scratch`: it
    gets no versions, and replaces whatever is there.
    """
    folder, staging, bank = Path(folder), Path(folder, STAGING), require_bank(model)
    with locked(folder):
        shutil.rmtree(staging, ignore_errors=True)  # of a save that was killed
        try:
            staging.mkdir()
            _stage(model, tokenizer, staging, folder / CARD_NAME)
            if replaces := (folder / SAFETENSORS_WEIGHTS_NAME).exists():
                _check_same_shape(folder, staging)
            others = [name for name in flush(staging) if name != SAFETENSORS_WEIGHTS_NAME]
            with nullcontext() if is_scratch else overwriting(bank, folder):
                for name in [SAFETENSORS_WEIGHTS_NAME, *others] if replaces else [*others, SAFETENSORS_WEIGHTS_NAME]:
                    move_in(staging / name, folder / name)
            flush_names(folder.parent)
        except (SafetensorError, OSError) as error:
            raise OSError(f"The bank cannot be saved in {folder}, and nothing there is lost: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return [SAFETENSORS_WEIGHTS_NAME, *others]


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


def _check_same_shape(folder: Path, staging: Path) -> None:
    """Two files cannot change at once, so the new weights must load beside the old config."""
    try:
        old = json.loads((folder / CONFIG_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return  # what is there does not load as it is
    new = json.loads((staging / CONFIG_NAME).read_bytes())
    structure = Manifest.in_weights(read_weights(staging / SAFETENSORS_WEIGHTS_NAME)).structure
    keys = [*structure, "target_modules", "layers_to_transform"]
    if differing := {key: old[key] for key in keys if key in old and old[key] != new.get(key)}:
        raise ValueError(f"{folder} holds another bank, made with {differing}. Save to another folder.")
