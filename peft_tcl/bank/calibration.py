"""The confidence from which a task's answers are proved right, as the bank stores it.

A calibration lies in its task's info, and so goes wherever that version of the task goes. It may have stopped holding:
serve by `calibrations` of `evaluation/validity.py`, which leaves such ones out.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime

import torch

from .manifest import CALIBRATION, damaged
from .snapshot import Snapshot
from .tasks import Bank


@dataclass(frozen=True)
class Calibration:
    """What held-out examples proved of one task. Its *answers* are its calls, or its replies if it has no tools.

    Attributes:
        threshold: Answers with at least this confidence have the `precision`. None if no threshold was proved.
        precision: The share of those answers that is right, at least.
        risk: The chance that unlucky examples led to a threshold with less precision.
        answers: How many the task gave to the examples.
        accepted, right: How many of those reach the threshold, and how many of these were right.
        coverage: Of the task's requests that were due an answer, the share that got an accepted one.
        needed: With no threshold, about how many more answers would prove one. None if more would not help.
        speaks_first: Whether any accepted call came after some words, such as "Let me check".
        lost: The estimated share of its requests that went to other tasks.
        dtype: That of the base model, if it was recorded.
        has_encoder: Whether the bank routed by meaning.
        version: The task's `task_version`.
        others: The versions of the bank's other tasks, by `name_digest`.
        date: In UTC.
        recorded_since: The day of its oldest example, if all came from a server's record.

    Example:
        >>> Calibration(threshold=0.8, precision=0.95).accepts(0.9)
        True
    """

    threshold: float | None
    precision: float
    risk: float = 0.05
    answers: int = 0
    accepted: int = 0
    right: int = 0
    coverage: float = 0.0
    needed: int | None = None
    speaks_first: bool = field(default=False, repr=False)
    lost: float = field(default=0.0, repr=False)
    dtype: str | None = field(default=None, repr=False)
    has_encoder: bool = field(default=False, repr=False)
    version: str = field(default="", repr=False)
    others: dict[str, str] = field(default_factory=dict, repr=False)
    date: str = field(default="", repr=False)
    recorded_since: str = field(default="", repr=False)

    @property
    def id(self) -> str:
        """It differs from that of every other calibration."""
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:12]

    def accepts(self, confidence: float) -> bool:
        return self.threshold is not None and confidence >= self.threshold


def task_version(bank: Bank, task: str) -> str:
    """A digest of all that a finished task answers by. It is the start of the one that its history has."""
    if not bank.why_inseparable():
        return Snapshot.of(bank, task).digest[:12]
    info = bank.task_info(task)
    info.pop(CALIBRATION, None)
    digest = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
    for state in bank.states:  # The tasks share weights, so learning one may change them all.
        for _, tensor in sorted(state.tensors().items()):
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]


def name_digest(task: str) -> str:
    """It stands for another task, whose name must not stay behind once that is deleted or left out of a copy."""
    return hashlib.sha256(task.encode()).hexdigest()[:12]


def store_calibrations(bank: Bank, found: Mapping[str, Calibration]) -> None:
    """Record each with its task, as holding for the bank as it is now."""
    versions = {task: task_version(bank, task) for task in bank.manifest.tasks}
    has_encoder = bank.config.router_encoder is not None
    date = datetime.now(UTC).isoformat()
    for task, calibration in found.items():
        others = {name_digest(name): version for name, version in versions.items() if name != task}
        stamped = replace(calibration, has_encoder=has_encoder, version=versions[task], others=others, date=date)
        bank.record(task, {CALIBRATION: asdict(stamped)})


def stored_calibrations(bank: Bank) -> dict[str, Calibration]:
    """Those of the finished tasks that have one, whether or not it still holds."""
    infos = bank.manifest.task_info
    tasks = [task for task in bank.manifest.tasks if CALIBRATION in infos.get(task, {})]
    try:
        return {task: Calibration(**infos[task][CALIBRATION]) for task in tasks}
    except TypeError as error:
        raise damaged(f"a calibration cannot be read ({error})") from error
