"""`train --precision`: keep some conversations out of training, and calibrate the new bank on them."""

from __future__ import annotations

import json
import logging
import random
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.calibration import Calibration
from ..bank.tasks import require_bank
from ..chat.messages import Message
from ..chat.notes import Notes
from ..chat.records import conversation_of
from ..data.server_record import has_record
from ..dialogue.names import STATEFUL, STATEFUL_STREAMS
from ..evaluation.calibration import RISK, calibrate, check_targets
from ..evaluation.prediction import Row
from ..evaluation.scores import gist
from ..evaluation.validity import calibrations
from ..overlap.fingerprints import HELD_OUT, HOLDOUT, is_held_out
from ..overlap.search import tasks_with_held_out
from ..routing.turns import user_turns
from . import flags
from .learned import tasks_corrected_from
from .output import printable
from .sources import read_rows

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
        self._args = args
        self._datasets: list[Dataset] = []  # whole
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
        self._datasets.append(dataset)
        kept = []
        for position, row in enumerate(dataset):
            # A broken row is left to the trainer, which skips it and says so.
            if is_held_out(row, self._share) and (not row.get("messages") or _messages_of(row)):
                self.rows.append({**row, HELD_OUT: True})
            else:
                kept.append(position)
        if len(dataset) and not kept:
            raise ValueError(f"All {len(dataset)} examples of a task would be held out. Lower --holdout, or add some.")
        return dataset.select(kept)

    def announce(self) -> None:
        """Once all data is read."""
        if self.precision is None:
            return
        logger.info(f"{len(self.rows):,} rows are held out to calibrate on, and are not learned.")
        if has_record(Path(self._args.data).expanduser()):
            logger.info("Of their turns, only those in the record's fair sample count.")
            as_calibrate = Namespace(**vars(self._args) | {"command": "calibrate"})
            sample = read_rows(self._args.data, as_calibrate, ("prompt", "completion"))
            self.rows = list(in_sample(self.rows, self._all_rows(), sample, self._args.seed))
        if not self.rows:
            raise ValueError("The data is too small for any conversation to be held out. Leave --precision out.")

    def calibrate(
        self, model: PeftModel, tokenizer: PreTrainedTokenizerBase, accelerator: Accelerator
    ) -> dict[str, Calibration]:
        """Every task, but for those that have learned some of the rows in an earlier run."""
        assert self.precision is not None
        bank = require_bank(model)
        learned = tasks_with_held_out(bank, self._all_rows(), self._share)
        learned.update(tasks_corrected_from(self._args.data, bank, tokenizer))
        tasks = []
        for task in bank.task_names:
            if task in learned:
                advice = "Run `peft-tcl calibrate` on conversations that it has not learned."
                logger.warning(printable(f"{task!r} learned held-out rows earlier, and is not calibrated. {advice}"))
            else:
                tasks.append(task)
        if not tasks:
            return calibrations(model)
        return calibrate(
            model, tokenizer, self.rows, precision=self.precision, tasks=tasks, accelerator=accelerator, progress=True
        )

    def _all_rows(self) -> Iterator[Row]:
        return (row for dataset in self._datasets for row in dataset)


def in_sample(held_out: Sequence[Row], whole: Iterable[Row], sample: Iterable[Row], seed: int) -> Iterator[Row]:
    """The held-out rows of a record, with the weight 0 on the turns outside its fair sample.

    Turns that are alike cannot be told apart, so each stays with the chance that the sample has given them.
    """
    logged = Counter(key for row in whole for key in _turn_keys(_messages_of(row)).values())
    sampled = Counter(key for row in sample for key in _turn_keys(_messages_of(row)).values())
    draws = random.Random(seed)
    for row in held_out:
        messages = _messages_of(row)
        keys = _turn_keys(messages)
        left_out = [index for index, key in keys.items() if draws.random() * logged[key] >= sampled[key]]
        for index in left_out:
            messages[index]["weight"] = 0
        if not left_out:
            yield row
        elif len(left_out) < len(keys):
            yield {**row, "messages": json.dumps(messages)}


def _messages_of(row: Row) -> list[Message]:
    """Empty for a pair, and for a broken row."""
    try:
        return conversation_of(row, Notes(), "").messages if row.get("messages") else []
    except ValueError:
        return []


def _turn_keys(messages: Sequence[Message]) -> dict[int, int]:
    """For each reply that is to be learned, by its place, a hash of it and of what the user had said last."""
    return {
        index: hash(json.dumps([user_turns(messages[:index])[-1:], gist(message)]))
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight", 1)
    }
