"""A model's own `save_pretrained`, made as safe as `save_bank`.

PEFT tells a tuner of the folder only once it has written over the card and the weights, so the method is wrapped.
"""

from __future__ import annotations

import os
import shutil
import warnings
from functools import cache, partial
from pathlib import Path

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from torch import nn
from transformers import PreTrainedModel

from .._compat import saves_adapter_alone
from ..utils.files import move_in
from ..utils.locks import locked
from .card import CARD_NAME, write_card
from .detached import ADAPTER
from .files import has_tokenizer
from .migrations.tasks import migrate
from .saving import commit, staging_in
from .tasks import find_bank

WAIT_SECONDS = 600  # for the other processes of a run, which may all save the same bank at once


def guard_saves(model: nn.Module) -> None:
    """Wrap this one model's `save_pretrained`."""
    vars(model).setdefault("save_pretrained", partial(_guarded_save, model))


def unguard_saves(model: nn.Module) -> None:
    if getattr(vars(model).get("save_pretrained"), "func", None) is _guarded_save:
        del vars(model)["save_pretrained"]


@cache
def guard_new_models() -> None:
    """From now on, guard each `PeftModel` that is given a bank. PEFT never shows a tuner the model that it joins."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, PeftModel) and isinstance(child, BaseTuner) and find_bank(child):
            guard_saves(parent)

    nn.modules.module.register_module_module_registration_hook(on_new_child)


def _guarded_save(
    model: PeftModel | PreTrainedModel, save_directory: str | os.PathLike[str], *args: object, **kwargs: object
) -> None:
    def save(folder: str | os.PathLike[str]) -> None:
        type(model).save_pretrained(model, folder, *args, **kwargs)

    bank = find_bank(model)
    is_peft = isinstance(model, PeftModel)
    if bank is None or bank.archive.is_staging or not kwargs.get("is_main_process", True):
        return save(save_directory)
    migrate(bank)
    if not is_peft and (kwargs.get("push_to_hub") or not saves_adapter_alone(model)):
        return save(save_directory)

    root = Path(save_directory).resolve()
    subfolder = model.active_adapter if is_peft and model.active_adapter != ADAPTER else ""
    folder = root / subfolder
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
    with locked(folder, 0 if is_alone else WAIT_SECONDS), staging_in(folder) as staging:
        for card in {Path(CARD_NAME), Path(subfolder, CARD_NAME)}:
            if (root / card).is_file():
                (staging / card).parent.mkdir(exist_ok=True)
                shutil.copyfile(root / card, staging / card)
        save(staging)
        if subfolder:
            _flatten(staging, subfolder, root)
        if not is_alone:
            bank.archive.stamps.pop(folder, None)  # so that what another process saved is kept, and refuses nothing
        commit(bank, folder, with_versions=(folder / SAFETENSORS_WEIGHTS_NAME).exists())
        if (folder / SAFETENSORS_WEIGHTS_NAME).is_file() and (has_tokenizer(folder) or not is_peft):
            write_card(folder)
    if (folder / WEIGHTS_NAME).is_file() and (folder / SAFETENSORS_WEIGHTS_NAME).is_file():
        warnings.warn(
            f"{folder} has {WEIGHTS_NAME} too, and loaders read only {SAFETENSORS_WEIGHTS_NAME}.", stacklevel=2
        )


def _flatten(staging: Path, subfolder: str, root: Path) -> None:
    """PEFT writes an adapter of another name than "default" in a subfolder, below a card of its own."""
    move_in(staging / CARD_NAME, root / CARD_NAME)
    for path in list((staging / subfolder).iterdir()):
        path.rename(staging / path.name)
