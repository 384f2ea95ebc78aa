"""One correction from start to end: check it, learn it, measure what else changed, and keep it or not."""

from __future__ import annotations

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain, islice

from datasets import Dataset

from ...bank.history import Change, changing
from ...bank.manifest import DIALOGUE
from ...bank.tasks import require_bank
from ...chat.notes import Notes
from ...chat.tools import Toolset
from ...routing.evidence import Evidence
from ...routing.pins import add_pins
from ...routing.router import Router
from ...routing.turns import user_turns
from ...tuners.selection import use_task
from ..conversations import survey
from ..examples import Row
from ..inputs import Encoder
from .examples import Correction, corrections_in
from .fitting import Replies, fit, have_changed
from .kept import as_file, earlier_corrections
from .rehearsal import as_rows, rehearsal
from .variations import variations

logger = logging.getLogger(__name__)

MAX_DAMAGE = 0.1
PAIRS, CONVERSATIONS = 128, 48  # that a task writes for itself
HELD_OUT = 3  # One in so many of those is not rehearsed, and measures the damage.
UNMEASURED = "Task {!r} is sure of none of its other answers, so the damage could not be measured."
VARIED = 32  # the most variations of corrected calls. Each takes the place of a written conversation.


@dataclass(frozen=True)
class CorrectionReport:
    """What `correct_task` did.

    Attributes:
        task: The task, or None for requests that belong to no task.
        corrections: How many there were.
        replies: How many of them had a reply to learn.
        fixed: The replies that the task gives now, and did not before.
        unlearned: The places of those that it still does not give.
        rerouted: The requests that had been going elsewhere.
        changed, compared: Of the task's other answers that were compared, how many have changed.
        earlier_held, earlier: Of the replies of its earlier corrections, how many it still gives.
    """

    task: str | None
    corrections: int
    replies: int = 0
    fixed: int = 0
    unlearned: list[str] = field(default_factory=list)
    rerouted: int = 0
    changed: int = 0
    compared: int = 0
    earlier_held: int = 0
    earlier: int = 0
    steps: int = 0
    seconds: float = 0.0

    @property
    def damage(self) -> float:
        """The share of the other answers that have changed."""
        return self.changed / self.compared if self.compared else 0.0


@dataclass(frozen=True)
class Setting:
    """What a kind of task brings to a correction.

    Attributes:
        write: Gives the examples that stand in for its old data.
        info: What it records of the corrections, so that its constrained decoding allows them.
        varied: Variations of the corrections, with the replies that follow from them.
    """

    write: Callable[[], list[Row]]
    info: Mapping[str, object]
    toolset: Toolset | None = None
    varied: Sequence[Row] = ()


def correct(
    encoder: Encoder,
    task: str | None,
    dataset: Dataset,
    others: Dataset | None = None,
    max_damage: float = MAX_DAMAGE,
) -> CorrectionReport:
    """`ContinualTrainer.correct_task`, which describes the arguments."""
    check_can_correct(encoder, task, max_damage)
    notes = Notes()
    corrections = corrections_in(dataset, f"The corrections of {task!r}" if task else "The requests of no task", notes)
    setting = partial(_setting, encoder, notes)
    return apply(encoder, task, corrections, _routes(encoder, corrections), setting, others, max_damage, notes)


def apply(
    encoder: Encoder,
    task: str | None,
    corrections: Sequence[Correction],
    routes: Mapping[str, str | None],
    setting_of: Callable[[str, Sequence[Correction]], Setting],
    others: Dataset | None,
    max_damage: float,
    notes: Notes,
) -> CorrectionReport:
    """Learn the replies and pin the requests, or do neither. `routes` says, by place, where each request goes now."""
    bank, start = require_bank(encoder.model), time.perf_counter()
    taught = [each for each in corrections if each.example is not None]
    if taught and task is None:
        raise ValueError(f"{taught[0].place} has a reply, and no task to learn it. Name its task, or leave it out.")
    wrong = [each for each in corrections if each.request and routes[each.place] != task]
    holders = [task] if task else list(dict.fromkeys(str(routes[each.place]) for each in wrong))
    report = CorrectionReport(task, len(corrections), len(taught), rerouted=len(wrong))
    with changing(bank, holders, Change("correct", _fingerprint(corrections))) as change, bank.undone_on_error():
        if task and taught:
            setting = setting_of(task, taught)
            report = _teach(encoder, task, taught, setting, others, notes, change, report)
            bank.record(task, setting.info)
        if report.damage > max_damage:
            raise ValueError(
                f"These corrections would change {report.changed} of {report.compared} other answers of {task!r} "
                f"({report.damage:.1%}), and the limit is {max_damage:.1%}. The task is as it was. Look for a wrong "
                "correction, or if so much is meant to change, raise max_damage (--max-damage)."
            )
        for holder in holders:
            if own := [user_turns(each.request) for each in wrong if task or routes[each.place] == holder]:
                add_pins(bank, holder, [turns for turns in own if turns], belong=task is not None)
        change.scores = {name: getattr(report, name) for name in ("fixed", "rerouted", "changed", "compared")}
    notes.warn(logger)
    return replace(report, seconds=time.perf_counter() - start)


