"""A tuner that adds nothing: the base model's own weights train, and are saved in the bank's file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import nn

from .._compat import TunerType
from ..bank.base_model import BaseModelInfo
from ..bank.config import BankConfig
from ..bank.manifest import Manifest, damaged
from ..bank.rows import SharedState
from ..bank.tasks import DEFAULT_TASK, require_bank
from ..tuners.layer import BankLayer, Output
from ..tuners.model import BankModel
from .single import SingleModelBank, check_no_sketches

FISHER_SIZE = "fisher_size"  # a key of the manifest's info


@dataclass
class FullWeightsConfig(BankConfig):
    """The PEFT config of the baselines that train all of the base model's weights, in fp32 and in place.

    The saved bank holds the whole model, twice under `ewc`, and `unload()` gives a plain Transformers model.

    Args:
        target_modules, layers_to_transform, sketch_size, router_encoder: Leave these out. It has no settings.

    Example:
        >>> from peft import get_peft_model
        >>> model = get_peft_model(base, FullWeightsConfig(task_type="CAUSAL_LM"))
    """

    layers_to_transform: list[int] | int | None = 0  # the block that carries the bank
    sketch_size: int = 0
    single_model = True
    default_rate = 6.25e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.FULL_WEIGHTS
        check_no_sketches(self)
        if self.target_modules is not None or self.layers_to_transform != 0:
            raise ValueError("FullWeightsConfig trains every weight. Leave target_modules and layers_to_transform out.")


class FullShared(SharedState):
    """`fisher` is empty, or has one value for each of the model's weights in turn."""

    fisher: torch.Tensor

    def __init__(self) -> None:
        super().__init__(0)
        self.register_buffer("fisher", torch.zeros(0, dtype=torch.float32))

    def row_counts(self, manifest: Manifest) -> dict[str, int]:
        return {**super().row_counts(manifest), "fisher": manifest.info.get(FISHER_SIZE, 0)}


class FullBank(SingleModelBank):
    owner: tuple[nn.Module]  # the base model, in a tuple so that it is not its own descendant

    @property
    def weights(self) -> list[nn.Parameter]:
        """A tied weight comes once."""
        return list(self.owner[0].parameters())

    def start_weights(self, row: int | None) -> None:
        self.owner[0].requires_grad_(True)

    def store_weights(self, row: int) -> None:
        """They are where they belong."""

    def clear_open_weights(self) -> None:
        self.owner[0].requires_grad_(False)

    def open_task_is_trained(self) -> bool:
        return self.manifest.open_task != DEFAULT_TASK

    def check_has_base(self) -> NoReturn:
        raise ValueError("This method trains the base model itself, so it has none to select. Load the base anew.")

    def added_parameters(self) -> int:
        return 0

    def fisher(self) -> list[torch.Tensor]:
        """The Fisher information of all tasks so far, shaped as `weights`. Empty if none was added."""
        if not len(self.shared.fisher):
            return []
        weights = self.weights
        parts = self.shared.fisher.split([weight.numel() for weight in weights])
        return [part.view_as(weight).to(weight.device) for part, weight in zip(parts, weights, strict=True)]

    def add_fisher(self, parts: list[torch.Tensor]) -> None:
        old = self.shared.fisher
        new = torch.cat([part.flatten().to(old) for part in parts])
        self.shared.fisher = new.add_(old) if len(old) else new
        self.update(info={**self.manifest.info, FISHER_SIZE: len(new)})

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        saved = [(weight.detach().to("cpu", copy=True), weight.requires_grad) for weight in self.weights]
        try:
            with super().undone_on_error():
                yield
        except BaseException:
            for weight, (value, trainable) in zip(self.weights, saved, strict=True):
                weight.data.copy_(value)
                weight.requires_grad_(trainable).grad = None
            raise


class FullLayer(BankLayer):
    """It carries the bank, and computes nothing."""

    child_name = "full"
    adapter_layer_names = ("full_bank", "full_shared")

    def _after_block(self, block: nn.Module, args: tuple[torch.Tensor, ...], output: Output) -> Output:
        return output


class FullWeightsModel(BankModel):
    """The tuner that `get_peft_model(model, FullWeightsConfig())` builds. `unload()` returns the trained model."""

    prefix = "full_"
    tuner_layer_cls = FullLayer
    uses_shared_state = True  # Transformers' own loader would skip the trained weights, and this makes it refuse

    @classmethod
    def build_layers(cls, config: BankConfig, base: BaseModelInfo, adapter_name: str) -> list[BankLayer]:
        return [FullLayer(FullBank(config, base, FullShared(), []), 0, adapter_name)]

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: object, **kwargs: object) -> None:
        if getattr(model, "is_quantized", False) or any(weight.is_meta for weight in model.parameters()):
            raise ValueError("Quantised or offloaded weights cannot be trained. Load the base model plainly.")
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        bank = require_bank(model)
        assert isinstance(bank, FullBank)
        bank.owner = (model.float(),)  # 16 bits would round a small step away
        model.requires_grad_(not self.peft_config[adapter_name].inference_mode)

    def disable_adapter_layers(self) -> NoReturn:
        raise ValueError("This method trains the base model itself, so nothing can be disabled. Load the base anew.")

    def _check_merge_allowed(self) -> NoReturn:
        raise ValueError("This method trains the base model itself, so there is nothing to merge. Call unload().")

    @classmethod
    def _get_adapter_state_dict(
        cls,
        model: nn.Module,
        config: BankConfig,
        adapter_name: str,
        state_dict: dict[str, torch.Tensor],
        *args: object,
        **kwargs: object,
    ) -> dict[str, torch.Tensor]:
        ours = super()._get_adapter_state_dict(model, config, adapter_name, state_dict, *args, **kwargs)
        return {**ours, **{name: state_dict[name] for name, _ in model.named_parameters()}}

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: BankConfig, adapter_name: str, state_dict: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """The base's weights are copied here, since `low_cpu_mem_usage` would replace them and so untie them."""
        weights = dict(model.named_parameters())
        require_bank(model).check_fits(Manifest.in_weights(state_dict))
        for name, weight in weights.items():
            if name not in state_dict or state_dict[name].shape != weight.shape:
                raise damaged(f"it has no tensor {name} of the shape {tuple(weight.shape)}")
        rest = {name: tensor for name, tensor in state_dict.items() if name not in weights}
        rest = super()._remap_adapter_state_dict_for_load(model, config, adapter_name, rest)
        for name, weight in weights.items():
            weight.data.copy_(state_dict[name])
        return rest
