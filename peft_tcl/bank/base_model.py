"""Which class loads a base model, and what a bank records of it, to refuse any other."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from .weight_samples import could_be_copies, values_of

PROBE_ROWS = 64
PROBE_TOLERANCE = 0.01  # bf16 rounds a value by at most 0.4%


def auto_class(config: PreTrainedConfig) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """Some language models, as Ministral 3, come only wrapped with a vision tower, which text never reaches."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise ValueError(f"A {config.model_type} model does not write text. Pass a causal LM as --model.")


@dataclass(frozen=True)
class BaseModelInfo:
    """Enough about a base model to tell it from another, whatever its dtype, quantisation or path."""

    name: str
    model_type: str
    hidden_size: int
    blocks: list[str]
    probe: list[float] | None
    weight_samples: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if self.weight_samples is not None:
            for sample in self.weight_samples.values():
                values_of(sample)  # which raises for a damaged one

    @classmethod
    def of(cls, model: PreTrainedModel, blocks: list[str], weight_samples: dict[str, str] | None) -> BaseModelInfo:
        config = model.config.get_text_config(decoder=True)
        embeddings = model.get_input_embeddings().weight.detach()
        # One value from each of the first rows, which resizing the vocabulary leaves alone.
        probe = None if embeddings.is_meta else embeddings[:PROBE_ROWS].diagonal().float().tolist()
        return cls(model.name_or_path, config.model_type, config.hidden_size, blocks, probe, weight_samples)

    def completed_by(self, loaded: BaseModelInfo) -> BaseModelInfo:
        """With the samples of the model that the bank is loaded on, if it had none."""
        return self if self.weight_samples else replace(self, weight_samples=loaded.weight_samples)

    def check_same(self, given: BaseModelInfo) -> None:
        """Raise unless `given` is the model that this describes."""
        if (self.model_type, self.hidden_size, self.blocks) != (given.model_type, given.hidden_size, given.blocks):
            cause = f"it needs {self._shape()}, and this is {given._shape()}"
        elif self.probe and given.probe and not _close(self.probe, given.probe):
            cause = "this one has the same shape but other weights"
        elif not could_be_copies(self.weight_samples or {}, given.weight_samples or {}):
            cause = "this one has the same embeddings but other weights, as after fine-tuning or merging a LoRA"
        else:
            return
        name = repr(self.name) if self.name else "the model that it was trained on"
        raise ValueError(f"This bank was trained on another base model: {cause}. Load it onto {name}.")

    def _shape(self) -> str:
        return f"a {self.model_type} of width {self.hidden_size} with {len(self.blocks)} adapted blocks"


def _close(first: list[float], second: list[float]) -> bool:
    a, b = (torch.tensor(values[: min(len(first), len(second))]) for values in (first, second))
    return bool((a - b).norm() <= PROBE_TOLERANCE * a.norm())
