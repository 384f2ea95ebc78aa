"""Learn three synthetic domains in turn, then route and answer unseen requests."""

from __future__ import annotations

import logging
import tempfile
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from transformers import set_seed

from ..bank.files import check_new_folder
from ..bank.loading import DEFAULT_BASE_MODEL, new_bank
from ..bank.saving import save_bank
from ..dialogue.synthetic import synthetic_tasks
from ..evaluation.evaluator import evaluate
from ..evaluation.prediction import Options
from ..evaluation.scores import average_over_tasks
from ..methods import METHODS
from ..routing.router import Router
from . import devices, flags
from .output import Result, printable, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_BASE_MODEL, help="the base model (default: %(default)s)")
    parser.add_argument("--output-dir", metavar="DIR", help="keep the bank there")
    parser.add_argument("--max-steps", type=flags.count, default=70, help="steps for each task (default: %(default)s)")
    parser.add_argument("--seed", type=flags.at_least(0), default=42, help="seeds the data and the training")
    devices.add_arguments(parser)


@contextmanager
def _quiet() -> Iterator[None]:
    """The demo chose its own data and settings, so a library's warning about them is nothing a user could act on."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@_quiet()
def run(args: Namespace) -> Result:
    from ..training.reporting import report_by_task

    if args.output_dir:
        check_new_folder(args.output_dir)
    set_seed(args.seed)
    tasks = synthetic_tasks(args.seed)
    method = METHODS["tcl"]
    model, tokenizer = new_bank(args.model, method.make_config(), "tcl", **devices.placement(args))
    held_out = []
    rows = []
    matrix = []

    with tempfile.TemporaryDirectory() as scratch:
        recipe = {"max_steps": args.max_steps, "per_device_train_batch_size": 6, "logging_strategy": "no"}
        options = devices.training_options(args, recipe)
        arguments = method.make_arguments(scratch, False, seed=args.seed, disable_tqdm=False, **options)
        trainer = method.make_trainer(model, arguments, tokenizer)
        report_by_task(trainer, Path(scratch))
        for task, splits in tasks.items():
            trainer.train_task(task, splits["train"])
            held_out += splits["test"].to_list()
            evaluation = evaluate(Router(model, tokenizer), held_out, Options(max_new_tokens=12))
            scores = evaluation.scores
            matrix.append([scores[name]["routed"]["exact_match"] if name in scores else None for name in tasks])
    if args.output_dir:
        save_bank(model, args.output_dir)

    average = average_over_tasks(scores)["routed"]
    rows = evaluation.rows
    samples = [{key: row[key] for key in ("prompt", "routed_task", "routed_prediction")} for row in rows[::15]]
    data = {"data": "synthetic", "tasks": list(tasks), "scores": matrix, **average, "samples": samples}
    return Result(
        data,
        [
            "Held-out synthetic requests answered exactly right (%), with no task given:\n",
            table(["after learning", *tasks], [[task, *row] for task, row in zip(tasks, matrix, strict=True)]),
            "\nSome of those requests:\n",
            *(printable("  {prompt:<42} [{routed_task}] {routed_prediction}".format(**row)) for row in samples),
            f"\nOf {len(rows)} synthetic requests, {average['routing_accuracy']:.1f}% went to the right task and "
            f"{average['exact_match']:.1f}% were answered exactly right.",
        ],
    )
