"""A bound on the work that schemas cause. Within every limit of size, a schema and a value can still take years.

Work is counted in steps of about a microsecond, and not timed, so that a busy machine refuses nothing more.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

MAX_STEPS = 500_000


class TooCostly(ValueError):
    def __init__(self) -> None:
        super().__init__("Applying the schemas takes too many steps. Simplify their patterns, unions and references.")


@dataclass
class Budget:
    steps: int = MAX_STEPS  # that are left

    @property
    def is_spent(self) -> bool:
        return self.steps < 0


_budget: ContextVar[Budget | None] = ContextVar("peft_tcl_budget", default=None)


@contextmanager
def bounded(budget: Budget | None = None) -> Iterator[None]:
    """Charge a block's work to `budget`, or else to that of an enclosing block, or else to a new one."""
    mark = _budget.set(budget or _budget.get() or Budget())
    try:
        yield
    finally:
        _budget.reset(mark)


def spend(steps: int) -> None:
    """Raises `TooCostly` once the budget is spent. Outside `bounded`, work is free."""
    budget = _budget.get()
    if budget is None:
        return
    budget.steps -= steps
    if budget.is_spent:
        raise TooCostly
