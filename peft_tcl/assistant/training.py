"""Teach a bank dialogue tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..bank.tasks import require_bank
from ..formats.state_tracking.dialogues import Dialogue, DialogueSet

if TYPE_CHECKING:
    from transformers.trainer_utils import TrainOutput

    from ..training import ContinualTrainer

TaskDialogues = Sequence[Dialogue] | Mapping[str, Sequence[Dialogue]]


def train_dialogues(
    trainer: ContinualTrainer, tasks: Mapping[str, TaskDialogues], *, replies: bool = True, **options: Any
) -> dict[str, TrainOutput]:
    """`trainer.train_tasks` for annotated dialogues. A batch counts sequences, about two for each dialogue.

    Args:
        trainer: Its `processing_class` is the tokenizer.
        tasks: For each task, its dialogues, or a mapping with `train` and perhaps `validation`.
        replies: Also learn to word replies. Without, a task only tracks the state.
        **options: Those of `train_tasks`. With `update`, a task adds to its schema.

    Returns:
        The output of each task that was trained.

    Example:
        >>> outputs = train_dialogues(trainer, read_dialogues("dialogues.jsonl"))
    """
    check_can_route_dialogues(require_bank(trainer.model).config.sketch_size)
    sets = {}
    for name, data in tasks.items():
        splits = data if isinstance(data, Mapping) else {"train": data}
        sets[name] = {split: DialogueSet(dialogues, replies) for split, dialogues in splits.items()}
    return trainer.train_tasks(sets, **options)


def check_can_route_dialogues(sketch_size: object) -> None:
    if not sketch_size:
        raise ValueError(
            "Turns are routed by sketches, and this bank keeps none. Train one with a sketch_size above 0, as "
            "--method tcl and metaltds have."
        )
