"""Print the examples of a stream or of your own file, as JSON Lines.

peft-tcl data sgd --mode dst --split test
peft-tcl data sgd --mode stateful --tasks sgd_alarm
peft-tcl data tickets.csv --prompt-column Question
peft-tcl data traffic.jsonl --discover-tasks
"""

from __future__ import annotations

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..chat.layouts import OPTIONS
from ..dialogue.names import SPLITS, STATEFUL, STREAMS
from ..dialogue.user_files import dialogue_record
from . import discovery, flags
from .output import Result, as_json
from .sources import chosen_tasks, load_tasks, read_rows

if TYPE_CHECKING:
    from ..data.discovery.api import Discovery

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--split", choices=SPLITS, default="train", help="of a stream or Hub dataset (default: train)")
    flags.add_data_options(parser)
    discovery.add_arguments(parser)
    parser.add_argument("--from", dest="bank", metavar="BANK", help="with --discover-tasks, recognise its tasks")
    parser.add_argument("--router-encoder", metavar="NAME", help="with --discover-tasks, the encoder of requests")


def run(args: Namespace) -> Result:
    found = discovery.discover(args, args.source)
    if found:
        logger.info("\n".join(discovery.found_lines(found, update=True)))
        parts = _found_rows(found, args)
    elif args.bank or args.router_encoder:
        raise ValueError("--from and --router-encoder are for --discover-tasks. Pass that too, or leave them out.")
    elif args.source in STREAMS or args.tasks or args.max_examples or args.data_dir or args.mode:
        tasks = load_tasks(args.source, args, {args.split: args.max_examples})
        parts = [splits[args.split] for splits in tasks.values()]
    else:
        parts = [read_rows(args.source, args, split=args.split)]
    rows = (dialogue_record(row) if args.mode == STATEFUL else _record(row) for part in parts for row in part)
    return Result(None, (as_json(row, indent=None) for row in rows))


def _found_rows(found: Discovery, args: Namespace) -> list[Iterable[Any]]:
    if args.tasks or args.max_examples:
        tasks = chosen_tasks(found.tasks(), args.source, args, {"train": args.max_examples})
        return [splits["train"].remove_columns("place") for splits in tasks.values()]
    return [({name: cell for name, cell in row.items() if name != "place"} for row in found.rows())]


def _record(row: Mapping[str, object]) -> dict[str, object]:
    """A row as a line of a log has it: a conversation as JSON, not as text, and without another layout's columns."""
    record = {name: value for name, value in row.items() if value is not None}
    for name in record.keys() & {"messages", *OPTIONS}:
        with suppress(ValueError):
            record[name] = json.loads(str(record[name]))
    return record
