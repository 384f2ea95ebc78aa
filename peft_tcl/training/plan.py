"""Work out which of the tasks in a call are left to learn, before anything is trained or written."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

from datasets import Dataset

from ..bank.tasks import Bank, require_bank
from ..overlap.search import warn_of_overlap
from .inputs import Encoder, Task, TaskData, splits_of
from .resume.fingerprints import data_fingerprint
from .resume.merging import Lesson
from .resume.progress import Progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What one call asks for. Unless `strict`, known tasks are skipped, and `update` also allows new ones."""

    data: Mapping[str, TaskData]
    update: bool
    resume: bool
    strict: bool = False
    validation: Dataset | Mapping[str, Dataset] | None = None  # in place of the data's own

    def __post_init__(self) -> None:
        if not isinstance(self.resume, bool | None):
            raise ValueError(
                f"resume_from_checkpoint is {self.resume!r}. Pass True, with the run's folder as output_dir."
            )


@dataclass(frozen=True)
class Plan:
    """`finished` has the tasks that the run being resumed has learned, and `lessons` one entry for each other task."""

    progress: Progress
    tasks: list[Task]
    finished: dict[str, Lesson]
    lessons: list[Lesson]


def make_plan(request: Request, encoder: Encoder, settings: dict[str, object]) -> Plan:
    """Check and encode all that is asked for. On a resume, the model gets the run's bank unless this raises."""
    bank = require_bank(encoder.model)
    progress, is_saved = Progress.of_run(bank, encoder.args, request.resume)
    with progress.restoring(encoder.model) if is_saved else nullcontext():
        known = {*bank.manifest.tasks, *progress.removed}
        kind = None if request.update and not request.strict else request.update
        finished = {name: each for name in request.data if name in known and (each := progress.finished(name, kind))}
        encoder = replace(encoder, day=progress.day)
        tasks = encoder.tasks(request.data, _updates(request, bank, finished), request.validation)
        lessons = _lessons(tasks, finished, progress, settings)
        if request.resume and progress.has_results():
            for saved, asked in zip(progress.pending, lessons, strict=False):
                progress.check_same(saved, asked)
    progress.stay_with(bank)
    for lesson in lessons:
        _check_validation(request, lesson.task)
    return Plan(progress, tasks, finished, lessons)


def _check_validation(request: Request, name: str) -> None:
    train, own = splits_of(name, request.data[name])
    validation = own if request.validation is None else request.validation
    for dataset in validation.values() if isinstance(validation, Mapping) else filter(None, [validation]):
        warn_of_overlap(name, train, dataset)


def _updates(request: Request, bank: Bank, finished: Mapping[str, Lesson]) -> dict[str, bool]:
    """The tasks that are not skipped, each with whether it is an update."""
    known = set(bank.manifest.tasks)
    updates = {}
    skipped = []
    for name in request.data:
        if name in finished:
            updates[name] = finished[name].update
        elif name in known and not (request.strict or request.update):
            skipped.append(name)
        else:
            updates[name] = request.update if request.strict else name in known
            bank.check_can_add(name, updates[name])
    if skipped:
        logger.warning(f"Skipping tasks that are already learned: {skipped}.")
    return updates


def _lessons(
    tasks: Iterable[Task], finished: Mapping[str, Lesson], progress: Progress, settings: dict[str, object]
) -> list[Lesson]:
    """What is left to learn, once each finished task is known to be asked for as it was before."""
    lessons = []
    for task in tasks:
        data = data_fingerprint(task.train, task.validation, *task.named_sets.values()) if progress.is_kept else ""
        lesson = progress.lesson(task.name, task.update, data, settings)
        if task.name not in finished:
            lessons.append(lesson)
        elif task.name not in progress.removed:
            progress.check_same(finished[task.name], lesson)
    return lessons
