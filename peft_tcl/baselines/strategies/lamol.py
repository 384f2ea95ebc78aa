"""LAMOL: the model itself writes the examples of old tasks that it rehearses.

Unlike in the paper, a task is marked with text and not a new token, and a prompt and its answer are written in two
steps, so that any prompt format works.
"""

from __future__ import annotations

import logging

from datasets import Dataset

from ...training import Strategy
from ...training.examples import Row
from ...training.strategy import Learner
from ..full import FullBank
from .arguments import checked_bank
from .pseudo import ExampleWriter, check_has_tokenizer, own_tokens
from .rehearsal import with_rows

logger = logging.getLogger(__name__)

# Keys of a task's info: its prefix, which outlasts a new name, and the most tokens in a prompt and in a completion.
PREFIX, LONGEST = "prefix", "longest"


class LAMOL(Strategy):
    """Each example is also a lesson in writing its prompt after a prefix that names its task.

    Before a new task, the model writes prompts of each old one and answers them. Nothing else uses the prefix.
    """

    options = ("pseudo_examples",)

    def attach(self, trainer: Learner) -> None:
        self.bank = checked_bank(self, trainer, FullBank, "FullWeightsConfig")
        check_has_tokenizer(self, trainer)

    def prefix(self, task: str) -> str:
        return self.bank.task_info(task).get(PREFIX) or f"[{self.bank.index_of(task)} {task[:40]}]"

    def pseudo_examples(self, trainer: Learner, task: str) -> list[Row]:
        longest = self.bank.task_info(task).get(LONGEST)
        if longest is None:
            raise ValueError(f"Task {task!r} was not learned with LAMOL, so the model cannot write its examples.")
        writer = ExampleWriter(trainer)
        count = trainer.args.pseudo_examples
        seed = f"{trainer.args.seed}/lamol/{self.bank.manifest.open_task}/{task}"
        rows = writer.examples(writer.prompts(writer.cue(self.prefix(task)), count, longest[0], seed), longest[1])
        logger.log(logging.INFO if rows else logging.WARNING, f"{len(rows)} of {count} examples of {task!r} are whole.")
        return rows

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        writer = ExampleWriter(trainer)
        pseudo = {task: self.pseudo_examples(trainer, task) for task in self.bank.manifest.tasks if task != name}
        added = [row for rows in pseudo.values() for row in rows]
        for task, rows in {**pseudo, name: dataset.to_list()}.items():
            prefix = writer.cue(self.prefix(task))
            added += [writer.lesson(prefix, own_tokens(row)) for row in rows]
        return with_rows(dataset, added)

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        super().end_task(trainer, name, dataset)
        info = {**self.bank.task_info(name), PREFIX: self.prefix(name)}
        sizes = [(len(own_tokens(row)), row["length"] - row["prompt_length"]) for row in dataset]
        info[LONGEST] = [max(column) for column in zip(info.get(LONGEST, (1, 1)), *sizes, strict=True)]
        self.bank.record(name, info)
