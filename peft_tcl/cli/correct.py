"""Teach a bank a few corrections, with none of its old data, and keep the rest of each task.

peft-tcl correct bank --data mistakes.jsonl

A row has a task, a request and the right reply. With no reply it only says where the request belongs, and the task
`none` says that it belongs nowhere. If too many other answers would change, nothing is saved and the status is 1.
Of a server's record, the corrections are the upstream's replies with which the bank's disagreed.
"""

from __future__ import annotations

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.files import check_new_folder
from ..bank.history import present
from ..bank.loading import locate, open_bank, own_tokenizer
from ..bank.saving import save_bank
from ..bank.tasks import require_bank
from ..chat.messages import checked_messages
from ..dialogue.names import STATEFUL, STREAMS
from ..formats.state_tracking.dialogues import Dialogue
from ..routing.router import Router
from ..routing.turns import user_turns
from ..utils.locks import locked
from ..utils.shell import command_line
from . import devices, flags
from .calibrate import warn_of_void_thresholds
from .output import Result, printable, table
from .sources import load_tasks, read_rows, request_in

if TYPE_CHECKING:
    from datasets import Dataset

    from ..training import CorrectionReport

NONE = "none"


def add_arguments(parser: ArgumentParser) -> None:
    from ..training.correction.guard import MAX_DAMAGE

    flags.add_bank(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help=f"the corrections, from {flags.SOURCE_HELP}")
    parser.add_argument("--task", help=f"the task of all of them, or {NONE}, in place of the data's own")
    parser.add_argument("--eval-data", metavar="SOURCE", help="real examples to measure the damage on")
    damage = f"the share of a task's other answers that may change (default: {MAX_DAMAGE})"
    parser.add_argument("--max-damage", type=flags.share, default=MAX_DAMAGE, metavar="SHARE", help=damage)
    parser.add_argument(
        "--replace-identifiers",
        type=flags.boolean,
        nargs="?",
        const=True,
        metavar="true|false",
        help="learn made-up phone numbers and other identifiers in place of rare ones (default: true)",
    )
    parser.add_argument("--batch-size", type=flags.count, default=8, metavar="N", help="long examples in one pass")
    parser.add_argument("--output-dir", metavar="DIR", help="save the result as a new bank, and leave BANK as it is")
    parser.add_argument("--dry-run", action="store_true", help="report what it would do, and save nothing")
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    from ..assistant import correct_dialogues
    from ..training import ContinualTrainer, ContinualTrainingArguments
    from ..training.correction.routes import check_one_task_each, route_back

    if not (args.output_dir or args.dry_run):
        flags.check_changeable(args.bank)
    folder = locate(args.bank)
    output = args.output_dir or args.bank
    given = _read(args)
    others = _other_examples(args)
    with nullcontext() if args.dry_run else locked(output), tempfile.TemporaryDirectory() as scratch:
        if args.output_dir and not args.dry_run:
            check_new_folder(output)
        model, tokenizer = flags.load(str(folder), args)
        is_stateful = args.mode == STATEFUL
        tasks = _dialogues_by_task(given, model, args) if is_stateful else _by_task(given, model, tokenizer, args)
        given_options = {
            "seed": args.seed,
            "per_device_train_batch_size": args.batch_size,
            "replace_identifiers": args.replace_identifiers,
        }
        arguments = ContinualTrainingArguments(scratch, **devices.training_options(args, given_options))
        trainer = ContinualTrainer(model=model, args=arguments, processing_class=tokenizer)
        if args.eval_data and (lacking := [task for task in tasks if task and task not in others]):
            raise ValueError(f"--eval-data has no examples of {lacking[0]!r}, only of {list(others)}.")
        before = _versions(model)
        correct = partial(correct_dialogues, trainer) if is_stateful else trainer.correct_task
        try:
            check_one_task_each(requests := {task: _user_turns(rows) for task, rows in tasks.items()})
            reports = [
                correct(task, rows, others.get(task), max_damage=args.max_damage) for task, rows in tasks.items()
            ]
            route_back(require_bank(model), requests)
        except (ValueError, FloatingPointError) as error:
            reason, _, changes = str(error).partition("\n")
            raise ValueError(f"{reason} Nothing was saved.\n{changes}".strip()) from error
        if not args.dry_run:
            # --router-encoder is for this run. No rollback would bring the bank's own back.
            require_bank(model).config.router_encoder = open_bank(folder).bank.config.router_encoder
            save_bank(model, output, own_tokenizer(tokenizer))
    warn_of_void_thresholds(model)
    replaced = {task: before[task] for task, number in _versions(model).items() if number != before[task]}
    return _result(reports, None if args.dry_run else output, replaced)


def _user_turns(rows: Dataset | Sequence[Dialogue]) -> list[list[str]]:
    def of(row: Dialogue | Mapping[str, str]) -> list[str]:
        if isinstance(row, Dialogue):
            return [user.text for user, _ in row.exchanges()]
        return [request] if isinstance(request := request_in(row), str) else user_turns(checked_messages(request))

    return [turns for turns in map(of, rows) if turns]


def _versions(model: PeftModel) -> dict[str, int]:
    bank = require_bank(model)
    return {} if bank.why_inseparable() else {task: present(bank, task).number for task in bank.manifest.tasks}


