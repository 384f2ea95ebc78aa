"""Score predictions with the dialogue metrics: intent accuracy, JGA, EER and BLEU.

peft-tcl score predictions.jsonl --scorer todcl --json
peft-tcl score predictions.jsonl --prediction-column routed_prediction
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..dialogue import score_predictions
from ..dialogue.names import SCORERS
from . import flags
from .output import Result, table
from .sources import read_rows

COLUMNS = (*flags.COLUMNS, "prediction")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="examples with a prediction added, or - for standard input")
    parser.add_argument(
        "--scorer", choices=SCORERS, default="strict", help="strict (the default) counts every turn; todcl is lenient"
    )
    flags.add_columns(parser, COLUMNS)


def run(args: Namespace) -> Result:
    rows = read_rows(args.file, args, required=COLUMNS, split="test")
    try:
        scores = score_predictions(rows, args.scorer)
    except ValueError as error:
        raise ValueError(f"{args.file}: {error}") from error
    return Result(scores, [table(["metric", "%"], scores.items(), decimals=2)])
