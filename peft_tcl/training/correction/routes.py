"""The routes of corrections to several tasks, which can get in each other's way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...bank.history import Change, changing
from ...bank.tasks import Bank
from ...routing.overrides import NO_TASK, Overrides, add_overrides, key_of

Requests = Mapping[str | None, Sequence[Sequence[str]]]  # by the task that they belong to, each as the user's turns


def check_one_task_each(requests: Requests) -> None:
    owners: dict[str, str | None] = {}
    for task, own in requests.items():
        for turns in own:
            first = owners.setdefault(key_of(turns), task)
            if first != task:
                names = " and to ".join(repr(each) if each else "no task" for each in (first, task))
                raise ValueError(f"The request {turns[-1][:80]!r} is given to {names}. Keep one of the two.")


def route_back(bank: Bank, requests: Requests) -> None:
    """Override those that had been going the right way, until the override of a like request took them."""
    check_one_task_each(requests)  # So each is taken once at most.
    while taken := _first_taken(bank, requests):
        task, holder, turns = taken
        with changing(bank, [holder], Change("correct", scores={"rerouted": len(turns)})):
            add_overrides(bank, holder, turns, belong=task is not None)


def _first_taken(bank: Bank, requests: Requests) -> tuple[str | None, str, list[Sequence[str]]] | None:
    """A task whose requests an override sends elsewhere, the task that is to hold their own, and those requests."""
    overrides = Overrides.of(bank)
    if overrides is None:
        return None
    for task, own in requests.items():
        wanted = (None, NO_TASK if task is None else bank.index_of(task))
        taken = [(turns, to) for turns in own if (to := overrides.along(turns)[-1]) not in wanted]
        if taken:
            return task, task or bank.task_names[taken[0][1] or 0], [turns for turns, _ in taken]
    return None
