"""`train --precision`: keep some conversations out of training, and calibrate the new bank on them."""

from __future__ import annotations

import logging
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from accelerate import Accelerator
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.calibration import Calibration
from ..dialogue.names import STATEFUL, STATEFUL_STREAMS
from ..evaluation.calibration import RISK, calibrate, check_targets
from ..evaluation.prediction import Row
from ..evaluation.validity import calibrations
from ..training.overlap import HOLDOUT, is_held_out
from . import flags

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("calibration")
    precision = "hold some conversations out, and calibrate the bank on them for this precision, such as 0.95"
    group.add_argument("--precision", type=flags.share, metavar="P", help=precision)
    group.add_argument("--holdout", type=flags.share, metavar="SHARE", help=f"how many (default: {HOLDOUT})")


class Holdout:
    """It gathers the rows that it keeps out. Without `--precision` it keeps none."""

    def __init__(self, args: Namespace) -> None:
        self.precision: float | None = args.precision
        self.rows: list[Row] = []
        self._share = HOLDOUT if args.holdout is None else args.holdout
        if self.precision is None:
            if args.holdout is not None:
                raise ValueError("--holdout is for --precision. Pass that too, or leave it out.")
            return
        check_targets(self.precision, RISK)
        if not 0 < self._share < 1:
            raise ValueError(f"--holdout must be above 0 and below 1; got {self._share}.")
        if args.mode == STATEFUL or (args.data in STATEFUL_STREAMS and args.mode is None):
            raise ValueError("--precision needs chat logs or pairs. Leave it out, and run `calibrate` on chat logs.")

    def rest_of(self, dataset: Dataset) -> Dataset:
        """The rows to train on."""
        if self.precision is None:
            return dataset
        kept = []
        for position, row in enumerate(dataset):
            if is_held_out(row, self._share):
                self.rows.append(row)
            else:
                kept.append(position)
        if len(dataset) and not kept:
            raise ValueError(f"All {len(dataset)} examples of a task would be held out. Lower --holdout, or add some.")
        return dataset.select(kept)

    def announce(self) -> None:
        if self.precision is None:
            return
        if not self.rows:
            raise ValueError("The data is too small for any conversation to be held out. Leave --precision out.")
        logger.info(f"{len(self.rows):,} rows are held out to calibrate on, and are not learned.")

    def calibrate(
        self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator
    ) -> dict[str, Calibration]:
        """A threshold that still holds stays, since a record has mostly the hard requests of a task that has one."""
        assert self.precision is not None
        valid = calibrations(model)
        proved = [task for task, each in valid.items() if each.threshold is not None]
        settled = [task for task in proved if valid[task].precision >= self.precision]
        tasks = [task for task in model.task_names if task not in settled]
        return calibrate(
            model, tokenizer, self.rows, precision=self.precision, tasks=tasks, accelerator=accelerator, progress=True
        )
