"""`--discover-tasks`: sort the rows of `--data` into tasks, and show what was found."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..dialogue.names import STREAMS
from . import flags
from .holdout import Holdout
from .output import Result, printable, table
from .sources import read_rows

if TYPE_CHECKING:
    from datasets import Dataset

    from ..data.discovery.api import Discovery

WIDTH = 100  # of a sample request
SHOWN_TOOLS = 6
SHOWN_SMALL_GROUPS = 10


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("logs with no labels")
    group.add_argument(
        "--discover-tasks", action="store_true", help="find the tasks, and ignore file names and any task column"
    )
    group.add_argument(
        "--min-conversations", type=flags.count, metavar="N", help="how many make a new task (default: 10)"
    )


def discover(
    args: Namespace,
    source: str,
    validation: str | None = None,
    saved_in: Path | None = None,
    holdout: Holdout | None = None,
) -> Discovery | None:
    """None without the flag. A stopped run has its sorting `saved_in` a folder."""
    from ..data.discovery.api import MIN_CONVERSATIONS, TRAIN, Discovery

    if not args.discover_tasks:
        if args.min_conversations:
            raise ValueError("--min-conversations is for --discover-tasks. Pass that too, or leave it out.")
        return None
    refused = [name for name in ("task_column", "mode", "data_dir") if getattr(args, name)]
    if refused:
        raise ValueError(f"--{refused[0].replace('_', '-')} does not go with --discover-tasks. Leave one of them out.")
    splits = {TRAIN: _unlabelled(source, args, getattr(args, "split", TRAIN))}
    if holdout:
        splits[TRAIN] = holdout.rest_of(splits[TRAIN])
    if validation:
        splits["validation"] = _unlabelled(validation, args, "validation")
    return Discovery(splits, args.bank, args.min_conversations or MIN_CONVERSATIONS, args.router_encoder, saved_in)


def _unlabelled(source: str, args: Namespace, split: str) -> Dataset:
    if source in STREAMS:
        raise ValueError(
            f"The stream {source!r} has its tasks already. To sort it anew, save `peft-tcl data {source}` as a file."
        )
    # `data` reads as `train` does, so that it prints the very rows which that would learn.
    return read_rows(source, Namespace(**vars(args) | {"command": "train"}), ("prompt", "completion"), split)


def with_found_tasks(result: Result, found: Discovery | None, update: bool) -> Result:
    """A command's result, after a table of the tasks."""
    if found is None:
        return result
    assert isinstance(result.data, dict)
    data = {**result.data, "discovered": {name: asdict(group) for name, group in found.groups.items()}}
    return Result(data, [*found_lines(found, update), "", *result.lines], result.status)


def found_lines(found: Discovery, update: bool) -> list[str]:
    from ..data.discovery.summary import counted

    small = [name for name, group in found.groups.items() if group.status == "too small"]
    small.sort(key=lambda name: -found.groups[name].conversations)
    names = [name for name, group in found.groups.items() if group.status != "too small"]
    groups = {name: found.groups[name] for name in (*names, *small[:SHOWN_SMALL_GROUPS])}
    body = [[name, group.status, group.conversations, group.turns] for name, group in groups.items()]
    lines = [table(["task", "status", "conversations", "turns"], body), ""]
    for name, group in groups.items():
        more = [f"and {len(group.tools) - SHOWN_TOOLS} more"] if len(group.tools) > SHOWN_TOOLS else []
        lines.append(printable(f"{name}: {', '.join([*group.tools[:SHOWN_TOOLS], *more]) or 'no tools'}"))
        lines += [printable(f"    {text[:WIDTH]}{'...' * (len(text) > WIDTH)}") for text in group.requests]
    known = "" if update else counted(found.groups, "known")
    notes = [f"Not learned without --update: {known}, which the bank knows."] if known else []
    if small:
        notes.append(f"Not learned, as too few for a task: {counted(found.groups, 'too small')}.")
    return [*lines, "", *map(printable, notes)] if notes else lines
