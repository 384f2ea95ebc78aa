"""Learn tasks one after another, and save the bank after each.

peft-tcl train --data tasks.jsonl --output-dir bank
peft-tcl train --data more.csv --from bank
"""

from __future__ import annotations

import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from transformers import set_seed

from ..dialogue.names import STREAMS
from ..folders import check_new_folder, holds_adapter, save_bank
from ..methods import METHODS
from ..storage import DEFAULT_BASE_MODEL, load_bank, new_bank
from ..tuners.bank import require_bank
from . import flags
from .output import Result, table
from .sources import load_tasks


def add_arguments(parser: ArgumentParser) -> None:
    methods = "; ".join(f"{name}: {method.description}" for name, method in METHODS.items())
    parser.add_argument("--data", required=True, metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--eval-data", metavar="SOURCE", help="validation examples (a stream brings its own)")
    parser.add_argument("--max-eval-examples", type=flags.at_least(0), metavar="N", help="at most N of them a task")
    parser.add_argument("--output-dir", metavar="DIR", help="where to save the bank (default: that of --from)")
    parser.add_argument("--from", dest="bank", metavar="BANK", help="add the tasks to this saved bank")
    parser.add_argument("--update", action="store_true", help="train known tasks further, and do not skip them")
    parser.add_argument("--model", help=f"the base model's folder or Hub id (default: {DEFAULT_BASE_MODEL})")
    parser.add_argument("--method", choices=METHODS, help=f"{methods} (default: tcl)")
    flags.add_data_options(parser)
    flags.add_training(parser)


def run(args: Namespace) -> Result:
    output = _output_dir(args)
    tasks = _tasks(args)
    model, tokenizer, method = _model(args)
    validated = all(len(splits.get("validation", ())) for splits in tasks.values())
    checkpoints = output / ".checkpoints"
    overrides = {"seed": args.seed, **flags.given(args, flags.TRAINING)}
    arguments = METHODS[method].make_arguments(str(checkpoints), validated, **overrides)
    trainer = METHODS[method].make_trainer(model, arguments, tokenizer)

    def save(task: str | None = None) -> None:
        if arguments.should_save:
            save_bank(model, output)

    try:
        runs = trainer.train_tasks(tasks, update=args.update, after_task=save)
        trainer.accelerator.wait_for_everyone()
    finally:
        if arguments.should_save:
            shutil.rmtree(checkpoints, ignore_errors=True)
    if not holds_adapter(output):
        save()

    trained = {
        task: {"examples": len(tasks[task]["train"]), "steps": run.global_step, **run.metrics}
        for task, run in runs.items()
    }
    data = {
        "bank": str(output),
        "method": method,
        "tasks": model.task_names,
        "trained": trained,
        "skipped": [task for task in tasks if task not in runs],
    }
    keys = ("examples", "steps", "train_runtime", "train_loss", "eval_completion_loss")
    header = ["task", "examples", "steps", "seconds", "training loss", "validation completion loss"]
    summary = table(header, [[task, *map(entry.get, keys)] for task, entry in trained.items()], decimals=3)
    if not runs:
        summary = "Every task in the data is learned already. Pass --update to train them further."
    return Result(data, [summary, f"\nThe bank in {output} has {len(model.task_names)} task(s)."])


def _output_dir(args: Namespace) -> Path:
    if not (args.output_dir or args.bank):
        raise ValueError("There is nowhere to save the bank. Pass --output-dir, or --from to extend a bank in place.")
    output = Path(args.output_dir or args.bank)
    if not (args.bank and Path(args.bank).resolve() == output.resolve()):
        check_new_folder(output)
    return output


def _tasks(args: Namespace) -> dict[str, dict[str, Any]]:
    tasks = load_tasks(args.data, args, {"train": args.max_examples, "validation": args.max_eval_examples})
    if not args.tasks:  # a partial corpus has said which tasks it has no training examples for
        tasks = {task: splits for task, splits in tasks.items() if len(splits["train"])}
    if not tasks:
        raise ValueError(f"{args.data} has no training examples. Pass more of the corpus as --data-dir.")
    if args.eval_data:
        unset = ["tasks"] if args.eval_data in STREAMS else ["tasks", "data_dir", "mode"]
        options = Namespace(**vars(args) | dict.fromkeys(unset))
        for task, splits in load_tasks(args.eval_data, options, {"validation": args.max_eval_examples}).items():
            if task in tasks:
                tasks[task].update(splits)
            elif not args.tasks:
                raise ValueError(f"--eval-data has the task {task!r}, and --data has only {list(tasks)}.")
    return tasks


def _model(args: Namespace) -> tuple[Any, Any, str]:
    shape = flags.given(args, flags.TUNER)
    set_seed(args.seed)
    if not args.bank:
        method = args.method or "tcl"
        return *new_bank(args.model or DEFAULT_BASE_MODEL, METHODS[method].make_config(**shape), method), method

    model, tokenizer = load_bank(args.bank, args.model)
    manifest = require_bank(model).manifest
    # A bank made in Python records no method, and takes any method's training recipe.
    usual = next(name for name, method in METHODS.items() if isinstance(model.active_peft_config, method.tuner))
    saved = {"method": manifest.info.get("method") or args.method or usual, **vars(model.active_peft_config)}
    for key, value in {"method": args.method, **shape}.items():
        if value not in (None, saved.get(key)):
            flag = "--" + key.replace("_", "-")
            raise ValueError(f"The bank was made with {flag} {saved.get(key)}, which cannot change. Leave {flag} out.")
    return model, tokenizer, saved["method"]
