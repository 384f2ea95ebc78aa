"""Print the examples of a stream or of your own file, as JSON Lines.

peft-tcl data sgd --mode dst --split test
peft-tcl data sgd --mode stateful --tasks sgd_alarm
peft-tcl data tickets.csv --prompt-column Question
"""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import suppress

from ..chat.layouts import OPTIONS
from ..dialogue.names import SPLITS, STATEFUL, STREAMS
from ..dialogue.user_files import dialogue_record
from . import flags
from .output import Result, as_json
from .sources import load_tasks, read_rows


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--split", choices=SPLITS, default="train", help="of a stream or Hub dataset (default: train)")
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    if args.source in STREAMS or args.tasks or args.max_examples or args.data_dir or args.mode:
        tasks = load_tasks(args.source, args, {args.split: args.max_examples})
        parts = [splits[args.split] for splits in tasks.values()]
    else:
        parts = [read_rows(args.source, args, split=args.split)]
    rows = (dialogue_record(row) if args.mode == STATEFUL else _record(row) for part in parts for row in part)
    return Result(None, (as_json(row, indent=None) for row in rows))


def _record(row: Mapping[str, object]) -> dict[str, object]:
    """A row as a line of a log has it: a conversation as JSON, not as text, and without another layout's columns."""
    record = {name: value for name, value in row.items() if value is not None}
    for name in record.keys() & {"messages", *OPTIONS}:
        with suppress(ValueError):
            record[name] = json.loads(str(record[name]))
    return record
