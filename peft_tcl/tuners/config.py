"""Settings that every bank tuner has."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from peft import PeftConfig
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open

from .manifest import FORMAT_VERSION, damaged, newer_format


@dataclass
class BankConfig(PeftConfig):
    """Base of the configs whose one PEFT adapter holds a bank of tasks.

    Args:
        target_modules: Names (matched as suffixes) or a regular expression of the modules to follow with an
            adapter. Their output must be as wide as the model. By default, every transformer block.
        layers_to_transform: The index or indexes of the blocks to adapt. By default, all.
        sketch_size: Counters in each task's routing sketch. 0 keeps no sketches.
        tasks: The tasks in order. Written for readers of the saved config; the weights file is the authority.
        format_version: The version of the saved format.
    """

    target_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    sketch_size: int = 65536
    tasks: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format_version > FORMAT_VERSION:
            raise newer_format(self.format_version)
        if self.task_type in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            raise ValueError(f"task_type {self.task_type} needs a new head, which a bank does not hold. Use CAUSAL_LM.")
        if not isinstance(self.sketch_size, int) or self.sketch_size < 0 or self.sketch_size % 2:
            raise ValueError(f"sketch_size must be an even number, or 0 for no sketches; got {self.sketch_size!r}.")

    def structure(self) -> dict[str, Any]:
        """The settings that give the stored tensors their meaning. A load refuses weights saved under others."""
        return {"peft_type": str(self.peft_type), "sketch_size": self.sketch_size}

    def check_structure(self, saved: dict[str, Any]) -> None:
        ours = self.structure()
        if differing := {key: value for key, value in saved.items() if ours.get(key) != value}:
            raise ValueError(
                f"The bank's weights were saved with {differing}, but its config has "
                f"{ {key: ours.get(key) for key in differing} }. Give adapter_config.json the saved values."
            )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str, subfolder: str | None = None, **kwargs: Any) -> Any:
        # PEFT opens the weights itself and reports a cut-off file without naming it. This is our only earlier call.
        weights = Path(pretrained_model_name_or_path, subfolder or "", SAFETENSORS_WEIGHTS_NAME)
        if weights.is_file():
            try:
                safe_open(weights, "pt")
            except SafetensorError as error:
                raise damaged(f"{weights} is truncated or is no safetensors file ({error})") from error
        return super().from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
