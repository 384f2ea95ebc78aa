"""`tasks history`: the versions of a saved bank's tasks."""

from __future__ import annotations

from collections.abc import Sequence

from ..bank.archive import Version
from ..bank.history import versioned_tasks, versions_of
from ..bank.tasks import Bank
from .output import Result, table

SCORES = {"train_loss": "training loss", "eval_completion_loss": "validation loss", "damage": "damage"}


def history(bank: Bank, names: Sequence[str]) -> Result:
    tasks = {}
    rows = []
    for task in names or versioned_tasks(bank):
        versions, now = versions_of(bank, task)
        numbers = {each.digest: each.number for each in versions}
        line = bank.archive.lines[task]
        entries = [
            {"version": each.number, "change": each.change, "date": each.date, "data": each.data}
            | {"scores": each.scores, "replaced": numbers.get(each.parent or "")}
            for each in versions
        ]
        tasks[task] = {"version": now and now.number, "deleted": now is None, "versions": entries}
        for each in versions:
            state = "" if each.digest != line.head else "in use" if now else "deleted"
            date = each.date and each.date[:16].replace("T", " ")
            rows.append([task, each.number, state, each.change, date, each.data and each.data[:8], _scores(each)])
    return Result({"tasks": tasks}, [table(["task", "version", "", "change", "date (UTC)", "data", "scores"], rows)])


def _scores(version: Version) -> str | None:
    scores = version.scores
    parts = [f"{label} {scores[key]:.3f}" for key, label in SCORES.items() if isinstance(scores.get(key), float)]
    parts += [f"{scores[key]} {key}" for key in ("fixed", "rerouted") if scores.get(key)]
    parts += [f"{scores.get('changed')} of {scores['compared']} others changed"] if scores.get("compared") else []
    return ", ".join(parts) or None
