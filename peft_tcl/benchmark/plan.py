"""What a benchmark is to run: its data, its methods and its orders of the tasks."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..bank.placement import Device, DType
from ..chat.layouts import FIELDS
from ..dialogue.corpora.splits import shuffled
from ..dialogue.names import SPLITS
from ..formats.state_tracking.dialogues import Dialogue, turns_to_json
from ..methods import Method

if TYPE_CHECKING:
    from datasets import Dataset
    from peft import PeftModel

SHUFFLES = ("later", "all", "none")
DEFAULT_SCOPE = {"split": "test", "final_only": False, "routed": True}  # also of a record that lacks these keys


@dataclass(frozen=True)
class Entry:
    """One line of the results: a method, with what overrides its config and its training arguments."""

    label: str
    method: Method
    config: dict[str, object]
    training: dict[str, object]

    @property
    def changes_old_tasks(self) -> bool:
        masks_alone = self.method.has_setting("masks") and self.config.get("masks", True)
        return self.method.changes_old_tasks and not (masks_alone and self.training.get("meta_steps") == 0)

    @property
    def folder(self) -> str:
        return re.sub(r"[^A-Za-z0-9.=-]+", "_", self.label)


@dataclass(frozen=True)
class Benchmark:
    """Each entry is run once for each order, on the same examples.

    Attributes:
        tasks: Task, then split, then examples. `train` and `test` are needed.
        origin: Where those came from. It is recorded, but only their hash has to match on a resume.
        shuffle: Which orders are shuffled: `"all"`, `"none"`, or the `"later"` ones.
        generation: The options as asked for, of which `resolve_generation(model)` fills in the defaults.
        split: The split that the `test` examples were taken from.
        final_only: Evaluate after the last task, and no other.
        routed: Evaluate with the task routed as well as known.
        first_orders: Published orders, which stand for the first of the `"later"` ones.
    """

    tasks: dict[str, dict[str, Dataset]]
    origin: dict[str, object]
    model: str
    entries: list[Entry]
    orders: int
    shuffle: str
    seed: int
    scorer: str | None
    routing: dict[str, Any]
    generation: dict[str, int | None]
    resolve_generation: Callable[[PeftModel], dict[str, int]]
    split: str = "test"
    final_only: bool = False
    routed: bool = True
    first_orders: Sequence[list[str]] = ()
    device: Device = None
    dtype: DType = None

    def __post_init__(self) -> None:
        folders = [entry.folder for entry in self.entries]
        repeated = [entry.label for entry in self.entries if folders.count(entry.folder) > 1]
        if repeated:
            raise ValueError(f"The method {repeated[0]!r} is given twice. Pass each once; --orders repeats them.")

    @cached_property
    def settings(self) -> dict[str, object]:
        """What all the runs in one folder share."""
        shared = {"model": self.model, "seed": self.seed, "shuffle": self.shuffle, "scorer": self.scorer}
        shared |= {"dtype": str(self.dtype)} if self.dtype else {}
        scope = {key: getattr(self, key) for key in DEFAULT_SCOPE}
        return {**shared, **scope, **self.routing, **self.generation, "data_hash": data_hash(self.tasks)}

    @property
    def data(self) -> dict[str, object]:
        sizes = {task: {split: len(splits.get(split, ())) for split in SPLITS} for task, splits in self.tasks.items()}
        return {**self.origin, "examples": sizes}

    @property
    def stateful(self) -> bool:
        """Whether the examples are annotated dialogues, of which only the state is learned and tracked."""
        return any(isinstance(splits["train"], list) for splits in self.tasks.values())

    @property
    def has_validation(self) -> bool:
        return all(len(splits.get("validation", ())) for splits in self.tasks.values())


def task_orders(
    tasks: list[str], count: int, shuffle: str, seed: int, first: Sequence[list[str]] = ()
) -> list[list[str]]:
    """`count` orders. No shuffle comes twice before all have come once, and a larger count only adds to the list."""
    if shuffle == "none":
        return [tasks] * count
    orders = list(first or [tasks])[:count] if shuffle == "later" else []
    draws = itertools.count(seed)
    while len(orders) < count:
        order = shuffled(tasks, f"order/{next(draws)}")
        this_round = len(orders) % math.factorial(len(tasks))
        if order not in orders[len(orders) - this_round :]:
            orders.append(order)
    return orders


def data_hash(tasks: dict[str, dict[str, Dataset]]) -> str:
    """SHA-256 of the examples in order, whatever file format they were read from."""
    digest = hashlib.sha256()
    for task, splits in tasks.items():
        for split in SPLITS:
            for row in splits.get(split, ()):
                fields: list[object]
                if isinstance(row, Dialogue):
                    fields = [task, split, turns_to_json(row.turns)]
                elif "messages" in row:
                    fields = [task, split, {key: value for key, value in row.items() if key in FIELDS}]
                else:
                    fields = [task, split, row["prompt"], row["completion"], row.get("kind", "")]
                digest.update(json.dumps(fields).encode())
    return digest.hexdigest()
