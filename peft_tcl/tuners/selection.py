"""Which task each row of a batch runs under."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from ..bank.tasks import Bank, require_bank

Group = tuple[int | None, torch.Tensor, torch.Tensor]


class Selection:
    """Task names, resolved to rows of the bank once and not in every layer.

    A row for the base model is computed under some other row's task, and `adapted` then leaves the result out.
    """

    def __init__(self, bank: Bank, names: Sequence[str | None]) -> None:
        self.bank = bank
        tasks = [name for name in names if name is not None]
        self.all_base = not tasks
        self.names = [tasks[0] if name is None else name for name in names] if tasks else []
        self._is_base = torch.tensor([name is None for name in names]) if len(tasks) < len(names) else None
        self._resolve()

    def _resolve(self) -> None:
        manifest = self.bank.manifest
        positions = [self.bank.index_of(name) for name in self.names]
        names = self.names
        if len(set(positions)) == 1:
            positions = positions[:1]
            names = names[:1]
        is_open = [name == manifest.open_task for name in names]
        self.any_open = any(is_open)
        self.all_open = all(is_open)
        self._tensors = {torch.device("cpu"): (torch.tensor(positions), torch.tensor(is_open))}
        self._manifest = manifest
        self._choices = names
        self._groups: dict[torch.device, list[Group]] = {}
        self._rows: Sequence[int | None] = positions
        if self._is_base is not None and not self.all_base:
            pairs = zip(self.names, self._is_base.tolist(), strict=True)
            self._rows = [None if is_base else self.bank.index_of(name) for name, is_base in pairs]
        self.kept: dict[Hashable, Any] = {}  # what a tuner has prepared for this choice, until the bank changes

    def rows(self) -> Sequence[int | None]:
        """Each choice's row in the bank, or None for the base model. One choice, if all are the same."""
        if self._manifest is not self.bank.manifest:
            self._resolve()
        return self._rows

    def on(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Each choice's row in the bank, and whether it is the open task. One choice, if all are the same."""
        if self._manifest is not self.bank.manifest:
            self._resolve()
        if device not in self._tensors:
            rows, is_open = self._tensors[torch.device("cpu")]
            self._tensors[device] = (rows.to(device), is_open.to(device))
        return self._tensors[device]

    def adapted(self, plain: torch.Tensor, changed: torch.Tensor) -> torch.Tensor:
        """`changed`, but `plain` in the rows for the base model."""
        if self._is_base is None:
            return changed
        choices = len(self._is_base)
        mixed = plain.reshape(choices, -1).where(self._is_base.to(plain.device)[:, None], changed.reshape(choices, -1))
        return mixed.view(plain.shape)

    def check_batch(self, rows: int) -> None:
        if rows % len(self.names):
            raise ValueError(
                f"use_task got {len(self.names)} names for a batch of {rows} rows. Pass one name, or one for each row."
            )

    def grouped(self, key: Callable[[str], int | None], device: torch.device) -> list[Group]:
        """For each value that a tuner's `key` gives the tasks: it, its choices, and their rows in the bank."""
        rows, _ = self.on(device)
        if device not in self._groups:
            members = defaultdict(list)
            for choice, name in enumerate(self._choices):
                members[key(name)].append(choice)
            choices = {value: torch.tensor(each, device=device) for value, each in members.items()}
            self._groups[device] = [(value, each, rows[each]) for value, each in choices.items()]
        return self._groups[device]


# A context variable, because a choice kept on the layers would leak between threads and between coroutines.
_selections: ContextVar[tuple[Selection, ...]] = ContextVar("peft_tcl_selections", default=())
_in_any_thread: list[Selection] = []


def chosen_selection(bank: Bank) -> Selection | None:
    return next((selection for selection in reversed(_selections.get()) if selection.bank is bank), None)


def current_selection(bank: Bank) -> Selection:
    """The innermost `use_task` on this bank; outside one, the open task, or else the last one learned."""
    selection = chosen_selection(bank)
    if selection:
        return selection
    if _in_any_thread and any(selection.bank is bank for selection in [*_in_any_thread]):
        warnings.warn(
            "use_task holds only in the thread that entered it, so this call runs the last task. Enter it here too.",
            stacklevel=2,
        )
    if bank.default_selection is None:
        if not bank.task_names:
            raise ValueError("This model has no task. Call add_task(name), or run it inside disable_adapter().")
        bank.default_selection = Selection(bank, [bank.manifest.open_task or bank.manifest.tasks[-1]])
    return bank.default_selection


@contextmanager
def select(bank: Bank, task: str | Sequence[str | None] | None) -> Iterator[None]:
    names = list(task) if isinstance(task, Sequence) and not isinstance(task, str) else [task]
    if not names:
        raise ValueError("use_task got an empty list. Pass one task name, or one for each row of the batch.")
    if None in names:
        bank.check_has_base()
    with selected(Selection(bank, names)):
        yield


@contextmanager
def selected(selection: Selection) -> Iterator[None]:
    token = _selections.set((*_selections.get(), selection))
    _in_any_thread.append(selection)
    try:
        yield
    finally:
        _in_any_thread.remove(selection)
        _selections.reset(token)


@contextmanager
def use_task(model: nn.Module, task: str | Sequence[str | None] | None) -> Iterator[None]:
    """Run the model under a task of your choice, for the length of a `with` block.

    The choice holds for the current thread or coroutine only, and changes nothing on the model. To stream from another
    thread, enter the block there. Outside a block the model runs its last task, and so does a `pipeline`.

    Args:
        model: A model with a bank.
        task: One name for all rows of the batch, or one for each. None stands for the base model. With beams or several
            returned sequences, give one name for each prompt.

    Returns:
        A context manager.

    Raises:
        ValueError: A name is unknown, or the model has no bank.

    Example:
        >>> with use_task(model, ["rides", None]):
        ...     ids = model.generate(**encode_prompts(model, tokenizer, ["A cab", "A joke"]), max_new_tokens=8)
    """
    with select(require_bank(model), task):
        yield
