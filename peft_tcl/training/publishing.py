"""`Trainer`'s Hub options, for a bank."""

from __future__ import annotations

import logging
import tempfile
from pathlib import Path

from transformers import Trainer

from ..bank.uploading import upload_bank

logger = logging.getLogger(__name__)

Words = str | list[str] | None


def card_metadata(
    language: Words = None,
    license: Words = None,
    tags: Words = None,
    model_name: Words = None,
    finetuned_from: Words = None,
    tasks: Words = None,
    dataset_tags: Words = None,
    dataset: Words = None,
    dataset_args: Words = None,
) -> dict[str, object]:
    """The arguments of `Trainer.create_model_card`, under the keys of a card. Of `tasks`, the Hub shows only one."""
    return {
        "language": language,
        "license": license,
        "tags": [*_listed(tags), *_listed(tasks)[1:]],
        "model_name": model_name,
        "base_model": finetuned_from,
        "pipeline_tag": next(iter(_listed(tasks)), None),
        "datasets": _listed(dataset_tags) or None,
        "dataset_name": dataset,
        "dataset_args": dataset_args,
    }


def _listed(words: Words) -> list[str]:
    return [words] if isinstance(words, str) else list(words or ())


def push_finished(trainer: Trainer, task: str) -> None:
    """`hub_strategy="every_save"`. A checkpoint holds half a task, so the bank goes up when that is finished."""
    args = trainer.args
    if not args.push_to_hub or args.hub_strategy == "end" or args.save_strategy == "no":
        return
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_model(folder, _internal_call=True)
        if not trainer.is_world_process_zero():
            return
        trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
        files = [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")]
        try:
            upload_bank(folder, trainer.hub_model_id, f"Learn {task!r}", args.hub_token, args.hub_revision, files)
        except Exception as error:  # as in `Trainer`, whose pushes run in the background
            logger.warning(f"Training goes on, but task {task!r} could not be pushed to the Hub: {error}")
