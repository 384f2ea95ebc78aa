"""Turn `--data` and its companions into tasks."""

from __future__ import annotations

import random
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from ..dialogue.names import STREAMS
from .flags import COLUMNS


def read_rows(source: str, args: Namespace, required: Sequence[str] = COLUMNS, split: str = "train") -> Any:
    """The rows of the user's file, folder or Hub dataset."""
    from ..data import read_examples

    columns = {name: getattr(args, f"{name}_column", None) for name in required}
    optional = ("dialogue_id", "kind") if "completion" in required else ()
    return read_examples(
        source,
        split=split,
        columns={name: column for name, column in columns.items() if column},
        required=required,
        optional=optional,
        encoding=args.encoding,
    )


def load_tasks(source: str, args: Namespace, caps: Mapping[str, int | None]) -> dict[str, dict[str, Any]]:
    """Task, then split, then examples, for the splits in `caps`. A file has no splits, and serves as the first."""
    if source in STREAMS:
        from ..dialogue import load_stream

        stream = load_stream(source, args.data_dir, mode=args.mode, tasks=args.tasks, max_examples=caps, seed=args.seed)
        return {task: {split: splits[split] for split in caps} for task, splits in stream.items()}

    from ..data import split_by_task

    if args.data_dir or args.mode:
        raise ValueError(f"--data-dir and --mode are for a stream, and {source!r} is none of {list(STREAMS)}.")
    split, cap = next(iter(caps.items()))
    tasks = split_by_task(read_rows(source, args, split=split))
    if unknown := [task for task in args.tasks or () if task not in tasks]:
        raise ValueError(f"Unknown task {unknown[0]!r}. {source} has {list(tasks)}; pass some of those to --tasks.")
    return {task: {split: _sample(tasks[task], cap, f"{args.seed}/{task}")} for task in args.tasks or tasks}


def _sample(dataset: Any, cap: int | None, seed: str) -> Any:
    if cap is None or cap >= len(dataset):
        return dataset
    return dataset.select(sorted(random.Random(seed).sample(range(len(dataset)), cap)))
