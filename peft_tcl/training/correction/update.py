"""What of a correction's protection an update can have, which trains in the ordinary way."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field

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
from .task import MAX_DAMAGE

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
        bank = require_bank(encoder.model)
        info, form = bank.task_info(task.name), form_of(task.given, task.name)
        if not (task.update and encoder.args.rehearse and encoder.tokenizer) or bank.why_inseparable():
            return cls()
        missing = info.get("examples", math.inf if STOCK_LORA in info else 0) - len(task.train)
        earlier = earlier_corrections(bank, task.name, task.train)
        if missing <= len(task.train) or DIALOGUE in info or form == "tokens":
            return cls(earlier=earlier)
        count, written = min(CONVERSATIONS if task.toolset else PAIRS, missing), []
        replies = Replies(encoder.model, encoder.args)
        if encoder.args.process_index == 0 or is_sharded(encoder.model):
            new = [each.messages for each, _ in conversations(task.given)] if form != "encoded" else []
            with replies.autocast():
                written = rehearsal(encoder, task.name, count, new, cut_replies=False)
        (written,) = broadcast_object_list([written])
        with use_task(encoder.model, task.name):
            chances = replies.chances(written[::HELD_OUT])
        return cls(
            [row for index, row in enumerate(written) if index % HELD_OUT], earlier, written[::HELD_OUT], chances
        )

    def added_to(self, dataset: Dataset) -> Dataset:
        if not (others := [*self.rehearsed, *(self.earlier or ())]) or not len(dataset):
            return dataset
        repeats = math.ceil(NEW_SHARE / (1 - NEW_SHARE) * len(others) / len(dataset))
        return as_dataset([*dataset.to_list() * repeats, *others])

    def corrections(self, task: str) -> dict[str, bytes]:
        """For the task's next version."""
        return {} if self.earlier is None else {task: as_file(task, self.earlier)}

    def damage(self, encoder: Encoder, task: str) -> dict[str, float]:
        """Once the task is stored, the share of its other answers that have changed, as a metric."""
        if not self.held_out:
            return {}
        with use_task(encoder.model, task):
            after = Replies(encoder.model, encoder.args).chances(self.held_out)
        if not (changed := have_changed(self.held_out, self.chances, after)):
            return {}
        share, limit = sum(changed) / len(changed), encoder.args.max_damage
        found = f"{sum(changed)} of {len(changed)} other answers of {task!r} ({share:.1%})"
        if limit is not None and share > limit:
            raise ValueError(
                f"This update would change {found}, and the limit is {limit:.1%}. The task is as it was. Use "
                "`peft-tcl correct` for a few examples, or raise max_damage (--max-damage)."
            )
        if limit is None and share > MAX_DAMAGE:
            logger.warning(f"The update has changed {found}. `peft-tcl tasks rollback` undoes it.")
        return {"damage": share}
