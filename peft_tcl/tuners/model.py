"""The PEFT tuner behind every bank: it attaches and removes the layers, and offers the bank's methods."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

import torch
from peft import PeftConfig
from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from .._compat import TunerType, before_upload, guard_compiled_code_on_hooks, keep_4_bit_layers_differentiable
from ..bank import history
from ..bank.base_model import BaseModelInfo
from ..bank.card import write_card
from ..bank.config import ARCHIVE, BankConfig
from ..bank.detached import DetachedBank
from ..bank.displaced import learned_tasks, make_way
from ..bank.files import holds_adapter
from ..bank.loading import open_bank
from ..bank.manifest import Manifest
from ..bank.migrations.generator import without_generator
from ..bank.moving import copy_tasks, exported
from ..bank.rows import check_tensors
from ..bank.save_guard import guard_new_models, guard_saves, unguard_saves
from ..bank.saving import save_bank
from ..bank.tasks import Bank, find_bank, require_bank
from ..bank.weight_samples import sample_weights
from .blocks import block_stack, check_supported, find_targets
from .contracts import SoleConfig, fit_embeddings, refuse_adapter_names, resize_embeddings, second_adapter, tasks_named
from .layer import BankLayer, device_of
from .selection import select


class BankModel(BaseTuner):
    """Base of the tuners. `PeftModel` passes attribute look-ups on, so users call these methods on their model."""

    peft_config: dict[str, Any]
    tuner_layer_cls: type[BankLayer]
    bank_cls: Callable[..., Bank]  # takes the tuner's own config and a `BaseModelInfo`

    def __init__(
        self, model: nn.Module, peft_config: PeftConfig | dict[str, PeftConfig], adapter_name: str, **kwargs: object
    ) -> None:
        _check_no_tasks(model)
        config = peft_config if isinstance(peft_config, PeftConfig) else peft_config[adapter_name]
        # The bank writes its tasks to the config, and the caller may use theirs again for another model.
        super().__init__(model, {adapter_name: copy.deepcopy(config)}, adapter_name, **kwargs)
        self.peft_config = self.model.peft_config = SoleConfig(self.peft_config)
        guard_new_models()

    @classmethod
    def build_layers(cls, config: BankConfig, base: BaseModelInfo, adapter_name: str) -> list[BankLayer]:
        """One layer for each of `base.blocks`. The first holds the bank."""
        bank = cls.bank_cls(config, base)
        return [cls.tuner_layer_cls(bank, index, adapter_name) for index in range(len(base.blocks))]

    @classmethod
    def check_saved(cls, config: BankConfig, weights: Mapping[str, torch.Tensor]) -> None:
        """Raise unless `weights` has the tensors that this tuner's layers would have under `config`."""
        DetachedBank.of(config, weights)

    @property
    def task_names(self) -> list[str]:
        """Every task in the order learned, the open one included."""
        return require_bank(self).task_names

    @property
    def open_task(self) -> str | None:
        """The task that training would change, if there is one."""
        return require_bank(self).manifest.open_task

    def add_task(self, name: str, update: bool = False) -> None:
        """Open a task for training, as a stock `Trainer` needs. `ContinualTrainer` does this itself.

        A fresh model's `"default"` task is dropped if it is untrained, and else finished.

        Args:
            name: The task's name.
            update: Reopen a finished task from its stored weights. Nothing shared is trained then.

        Example:
            >>> model.add_task("homes")
            >>> model.open_task
            'homes'
        """
        require_bank(self).add_task(name, update)
        self.peft_config[self.active_adapters[0]].inference_mode = False

    def finish_task(self) -> None:
        """Store the open task's weights in the bank, where no optimiser reaches them.

        Example:
            >>> model.add_task("homes")
            >>> model.finish_task()
        """
        bank = require_bank(self)
        updated = [task for task in bank.manifest.tasks if task == bank.manifest.open_task]
        with history.changing(bank, updated, history.Change("update" if updated else "train")):
            bank.finish_task()

    def delete_task(self, name: str) -> None:
        """Remove a task. The other tasks' outputs stay bit-identical, and `rollback_task` can bring it back.

        Args:
            name: The task.

        Example:
            >>> model.delete_task("rides")
            >>> model.task_names
            ['weather']
        """
        history.delete(require_bank(self), name)

    def rollback_task(self, name: str, version: int | None = None) -> int:
        """Undo a task's last change, or its deletion, to the bit and with all that routes to it.

        Args:
            name: The task.
            version: The number of the version to restore, from `peft-tcl tasks history`. By default, the one before.

        Returns:
            The number of the version that the task now has. The one that it had is kept too.

        Example:
            >>> model.delete_task("rides")
            >>> model.rollback_task("rides")
            1
        """
        return history.roll_back(require_bank(self), name, version).number

    def rename_task(self, old: str, new: str) -> None:
        """Give a task another name. No weight changes.

        Args:
            old: The task.
            new: A name that no task has.

        Example:
            >>> model.rename_task("rides", "taxi")
            >>> model.task_names
            ['taxi', 'weather']
        """
        history.rename(require_bank(self), old, new)

    def export_tasks(
        self, folder: str | Path, names: Sequence[str] | Mapping[str, str] | None = None, *, memory: bool = False
    ) -> None:
        """Save finished tasks as a new bank, with nothing of the hypernetwork or of other tasks that they do not need.

        A task keeps what its start took from other tasks. A MetaLTDS task also carries the units that it shares with
        them, and with `masks=False` the whole adapter.

        Args:
            folder: Where to save it. It must not hold a bank or a model.
            names: The tasks, or a mapping of them to new names. By default, all that are finished.
            memory: Also take what a method remembers of their training examples.

        Example:
            >>> model.export_tasks("rides-only", ["rides"])
        """
        if holds_adapter(folder) or Path(folder, "config.json").exists():
            raise ValueError(f"{folder} already holds a bank or a model. Pass a new folder.")
        save_bank(exported(require_bank(self), names, memory), folder)

    def import_tasks(
        self,
        source: str | Path,
        names: Sequence[str] | Mapping[str, str] | None = None,
        *,
        memory: bool = False,
        token: str | None = None,
    ) -> list[str]:
        """Append finished tasks of another bank, which then give the same logits here.

        Args:
            source: The bank's folder, or its Hub id as `user/bank[/sub/folder][@revision]`.
            names: The tasks, or a mapping of them to new names. By default, all that are finished.
            memory: Also take what a method remembers of their training examples.
            token: For a private repository, if not that of `hf auth login`.

        Returns:
            Their names in this bank.

        Raises:
            ValueError: A name is taken, or the settings, prompt format or base model differ. Nothing has changed.

        Example:
            >>> model.import_tasks("bank", {"rides": "taxi"})
            ['taxi']
        """
        bank = require_bank(self)
        with history.changing(bank, (), history.Change("import")):
            return copy_tasks(bank, open_bank(source, token).bank, names, memory)

    def inject_adapter(self, model: nn.Module, adapter_name: str, *args: object, **kwargs: object) -> None:
        others = [name for name in self.peft_config if name != adapter_name]
        if others:
            del self.peft_config[adapter_name]
            raise second_adapter(others[0])
        config = self.peft_config[adapter_name]
        check_supported(model)
        self._detach_layers()
        names = find_targets(model, config)
        keep_4_bit_layers_differentiable(model)
        needs_blocks = config.peft_type != TunerType.FULL_WEIGHTS  # which brings its own
        base = BaseModelInfo.of(model, names, sample_weights(model, block_stack(model)[0]) if needs_blocks else None)
        config.check_size(base)
        layers = self.build_layers(config, base, adapter_name)
        # Transformers' own loader gives no later chance. PEFT's, which alone may be making empty weights here, does.
        if config.embedding_rows is not None and not any(weight.is_meta for weight in layers[-1].parameters()):
            resize_embeddings(model, config.embedding_rows)
        model.requires_grad_(False)
        guard_compiled_code_on_hooks()
        guard_saves(model)
        for name, layer in zip(names, layers, strict=True):
            self._create_and_replace(layer, name)
        layers[0].hooks.append(model.register_forward_pre_hook(refuse_adapter_names, with_kwargs=True))
        self.targeted_module_names = names
        self.set_adapter(adapter_name, inference_mode=config.inference_mode)

    def _enable_peft_forward_hooks(
        self, *args: object, adapter_names: Sequence[str] | None = None, **kwargs: object
    ) -> AbstractContextManager[None]:
        """What `PeftModel` enters around `forward` and `generate`."""
        if adapter_names is None:
            return nullcontext()
        bank = require_bank(self)
        return select(bank, tasks_named(bank, next(iter(self.peft_config)), adapter_names))

    def _create_and_replace(self, layer: BankLayer, name: str) -> None:
        parts = name.split(".")
        *ancestors, block = (self.model.get_submodule(".".join(parts[: end + 1])) for end in range(len(parts)))
        if not any(weight.is_meta for weight in layer.parameters()):
            layer.to(device_of(block))
        layer.attach(block, ancestors)

    def _detach_layers(self) -> None:
        unguard_saves(self.model)
        for name, module in list(self.model.named_modules()):
            if isinstance(module, BankLayer):
                module.detach_from(self.model.get_submodule(name.rpartition(".")[0]))

    def delete_adapter(self, adapter_name: str) -> None:
        super().delete_adapter(adapter_name)
        self._detach_layers()

    def unload(self) -> nn.Module:
        """Remove the adapters and return the base model."""
        self._detach_layers()
        return super().unload()

    def _check_merge_allowed(self) -> NoReturn:
        raise ValueError(
            "These adapters cannot be merged: each task has its own, and a bottleneck is a non-linear function, which "
            "no weight of the base model can express. Keep the bank, call unload() to drop it, or export LoRA tasks."
        )

    @classmethod
    def _get_adapter_state_dict(cls, model: nn.Module, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """Part of every save, and the one call in which a tuner is handed the model that `push_to_hub` runs on."""
        before_upload(model, write_card)
        return super()._get_adapter_state_dict(model, *args, **kwargs)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: PeftConfig, adapter_name: str, state_dict: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Check the whole file before any of it is loaded. PEFT itself only warns of a missing tensor."""
        bank = require_bank(model)
        manifest = Manifest.in_weights(state_dict)
        bank.check_fits(manifest)
        state_dict = without_generator(state_dict, manifest)
        remapped = super()._remap_adapter_state_dict_for_load(model, config, adapter_name, state_dict)
        check_tensors(model.named_modules(), remapped, manifest)
        make_way(bank, manifest, state_dict)
        bank.make_room(manifest)
        bank.has_own_embeddings |= fit_embeddings(model, state_dict)
        bank.archive = bank.config.__dict__.pop(ARCHIVE, bank.archive)
        return remapped


def _check_no_tasks(model: nn.Module) -> None:
    bank = find_bank(model)
    if bank and learned_tasks(bank):
        raise ValueError(
            f"This model has a bank with the tasks {bank.task_names}, which a new one would drop. Add to it with "
            "add_task or import_tasks, or save it and call unload() first."
        )
