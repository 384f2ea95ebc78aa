"""Score a bank on test examples, with the task known and with the task routed.

peft-tcl evaluate bank --data test.jsonl
peft-tcl evaluate bank --data clinc150 --json
"""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from accelerate import Accelerator
from peft import PeftModel

from ..bank.tasks import require_bank
from ..dialogue.names import SPLITS, STREAMS
from ..evaluation.coverage import Confusion, Coverage, confusions, coverage
from ..evaluation.evaluator import evaluate
from ..evaluation.prediction import Options
from ..evaluation.scores import average_over_tasks
from ..routing.router import Router
from ..utils.files import write_whole
from . import devices, flags
from .output import Result, as_json, printable, table
from .sources import Tasks, load_tasks

logger = logging.getLogger(__name__)

SHOWN_CONFUSIONS, WIDTH = 8, 100


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--split", choices=SPLITS, default="test", help="of a stream or Hub dataset (default: test)")
    flags.add_scorer(parser)
    parser.add_argument("--output-dir", metavar="DIR", help="write predictions.jsonl there")
    flags.add_generation(parser)
    flags.add_unconstrained(parser)
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    predictions_file = Path(args.output_dir, "predictions.jsonl") if args.output_dir else None
    if predictions_file and predictions_file.exists():
        raise ValueError(f"{predictions_file} exists already. Remove it, or pass another --output-dir.")
    tasks = load_tasks(args.data, args, {args.split: args.max_examples})
    accelerator = Accelerator(cpu=devices.on_cpu(args))
    model, tokenizer = flags.load(args.bank, args)
    learned = _learned(tasks, model, args)
    rows = [row for task in learned for row in tasks[task][args.split]]
    if not rows:
        raise ValueError(f"{args.data} has no {args.split} examples of the bank's tasks. Pass another --split.")
    _warn_of_overlap(model, {task: tasks[task] for task in learned}, args)
    if predictions_file:
        predictions_file.parent.mkdir(parents=True, exist_ok=True)

    options = Options(
        **flags.generation_options(args, model),
        constrained=not args.unconstrained,
        routing=flags.routing_options(args),
        scorer=flags.scorer_for(args, rows[0]),
    )
    evaluation = evaluate(Router(model, tokenizer, accelerator=accelerator, progress=True), rows, options)
    rows = evaluation.rows
    if predictions_file and accelerator.is_main_process:
        write_whole(predictions_file, (as_json(row, indent=None) + "\n" for row in rows))

    scores = evaluation.scores
    average = average_over_tasks(scores)
    lines = []
    for setting in ("known", "routed"):
        metrics = list(average[setting])
        if not metrics:
            continue
        body = [[task, entry["examples"], *map(entry[setting].get, metrics)] for task, entry in scores.items()]
        body.append(["average", len(rows), *average[setting].values()])
        title = f"With the task {setting} (%{'; the loss in nats' if 'completion_loss' in metrics else ''})"
        lines += [title, table(["task", "examples", *metrics], body, decimals=3 if setting == "known" else 1), ""]
    outcomes = evaluation.outcomes
    covered = coverage(outcomes)
    confused = confusions(outcomes)
    lines += [*_coverage_lines(covered, all(each.is_ranked for each in outcomes)), *_confusion_lines(confused)]
    return Result(
        {"examples": len(rows), **average, "tasks": scores, "coverage": covered, "confusions": confused}, lines[:-1]
    )


def _warn_of_overlap(model: PeftModel, tasks: Tasks, args: Namespace) -> None:
    from ..training.overlap import warn_of_recorded_overlap

    whole = load_tasks(args.data, args, {args.split: None}) if args.max_examples else tasks  # a sample has no block
    for task in tasks:
        warn_of_recorded_overlap(require_bank(model), task, whole[task][args.split])


def _coverage_lines(covered: Sequence[Coverage], of_all: bool) -> list[str]:
    body = [[f"{each['least_confidence']:.4g}", each["answered"], each["accuracy"]] for each in covered]
    title = f"If only the confident {'requests are answered' if of_all else 'calls are made'} (%)"
    header = ["confidence of at least", "answered", "right"]
    return [title, table(header, body), ""] if body else []


def _confusion_lines(confused: Sequence[Confusion]) -> list[str]:
    lines = ["Requests that went to another task"] if confused else []
    for each in confused[:SHOWN_CONFUSIONS]:
        lines.append(printable(f"{each['count']:>5}  {each['task']} -> {each['routed_task'] or '(no match)'}"))
        lines += [printable(f"         {'...' * (len(text) > WIDTH)}{text[-WIDTH:]}") for text in each["examples"]]
    more = len(confused[SHOWN_CONFUSIONS:])
    if more:
        lines.append(f"--json has {more} more pair(s) of tasks.")
    return [*lines, ""] if lines else []


def _learned(tasks: Tasks, model: PeftModel, args: Namespace) -> list[str]:
    """The tasks to evaluate. A bank may have learned only part of a stream, but a file is meant whole."""
    learned = model.task_names
    unknown = [task for task in tasks if task not in learned]
    if unknown and (args.data not in STREAMS or args.tasks or len(unknown) == len(tasks)):
        raise ValueError(
            f"Unknown task {unknown[0]!r} in {args.data}. The bank has {learned}; train the others first, or choose "
            "with --tasks."
        )
    if unknown:
        logger.info(f"Leaving out {len(unknown)} tasks of {args.data} that the bank has not learned.")
    return [task for task in tasks if task in learned]
