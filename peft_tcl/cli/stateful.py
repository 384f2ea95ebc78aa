"""What `train` and `evaluate` do under `--mode stateful`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from peft import PeftModel
from transformers.trainer_utils import TrainOutput

from ..assistant import train_dialogues
from ..bank.manifest import DIALOGUE
from ..bank.tasks import require_bank
from ..dialogue.names import STATEFUL

if TYPE_CHECKING:
    from ..training import ContinualTrainer


def add_unconstrained(parser: ArgumentParser) -> None:
    parser.add_argument("--unconstrained", action="store_true", help="do not hold calls to the task's schemas")


def check_flags(args: Namespace) -> None:
    if args.exact or args.max_candidates or args.num_beams != 1:
        raise ValueError("--exact, --max-candidates and --num-beams do not apply to --mode stateful. Leave them out.")


def stream_only_flags(args: Namespace) -> list[str]:
    """The options that do not carry over from `--data` to a file of validation examples."""
    return ["tasks", "data_dir", *([] if args.mode == STATEFUL else ["mode"])]


def training(trainer: ContinualTrainer, args: Namespace) -> Callable[..., dict[str, TrainOutput]]:
    """`trainer.train_tasks`, or its like for dialogues."""
    return partial(train_dialogues, trainer) if args.mode == STATEFUL else trainer.train_tasks


def check_mode(model: PeftModel, tasks: Iterable[str], args: Namespace, fix: str = "Pass --mode stateful.") -> None:
    """Raise if plain prompts are about to reach tasks that know only the stateful format."""
    task_info = require_bank(model).manifest.task_info
    if args.mode != STATEFUL and (found := [task for task in tasks if DIALOGUE in task_info.get(task, {})]):
        raise ValueError(f"Task {found[0]!r} was learned from whole dialogues, and not from prompts. {fix}")
