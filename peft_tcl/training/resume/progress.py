"""What a run has learned and what it has left to learn, kept in its folder so that a new process can go on.

`progress/journal.json` lists the `done` and `pending` tasks with hashes of their data and settings, the `day` that a
template prints in this run, and fingerprints by which a resume sees a change to the bank. It names the folder
`progress/bank-*/` of the last finished task, so replacing the journal advances both at once. A checkpoint counts only
if `complete.json`, written last, matches its files' sizes.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import date
from pathlib import Path
from weakref import WeakKeyDictionary

from peft import PeftModel, set_peft_model_state_dict
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import TrainOutput

from ...bank.loading import open_bank
from ...bank.migrations.settings import has_other_routes, migrate_journal
from ...bank.saving import save_bank
from ...bank.tasks import Bank, require_bank
from ...utils.files import write_whole
from ...utils.options import overridden
from .checkpoints import last_whole_checkpoint
from .fingerprints import (
    bank_fingerprint,
    bank_weights,
    differences,
    migrated_fingerprints,
    records_fingerprint,
    shape_of,
)
from .merging import Lesson, count_learned, is_unrelated, take_new_tasks

logger = logging.getLogger(__name__)

FOLDER = "progress"
JOURNAL = "journal.json"
FORMAT_VERSION = 1

# Each bank's run, so that a model can go on with its run in another trainer.
_runs: WeakKeyDictionary[Bank, Progress] = WeakKeyDictionary()


class Progress:
    """`<output_dir>/progress`: a journal of lessons, and the bank as the last finished one left it.

    The journal names that bank's folder, so replacing the journal moves both on at once. Every process of a run
    has this record, and the one that `writes` saves it, unless it is of a run without checkpoints (not `is_kept`).
    """

    def __init__(self, run_folder: str | Path, writes: bool = True, is_kept: bool = True) -> None:
        self.run_folder = Path(run_folder)
        self.folder = Path(run_folder, FOLDER)
        self.writes = writes and is_kept
        self.is_kept = is_kept
        self.done: list[Lesson] = []
        self.pending: list[Lesson] = []
        self.settings: dict[str, dict[str, object]] = {}  # by their hash
        self.shape: dict[str, object] = {}
        self.states: list[str] = []  # the fingerprint of each bank that the run has had
        self.records: list[str] = []  # and that of its tasks' records
        self.bank = self.state = self.record = ""  # the saved one's folder and fingerprints
        self.copies: dict[str, int] = {}  # the user's folders, relative to the run's, and the lessons saved in each
        self.seconds_saving = 0.0  # spent on the bank's copies and fingerprints
        self.day = date.today()  # of its start, so that a template that prints the date gives the same data on a resume
        self.owes_call = False  # whether `after_task` has yet to return for the last finished lesson
        self.to_replay: list[Lesson] = []  # done before this process began, and not asked for again yet
        self.removed: set[str] = set()  # tasks that were finished, and deleted or renamed before this process began
        self.outdated: list[Lesson] = []  # whose checkpoints have the bank from before a change

    @classmethod
    def saved_in(cls, run_folder: str | Path, writes: bool = True) -> Progress | None:
        """The run in a folder, if it got as far as a finished task or a checkpoint."""
        progress = cls(run_folder, writes)
        path = progress.folder / JOURNAL
        if not path.exists():
            return None
        try:
            saved = json.loads(path.read_bytes())
            if saved["format_version"] != FORMAT_VERSION:
                raise ValueError("another release of peft_tcl wrote it")
            saved = migrate_journal(saved)
            progress.done, progress.pending = ([Lesson(**each) for each in saved[key]] for key in ("done", "pending"))
            progress.settings = saved["settings"]
            progress.shape = dict(saved["shape"])
            progress.states = list(saved["states"])
            progress.bank = saved["bank"]
            progress.state = saved["state"]
            progress.owes_call = saved["owes_call"]
            progress.records = list(saved["records"])
            progress.record = saved["record"]
            progress.copies = {path: int(count) for path, count in dict(saved["copies"]).items()}
            progress.day = date.fromisoformat(saved["day"])
            names = [progress.bank, *(each.folder for each in (*progress.done, *progress.pending) if each.folder)]
            if any(Path(name).name != name or not name.startswith(("bank-", "task-")) for name in names):
                raise ValueError("it names a folder that is not the run's")
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} cannot be read ({error}). Move {progress.folder} elsewhere to start anew: its bank-* folder "
                "has the finished tasks."
            ) from error
        progress.to_replay = list(progress.done)
        return progress if progress.has_results() else None

    @classmethod
    def of_run(cls, bank: Bank, args: TrainingArguments, resume: bool) -> tuple[Progress, bool]:
        """The record of the run that a bank is to learn in, and whether it comes from an earlier process."""
        keeps_record = resume or args.enable_jit_checkpoint or (args.save_strategy != "no" and not args.save_only_model)
        if keeps_record and (ours := _runs.get(bank)) and ours.is_kept_in(args.output_dir):
            if not resume:
                ours.to_replay = []
            return ours, False
        if resume and (saved := cls.saved_in(args.output_dir, args.should_save)):
            return saved, True
        return cls(args.output_dir, args.should_save, is_kept=keeps_record), False

    def stay_with(self, bank: Bank) -> None:
        _runs[bank] = self

    def has_results(self) -> bool:
        folders = [self.run_folder / each.folder for each in self.pending[:1] if each.folder]
        return bool(self.done) or any(map(last_whole_checkpoint, folders))

    def is_kept_in(self, run_folder: str | Path) -> bool:
        return self.is_kept and self.run_folder.resolve() == Path(run_folder).resolve()

    @contextmanager
    def restoring(self, model: PeftModel) -> Iterator[None]:
        """Give the model what the run has learned, and take that out again if the block raises."""
        changes = differences(self.shape, shape_of(model))
        if changes:
            raise self._refusal(f"has a bank with {changes}")
        bank = require_bank(model)
        migrated = migrated_fingerprints([self.folder / self.bank, *bank.archive.stamps])
        self.state = migrated.get(self.state, self.state)
        self.states = [migrated.get(state, state) for state in self.states]
        with self._merging(model) if self._has_changed(model) else self._loading(model):
            self.removed = {each.task for each in self.done} - set(bank.manifest.tasks)
            yield

    def _has_changed(self, model: PeftModel) -> bool:
        """Whether the model's bank has anything that the run's would undo."""
        bank = require_bank(model)
        if bank.manifest.open_task is not None and not bank.has_trained_task:
            return False
        if bank_fingerprint(model) not in self.states or count_learned(bank, self.done) < self._count_copied(bank):
            return True
        if self.records:
            return records_fingerprint(bank) not in self.records
        saved = open_bank(self.folder / self.bank).bank
        if has_other_routes(bank.manifest, saved.manifest, {each.task for each in self.done}):
            return True
        self.records.append(records_fingerprint(bank))
        return False

    def _count_copied(self, bank: Bank) -> int:
        """How many lessons the run had finished when it last saved to the folder that this bank was read from."""
        read = [path for path in self.copies if (self.run_folder / path).resolve() in bank.archive.stamps]
        return max((self.copies[path] for path in read), default=0)

    @contextmanager
    def _loading(self, model: PeftModel) -> Iterator[None]:
        before = {key: tensor.to("cpu", copy=True) for key, tensor in bank_weights(model).items()}
        with overridden(require_bank(model).archive, is_replaceable=True):
            model.load_adapter(str(self.folder / self.bank), model.active_adapter, is_trainable=True)
            try:
                yield
            except BaseException:
                set_peft_model_state_dict(model, before, model.active_adapter)
                raise

    @contextmanager
    def _merging(self, model: PeftModel) -> Iterator[None]:
        """Go on from the model's bank as it is, with the finished tasks that it has never had."""
        bank = require_bank(model)
        saved = open_bank(self.folder / self.bank).bank
        bank.check_fits(saved.manifest)
        count = max(count_learned(bank, self.done), self._count_copied(bank))
        lacking = self.done[count:]
        if lacking and is_unrelated(bank, saved, lacking):
            raise self._refusal("never had this bank")
        logger.info("The bank has changed since the run stopped. The run goes on from it as it is now.")
        self.states = [bank_fingerprint(model)]  # going back to an earlier one would be a change too
        self.records = [records_fingerprint(bank)]
        with bank.undone_on_error():
            done = [*self.done[:count], *take_new_tasks(bank, saved, lacking)]
            self.owes_call = self.owes_call and done[-1:] == self.done[-1:]
            if done != self.done or bank_fingerprint(model) != self.state:  # which the checkpoints have
                self.outdated = [each for each in (*self.done, *self.pending) if each not in done]
                self.pending = []
            self.done = done
            self.copies = {path: min(number, count) for path, number in self.copies.items()}
            self.to_replay = list(done)
            yield

    def finished(self, task: str, update: bool | None) -> Lesson | None:
        """The finished lesson that a request to learn `task` repeats. An `update` of None matches either kind."""
        return next((each for each in self.to_replay if each.task == task and update in (None, each.update)), None)

    def replay(self, lesson: Lesson) -> TrainOutput:
        if lesson.task in self.removed:
            logger.warning(f"Task {lesson.task!r} was learned, and since deleted or renamed. A new run would learn it.")
        else:
            logger.info(f"Task {lesson.task!r} was learned before the run stopped.")
        self.to_replay.remove(lesson)
        return TrainOutput(*lesson.output)

    def lesson(self, task: str, update: bool, data: str, settings: dict[str, object]) -> Lesson:
        key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        self.settings[key] = settings
        return Lesson(task, update, data, key)

    def check_same(self, saved: Lesson, asked: Lesson) -> None:
        if (saved.task, saved.update) != (asked.task, asked.update):
            was, now = (f"{'update' if each.update else 'learn'} {each.task!r}" for each in (saved, asked))
            raise self._refusal(f"was to {was} next, and this one would {now}")
        changes = differences(self.settings[saved.settings], self.settings[asked.settings])
        if changes:
            raise self._refusal(f"had {changes}")
        if saved.data != asked.data:
            raise self._refusal(f"had other data for task {saved.task!r}")

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"Cannot resume: the run in {self.run_folder} {cause}. Run it again as it was, or go on in another output "
            f"folder from the bank {self.folder / self.bank}, which has its finished tasks: pass that to load_bank or "
            "--from."
        )

    def plan(self, model: PeftModel, lessons: Sequence[Lesson], resume: bool) -> None:
        """Record the lessons to come. On a `resume` the first keeps its checkpoints, unless weights have changed."""
        goes_on = resume and self.pending and self.has_results()
        if self._keep_bank(model) and goes_on:
            lessons[0].folder = self.pending[0].folder
        self.pending = list(lessons)
        self.shape = shape_of(model)
        self._write()
        if self.writes:
            self.remove_checkpoints(self.outdated)
        self.outdated = []

    def begin(self, tasks: list[str]) -> Path:
        """The next lesson's folder. A new one is unused, or `Trainer` would take what it holds for its own."""
        lesson = self.pending[0]
        position = tasks.index(lesson.task) if lesson.task in tasks else len(tasks)
        label = f"task-{position:03d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', lesson.task)[:40]}"
        names = (label if run == 1 else f"{label}.{run}" for run in itertools.count(1))
        lesson.folder = lesson.folder or next(name for name in names if not (self.run_folder / name).exists())
        self._write()
        return self.run_folder / lesson.folder

    def finish(self, model: PeftModel, output: TrainOutput) -> None:
        self._keep_bank(model, always=True)
        before = (self.done, self.pending)
        self.owes_call = True
        self.done, self.pending = [*self.done, replace(self.pending[0], output=list(output))], self.pending[1:]
        try:
            self._write()
        except BaseException:
            self.done, self.pending = before
            raise

    def call_after(self, model: PeftModel, lesson: Lesson, after_task: Callable[[str], None] | None) -> None:
        """Make the call that follows the last finished lesson, unless it was made. What it does to the bank is kept."""
        if lesson is self.done[-1] and self.owes_call:
            manifest = require_bank(model).manifest
            if after_task is not None:
                after_task(lesson.task)
            if require_bank(model).manifest is not manifest:
                self._keep_bank(model, always=True)
            self.owes_call = False
            self._write()

    def vouch_for(self, model: PeftModel) -> None:
        """Let a resume start from a copy of the bank as it is now."""
        if self.writes and self.bank:
            self._note(bank_fingerprint(model), records_fingerprint(require_bank(model)))
            self._write()

    def _note(self, state: str, record: str) -> None:
        self.states += [] if state in self.states else [state]
        self.records += [] if record in self.records else [record]

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """After an error this process may resume as a new one would. What diverged may be tried in another way."""
        try:
            yield
        except BaseException as error:
            self.to_replay = list(self.done)
            if isinstance(error, FloatingPointError):
                self.pending = []
                self._write()
            raise

    def _keep_bank(self, model: PeftModel, always: bool = False) -> bool:
        """Save the bank for the next journal to name. True if its weights were there already."""
        if not self.is_kept:
            return False
        start = time.perf_counter()
        state = bank_fingerprint(model)
        record = records_fingerprint(require_bank(model))
        is_same = state == self.state
        is_saved = is_same and record == self.record and (self.folder / self.bank).is_dir()
        if self.writes and (always or not is_saved):
            name = f"bank-{uuid.uuid4().hex[:8]}"
            save_bank(model, self.folder / name, is_scratch=True)
            self.bank = name
        self.state = state
        self.record = record
        self._note(state, record)
        self.seconds_saving += time.perf_counter() - start
        return is_same

    def _write(self) -> None:
        if not self.writes:
            return
        plain = ("bank", "state", "states", "record", "records", "copies", "owes_call", "shape", "settings")
        journal = {key: getattr(self, key) for key in plain}
        journal |= {key: [vars(each) for each in getattr(self, key)] for key in ("done", "pending")}
        journal["day"] = self.day.isoformat()
        write_whole(self.folder / JOURNAL, json.dumps({"format_version": FORMAT_VERSION, **journal}, default=float))
        for old in self.folder.glob("bank-*"):
            if old.name != self.bank:
                shutil.rmtree(old, ignore_errors=True)

    def save_copy(self, model: PeftModel, folder: Path, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        """Save the bank where its user wants it, as one that a resume may start from, between two lessons."""
        self.vouch_for(model)
        save_bank(model, folder, tokenizer)
        self.copies[os.path.relpath(folder.resolve(), self.run_folder.resolve())] = len(self.done)
        self.vouch_for(model)
        self.remove_checkpoints(self.done[-1:])

    def remove_checkpoints(self, lessons: Sequence[Lesson]) -> None:
        for name in filter(None, (each.folder for each in lessons)):
            shutil.rmtree(self.run_folder / name, ignore_errors=True)

    def remove(self) -> None:
        """Leave nothing to resume. The memory stays."""
        self.remove_checkpoints([*self.done, *self.pending])
        (self.folder / JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
