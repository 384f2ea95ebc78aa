"""Find from which confidence each task's answers are proved right, and store that in the bank.

peft-tcl calibrate bank --data held_out/ --precision 0.95

The examples must be ones that the bank has not learned. They need no task labels.
"""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from accelerate import Accelerator
from transformers import PreTrainedTokenizerBase

from ..bank.calibration import Calibration
from ..bank.files import check_new_folder
from ..bank.loading import locate, open_bank, own_tokenizer
from ..bank.saving import save_bank
from ..bank.tasks import Bank, HasModules, require_bank
from ..dialogue.names import SPLITS, STATEFUL, STREAMS
from ..evaluation.calibration import PRECISION, RISK, calibrate, check_targets, check_unlearned
from ..evaluation.prediction import Row
from ..evaluation.validity import void_calibrations
from ..utils.locks import locked_by_run
from . import devices, flags
from .learned import tasks_corrected_from
from .output import Result, printable, table
from .sources import load_tasks

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    flags.add_quantize(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help=f"held-out examples: {flags.SOURCE_HELP}")
    split = "of a stream or Hub dataset (default: validation)"
    parser.add_argument("--split", choices=SPLITS, default="validation", help=split)
    precision = f"the least share of right answers, among those that pass (default: {PRECISION})"
    parser.add_argument("--precision", type=flags.share, default=PRECISION, metavar="P", help=precision)
    risk = f"the chance that unlucky examples lead to less precision (default: {RISK})"
    parser.add_argument("--risk", type=flags.share, default=RISK, metavar="P", help=risk)
    parser.add_argument("--output-dir", metavar="DIR", help="save the result as a new bank, and leave BANK as it is")
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    check_targets(args.precision, args.risk)
    if not args.output_dir:
        flags.check_changeable(args.bank)
    folder = locate(args.bank)
    output = args.output_dir or args.bank
    examples = _examples(args)
    accelerator = Accelerator(cpu=devices.on_cpu(args))
    with locked_by_run(output, accelerator.is_main_process):
        if args.output_dir:
            check_new_folder(output)
        model, tokenizer = flags.load_as_served(str(folder), args)
        bank = require_bank(model)
        check_uncorrected(args.data, bank, tokenizer)
        if args.max_examples and args.data != "-":  # A sample has no block.
            check_unlearned(bank, bank.task_names, _examples(Namespace(**vars(args) | {"max_examples": None})))
        targets = {"precision": args.precision, "risk": args.risk}
        found = calibrate(model, tokenizer, examples, **targets, accelerator=accelerator, progress=True)
        if accelerator.is_main_process:
            # --router-encoder is for this run.
            bank.config.router_encoder = open_bank(folder).bank.config.router_encoder
            save_bank(model, output, own_tokenizer(tokenizer))
    lines = list(calibration_lines(found))
    if any(each.threshold is not None for each in found.values()):
        lines.append("This holds only for unlearned examples. A random sample of learned ones goes unnoticed.")
    return Result({"bank": output, "tasks": calibration_data(found)}, lines)


def _examples(args: Namespace) -> list[Row]:
    tasks = load_tasks(args.data, args, {args.split: args.max_examples})
    if args.mode == STATEFUL:
        raise ValueError("A threshold is for requests as the server gets them. Pass chat logs, and no --mode stateful.")
    learned = open_bank(locate(args.bank)).bank.task_names if args.data in STREAMS and not args.tasks else list(tasks)
    return [row for task, splits in tasks.items() if task in learned for row in splits[args.split]]


def check_uncorrected(source: str, bank: Bank, tokenizer: PreTrainedTokenizerBase) -> None:
    for task in tasks_corrected_from(source, bank, tokenizer):
        raise ValueError(f"Task {task!r} was corrected from {source}, which so can prove nothing. Use other days.")


def warn_of_void_thresholds(model: HasModules) -> None:
    for task, reason in void_calibrations(model).items():
        logger.warning(printable(f"The threshold of {task!r} no longer holds: {reason}. Run `peft-tcl calibrate`."))


def calibration_data(found: Mapping[str, Calibration]) -> dict[str, dict[str, object]]:
    return {
        task: {key: value for key, value in asdict(each).items() if key != "others"} for task, each in found.items()
    }


def calibration_lines(found: Mapping[str, Calibration]) -> Iterator[str]:
    body = [
        [task, each.answers, None, None, None, 0.0]
        if each.threshold is None
        else [task, each.answers, f"{each.threshold:.3g}", each.accepted, each.right, 100 * each.coverage]
        for task, each in found.items()
    ]
    yield table(["task", "answers", "threshold", "accepted", "right", "coverage (%)"], body)
    yield ""
    for task, each in found.items():
        if each.threshold is None and each.needed is None:
            yield printable(f"{task!r} is too often wrong even when it is sure. Train it further, or correct it.")
        elif each.threshold is None:
            yield printable(f"{task!r} needs examples for about {each.needed} more answers.")
    proved = [each for each in found.values() if each.threshold is not None]
    if not proved:
        yield "No task has a threshold, so a server with an upstream would answer nothing itself."
        return
    precision = min(each.precision for each in proved)
    risk = max(each.risk for each in proved)
    yield (
        f"On requests like these, at least {100 * precision:g}% of a task's accepted answers are right. "
        f"The chance that this is untrue of a task is at most {100 * risk:g}%."
    )
