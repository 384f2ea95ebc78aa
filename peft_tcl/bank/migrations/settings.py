"""Fill in what the configs, arguments and journals of earlier releases did not record."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from datetime import date
from typing import Any

from ..manifest import PINS, PROTOTYPES, Manifest


def has_default_encoder(format_version: int) -> bool:
    """Whether a config that names no encoder gets the default one. In version 1, such a bank had none."""
    return format_version != 1


def migrate_arguments(saved: Mapping[str, object]) -> dict[str, object]:
    """The training arguments of a checkpoint or a benchmark's run."""
    added = ("schemas_in_prompt", "replace_identifiers", "screen_calls")
    return {**saved, **{name: False for name in added if name not in saved}}


def migrate_journal(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A run's `journal.json`."""
    settings = {key: migrate_arguments(each) for key, each in dict(saved["settings"]).items()}
    return {"records": [], "record": "", "copies": {}, "day": date.today().isoformat(), **saved, "settings": settings}


def has_other_routes(ours: Manifest, saved: Manifest, learned: Collection[str]) -> bool:
    """Stands in for the `records` that a journal lacks. The tasks that its run has `learned` have new prototypes."""
    return any(
        ours.task_info.get(task, {}).get(key) != saved.task_info.get(task, {}).get(key)
        for task in ours.tasks
        for key in ((PINS,) if task in learned else (PINS, PROTOTYPES))
    )
