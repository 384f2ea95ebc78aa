"""Every reach into private state of PEFT, Transformers or Accelerate, each with its reason."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from huggingface_hub import CommitInfo
from peft import mapping
from peft.tuners.tuners_utils import BaseTuner
from peft.utils import CONFIG_NAME
from transformers import DynamicCache
from transformers.utils import PushToHubMixin, output_capturing

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from transformers import Cache, GradientCheckpointingLayer, PreTrainedModel, Trainer


class TunerType(StrEnum):
    """Our counterpart of `peft.PeftType`. PEFT reads `peft_type.value`, so a plain string will not do."""

    TWA = "TWA"
    MASKED_ADAPTER = "MASKED_ADAPTER"
    FULL_WEIGHTS = "FULL_WEIGHTS"
    LORA_BANK = "LORA_BANK"
    OLORA = "OLORA"
    SAPT = "SAPT"

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.value}"  # as `PeftType`'s, whose second half `get_model_status` reports


def is_reentrant(layer: GradientCheckpointingLayer) -> bool:
    """Whether a block is checkpointed in the old way, which `torch.autograd.grad` cannot pass through."""
    return getattr(layer._gradient_checkpointing_func, "keywords", {}).get("use_reentrant", True)


def is_checkpointed(model: torch.nn.Module) -> bool:
    """Transformers 5.17 and 5.27 have no name for this in common that does not warn."""
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())


def cache_argument(model: PreTrainedModel, cache: Cache) -> dict[str, Cache]:
    """The keyword that hands a model its cache. Transformers 5.17 would take the new name, and ignore it."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def last_hidden_state_only(model: PreTrainedModel) -> list[int]:
    """A value for `output_hidden_states`. Transformers 5.17 takes no negative index, and starts at the first block."""
    if hasattr(output_capturing, "resolve_hidden_states_indices"):
        return [-1]
    blocks = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    return [blocks - 1, blocks]


def is_recurrent(model: PreTrainedModel) -> bool:
    """Whether a model keeps a state that cannot be cut back to an earlier token.

    Transformers 5.17 marks such a model. In 5.27 only the layers of its cache tell.
    """
    layers = DynamicCache(config=model.config).layers
    return getattr(model, "_is_stateful", False) or any(hasattr(layer, "recurrent_states") for layer in layers)


def register_tuner(peft_type: TunerType, config_cls: type, tuner_cls: type[BaseTuner]) -> None:
    """Do what `peft.utils.register_peft_method` does; as of PEFT 0.22 it refuses names outside its own enum."""
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[peft_type] = config_cls
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[peft_type] = tuner_cls
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[peft_type] = tuner_cls.prefix


def saves_adapter_alone(model: torch.nn.Module) -> bool:
    """Whether a Transformers model has loaded an adapter by itself, and so saves only that."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def before_upload(model: torch.nn.Module, prepare: Callable[[str, str, str | None], None]) -> None:
    """Have this one model's `push_to_hub` call `prepare(folder, repo_id, revision)` just before it uploads.

    Transformers 5.27 saves the model and then overwrites the card that the save wrote, with no hook after that.
    """
    vars(model)["_upload_modified_files"] = partial(_prepare_and_upload, prepare)


def _prepare_and_upload(prepare: Callable[..., None], folder: str, repo_id: str, **options: object) -> CommitInfo:
    if Path(folder, CONFIG_NAME).is_file():  # an adapter with another name than "default" is in a subfolder
        prepare(folder, repo_id, options.get("revision"))
    options["commit_message"] = options.get("commit_message") or "Upload bank"
    return PushToHubMixin()._upload_modified_files(folder, repo_id, **options)


def guard_compiled_code_on_hooks() -> None:
    """Torch 2.13 reuses code compiled for a module without hooks once it has some, which would skip the adapters."""
    config = torch._dynamo.config
    if config.skip_nnmodule_hook_guards:
        config.skip_nnmodule_hook_guards = False
        torch.compiler.reset()


def keep_4_bit_layers_differentiable(model: torch.nn.Module) -> None:
    """On a CPU with AVX-512 bf16, bitsandbytes 0.50 repacks a layer when it is first evaluated.

    It then rounds differently and passes no gradient on, so every task after the first would train on a wrong one.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict()  # which undoes the packing


def shard_root(decoder: torch.nn.Module, mesh: DeviceMesh) -> None:
    """Make the parent of sharded blocks the root of FSDP2, which then overlaps their exchanges. It shards no more.

    FSDP2 gives it a new class, and Transformers 5.27 looks up by class which modules' outputs a model can return.
    """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    own_class = type(decoder)
    whole = {weight for weight in decoder.parameters() if not isinstance(weight, DTensor)}
    fully_shard(decoder, mesh=mesh, ignored_params=whole)
    decoder.__class__ = own_class


def release_model(trainer: Trainer) -> None:
    """Undo `accelerator.prepare`, so that the next task is wrapped afresh and inference runs without autocast.

    Accelerate 1.16 marks a prepared model and skips it from then on, even once its wrappers are gone.
    """
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    vars(trainer.model).pop("_is_accelerate_prepared", None)
    trainer.model_wrapped = trainer.model


@contextmanager
def train_batch_size(trainer: Trainer, size: int) -> Iterator[None]:
    """`Trainer` copies the batch size from its arguments once, when it is made."""
    before = trainer._train_batch_size
    trainer._train_batch_size = size
    try:
        yield
    finally:
        trainer._train_batch_size = before


def forget_eval_dataloaders(trainer: Trainer) -> None:
    """With persistent workers `Trainer` caches its first evaluation loader, whichever dataset is passed later."""
    vars(trainer).pop("_eval_dataloaders", None)


class LossCounters:
    """The running sums behind `Trainer`'s logged losses, which its checkpoints leave out."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def read(self) -> dict[str, float]:
        trainer = self.trainer
        return {
            "logged": trainer._total_loss_scalar,
            "since": trainer._tr_loss.item(),
            "logged_at": trainer._globalstep_last_logged,
        }

    def write(self, counters: dict[str, float]) -> None:
        trainer = self.trainer
        trainer._total_loss_scalar = counters["logged"]
        trainer._globalstep_last_logged = counters["logged_at"]
        trainer._tr_loss.fill_(counters["since"])
