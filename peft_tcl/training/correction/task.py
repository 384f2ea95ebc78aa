"""One correction from start to end: check it, learn it, measure what else changed, and keep it or not."""

from __future__ import annotations

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice

from datasets import Dataset

from ...bank.history import Change, changing
from ...bank.manifest import DIALOGUE
from ...bank.tasks import require_bank
from ...chat.messages import Message
from ...chat.notes import Notes
from ...chat.tools import Toolset
from ...overlap.search import warn_of_recorded_overlap
from ...routing.overrides import add_overrides
from ...routing.router import Router
from ...routing.score_fusion import ScoreFusion
from ...routing.turns import user_turns
from ..conversations import conversations, survey
from ..examples import form_of
from ..inputs import Encoder
from .alternatives import alternatives
from .anchors import HELD_OUT, Answer, Examples
from .examples import Correction, corrections_in
from .guard import MAX_DAMAGE, UNMEASURED, ChangedAnswer
from .kept import as_file
from .lesson import Lesson, Setting
from .rehearsal import rehearsal
from .speaker import Speaker
from .variations import variations

logger = logging.getLogger(__name__)

PAIRS, CONVERSATIONS = 128, 12  # that a task writes for itself
VARIED, MOST_VARIED = 3, 32  # variations of corrected calls: for each, and in all
VARIATIONS = "variations of the corrected calls"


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
        changes: Each of those, with its request, and the reply before and after.
        damage: Their share of all, or of one group if two or more of it have changed and that is more. A group is the
            other messages at one corrected turn, the variations, the written requests or the real examples.
        earlier_held, earlier: Of the replies of its earlier corrections, how many it still gives.
        steps, seconds: What the correction took.

    Example:
        >>> from datasets import Dataset
        >>> trainer.correct_task("weather", Dataset.from_list([{"prompt": "Is it wet out?"}])).changes
        []
    """

    task: str | None
    corrections: int
    replies: int = 0
    fixed: int = 0
    unlearned: list[str] = field(default_factory=list)
    rerouted: int = 0
    changed: int = 0
    compared: int = 0
    changes: list[ChangedAnswer] = field(default_factory=list)
    damage: float = 0.0
    earlier_held: int = 0
    earlier: int = 0
    steps: int = 0
    seconds: float = 0.0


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
    setting = partial(setting_of, encoder, notes, others)
    return apply(encoder, task, corrections, _routes(encoder, corrections), setting, max_damage, notes)


def apply(
    encoder: Encoder,
    task: str | None,
    corrections: Sequence[Correction],
    routes: Mapping[str, str | None],
    setting_of: Callable[[str, Sequence[Correction]], Setting],
    max_damage: float,
    notes: Notes,
) -> CorrectionReport:
    """Learn the replies and route the requests, or do neither. `routes` says, by place, where each goes now."""
    bank = require_bank(encoder.model)
    start = time.perf_counter()
    taught = [each for each in corrections if each.example is not None]
    if taught and task is None:
        raise ValueError(f"{taught[0].place} has a reply, and no task to learn it. Name its task, or leave it out.")
    wrong = [each for each in corrections if each.request and routes[each.place] != task]
    holders = [task] if task else list(dict.fromkeys(str(routes[each.place]) for each in wrong))
    report = CorrectionReport(task, len(corrections), len(taught), rerouted=len(wrong))
    with changing(bank, holders, Change("correct", _fingerprint(corrections))) as change, bank.undone_on_error():
        if task and taught:
            setting = setting_of(task, taught)
            bank.check_can_add(task, update=True)
            lesson = Lesson(Speaker(encoder, task, upper_only=True), taught, setting, notes)
            report = _teach(lesson, task, taught, max_damage, change, report)
            bank.record(task, setting.info)
        for holder in holders:
            own = [user_turns(each.request) for each in wrong if task or routes[each.place] == holder]
            if own:
                add_overrides(bank, holder, [turns for turns in own if turns], belong=task is not None)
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
    open_task = bank.manifest.open_task
    if open_task is not None:
        raise ValueError(f"Task {open_task!r} is still open, and only a bank of finished tasks can be corrected.")
    if task is not None:
        bank.index_of(task)


def _routes(encoder: Encoder, corrections: Sequence[Correction]) -> dict[str, str | None]:
    """By place, where each request goes now, under the bank's own threshold if it has one."""
    assert encoder.tokenizer is not None
    router = Router(encoder.model, encoder.tokenizer)
    asked = [each for each in corrections if each.request]
    threshold = 0.0 if ScoreFusion.of(router.tasks.bank) else None
    prompts = router.encode([each.request[0]["content"] if len(each.request) == 1 else each.request for each in asked])
    return {each.place: out.task for each, out in zip(asked, router.choose(prompts, threshold=threshold), strict=True)}


