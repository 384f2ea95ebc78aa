"""Score a bank on test examples, and say whether it may be released.

peft-tcl evaluate bank --data test.jsonl --output-dir report
peft-tcl evaluate candidate --data test/ --baseline bank --min-score exact_calls=85
peft-tcl evaluate bank --data clinc150 --json

With --baseline, --min-score or --max-score, a bank that fails ends with status 1.
"""

from __future__ import annotations

import logging
import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from ..bank.loading import locate, open_bank
from ..bank.tasks import require_bank
from ..benchmark.summary import METRICS
from ..dialogue.names import SPLITS, STATEFUL, STREAMS
from ..evaluation.calibration import callers_of, check_unlearned, handover
from ..evaluation.evaluator import Evaluation, evaluate
from ..evaluation.gate import MAX_DROP, broken_promise, compare, faults
from ..evaluation.prediction import Options, Row, without_labels
from ..evaluation.report import Summary, render_report, summarise
from ..evaluation.scores import LOWER_IS_BETTER
from ..evaluation.validity import calibrations
from ..overlap.search import warn_of_recorded_overlap, warn_of_unknown_data
from ..routing.router import Router
from ..utils.files import write_whole
from . import devices, flags
from .calibrate import check_uncorrected, warn_of_void_thresholds
from .evaluation_tables import evaluation_lines
from .output import Result, as_json
from .sources import load_tasks

logger = logging.getLogger(__name__)

