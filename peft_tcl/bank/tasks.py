"""The bank: the ordered tasks of one PEFT adapter, their life cycle, and the checks on loading them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from .archive import Archive
from .base_model import BaseModelInfo
from .config import BankConfig
from .manifest import Manifest, damaged
from .rows import SharedState, State, check_memory

DEFAULT_TASK = "default"

Value = TypeVar("Value")


class Bank(nn.Module):
    """Keeps the list of tasks, and the rows of every `State` module, in step.

    It lives in the first tuner layer and saves its manifest as that layer's extra state. The `State` modules are
    children of their own layers, so that they sit on their blocks' devices; the bank only refers to them.
    A tuner subclasses it with the methods that say how the open task's weights are made and stored.
    Tasks are exported, imported and deleted as their rows of the `per_task` buffers. A tuner whose tasks are more than
    that extends `append_tasks`, `take_task`, `insert_task` and `delete_task`, or gives the reason in `why_inseparable`.
    """

    def __init__(self, config: BankConfig, base: BaseModelInfo, shared: SharedState, blocks: Sequence[State]) -> None:
        super().__init__()
        self.config = config
        self.base = base
        self.states: list[State] = [shared, *blocks]
        self.archive = Archive()
        self.has_own_embeddings = False  # whether its file had the base model's, which every save then has to keep
        self._awaited: list[tuple[State, str, torch.Tensor]] = []
        self._adopt(Manifest(config.structure(), base, open_task=DEFAULT_TASK))

    def start_weights(self, row: int | None) -> None:
        """Set the open task's weights: fresh ones, or those stored in `row`."""
        raise NotImplementedError

    def store_weights(self, row: int) -> None:
        """Write the open task's weights to `row`."""
        raise NotImplementedError

    def clear_open_weights(self) -> None:
        """Leave no copy of a task that was finished or deleted."""
        raise NotImplementedError

    def open_task_is_trained(self) -> bool:
        raise NotImplementedError

    def added_parameters(self) -> int:
        """The weights that the finished tasks, and what is shared by them, add to the base model; sketches aside."""
        raise NotImplementedError

    def why_inseparable(self) -> str | None:
        """Why a finished task cannot be exported, imported or deleted without the others, if it cannot."""
        return None

    def check_separable(self, action: str) -> None:
        reason = self.why_inseparable()
        if reason:
            raise ValueError(f"Cannot {action} single tasks of this bank: {reason}. Keep or copy the bank as a whole.")

    def check_has_base(self) -> None:
        """Raise if the base model's own weights were trained, so that no row can run without the bank."""

    @property
    def shared(self) -> Any:
        return self.states[0]

    @property
    def task_names(self) -> list[str]:
        return self.manifest.task_names

    @property
    def has_trained_task(self) -> bool:
        return bool(self.manifest.tasks) or (self.manifest.open_task is not None and self.open_task_is_trained())

    def index_of(self, name: str) -> int:
        """The position of a task in `task_names`."""
        if not isinstance(name, str) or name not in self._positions:
            raise ValueError(f"Unknown task {name!r}. This model has {self.task_names}; pass one of those.")
        return self._positions[name]

    def update(self, **fields: Any) -> None:
        """Change fields of the manifest."""
        self._adopt(replace(self.manifest, **fields))

    def _adopt(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.default_selection: Any = None  # the tuners' `Selection`, made on first use
        self.config.tasks = manifest.task_names
        self._positions = {name: index for index, name in enumerate(self.config.tasks)}

    # The life cycle of a task.

    def check_can_add(self, name: str, update: bool) -> None:
        check_name(name)
        finished = self.manifest.tasks
        open_task = self.manifest.open_task
        kept_default = self._default_is_open() and self.open_task_is_trained()
        if open_task is not None and not self._default_is_open():
            raise ValueError(f"Task {open_task!r} is still open. Call finish_task() or delete_task({open_task!r}).")
        known = name in finished or (kept_default and name == DEFAULT_TASK)
        if known and not update:
            raise ValueError(f"Task {name!r} is already learned. Pass update=True to train it further, or a new name.")
        if update and not known:
            raise ValueError(f"Cannot update unknown task {name!r}. Learned tasks: {finished}; or omit update.")

    def check_all_finished(self) -> None:
        """A fresh bank's untrained default task may stay open, since it gives way to any other."""
        open_task = self.manifest.open_task
        if open_task is not None and (open_task != DEFAULT_TASK or self.has_trained_task):
            raise ValueError(f"Task {open_task!r} is still open. Call finish_task() or delete_task({open_task!r}).")

    def _default_is_open(self) -> bool:
        return self.manifest.open_task == DEFAULT_TASK and not self.manifest.tasks

    def add_task(self, name: str, update: bool = False) -> None:
        self.check_can_add(name, update)
        if self._default_is_open() and self.open_task_is_trained():
            self.finish_task()
        self.start_weights(self.index_of(name) if update else None)
        self.update(open_task=name)

    def finish_task(self) -> None:
        name = self.manifest.open_task
        if name is None:
            raise ValueError("No task is open. Call add_task(name) first.")
        row = self.index_of(name)
        self.store_weights(row)
        self.clear_open_weights()
        if row == len(self.manifest.tasks):
            self.shared.append_blank("sketch")
        self.update(tasks=self.task_names, open_task=None)

    def delete_task(self, name: str) -> None:
        row = self.index_of(name)
        old = self.manifest
        if name in old.tasks:
            self.check_separable("delete")
            for state in self.states:
                state.drop_row(row)
        if name == old.open_task:
            self.clear_open_weights()
        self.update(
            tasks=[task for task in old.tasks if task != name],
            open_task=None if old.open_task == name else old.open_task,
            task_info={task: info for task, info in old.task_info.items() if task != name},
        )

    def rename_task(self, old: str, new: str) -> None:
        self.index_of(old)
        check_name(new)
        if new != old and new in self._positions:
            raise ValueError(f"There is a task {new!r} already. Pick another name, or delete that task first.")
        manifest = self.manifest
        renamed = {old: new}
        self.update(
            tasks=[renamed.get(task, task) for task in manifest.tasks],
            open_task=new if manifest.open_task == old else manifest.open_task,
            task_info={renamed.get(task, task): info for task, info in manifest.task_info.items()},
        )

    def append_tasks(self, source: Self, names: Mapping[str, str]) -> None:
        """Copy finished tasks from a bank of the same structure. `names` maps their names there to those here."""
        rows = [source.index_of(name) for name in names]
        for ours, theirs in zip(self.states, source.states, strict=True):
            for name in ours.per_task:
                ours.append_rows(name, theirs.get_buffer(name)[rows])
        task_info = {new: source.task_info(old) for old, new in names.items() if old in source.manifest.task_info}
        self.update(tasks=[*self.manifest.tasks, *names.values()], task_info={**self.manifest.task_info, **task_info})

    def take_task(self, name: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """A finished task's tensors and info, neither of which depends on its place or on the other tasks."""
        row = self.index_of(name)
        states = enumerate(self.states)
        tensors = {f"{number}.{key}": state.get_buffer(key)[row] for number, state in states for key in state.per_task}
        return tensors, self.task_info(name)

    def insert_task(self, name: str, row: int, tensors: Mapping[str, torch.Tensor], info: Mapping[str, Any]) -> None:
        """Make a finished task of what `take_task` gave."""
        for number, state in enumerate(self.states):
            for key in state.per_task:
                rows = state.get_buffer(key)
                setattr(state, key, torch.cat([rows[:row], tensors[f"{number}.{key}"].to(rows)[None], rows[row:]]))
        tasks = self.manifest.tasks
        task_info = self.manifest.task_info | ({name: dict(info)} if info else {})
        self.update(tasks=[*tasks[:row], name, *tasks[row:]], task_info=task_info)

    def tasks_changed_by(self, name: str) -> list[str]:
        """The tasks that learning this one may change."""
        return [name]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Put the whole bank back as it is now, should the block raise."""
        manifest = self.manifest
        in_rows = {state: state.row_counts(manifest) for state in self.states}
        saved = [
            (state, name, tensor if name in in_rows[state] else tensor.detach().clone())
            for state in self.states
            for name, tensor in state.tensors().items()
        ]
        try:
            yield
        except BaseException:
            for state, name, tensor in saved:
                if name in in_rows[state]:
                    setattr(state, name, tensor.to(state.get_buffer(name).device))
                else:
                    state.tensors()[name].data.copy_(tensor)
                    state.tensors()[name].grad = None
            self._adopt(manifest)
            raise

    # Saving and loading.

    def check_fits(self, manifest: Manifest) -> None:
        """Raise unless weights with this manifest belong on this base model under this config."""
        manifest.base.check_same(self.base)
        self.config.check_structure(manifest.structure)

    def make_room(self, manifest: Manifest) -> None:
        """Take over the task list of weights that are about to be loaded."""
        if self.archive.is_changing and manifest.task_names == self.task_names:
            # A checkpoint of the task in training, which lacks the routes that were corrected since it was written.
            manifest = replace(manifest, task_info=self.manifest.task_info)
        size = sum(state.row_bytes(manifest) for state in self.states)
        check_memory(size, f"The {len(manifest.tasks):,} tasks that this bank lists", "Is the file damaged?")
        for state in self.states:
            state.resize(manifest)
        self._adopt(manifest)

    def check_loaded(self) -> None:
        missing = sorted({name for state, name, tensor in self._awaited if state.tensors()[name] is tensor})
        if missing:
            raise damaged(f"tensors named {missing} are missing")
        self._awaited = []

    def train(self, mode: bool = True) -> Self:
        self.check_loaded()  # Transformers 5.17 ends a load with `eval()`, and does not ask for the state dict
        return super().train(mode)

    def get_extra_state(self) -> torch.Tensor:
        self.check_loaded()
        return replace(self.manifest, base=self.manifest.base.completed_by(self.base)).to_tensor()

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Called by Transformers' own loader, which then swaps the tensors in one by one and only logs a gap.

        It asks for the state dict when it is done, and so `get_extra_state` is where a gap raises.
        """
        manifest = Manifest.from_tensor(state)
        self.check_fits(manifest)
        self.make_room(manifest)
        self._awaited = [(part, name, tensor) for part in self.states for name, tensor in part.tensors().items()]

    def _load_from_state_dict(self, state_dict: dict[str, torch.Tensor], prefix: str, *args: Any) -> None:
        """`load_state_dict`, which reports gaps by itself and may be bringing the base model's weights too."""
        key = f"{prefix}_extra_state"
        missing_keys = args[2]
        if key in state_dict:
            self.make_room(Manifest.from_tensor(state_dict[key]))
        else:
            missing_keys.append(key)

    def task_info(self, name: str) -> dict[str, Any]:
        return copy.deepcopy(self.manifest.task_info.get(name, {}))

    def record(self, name: str, info: Mapping[str, object]) -> None:
        """Add to what the manifest says of a task."""
        self.update(task_info={**self.manifest.task_info, name: {**self.task_info(name), **info}})


def cached_until_changed(make: Callable[[Bank], Value]) -> Callable[[Bank], Value]:
    """A decorator for what follows from a bank. It is made anew once the bank has another manifest or encoder."""
    known: WeakKeyDictionary[Bank, tuple[Manifest, str | None, Value]] = WeakKeyDictionary()

    def cached(bank: Bank) -> Value:
        entry = known.get(bank)
        if entry is None or entry[0] is not bank.manifest or entry[1] != bank.config.router_encoder:
            entry = known[bank] = bank.manifest, bank.config.router_encoder, make(bank)
        return entry[2]

    return cached


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"A task's name must be a string that is not blank; got {name!r}.")


class HasModules(Protocol):
    """A model, or a bank without one."""

    def modules(self) -> Iterator[nn.Module]: ...


def find_bank(model: HasModules) -> Bank | None:
    """The bank inside a model, however that was loaded or wrapped."""
    return next((module for module in model.modules() if isinstance(module, Bank)), None)


def require_bank(model: HasModules) -> Bank:
    bank = find_bank(model)
    if bank is None:
        raise ValueError(
            f"This {type(model).__name__} has no bank of tasks. Wrap it with get_peft_model(model, TWAConfig(...)), "
            "or load a saved bank."
        )
    return bank
