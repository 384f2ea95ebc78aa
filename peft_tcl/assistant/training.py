"""Teach a bank dialogue tasks."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..bank.manifest import DIALOGUE
from ..bank.tasks import require_bank
from ..chat.prompts import DEFAULT_SEPARATOR, PromptFormat, context_length
from ..dialogue.records import Dialogue
from ..kernels.losses import IGNORE
from ..routing.prototypes import learn_prototypes
from ..utils.options import overridden
from .pseudonymising import pseudonymised
from .schema import Schema
from .state import Exchange, annotated_exchanges
from .topics import add_dialogues_to_sketch
from .transcript import Transcript

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers.trainer_utils import TrainOutput

    from ..training import ContinualTrainer
    from ..training.strategy import Learner

logger = logging.getLogger(__name__)


TaskDialogues = Sequence[Dialogue] | Mapping[str, Sequence[Dialogue]]


def train_dialogues(
    trainer: ContinualTrainer,
    tasks: Mapping[str, TaskDialogues],
    *,
    replies: bool = True,
    **options: Any,
) -> dict[str, TrainOutput]:
    """`trainer.train_tasks` for dialogues, in the stateful format. A batch counts sequences, about two a dialogue.

    Each task's schema, sketch and prototypes are stored with its weights, so a bank saved from `after_task` has them.

    Args:
        trainer: Its `processing_class` is the tokenizer.
        tasks: For each task, its dialogues, or a mapping with `train` and perhaps `validation`.
        replies: Also learn to word replies. Without, a task only tracks the state.
        **options: Those of `train_tasks`. With `update`, a task adds to its schema.
    """
    if not require_bank(trainer.model).config.sketch_size:
        raise ValueError(
            "Turns are routed by sketches, and this bank keeps none. Train one with a sketch_size above 0, as "
            "--method tcl and metaltds have."
        )
    return learn_dialogues(trainer, tasks, replies, **options)


def learn_dialogues(
    trainer: ContinualTrainer, tasks: Mapping[str, TaskDialogues], replies: bool, **options: Any
) -> dict[str, TrainOutput]:
    """`train_dialogues` for any bank. One without sketches can then be run only with the task known."""
    from ..training.arguments import SHORT_LENGTH

    bank, tokenizer = require_bank(trainer.model), trainer.processing_class
    if tokenizer is None:
        raise ValueError("Dialogues are text, and the trainer has no tokenizer. Pass processing_class=tokenizer.")
    limits = [limit for limit in (trainer.args.max_length or SHORT_LENGTH, context_length(trainer.model)) if limit]
    start = PromptFormat.of(trainer.model, tokenizer).start_token_id
    transcript = Transcript(tokenizer, start, min(limits))

    datasets, learned = {}, {}
    for name, data in tasks.items():
        splits = data if isinstance(data, Mapping) else {"train": data}
        train = exchanges_of(name, splits.get("train", ()))
        if trainer.args.replace_identifiers is not False:
            earlier = Schema.of(bank, name)
            train, census = pseudonymised(train, earlier.shared if earlier else ())
            if census.pseudonyms:
                logger.warning(f"Task {name!r}: {census.summary()}.")
        schema = Schema.seen_in(train, transcript.max_length, replies)
        if not schema.slots:
            raise ValueError(f"Task {name!r} has no training turn with an intent. Give it dialogues that have some.")
        if name in bank.manifest.tasks and Schema.of(bank, name) is None:
            raise ValueError(f"Task {name!r} was learned from prompts and completions. Give its dialogues a new name.")
        learned[name] = schema, train
        datasets[name] = {"train": token_dataset(name, transcript, train, replies)}
        if validation := exchanges_of(name, splits.get("validation", ())):
            datasets[name]["validation"] = token_dataset(name, transcript, validation, replies)

    close_task = trainer.strategy.end_task

    def end_task(learner: Learner, name: str, dataset: Dataset) -> dict[str, float] | None:
        """As part of closing a task, whatever the strategy, this is undone on an error and done once on a resume."""
        metrics = close_task(learner, name, dataset)
        schema, train = learned[name]
        add_dialogues_to_sketch(bank, name, tokenizer, train)
        learn_prototypes(bank, name, tokenizer, ([each.user for each in exchanges] for exchanges in train))
        earlier = Schema.of(bank, name)
        bank.record(name, {DIALOGUE: asdict(schema.merged(earlier) if earlier else schema)})
        return metrics

    args = trainer.args
    if not (bank.manifest.prompt_format or bank.has_trained_task or args.use_chat_template):
        # Token ids alone would leave the bank without a separator, which a later task of plain prompts needs.
        separator = DEFAULT_SEPARATOR if args.separator is None else args.separator
        bank.update(prompt_format=asdict(PromptFormat.create(trainer.model, tokenizer, separator)))
    with overridden(trainer.strategy, end_task=end_task):
        return trainer.train_tasks(datasets, **options)


def token_dataset(task: str, transcript: Transcript, dialogues: Sequence[Sequence[Exchange]], replies: bool) -> Dataset:
    """Sequences that are all completion, so that the trainer finds no prompt to learn or to sketch."""
    from datasets import Dataset

    sequences = [each for exchanges in dialogues for each in transcript.training_sequences(exchanges, replies)]
    rows = [
        {"input_ids": each.ids, "labels": each.labels, "completion_mask": [1] * len(each)}
        for each in sequences
        if any(label != IGNORE for label in each.labels)
    ]
    if long := sum(each.shortened for each in sequences):
        logger.warning(f"Task {task!r}: {long} lines are over {transcript.line_tokens} tokens, and lost their start.")
    return Dataset.from_list(rows)


def exchanges_of(task: str, dialogues: Sequence[Dialogue]) -> list[list[Exchange]]:
    if not all(isinstance(dialogue, Dialogue) for dialogue in dialogues):
        raise TypeError(f"Task {task!r} needs a list of Dialogue objects. See load_dialogues and read_dialogues.")
    return [exchanges for each in dialogues if (exchanges := list(annotated_exchanges(replace(each, task=task))))]
