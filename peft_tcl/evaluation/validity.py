"""Which stored calibrations still hold. This needs no examples, and never runs the model."""

from __future__ import annotations

import torch
from torch import nn

from ..bank.calibration import Calibration, name_digest, stored_calibrations, task_version
from ..bank.quantizing import INT8, is_int8
from ..bank.tasks import Bank, HasModules, require_bank
from .interference import DRAWN, MAX_TAKEN, drawn_routes, is_all_meaning


def calibrations(model: HasModules) -> dict[str, Calibration]:
    """The calibration of each task that has one which still holds.

    One stops holding when its task changes, when another task is deleted, when new or changed tasks take over 3% of
    its requests, or when the base model runs in another dtype.

    Args:
        model: A model with a bank.

    Returns:
        A `Calibration` for each such task. Its `threshold` is None if the examples proved none.

    Example:
        >>> calibrations(model)
        {}
    """
    return valid_and_void(model)[0]


def void_calibrations(model: HasModules) -> dict[str, str]:
    """For each task whose calibration no longer holds, the reason."""
    return valid_and_void(model)[1]


def valid_and_void(model: HasModules) -> tuple[dict[str, Calibration], dict[str, str]]:
    """`calibrations` and `void_calibrations`, from one pass over the tasks' weights."""
    bank = require_bank(model)
    stored = stored_calibrations(bank)
    versions = {task: task_version(bank, task) for task in bank.manifest.tasks} if stored else {}
    dtype = dtype_of(model)
    reasons = {task: _why_void(bank, task, each, versions, dtype) for task, each in stored.items()}
    void = {task: reason for task, reason in reasons.items() if reason}
    return {task: each for task, each in stored.items() if task not in void}, void


def dtype_of(model: HasModules) -> str | None:
    """The base model's. None for a bank without one."""
    if isinstance(model, nn.Module) and is_int8(model):
        return INT8
    dtype = getattr(model, "dtype", None) if isinstance(model, nn.Module) else None
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


def _why_void(
    bank: Bank, task: str, calibration: Calibration, versions: dict[str, str], dtype: str | None
) -> str | None:
    if versions[task] != calibration.version or bank.manifest.open_task == task:
        return "the task has changed"
    if dtype and calibration.dtype and dtype != calibration.dtype:
        return f"it was made in {calibration.dtype}, and the model is in {dtype}"
    if calibration.has_encoder != (bank.config.router_encoder is not None):
        return "the router's encoder has changed"
    names = set(map(name_digest, versions))
    for name, version in calibration.others.items():
        if name not in names and version not in versions.values():
            return "another task is gone, and its requests may come here"
    known = {calibration.version, *calibration.others.values()}
    changed = [name for name in bank.task_names if versions.get(name) not in known]
    if not changed:
        return None
    if not is_all_meaning(bank):
        return f"{changed[0]!r} is new or changed, and may take its requests"
    routes = drawn_routes(bank, task, DRAWN, 0)
    newly_lost = routes.lost - calibration.lost
    taker = next((name for name in routes.taken if name in changed), None)
    # Even if all those requests were answered right, losing them turns 5% of errors into only 5.2%.
    if taker and newly_lost > MAX_TAKEN:
        return f"{taker!r} is new or changed, and takes about {newly_lost:.0%} of its requests"
    return None


def lost_share(bank: Bank, task: str) -> float:
    """The share of a task's requests that other tasks take, as its prototypes let it be estimated."""
    return drawn_routes(bank, task, DRAWN, 0).lost if is_all_meaning(bank) else 0.0