def _read(args: Namespace) -> dict[str, Dataset]:
    """By the name that the data gives their task, which may be blank."""
    from ..data import split_by_task
    from ..data.server_record import has_record

    if args.data in STREAMS or args.tasks or args.max_examples or args.data_dir or args.mode:
        tasks = load_tasks(args.data, args, {"train": args.max_examples}, ("task", "prompt"))
        return {task: splits["train"] for task, splits in tasks.items()}
    if has_record(Path(args.data).expanduser()):  # Each of its corrections is for the task that its request goes to.
        rows = read_rows(args.data, args, required=("prompt",))
        return split_by_task(rows) if "task" in rows.column_names else {"": rows}
    is_several = Path(args.data).is_dir() or Path(args.data).suffix == ".zip"  # whose files' names may be the tasks
    rows = read_rows(args.data, args, required=("task", "prompt") if is_several else ("prompt",))
    return split_by_task(rows) if "task" in rows.column_names else {_file_name(args.data): rows}


def _file_name(source: str) -> str:
    return Path(source).name.partition(".")[0]


def _other_examples(args: Namespace) -> dict[str | None, Dataset]:
    flagged = Namespace(**vars(args) | {"tasks": None})
    tasks = load_tasks(args.eval_data, flagged, {"validation": None}) if args.eval_data else {}
    is_unnamed = args.task and len(tasks) == 1 and list(tasks) == [_file_name(args.eval_data)]
    return {args.task if is_unnamed else task: splits["validation"] for task, splits in tasks.items()}


def _dialogues_by_task(
    given: Mapping[str, Sequence[Dialogue]], model: PeftModel, args: Namespace
) -> dict[str | None, list[Dialogue]]:
    tasks: dict[str | None, list[Dialogue]] = {}
    for name, dialogues in given.items():
        tasks.setdefault(_task_named(args.task or name, model.task_names), []).extend(dialogues)
    return tasks


def _task_named(name: str, known: Sequence[str]) -> str | None:
    if name not in (*known, NONE):
        raise ValueError(f"Unknown task {name!r}. The bank has {known}; name one of those, or {NONE}.")
    return name if name in known else None


def _by_task(
    given: Mapping[str, Dataset], model: PeftModel, tokenizer: PreTrainedTokenizerBase, args: Namespace
) -> dict[str | None, Dataset]:
    """A reply that names no task corrects the one that its request goes to."""
    from datasets import Dataset

    from ..training.correction.examples import request_alone

    known = model.task_names
    file_name = _file_name(args.data)
    tasks: dict[str | None, list[dict[str, str]]] = {}
    for name, rows in given.items():
        name = args.task or name
        is_unnamed = name not in (*known, NONE) and not args.task and name in ("", file_name)
        for row in rows:
            task = None if is_unnamed else _task_named(name, known)
            if is_unnamed and request_alone(row) is None:
                router = Router(model, tokenizer)
                task = router.choose(router.encode([request_in(row)]))[0].task or known[0]
            elif is_unnamed and name:
                raise ValueError(f"{row['place']} has neither a task nor a reply. Give it one, or pass --task.")
            tasks.setdefault(task, []).append(row)
    columns = {column: None for rows in given.values() for column in rows.column_names}
    return {task: Dataset.from_list([columns | row for row in rows]) for task, rows in tasks.items()}


def _result(reports: Sequence[CorrectionReport], output: str | None, replaced: Mapping[str, int]) -> Result:
    """`replaced` has the earlier version of each changed task. A request of no task changes the one that had it."""
    header = [
        "task",
        "corrections",
        "replies fixed",
        "not learned",
        "rerouted",
        "other answers changed",
        "earlier kept",
    ]
    rows = [
        [
            each.task or f"({NONE})",
            each.corrections,
            each.fixed if each.replies else None,
            len(each.unlearned) if each.replies else None,
            each.rerouted,
            f"{each.changed} of {each.compared}" if each.steps else None,
            f"{each.earlier_held} of {each.earlier}" if each.earlier else None,
        ]
        for each in reports
    ]
    lines = [f"Not learned: {place}" for each in reports for place in each.unlearned]
    lines += [line for each in reports for change in each.changes for line in f"Changed: {change}".split("\n")]
    if not any(each.replies for each in reports):
        lines.append("No row has a reply, so only routes were corrected.")
    elif unanswered := sum(each.corrections - each.replies for each in reports if each.task):
        lines.append(f"{unanswered} row(s) do not end in a reply, so only their routes were corrected.")
    if any(each.task is None for each in reports):
        lines.append("Requests of no task are turned away under --threshold or --fallback.")
    if output is None:
        lines.append("Nothing was saved.")
    elif replaced:
        lines.append(f"Saved in {output}. To undo it:")
        lines += [f"  {command_line('tasks rollback', output, task, to=number)}" for task, number in replaced.items()]
    else:
        lines.append(f"The bank in {output} had all of these right already.")
    tasks = [asdict(each) for each in reports]
    data = {"bank": output, "tasks": tasks, "replaced": replaced}
    return Result(data, [table(header, rows), "", *map(printable, lines)])
