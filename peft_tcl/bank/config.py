"""Settings that every bank tuner has."""

from __future__ import annotations

import math
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from peft import PeftConfig
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from ..utils.files import flush, write_whole
from ..utils.options import option
from .archive import Archive
from .base_model import BaseModelInfo
from .card import write_card
from .files import read_weights
from .manifest import FORMAT_VERSION, newer_format
from .migrations.settings import has_default_encoder
from .rows import check_memory

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ARCHIVE = "_archive"  # A loaded config carries its folder's versions to the bank, which no loader tells of the folder.


class _Default(str):
    """A value that nobody chose."""


def encoder_name(name: str | os.PathLike[str] | None) -> str | None:
    """As a bank records it, which must find a folder from any working directory."""
    if name is None or str(name).lower() == "none":
        return None
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise ValueError(f"router_encoder must be a folder, a Hub id or None; got {name!r}.")
    return str(Path(name).resolve() if Path(name).is_dir() else name)


@dataclass
class BankConfig(PeftConfig):
    """Base of the configs whose one PEFT adapter holds a bank of tasks.

    `tasks` is written for readers of the saved config; the weights file is the authority.
    """

    target_modules: list[str] | str | None = option(
        None,
        "Names (matched as suffixes) or a regular expression of the modules to adapt. By default, every transformer "
        "block, or for a LoRA the linear modules that PEFT picks. A bottleneck's must be as wide as the model.",
    )
    layers_to_transform: list[int] | int | None = option(None, "The indexes of the blocks to adapt. By default, all.")
    sketch_size: int = option(65536, "Counters in each task's routing sketch. 0 keeps no sketches.")
    tasks: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    router_encoder: str | None = field(
        default=_Default(DEFAULT_ENCODER),
        kw_only=True,
        metadata={
            "help": f"The sentence encoder that routes by meaning: a folder, a Hub id or none. By default "
            f"{DEFAULT_ENCODER}, or none in a bank without sketches."
        },
    )
    embedding_rows: int | None = field(default=None, kw_only=True)  # where PEFT saved resized embeddings with the bank

    def __post_init__(self) -> None:
        has_default = self.sketch_size and has_default_encoder(self.format_version)
        is_off = isinstance(self.router_encoder, _Default) and not has_default
        self.router_encoder = None if is_off else encoder_name(self.router_encoder)
        layers = self.layers_to_transform
        self.layers_to_transform = None  # PEFT refuses it beside "all-linear" or a pattern, where a bank honours both.
        super().__post_init__()
        self.layers_to_transform = layers
        self.check_kwargs(format_version=self.format_version)
        if self.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise ValueError(f"task_type {self.task_type} needs a new head, which a bank does not hold. Use CAUSAL_LM.")
        if not isinstance(self.sketch_size, int) or self.sketch_size < 0 or self.sketch_size % 2:
            raise ValueError(f"sketch_size must be an even number, or 0 for no sketches; got {self.sketch_size!r}.")

    @classmethod
    def check_kwargs(cls, **kwargs: object) -> dict[str, object]:
        """PEFT calls this before it warns of the keys that a newer format added."""
        version = kwargs.get("format_version", FORMAT_VERSION)
        if not isinstance(version, int):
            raise ValueError(f"format_version must be a whole number; got {version!r}. Restore {CONFIG_NAME}.")
        if version > FORMAT_VERSION:
            raise newer_format(version)
        return kwargs

    def check_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1; got {value!r}.")

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if (key, value) != ("embedding_rows", None)}

    def structure(self) -> dict[str, Any]:
        """The settings that give the stored tensors their meaning. A load refuses weights saved under others."""
        return {"peft_type": self.peft_type.value, "sketch_size": self.sketch_size}

    def check_structure(self, saved: dict[str, Any]) -> None:
        ours = self.structure()
        differing = {key: value for key, value in saved.items() if ours.get(key) != value}
        if differing:
            raise ValueError(
                f"The bank's weights were saved with {differing}, but its config has "
                f"{ {key: ours.get(key) for key in differing} }. Give adapter_config.json the saved values."
            )

    def check_size(self, base: BaseModelInfo) -> None:
        """Refuse sizes that this machine could not hold, before anything is allocated."""
        sizes = {key: value for key, value in self.structure().items() if type(value) is int and key != "sketch_size"}
        numbers = max(base.hidden_size * len(base.blocks) * math.prod(sizes.values()), self.sketch_size)
        what = f"A bank with {sizes | {'sketch_size': self.sketch_size}} on a model of width {base.hidden_size}"
        check_memory(8 * numbers, what, f"Lower these settings or, for a saved bank, restore its {CONFIG_NAME}.")

    def save_pretrained(self, save_directory: str, **kwargs: object) -> None:
        """PEFT calls this once the weights are in place, and would cut the old config short before writing the new."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        weights = folder / SAFETENSORS_WEIGHTS_NAME
        if weights.is_file():
            flush(weights)
            if not PEFT_TYPE_TO_TUNER_MAPPING[self.peft_type].uses_shared_state:  # which Transformers does not load
                tables = (tensor for key, tensor in read_weights(weights).items() if key.endswith(".weight"))
                self.embedding_rows = next(map(len, tables), None)
        with tempfile.TemporaryDirectory() as staging:
            super().save_pretrained(staging, **kwargs)
            write_whole(folder / CONFIG_NAME, Path(staging, CONFIG_NAME).read_bytes())
        if weights.is_file():
            write_card(folder)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str, subfolder: str | None = None, **kwargs: object
    ) -> PeftConfig:
        """Also checks the weights against the config: this is our only call before PEFT allocates what it asks for."""
        config = super().from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
        folder = Path(pretrained_model_name_or_path, subfolder or "")
        weights = folder / SAFETENSORS_WEIGHTS_NAME
        if (folder / CONFIG_NAME).is_file() and isinstance(config, BankConfig):
            setattr(config, ARCHIVE, Archive.of_folder(folder))
        if not (folder / CONFIG_NAME).is_file():
            options: dict[str, Any] = {key: kwargs[key] for key in HUB_OPTIONS if key in kwargs}
            with suppress(EntryNotFoundError):
                weights = Path(
                    hf_hub_download(pretrained_model_name_or_path, weights.name, subfolder=subfolder, **options)
                )
        if weights.is_file() and isinstance(config, BankConfig):
            PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type].check_saved(config, read_weights(weights))
        return config
