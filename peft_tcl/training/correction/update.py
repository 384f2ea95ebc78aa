"""What of a correction's protection an update can have, which trains in the ordinary way."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from itertools import compress

import torch
from accelerate.utils import broadcast_object_list
from datasets import Dataset

from ...bank.manifest import DIALOGUE, STOCK_LORA
from ...bank.tasks import require_bank
from ...tuners.selection import use_task
from ...tuners.sharding import is_sharded
from ..conversations import conversations
from ..examples import Row, as_dataset, form_of
from ..inputs import Encoder, Task
from .fitting import Replies, have_changed
from .kept import as_file, earlier_corrections
from .rehearsal import rehearsal
from .task import MAX_DAMAGE, UNMEASURED

logger = logging.getLogger(__name__)

PAIRS, CONVERSATIONS, HELD_OUT = 256, 96, 4  # as for a correction, whose steps need fewer
NEW_SHARE = 0.25  # of the training data at least, for which few examples are repeated


@dataclass(frozen=True)
class Protection:
    """The examples that an update trains on beside its own, and those that show what it has changed."""

    rehearsed: list[Row] = field(default_factory=list)
    earlier: list[Row] | None = None  # its corrections, less those that the update answers anew
    held_out: list[Row] = field(default_factory=list)
    chances: list[torch.Tensor] = field(default_factory=list)

    @classmethod
    def of(cls, encoder: Encoder, task: Task) -> Protection:
        """Before the task is opened. An update with half as many examples as the task has had rehearses none."""
        if not task.update:
            return cls()
        bank, args = require_bank(encoder.model), encoder.args
        info, is_inseparable = bank.task_info(task.name), bank.why_inseparable()
        can_write = encoder.tokenizer and not is_inseparable and DIALOGUE not in info
        can_write = can_write and form_of(task.given, task.name) != "tokens"
        if args.max_damage is not None and not can_write:
            raise ValueError(
                f"The damage to {task.name!r} cannot be measured: that takes a task with weights of its own, which is "
                "not stateful and is updated from text. Leave max_damage (--max-damage) out."
            )
        if is_inseparable:
            return cls()
        earlier = earlier_corrections(encoder, task.name, task.train, task.toolset)
        count = CONVERSATIONS if task.toolset else PAIRS
        missing = info.get("examples", math.inf if STOCK_LORA in info else 0) - len(task.train)
        if can_write and args.rehearse and missing > len(task.train):
            written = _written(encoder, task, min(count, missing))
            rehearsed, held_out = [row for index, row in enumerate(written) if index % HELD_OUT], written[::HELD_OUT]
        elif args.max_damage is not None:
            rehearsed, held_out = [], _written(encoder, task, count // HELD_OUT)
        else:
            rehearsed, held_out = [], []
        with use_task(encoder.model, task.name):
            chances = Replies(encoder.model, args).chances(held_out)
        return cls([*rehearsed, *(earlier if args.rehearse else ())], earlier, held_out, chances)

    def added_to(self, dataset: Dataset) -> Dataset:
        if not self.rehearsed or not len(dataset):
            return dataset
        repeats = math.ceil(NEW_SHARE / (1 - NEW_SHARE) * len(self.rehearsed) / len(dataset))
        return as_dataset([*dataset.to_list() * repeats, *self.rehearsed])

    def corrections(self, encoder: Encoder, task: str) -> dict[str, bytes]:
        """For the task's next version. Those that an update without rehearsal has undone must not come back."""
        if (kept := self.earlier) is None:
            return {}
        if kept and not encoder.args.rehearse:
            with use_task(encoder.model, task):
                kept = list(compress(kept, Replies(encoder.model, encoder.args).are_given(kept)))
        return {task: as_file(task, kept)}

    def damage(self, encoder: Encoder, task: str) -> dict[str, float]:
        """Once the task is stored, the share of its other answers that have changed, as a metric."""
        limit = encoder.args.max_damage
        if self.earlier is None or (limit is None and not self.held_out):
            return {}
        with use_task(encoder.model, task):
            after = Replies(encoder.model, encoder.args).chances(self.held_out)
        if not (changed := have_changed(self.held_out, self.chances, after)):
            if limit is not None:
                logger.warning(UNMEASURED.format(task))
            return {}
        share = sum(changed) / len(changed)
        found = f"{sum(changed)} of {len(changed)} other answers of {task!r} ({share:.1%})"
        if limit is not None and share > limit:
            raise ValueError(
                f"This update would change {found}, and the limit is {limit:.1%}. The task is as it was. Use "
                "`peft-tcl correct` for a few examples, or raise max_damage (--max-damage)."
            )
        if limit is None and share > MAX_DAMAGE:
            logger.warning(f"The update has changed {found}. `peft-tcl tasks rollback` undoes it.")
        return {"damage": share}


def _written(encoder: Encoder, task: Task, count: int) -> list[Row]:
    written = []
    if encoder.args.process_index == 0 or is_sharded(encoder.model):
        is_encoded = form_of(task.given, task.name) == "encoded"
        new = [] if is_encoded else [each.messages for each, _ in conversations(task.given)]
        with Replies(encoder.model, encoder.args).autocast():
            written = rehearsal(encoder, task.name, count, new, task.toolset, cut_replies=False)
    return broadcast_object_list([written])[0]