PREDICTIONS, REPORT = "predictions.jsonl", "report.html"
LIMITED = (*METRICS, "valid_calls", "local_share", "local_precision")


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    flags.add_quantize(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--split", choices=SPLITS, default="test", help="of a stream or Hub dataset (default: test)")
    flags.add_scorer(parser)
    parser.add_argument("--output-dir", metavar="DIR", help=f"write {PREDICTIONS} and {REPORT} there")
    group = parser.add_argument_group("the release gate")
    group.add_argument("--baseline", metavar="BANK", help="fail if any task does worse than under this bank")
    drop = f"a loss of more points fails, even if it may be chance (default: {MAX_DROP:g})"
    group.add_argument("--max-drop", type=flags.at_least(0, float), metavar="POINTS", help=drop)
    limits = {
        "--min-score": "fail below this percentage, such as exact_calls=85",
        "--max-score": "fail above this one, such as needless_calls=2",
    }
    for flag, text in limits.items():
        parse = partial(_limit, is_floor=flag == "--min-score")
        group.add_argument(flag, type=parse, action="extend", nargs="+", default=[], metavar="METRIC=VALUE", help=text)
    flags.add_generation(parser)
    flags.add_unconstrained(parser)
    flags.add_data_options(parser)


def _limit(text: str, is_floor: bool) -> tuple[str, float]:
    metric, _, written = (part.strip() for part in text.partition("="))
    if metric not in LIMITED:
        raise ArgumentTypeError(f"must be METRIC=VALUE, with one of {', '.join(LIMITED)}; got {text}")
    if is_floor == (metric in LOWER_IS_BETTER):
        better, flag = ("lower", "--max-score") if is_floor else ("higher", "--min-score")
        raise ArgumentTypeError(f"a {better} {metric} is better, so limit it with {flag}")
    try:
        value = float(written.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ArgumentTypeError(f"must have a number after the =; got {text}")
    could_be_share = 0 < value < 1 or (value == 1 and is_floor)
    if could_be_share and not written.endswith("%") and metric != "completion_loss":
        raise ArgumentTypeError(f"is a percentage, so write {metric}={100 * value:g} or {metric}={value:g}%")
    return metric, value


def run(args: Namespace) -> Result:
    _check(args)
    accelerator = Accelerator(cpu=devices.on_cpu(args))
    examples = _examples(args, open_bank(locate(args.bank)).bank.task_names)
    evaluation, summary = _of_candidate(examples, args, accelerator)
    if args.baseline:
        router, options = _loaded(args.baseline, examples, args, accelerator)
        unlabelled = examples if args.mode == STATEFUL else without_labels(examples)  # It may lack the newer tasks.
        baseline = evaluate(router, unlabelled, replace(options, scorer=None))
        max_drop = MAX_DROP if args.max_drop is None else args.max_drop
        summary["baseline"] = compare(evaluation.rows, baseline.rows, max_drop)
    if _is_gate(args):
        scores = {**summary["known"], **summary["routed"]}
        if "handover" in summary:
            handed = summary["handover"]
            scores_by_thresholds = {"local_share": handed["local_share"], "local_precision": handed["local_precision"]}
            scores |= {metric: score for metric, score in scores_by_thresholds.items() if score is not None}
        found = faults(scores, dict(args.min_score), dict(args.max_score), summary.get("baseline", ()))
        summary["faults"] = [*found, *summary.get("faults", ())]
        summary["passed"] = not summary["faults"]
    if args.output_dir and accelerator.is_main_process:
        write_whole(Path(args.output_dir, PREDICTIONS), (as_json(row, indent=None) + "\n" for row in evaluation.rows))
        write_whole(Path(args.output_dir, REPORT), [render_report(summary, evaluation, f"{args.bank} on {args.data}")])
    lines = evaluation_lines(summary, all(each.is_ranked for each in evaluation.outcomes))
    return Result(summary, lines, status=0 if summary.get("passed", True) else 1)


def _is_gate(args: Namespace) -> bool:
    return bool(args.baseline or args.min_score or args.max_score)


def _check(args: Namespace) -> None:
    for path in (Path(args.output_dir, name) for name in (PREDICTIONS, REPORT)) if args.output_dir else ():
        if path.exists():
            raise ValueError(f"{path} exists already. Remove it, or pass another --output-dir.")
    if args.max_drop is not None and not args.baseline:
        raise ValueError("--max-drop is a loss against --baseline. Pass that too, or leave it out.")
    if args.baseline:
        open_bank(locate(args.baseline))  # so that a mistake in its name costs no evaluation
        if locate(args.baseline).samefile(locate(args.bank)):
            logger.warning(f"The baseline {args.baseline} is the very bank that is being judged, so none is worse.")


def _examples(args: Namespace, learned: Sequence[str]) -> list[Row]:
    """A bank may have learned only part of a stream, but a file is meant whole."""
    tasks = load_tasks(args.data, args, {args.split: args.max_examples})
    unknown = [task for task in tasks if task not in learned]
    if len(unknown) == len(tasks) and not (args.data in STREAMS or args.tasks or args.mode):
        logger.info(f"{args.data} names none of the bank's tasks, so each example counts for the one it is routed to.")
        return without_labels([row for splits in tasks.values() for row in splits[args.split]])
    if unknown and (args.data not in STREAMS or args.tasks or len(unknown) == len(tasks)):
        raise ValueError(
            f"Unknown task {unknown[0]!r} in {args.data}. The bank has {list(learned)}; train the others first, or "
            "choose with --tasks."
        )
    if unknown:
        logger.info(f"Leaving out {len(unknown)} tasks of {args.data} that the bank has not learned.")
    examples = [row for task, splits in tasks.items() if task in learned for row in splits[args.split]]
    if not examples:
        raise ValueError(f"{args.data} has no {args.split} examples of the bank's tasks. Pass another --split.")
    return examples


def _loaded(bank: str, examples: Sequence[Row], args: Namespace, accelerator: Accelerator) -> tuple[Router, Options]:
    model, tokenizer = flags.load_as_served(bank, args)
    options = Options(
        **flags.generation_options(args, model),
        constrained=not args.unconstrained,
        routing=flags.routing_options(args),
        scorer=flags.scorer_for(args, examples[0]),
    )
    return Router(model, tokenizer, accelerator=accelerator, progress=True), options


def _of_candidate(examples: Sequence[Row], args: Namespace, accelerator: Accelerator) -> tuple[Evaluation, Summary]:
    router, options = _loaded(args.bank, examples, args, accelerator)
    _check_overlap(router, examples, args)
    if args.output_dir:  # The report has the users' text, which in a record only its owner can read.
        Path(args.output_dir).mkdir(0o700, parents=True, exist_ok=True)
    valid = calibrations(router.model)
    evaluation = evaluate(router, examples, replace(options, matches=bool(valid)))
    summary = summarise(evaluation, args.mode == STATEFUL)
    warn_of_void_thresholds(router.model)
    if valid and any("answered_by" in row for row in evaluation.rows):
        summary["handover"] = handover(evaluation.rows, valid, callers_of(router))
        if _is_gate(args):
            summary["faults"] = broken_promise(summary["handover"], min(each.precision for each in valid.values()))
    return evaluation, summary


def _check_overlap(router: Router, examples: Sequence[Row], args: Namespace) -> None:
    """Examples that the bank has learned get a warning. A gate refuses them, since it would pass on any."""
    bank = require_bank(router.model)
    if args.max_examples:  # A sample has no block.
        examples = _examples(Namespace(**vars(args) | {"max_examples": None}), bank.task_names)
    if _is_gate(args):
        check_unlearned(bank, bank.task_names, examples)
        check_uncorrected(args.data, bank, router.tokenizer)
        warn_of_unknown_data(bank, bank.task_names)
        return
    warn_of_recorded_overlap(bank, bank.task_names, examples)
