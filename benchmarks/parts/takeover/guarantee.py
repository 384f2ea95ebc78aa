"""Whether calibration keeps its promise on real predictions, and how well the confidence ranks them.

peft-tcl evaluate bank --data test/ --output-dir report
python benchmarks/takeover.py guarantee report/predictions.jsonl --output calibration.json

A task's predictions stand for all of its traffic, whose precision above any threshold is thus known. Each split draws
held-out conversations from them at random, and calibrates on those.
"""

import argparse
from pathlib import Path
from random import Random
from statistics import fmean

from common import write_results
from parts.files import read_lines
from sklearn.metrics import roc_auc_score

from peft_tcl.evaluation.binomial import Trial, proved_threshold
from peft_tcl.evaluation.calibration import PRECISION, RISK, trials_of
from peft_tcl.utils.grouping import grouped


def splits(trials: list[Trial], size: int, args) -> list[tuple[bool, float]]:
    """For each: whether the threshold breaks the promise, and the share of all answers that it lets through."""
    conversations = list(grouped((each.conversation, each) for each in trials).values())
    random = Random(0)
    outcomes = []
    for _ in range(args.splits):
        drawn = enumerate(random.choices(conversations, k=size))
        held_out = [each._replace(conversation=number) for number, own in drawn for each in own]
        threshold = proved_threshold(held_out, args.precision, RISK)
        accepted = [each.is_right for each in trials if threshold is not None and each.confidence >= threshold]
        outcomes.append((bool(accepted) and fmean(accepted) < args.precision, len(accepted) / len(trials)))
    return outcomes


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path)
    parser.add_argument("--precision", type=float, default=PRECISION)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 300, 1000], help="held-out conversations")
    parser.add_argument("--splits", type=int, default=200)


def run(args: argparse.Namespace) -> None:
    rows = read_lines(args.predictions)
    tasks = dict.fromkeys(row["answered_by"] for row in rows if row.get("answered_by"))
    by_task = [trials for task in tasks if (trials := trials_of(rows, task, calls_only="expected" in rows[0]))]
    pooled = [each for trials in by_task for each in trials]
    results = {
        "tasks": len(by_task),
        "answers": len(pooled),
        "right": 100 * fmean(each.is_right for each in pooled),
        "auroc": roc_auc_score([each.is_right for each in pooled], [each.confidence for each in pooled]),
    }
    for size in args.sizes:
        outcomes = [splits(trials, size, args) for trials in by_task]
        broken = [100 * fmean(is_broken for is_broken, _ in own) for own in outcomes]
        accepted = 100 * fmean(share for own in outcomes for _, share in own)
        results[f"held_out_{size}"] = {
            "broken": fmean(broken),
            "broken_in_worst_task": max(broken),
            "accepted": accepted,
        }
    write_results(args.output, args.run, results)
