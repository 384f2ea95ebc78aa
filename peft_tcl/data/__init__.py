"""Read the user's own examples from files, folders and the Hub."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from peft_tcl.data.discovery.api import discover_tasks
    from peft_tcl.data.sources import read_examples
    from peft_tcl.data.tasks import split_by_task, warn_of_similar_tasks

__all__ = ["discover_tasks", "read_examples", "split_by_task", "warn_of_similar_tasks"]

_MODULES = {
    "discover_tasks": ".discovery.api",
    "read_examples": ".sources",
    "split_by_task": ".tasks",
    "warn_of_similar_tasks": ".tasks",
}


def __getattr__(name: str) -> object:
    # These need `datasets`, which the server has no use for when it writes its record.
    if name in _MODULES:
        return getattr(import_module(_MODULES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
