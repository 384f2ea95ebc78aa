"""Read the user's own examples from files, folders and the Hub."""

from peft_tcl.data.discovery.api import discover_tasks
from peft_tcl.data.sources import read_examples
from peft_tcl.data.tasks import split_by_task, warn_of_similar_tasks

__all__ = ["discover_tasks", "read_examples", "split_by_task", "warn_of_similar_tasks"]
