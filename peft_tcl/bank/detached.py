"""A bank without its base model: enough to check a file, and to move, rename and delete its tasks."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from peft.mapping import PEFT_TYPE_TO_TUNER_MAPPING
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import nn
from torch.overrides import TorchFunctionMode

from .base_model import BaseModelInfo
from .config import ARCHIVE, BankConfig
from .manifest import Manifest, damaged
from .migrations.generator import without_generator
from .rows import State, check_tensors
from .tasks import Bank

ADAPTER = "default"


class DetachedBank:
    """A tuner's layers, attached to nothing. A new one is empty, and leaves the random number generator alone."""

    def __init__(self, config: BankConfig, base: BaseModelInfo) -> None:
        config.check_size(base)
        with torch.random.fork_rng(devices=[]):
            tuner = PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
            self.layers = tuner.build_layers(copy.deepcopy(config), base, ADAPTER)
        self.bank: Bank = self.layers[0].bank
        self._others: dict[str, torch.Tensor] = {}  # such as resized embeddings, which PEFT saves with an adapter

    @classmethod
    def of(cls, config: BankConfig, weights: Mapping[str, torch.Tensor]) -> DetachedBank:
        """The bank in a weights file, once every tensor is known to fit. It allocates nothing that the file names."""
        manifest = Manifest.in_weights(weights)
        config.check_structure(manifest.structure)
        if len(manifest.base.blocks) > len(weights):
            raise damaged(f"it lists {len(manifest.base.blocks):,} blocks, and has {len(weights)} tensors")
        weights = without_generator(weights, manifest)
        with torch.device("meta"), _WithoutData():
            detached = cls(config, manifest.base)
        check_tensors(detached._modules(), weights, manifest)
        detached._others = dict(weights)
        for path, state in detached._modules():
            for name, tensor in state.tensors().items() if isinstance(state, State) else ():
                saved = detached._others.pop(f"{path}.{name}")
                setattr(state, name, nn.Parameter(saved, False) if isinstance(tensor, nn.Parameter) else saved)
        detached.bank.make_room(manifest)
        detached.bank.archive = vars(detached.bank.config).get(ARCHIVE, detached.bank.archive)
        return detached

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        """The layers' modules, under the names that PEFT gives them in a file."""
        for block, layer in zip(self.bank.base.blocks, self.layers, strict=True):
            for path, module in layer.named_modules(prefix=f"base_model.model.{block}.{layer.child_name}"):
                yield path.removesuffix(f".{ADAPTER}"), module

    def modules(self) -> Iterator[nn.Module]:
        """As a model's, so that `find_bank` takes either."""
        return (module for _, module in self._modules())

    def weights(self) -> dict[str, torch.Tensor]:
        weights = dict(self._others)
        for path, module in self._modules():
            if module is self.bank:
                weights[f"{path}._extra_state"] = self.bank.get_extra_state()
            elif isinstance(module, State):
                weights |= {f"{path}.{name}": tensor.detach() for name, tensor in module.tensors().items()}
        return weights

    def save_pretrained(self, folder: str | Path, **_: object) -> None:
        """Write what a model's `save_pretrained` does, in the same order."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(self.weights(), Path(folder, SAFETENSORS_WEIGHTS_NAME), metadata={"format": "pt"})
        self.bank.config.inference_mode = True
        self.bank.config.save_pretrained(str(folder))


class _WithoutData(TorchFunctionMode):
    """Extends `torch.device("meta")` to the calls that name a device, as random starts do."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
