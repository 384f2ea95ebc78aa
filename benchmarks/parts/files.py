"""Chat logs on disk, and finished work that a later run reads back."""

import json
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

from datasets import Dataset

from peft_tcl.utils.files import write_whole


def read_lines(path: Path) -> list[dict]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def sampled_logs(folder: Path, service: str, split: str, limit: int) -> list[dict]:
    """A seeded sample of one service's conversations, from the output of a converter in examples/."""
    logs = read_lines(folder / split / f"{service}.jsonl")
    return Random(0).sample(logs, min(limit, len(logs)))


def as_dataset(logs: list[dict]) -> Dataset:
    return Dataset.from_list([{column: json.dumps(value) for column, value in log.items()} for log in logs])


def kept(path: Path, make: Callable[[], Any]) -> Any:
    """What `make` gives, which a later run reads back."""
    if not path.exists():
        write_whole(path, [json.dumps(make())])
    return json.loads(path.read_bytes())


def require_same_settings(work: Path, settings: dict[str, object]) -> None:
    """Refuse a folder whose first run had others."""
    if kept(work / "settings.json", lambda: settings) != settings:
        raise SystemExit(f"{work} holds work that was made with other settings.")
