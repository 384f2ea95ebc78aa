"""Every reach into private state of PEFT, Transformers or Accelerate, each with its reason."""

from __future__ import annotations

from enum import StrEnum
from typing import Any

from peft import mapping


class TunerType(StrEnum):
    """Our counterpart of `peft.PeftType`. PEFT reads `peft_type.value`, so a plain string will not do."""

    TWA = "TWA"
    MASKED_ADAPTER = "MASKED_ADAPTER"


def register_tuner(peft_type: TunerType, config_cls: type, tuner_cls: Any) -> None:
    """Do what `peft.utils.register_peft_method` does; as of PEFT 0.22 it refuses names outside its own enum."""
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type] = config_cls
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[peft_type] = tuner_cls
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[peft_type] = tuner_cls.prefix


def release_model(trainer: Any) -> None:
    """Undo `accelerator.prepare`, so that the next task is wrapped afresh and inference runs without autocast.

    Accelerate 1.16 marks a prepared model and skips it from then on, even once its wrappers are gone.
    """
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(trainer.model).pop("_is_accelerate_prepared", None)
    trainer.model_wrapped = trainer.model


def forget_eval_dataloaders(trainer: Any) -> None:
    """With persistent workers `Trainer` caches its first evaluation loader, whichever dataset is passed later."""
    vars(trainer).pop("_eval_dataloaders", None)