def _teach(
    lesson: Lesson, task: str, taught: Sequence[Correction], max_damage: float, change: Change, report: CorrectionReport
) -> CorrectionReport:
    before = lesson.are_learned()
    if all(before):
        return report
    examples = lesson.examples(before)
    guard = lesson.guard(examples.held_out)
    steps = lesson.learn(examples.rehearsed)
    after = lesson.are_learned()
    earlier_held = lesson.earlier_held()
    damage = guard.damage()
    if damage.share > max_damage:
        raise ValueError(
            f"These corrections would change {damage.summary(task)}, and the limit is {max_damage:.1%}. The task is as "
            "it was. Look for a wrong correction, add the answers that must stay as corrections, or if these are meant "
            f"to change, raise max_damage (--max-damage).\n{damage.listing()}"
        )
    if not damage.compared:
        logger.warning(UNMEASURED.format(task))
    change.corrections[task] = as_file(task, [*lesson.earlier, *lesson.new])
    return replace(
        report,
        fixed=sum(now and not was for was, now in zip(before, after, strict=True)),
        unlearned=[each.place for each, now in zip(taught, after, strict=True) if not now],
        changed=len(damage.changes),
        compared=damage.compared,
        changes=damage.changes,
        damage=damage.share,
        earlier_held=earlier_held,
        earlier=len(lesson.earlier),
        steps=steps,
    )


def setting_of(
    encoder: Encoder, notes: Notes, others: Dataset | None, task: str, taught: Sequence[Correction]
) -> Setting:
    """For a task of prompts and completions, or of conversations."""
    if DIALOGUE in require_bank(encoder.model).task_info(task):
        raise ValueError(
            f"Task {task!r} was learned from annotated dialogues, and {taught[0].place} is none. Correct it with such "
            "dialogues, through correct_dialogues or --mode stateful."
        )
    toolset = _toolset(encoder, task, taught, notes)
    write = partial(_written, [each.taught for each in taught if each.taught], toolset)
    return Setting(write, partial(_real, others), toolset.as_info() if toolset else {}, toolset)


def _written(
    talks: Sequence[list[Message]], toolset: Toolset | None, speaker: Speaker, wrong: Sequence[Correction]
) -> Examples:
    seed = speaker.encoder.args.seed
    written = rehearsal(speaker, CONVERSATIONS if speaker.toolset else PAIRS, talks)
    examples = Examples(
        rehearsed=speaker.written_answers(talk for index, talk in enumerate(written) if index % HELD_OUT),
        held_out=speaker.written_answers(written[::HELD_OUT]),
    )
    if speaker.toolset and toolset:
        examples += alternatives(speaker, {each.place: each.taught for each in wrong if each.taught}, seed)
        examples += _varied(speaker, [each.taught for each in wrong], toolset)
        examples.rehearsed += _earlier_turns(speaker, talks)
    return examples


def _varied(speaker: Speaker, talks: Sequence[list[Message]], toolset: Toolset) -> Examples:
    """Each correction's first variations matter most, so the last are the ones to hold out."""
    count = min(VARIED * sum("tool_calls" in talk[-1] for talk in talks if talk), MOST_VARIED)
    answers = []
    for talk in islice(variations(talks, toolset, speaker.encoder.args.seed), count):
        request = " / ".join(user_turns(talk))
        answers += [replace(each, request=request, is_near=True) for each in speaker.answers_in(VARIATIONS, talk)[-1:]]
    used = len(answers) - len(answers) // HELD_OUT
    return Examples(answers[:used], answers[used:])


def _earlier_turns(speaker: Speaker, talks: Sequence[list[Message]]) -> list[Answer]:
    """The replies in words that led up to the corrections. They are not taught, but must not turn into calls."""
    if speaker.call_opening is None:
        return []
    weighted: list[list[Message]] = [
        [
            {**turn, "weight": int("tool_calls" not in turn)} if turn["role"] == "assistant" else turn
            for turn in talk[:-1]
        ]
        for talk in talks
    ]
    return [answer for talk in weighted for answer in speaker.answers_in("the corrections' earlier turns", talk)]


def _real(dataset: Dataset | None, speaker: Speaker) -> list[Answer]:
    if dataset is None:
        return []
    what = f"The other examples of {speaker.task!r}"
    rows = speaker.encoder.encode(dataset, what, None, speaker.toolset)  # which names the broken ones
    warn_of_recorded_overlap(require_bank(speaker.encoder.model), [speaker.task], dataset)
    if form_of(dataset, what) in ("tokens", "encoded"):
        return speaker.answers_of("a real example", rows, is_real=True)
    found = conversations(dataset, what)
    return [answer for each, place in found for answer in speaker.answers_in(place, each.messages, is_real=True)]


def _toolset(encoder: Encoder, task: str, taught: Sequence[Correction], notes: Notes) -> Toolset | None:
    """The task's tools with those of the corrections. The bank's format learns to render any that are its first."""
    bank = require_bank(encoder.model)
    logs = [each.example[0] for each in taught if each.example and each.taught]
    toolset = Toolset.of(bank, task)
    logs = [row for row in logs if "messages" in row]
    if logs:
        toolset = survey(Dataset.from_list(logs), "The corrections", toolset, notes, are_few=True)
    if logs and toolset and toolset.called and encoder.tokenizer:
        prompt_format = encoder.prompt_format(Dataset.from_list(logs), "The corrections")
        bank.update(prompt_format=asdict(prompt_format.with_tools(encoder.tokenizer, toolset.in_prompt)))
    return toolset


def _fingerprint(corrections: Sequence[Correction]) -> str:
    rows = [each.taught or (each.example.to_list() if each.example else each.request) for each in corrections]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