def check_can_correct(encoder: Encoder, task: str | None, max_damage: float) -> None:
    bank = require_bank(encoder.model)
    if not 0 <= max_damage <= 1:
        raise ValueError(f"max_damage is a share of the task's other answers, from 0 to 1; got {max_damage}.")
    if encoder.tokenizer is None:
        raise ValueError("A task rehearses on text, and the trainer has no tokenizer. Pass processing_class=tokenizer.")
    if encoder.args.world_size > 1:
        raise ValueError(
            "A correction is a few small steps, and takes one process. Run it without `accelerate launch`."
        )
    bank.check_separable("correct")
    if (open_task := bank.manifest.open_task) is not None:
        raise ValueError(f"Task {open_task!r} is still open, and only a bank of finished tasks can be corrected.")
    if task is not None:
        bank.index_of(task)


def _routes(encoder: Encoder, corrections: Sequence[Correction]) -> dict[str, str | None]:
    """By place, where each request goes now, under the bank's own threshold if it has one."""
    assert encoder.tokenizer is not None
    router, asked = Router(encoder.model, encoder.tokenizer), [each for each in corrections if each.request]
    threshold = 0.0 if Evidence.of(router.tasks.bank) else None
    prompts = router.encode([each.request[0]["content"] if len(each.request) == 1 else each.request for each in asked])
    return {each.place: out.task for each, out in zip(asked, router.choose(prompts, threshold=threshold), strict=True)}


def _teach(
    encoder: Encoder,
    task: str,
    taught: Sequence[Correction],
    setting: Setting,
    others: Dataset | None,
    notes: Notes,
    change: Change,
    report: CorrectionReport,
) -> CorrectionReport:
    model, bank, replies = encoder.model, require_bank(encoder.model), Replies(encoder.model, encoder.args)
    bank.check_can_add(task, update=True)
    toolset = setting.toolset
    groups = [encoder.encode(each.example, each.place, None, toolset, notes).to_list() for each in taught]
    new = list(chain.from_iterable(groups))
    earlier = earlier_corrections(encoder, task, new, toolset)
    given = (
        None if others is None else encoder.encode(others, f"The other examples of {task!r}", None, toolset).to_list()
    )
    with use_task(model, task):
        before = _are_given(replies, groups)
    if all(before):
        return report
    with replies.autocast():
        written = setting.write()
    # Each correction's first variations matter most, so the last are the ones to spare.
    used = len(setting.varied) - (len(setting.varied) // HELD_OUT if given is None else 0)
    held_out = [*written[::HELD_OUT], *setting.varied[used:]] if given is None else given
    rehearsed = [row for index, row in enumerate(written) if given is not None or index % HELD_OUT]
    model.add_task(task, update=True)
    chances = replies.chances(held_out)
    steps = fit(replies, new, earlier, rehearsed, setting.varied[:used])
    changed, after = have_changed(held_out, chances, replies.chances(held_out)), _are_given(replies, groups)
    held = sum(replies.are_given(earlier))
    model.finish_task()
    if not changed:
        logger.warning(UNMEASURED.format(task))
    change.corrections[task] = as_file(task, [*earlier, *new])
    return replace(
        report,
        fixed=sum(now and not was for was, now in zip(before, after, strict=True)),
        unlearned=[each.place for each, now in zip(taught, after, strict=True) if not now],
        changed=sum(changed),
        compared=len(changed),
        earlier_held=held,
        earlier=len(earlier),
        steps=steps,
    )


def _setting(encoder: Encoder, notes: Notes, task: str, taught: Sequence[Correction]) -> Setting:
    if DIALOGUE in require_bank(encoder.model).task_info(task):
        raise ValueError(
            f"Task {task!r} was learned from annotated dialogues, and {taught[0].place} is none. Correct it with such "
            "dialogues, through correct_dialogues or --mode stateful."
        )
    toolset, talks = _toolset(encoder, task, taught, notes), [each.taught for each in taught]
    if toolset is None:
        return Setting(partial(rehearsal, encoder, task, PAIRS, talks), {})
    varied = as_rows(encoder, islice(variations(talks, toolset, encoder.args.seed), VARIED), toolset)[:VARIED]
    write = partial(rehearsal, encoder, task, CONVERSATIONS - len(varied), talks, toolset)
    return Setting(write, toolset.as_info(), toolset, varied)


def _toolset(encoder: Encoder, task: str, taught: Sequence[Correction], notes: Notes) -> Toolset | None:
    """The task's tools with those of the corrections. The bank's format learns to render any that are its first."""
    bank, logs = require_bank(encoder.model), [each.example[0] for each in taught if each.example and each.taught]
    toolset = Toolset.of(bank, task)
    if logs := [row for row in logs if "messages" in row]:
        toolset = survey(Dataset.from_list(logs), "The corrections", toolset, notes, are_few=True)
    if logs and toolset and toolset.called and encoder.tokenizer:
        prompt_format = encoder.prompt_format(Dataset.from_list(logs), "The corrections")
        bank.update(prompt_format=asdict(prompt_format.with_tools(encoder.tokenizer, toolset.in_prompt)))
    return toolset


def _are_given(replies: Replies, groups: Sequence[Sequence[Row]]) -> list[bool]:
    found = iter(replies.are_given(list(chain.from_iterable(groups))))
    return [all(list(islice(found, len(rows)))) for rows in groups]


def _fingerprint(corrections: Sequence[Correction]) -> str:
    rows = [each.taught or (each.example.to_list() if each.example else each.request) for each in corrections]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
