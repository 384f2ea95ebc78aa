"""What of a correction's protection an update can have, which trains in the ordinary way."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, field
from itertools import compress

from accelerate.utils import broadcast_object_list
from datasets import Dataset

from ...bank.manifest import DIALOGUE, STOCK_LORA
from ...bank.tasks import require_bank
from ...chat.messages import Message
from ...tuners.selection import use_task
from ...tuners.sharding import is_sharded
from ...tuners.twa.weights import HyperBank
from ...utils.seeds import sampled
from ..conversations import conversations
from ..examples import Row, as_dataset, form_of
from ..inputs import Encoder, Task
from .alternatives import alternatives
from .anchors import Examples
from .guard import MAX_DAMAGE, UNMEASURED, Guard
from .kept import as_file, earlier_corrections, relisting
from .rehearsal import rehearsal
from .replies import Replies, single_replies
from .speaker import Speaker

logger = logging.getLogger(__name__)

PAIRS, CONVERSATIONS, HELD_OUT = 256, 96, 4  # as for a correction, whose steps need fewer
TURNS = 8  # of the new conversations, at whose last turn other messages are tried
NEW_SHARE = 0.25  # of the training data at least, for which few examples are repeated


@dataclass(frozen=True)
class Protection:
    """The examples that an update trains on beside its own, and the guard that shows what it has changed."""

    rehearsed: list[Row] = field(default_factory=list)
    earlier: list[Row] | None = None  # its corrections, less those that the update answers anew
    guard: Guard | None = None

    @classmethod
    def of(cls, encoder: Encoder, task: Task) -> Protection:
        """Before the task is opened. An update with half as many examples as the task has had rehearses none."""
        if not task.update:
            return cls()
        bank = require_bank(encoder.model)
        args = encoder.args
        info = bank.task_info(task.name)
        can_write = encoder.tokenizer and isinstance(bank, HyperBank) and DIALOGUE not in info
        can_write = can_write and form_of(task.given, task.name) != "tokens"
        if args.max_damage is not None and not can_write:
            raise ValueError(
                f"The damage to {task.name!r} cannot be measured: that takes a task with weights of its own, which is "
                "not stateful and is updated from text. Leave max_damage (--max-damage) out."
            )
        if bank.why_inseparable():
            return cls()
        earlier = earlier_corrections(encoder, task.name, task.train, task.toolset)
        repeated = earlier if args.rehearse else []
        count = CONVERSATIONS if task.toolset else PAIRS
        missing = info.get("examples", math.inf if STOCK_LORA in info else 0) - len(task.train)
        rehearses = bool(can_write and args.rehearse and missing > len(task.train))
        if not rehearses and args.max_damage is None:
            return cls(repeated, earlier)

        speaker = Speaker(encoder, task.name)
        talks = _conversations_of(task)
        rehearsed, examples = _written(
            speaker, talks, min(count, missing) if rehearses else count // HELD_OUT, rehearses
        )
        relisted = relisting(encoder, speaker.toolset, task.toolset)
        held_out = examples.held_out
        if task.validation is not None:
            asked = {
                tuple(each["input_ids"][: each["prompt_length"]]) for row in task.train for each in single_replies(row)
            }
            real = speaker.answers_of("a validation example", task.validation, is_real=True)
            unlisted = relisting(encoder, task.toolset, speaker.toolset)
            held_out = [
                *held_out,
                *(each.with_row(unlisted(each.row)) for each in real if tuple(each.prompt) not in asked),
            ]
        guard = Guard(speaker, held_out, relisted, list(talks.values()))
        return cls([*map(relisted, rehearsed), *repeated], earlier, guard)

    def added_to(self, dataset: Dataset) -> Dataset:
        if not self.rehearsed or not len(dataset):
            return dataset
        repeats = math.ceil(NEW_SHARE / (1 - NEW_SHARE) * len(self.rehearsed) / len(dataset))
        return as_dataset([*dataset.to_list() * repeats, *self.rehearsed])

    def corrections(self, encoder: Encoder, task: str) -> dict[str, bytes]:
        """For the task's next version. Those that an update without rehearsal has undone must not come back."""
        kept = self.earlier
        if kept is None:
            return {}
        if kept and not encoder.args.rehearse:
            with use_task(encoder.model, task):
                kept = list(compress(kept, Replies(encoder).are_given(kept)))
        return {task: as_file(task, kept)}

    def damage(self, encoder: Encoder, task: str) -> dict[str, float]:
        """Once the task is stored, the share of its other answers that have changed, as a metric."""
        if self.guard is None:
            return {}
        damage = self.guard.damage()
        given_limit = encoder.args.max_damage
        limit = MAX_DAMAGE if given_limit is None else given_limit
        if not damage.compared:
            if given_limit is not None:
                logger.warning(UNMEASURED.format(task))
            return {}
        if damage.share > limit:
            raise ValueError(
                f"This update would change {damage.summary(task)}, and the limit is {limit:.1%}. The task is as it "
                "was. Use `peft-tcl correct` for a few examples, or if these answers are meant to change, raise "
                f"max_damage (--max-damage).\n{damage.listing()}"
            )
        if damage.changes:
            logger.info(f"The update has changed {damage.summary(task)}.\n{damage.listing()}")
        return {"damage": damage.share}


def _conversations_of(task: Task) -> dict[str, list[Message]]:
    """By place, each up to its last reply."""
    if form_of(task.given, task.name) == "encoded":
        return {}
    found = {}
    for conversation, place in conversations(task.given, f"the update of {task.name!r}"):
        replies = [at for at, turn in enumerate(conversation.messages) if turn["role"] == "assistant"]
        found[place] = conversation.messages[: max(replies) + 1]
    return found


def _written(
    speaker: Speaker, talks: dict[str, list[Message]], count: int, rehearses: bool
) -> tuple[list[Row], Examples]:
    """The rows to train on, and the answers to watch. One process writes them, so that all have the same."""
    encoder = speaker.encoder
    seed = speaker.encoder.args.seed
    rows: list[Row] = []
    examples = Examples()
    if encoder.args.process_index == 0 or is_sharded(encoder.model):
        with use_task(encoder.model, speaker.task):
            written = rehearsal(speaker, count, list(talks.values()), cut_replies=False)
            if speaker.toolset:
                examples = alternatives(speaker, dict(sampled(list(talks.items()), TURNS, f"{seed}/turns")), seed)
            examples.held_out += speaker.written_answers(written[::HELD_OUT] if rehearses else written)
        if rehearses:
            rows = speaker.rows(talk for index, talk in enumerate(written) if index % HELD_OUT)
            rows += [each.row for each in examples.rehearsed]
    return broadcast_object_list([(rows, examples)])[0]
