"""Turn `--data` and its companions into tasks."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from .. import dialogue
from ..chat.messages import checked_messages
from ..chat.notes import Notes
from ..chat.prompts import Prompt
from ..chat.records import conversation_of
from ..dialogue.names import STATEFUL, STATEFUL_STREAMS, STREAMS
from ..formats.state_tracking.dialogues import DialogueSet
from ..utils.seeds import sampled
from .flags import COLUMNS

if TYPE_CHECKING:
    from datasets import Dataset

    from ..data.server_record import Choice

Examples: TypeAlias = "Dataset | list[dialogue.Dialogue]"
Tasks: TypeAlias = "dict[str, dict[str, Dataset]]"  # task, then split

STATEFUL_COMMANDS = ("train", "correct", "evaluate", "data", "prototypes", "benchmark", "check", "calibrate")
OPTIONAL = {"tasks": ("task",), "correct": ("task", "completion")}  # the columns that a command can do without
EXCHANGES: dict[str, Choice] = {"calibrate": "sample", "evaluate": "sample", "correct": "corrections"}  # of a record


def read_rows(source: str, args: Namespace, required: Sequence[str] = COLUMNS, split: str = "train") -> Dataset:
    """The rows of the user's file, folder or Hub dataset. `train` skips broken ones; it and `evaluate` get `place`."""
    from ..data import read_examples

    wanted = [name for name in OPTIONAL.get(args.command, ()) if name not in required]
    columns = {name: getattr(args, f"{name}_column", None) for name in (*required, "messages", *wanted)}
    optional = ("dialogue_id", "kind") if "completion" in required else wanted
    return read_examples(
        source,
        split=split,
        columns={name: column for name, column in columns.items() if column},
        required=required,
        optional=optional,
        encoding=args.encoding,
        skip_broken=args.command == "train",
        places=args.command in ("train", "evaluate", "calibrate", "correct"),
        exchanges=EXCHANGES.get(args.command, "all"),
    )


def request_in(row: Mapping[str, str]) -> Prompt:
    """A row's prompt, or its conversation up to the assistant's last turn if it ends with one."""
    if not row.get("messages"):
        return row["prompt"]
    turns = json.loads(row["messages"])
    messages = checked_messages(turns if "role" in turns[0] else conversation_of(row, Notes(), "").messages)
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def load_tasks(
    source: str, args: Namespace, caps: Mapping[str, int | None], required: Sequence[str] = COLUMNS
) -> Tasks:
    """Task, then split, then examples, for the splits in `caps`. A file has no splits, and serves as the first.

    Under `--mode stateful` the examples are `DialogueSet`s.
    """
    if source in STATEFUL_STREAMS and args.mode is None:
        args.mode = STATEFUL
    is_stateful = args.mode == STATEFUL
    if is_stateful and args.command not in STATEFUL_COMMANDS:
        raise ValueError(f"`{args.command}` has no --mode stateful. Use `train`, then `evaluate` or `chat`.")
    if source in STREAMS:
        load = dialogue.load_dialogues if is_stateful else partial(dialogue.load_stream, mode=args.mode)
        stream = load(source, args.data_dir, tasks=args.tasks, max_examples=caps, seed=args.seed)
        return {task: {split: _as_examples(splits[split]) for split in caps} for task, splits in stream.items()}

    from ..data import split_by_task
    from ..data.server_record import has_record

    split = next(iter(caps))
    if args.data_dir or (args.mode and not is_stateful):
        refused = "--data-dir is" if is_stateful else "--data-dir and --mode are"
        raise ValueError(f"{refused} for a stream, and {source!r} is none of {list(STREAMS)}.")
    if is_stateful:
        tasks = dialogue.read_dialogues(source, encoding=args.encoding)
    elif EXCHANGES.get(args.command) == "sample" and not args.task_column and has_record(Path(source).expanduser()):
        tasks = {"": read_rows(source, args, ("prompt", "completion"), split)}  # A record has no labels.
    else:
        tasks = split_by_task(read_rows(source, args, required, split))
    return chosen_tasks({task: {split: examples} for task, examples in tasks.items()}, source, args, caps)


def chosen_tasks(
    tasks: Mapping[str, Mapping[str, Examples]], source: str, args: Namespace, caps: Mapping[str, int | None]
) -> Tasks:
    """Those that `--tasks` names, with no more examples of a split than its cap."""
    unknown = [task for task in args.tasks or () if task not in tasks]
    if unknown:
        raise ValueError(f"Unknown task {unknown[0]!r}. {source} has {list(tasks)}; pass some of those to --tasks.")
    return {
        task: {
            split: _as_examples(_sample(examples, caps[split], f"{args.seed}/{task}"))
            for split, examples in tasks[task].items()
        }
        for task in args.tasks or tasks
    }


def has_chat_logs(tasks: Tasks) -> bool:
    return any("messages" in getattr(splits["train"], "column_names", ()) for splits in tasks.values())


def _as_examples(examples: Examples) -> Examples:
    return DialogueSet(examples) if isinstance(examples, list) else examples


def _sample(dataset: Examples, cap: int | None, seed: str) -> Examples:
    if cap is None or cap >= len(dataset):
        return dataset
    kept = sorted(sampled(range(len(dataset)), cap, seed))
    return [dataset[index] for index in kept] if isinstance(dataset, list) else dataset.select(kept)
