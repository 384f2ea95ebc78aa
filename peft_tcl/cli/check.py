"""Find the tasks that take each other's requests, and exit with status 1 if any takes too many.

peft-tcl check bank                     # an estimate, with no data
peft-tcl check bank --data held_out/    # a measurement
"""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.tasks import require_bank
from ..chat.prompts import Prompt
from ..dialogue.names import SPLITS, STREAMS
from ..evaluation.interference import MAX_LOST, MAX_TAKEN, Routes, can_estimate, estimated, measured, neighbours
from ..formats.state_tracking.dialogues import Dialogue
from ..routing.router import Router
from . import flags
from .output import Result, printable, table
from .sources import load_tasks, request_in

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    parser.add_argument("--data", metavar="SOURCE", help=f"real requests with their tasks, from {flags.SOURCE_HELP}")
    parser.add_argument("--split", choices=SPLITS, default="test", help="of a stream or Hub dataset (default: test)")
    limits = {
        "--max-taken": (MAX_TAKEN, "the share of a task's requests that any one other task may take"),
        "--max-lost": (MAX_LOST, "the share that all the others may take together"),
    }
    for flag, (default, text) in limits.items():
        parser.add_argument(
            flag, type=flags.share, default=default, metavar="SHARE", help=f"{text} (default: {default})"
        )
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    if not args.data and (args.data_dir or args.mode):
        raise ValueError("--data-dir and --mode describe --data. Pass that too, or leave them out.")
    given = load_tasks(args.data, args, {args.split: args.max_examples}, ("task", "prompt")) if args.data else None
    model, tokenizer = flags.load(args.bank, args)
    router = Router(model, tokenizer)
    bank = require_bank(model)
    if router.tasks.single_model:
        raise ValueError("All tasks of this bank share one model, so none takes requests. Use `peft-tcl evaluate`.")
    asked = args.tasks or (bank.task_names if given is None or args.data in STREAMS else list(given))
    for task in asked:
        bank.index_of(task)
    found: dict[str, Routes] = {}
    able = set(can_estimate(bank))
    for task in asked:
        if given is not None:
            rows = given.get(task, {}).get(args.split, ())
            found[task] = measured(router, task, [each for row in rows for each in _requests(row)])
        elif task in able:
            found[task] = estimated(router, task, args.max_examples, args.seed)
    found = {task: routes for task, routes in found.items() if routes.requests}
    if not found:
        raise ValueError(f"There are no requests to check for {asked}. Pass some of theirs as --data.")
    unchecked = [task for task in args.tasks or bank.task_names if task not in found]
    return _result(found, unchecked, args)


def _requests(row: Dialogue | Mapping[str, str]) -> Iterator[Prompt]:
    """A prompt, or a conversation up to each of the user's turns."""
    if isinstance(row, Dialogue):
        yield from [user.text for user, _ in row.exchanges()][:1]
    elif isinstance(request := request_in(row), str):
        yield request
    else:
        yield from (request[: index + 1] for index, turn in enumerate(request) if turn["role"] == "user")


def _result(found: Mapping[str, Routes], unchecked: list[str], args: Namespace) -> Result:
    faults = [fault for task, routes in found.items() for fault in routes.faults(task, args.max_taken, args.max_lost)]
    rows = [
        [
            task,
            routes.requests,
            100 * routes.lost,
            ", ".join(f"{other} {100 * share:.1f}" for other, share in [*routes.taken.items()][:3]),
        ]
        for task, routes in found.items()
    ]
    title = "Measured on your requests" if args.data else "Estimated with no data"
    lines = [f"{title} (%)", table(["task", "requests", "go elsewhere", "mostly to"], rows), ""]
    lines += [printable(f"Not checked, for lack of requests: {unchecked}. Pass some as --data.")] * bool(unchecked)
    lines += map(printable, faults or [f"No task takes over {args.max_taken:.1%} of another's requests."])
    tasks = {task: {**vars(routes), "lost": routes.lost} for task, routes in found.items()}
    data = {"measured": bool(args.data), "passed": not faults, "faults": faults, "tasks": tasks, "unchecked": unchecked}
    return Result(data, lines, status=1 if faults else 0)


def warn_of_interference(model: PeftModel, tokenizer: PreTrainedTokenizerBase, new: Iterable[str]) -> None:
    """Log what `check` would say of the `new` tasks and those older ones that are most like them."""
    bank = require_bank(model)
    new = list(new)
    if getattr(bank.config, "single_model", False) or not (older := neighbours(bank, new)):
        return
    logger.info(f"Checking whether the new tasks take requests from {older}.")
    router = Router(model, tokenizer)
    faults = []
    for task in older:
        routes = estimated(router, task)
        taken = {other: share for other, share in routes.taken.items() if other in new}
        faults += Routes(routes.requests, taken, routes.examples).faults(task)
    for fault in faults:
        logger.warning(printable(f"By an estimate, {fault} See `peft-tcl check`."))
