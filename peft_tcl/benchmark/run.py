"""One run: one method over one order of the tasks, saved as it goes.

The trainer's journal in `checkpoints/` resumes the training, as it does for `peft-tcl train`. The trainer calls back
after each task, and again on a resume if that call was cut short. The call records the step in `run.json`, saves the
bank, and evaluates it. What an evaluation computed goes to `cache/`, for the later ones.
"""

from __future__ import annotations

import json
import logging
import math
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import PreTrainedTokenizerBase, set_seed

from ..bank.files import holds_adapter
from ..bank.loading import load_bank, new_bank
from ..bank.manifest import RATE
from ..bank.migrations.settings import migrate_arguments
from ..bank.tasks import require_bank
from ..chat.prompts import context_length
from ..evaluation.evaluator import evaluate
from ..evaluation.prediction import Options, cases_of
from ..formats.state_tracking.dialogues import DialogueSet
from ..routing.router import Router
from ..training import ContinualTrainingArguments
from ..training.inputs import Examples
from ..training.reporting import report_by_task
from ..training.resume.fingerprints import essential
from ..training.resume.progress import Progress
from ..training.resume.settings import inherited
from ..utils.files import write_whole
from .cache import StoredCache
from .files import read_record, write_record
from .mistakes import confusion, sample_errors
from .plan import Benchmark, Entry
from .resources import PeakMemory, count_parameters, environment

logger = logging.getLogger(__name__)

RECORD = "run.json"
_LEAST_PROMPT_TOKENS = 3  # the start token, one of its own, and the separator
_UNRECORDED = ("output_dir", "logging_dir", "run_name", "disable_tqdm", "local_rank")
# Settings of a tuner that matter, and that its `structure` leaves out.
_UNSAVED = ("capacity_limit", "pseudo_prompts", "target_modules", "layers_to_transform")


class Run:
    """Made without touching the disk or the model, so that every run is checked before the first one trains."""

    def __init__(self, benchmark: Benchmark, entry: Entry, number: int, order: list[str], root: Path) -> None:
        self.benchmark = benchmark
        self.entry = entry
        self.order = order
        self.folder = root / entry.folder / f"order-{number}"
        self.seed = benchmark.seed + number - 1
        arguments = {key: value for key, value in self._arguments().to_dict().items() if key not in _UNRECORDED}
        config = entry.method.make_config(**entry.config)
        self.record: dict[str, Any] = {
            "method": entry.label,
            "number": number,
            "order": order,
            "seed": self.seed,
            "settings": benchmark.settings,
            "config": {**config.structure(), **{key: getattr(config, key) for key in _UNSAVED if hasattr(config, key)}},
            "training": json.loads(json.dumps(arguments, default=str)),
            "environments": [],
            "peak_memory_bytes": 0,
            "steps": [],
        }

    def _arguments(self) -> ContinualTrainingArguments:
        checkpoints = str(self.folder / "checkpoints")
        validated = self.benchmark.has_validation
        training = {"seed": self.seed, "save_total_limit": 1, **self.entry.training}
        return self.entry.method.make_arguments(checkpoints, validated, **training)

    def adopt_saved(self) -> None:
        """Take up what an earlier start saved, or raise if that had other settings."""
        self._inherit_open_arguments()
        path = self.folder / RECORD
        if not path.exists():
            if (self.folder / "bank").exists():
                raise ValueError(f"{self.folder} has a bank but no {RECORD}. Remove it, or pass another --output-dir.")
            return
        saved = read_record(path)
        saved["training"] = migrate_arguments(saved["training"])
        check_same(path, {"order": saved["order"]}, {"order": self.order})
        for part in ("config", "training"):
            # Only the keys of both, since releases of Transformers add and drop arguments.
            both = [key for key in essential(self.record[part]) if key in saved[part]]
            check_same(path, {key: saved[part][key] for key in both}, {key: self.record[part][key] for key in both})
        self.record = saved

    def _inherit_open_arguments(self) -> None:
        """All orders of a method train alike, so one that has not begun follows one that has."""
        saved = _saved_arguments(self.folder.parent)
        if saved is not None:
            values = inherited(saved, self.record["training"])
            self.entry = replace(self.entry, training={**self.entry.training, **values})
            self.record["training"].update(values)

    @property
    def scored(self) -> int:
        return sum("scores" in step for step in self.record["steps"])

    def finish(self) -> None:
        """Learn and evaluate the tasks that remain."""
        if self.scored < len(self.order):
            with PeakMemory(self.benchmark.device) as memory:
                self._continue(memory)
        for scratch in ("cache", "checkpoints", "memory"):
            shutil.rmtree(self.folder / scratch, ignore_errors=True)

    def _continue(self, memory: PeakMemory) -> None:
        model, tokenizer = self._model()
        arguments = self._arguments()
        trainer = self.entry.method.make_trainer(model, arguments, tokenizer)
        trainer.memory.folder = self.folder / "memory"
        report_by_task(trainer, self.folder)
        evaluate_step = partial(self._evaluate, model, tokenizer, self._options(model), self._stored_cache(), memory)
        now = environment(model)
        if now not in self.record["environments"]:
            if self.record["environments"]:
                logger.warning(f"{self.folder} began on other versions or hardware, so may differ from a rerun.")
            self.record["environments"].append(now)
        if holds_adapter(self.folder / "bank") and self.scored < len(model.task_names):
            evaluate_step()

        def clock() -> float:
            return time.perf_counter() - trainer.progress.seconds_saving

        start = clock()

        def after_task(task: str) -> None:
            nonlocal start
            steps = self.record["steps"]
            number = len(model.task_names)
            optimizer_steps, _, metrics = trainer.progress.done[-1].output
            if len(steps) < number:
                seconds = max(clock() - start, metrics.get("train_runtime", 0))  # the latter, on a resume
                steps.append({"task": task, "optimizer_steps": optimizer_steps, "train_seconds": seconds})
            if self.scored < number:
                self.record["parameters"] = count_parameters(model)
                self.record[RATE] = require_bank(model).task_info(task).get(RATE)
                self._save(memory)
                trainer.progress.save_copy(model, self.folder / "bank")
                evaluate_step()
            start = clock()

        used = ("train", "validation") if arguments.eval_strategy != "no" or arguments.eval_on_start else ("train",)
        if self.scored < len(self.order):
            tasks = {task: {split: self._examples(task, split) for split in used} for task in self.order}
            trainer.train_tasks(tasks, after_task=after_task, resume_from_checkpoint=True)

    def _examples(self, task: str, split: str) -> Examples:
        examples = self.benchmark.tasks[task].get(split, ())
        return DialogueSet(examples, replies=False) if self.benchmark.stateful else examples

    def _model(self) -> tuple[PeftModel, PreTrainedTokenizerBase]:
        set_seed(self.seed)
        base = self.benchmark.model
        device = self.benchmark.device
        dtype = self.benchmark.dtype
        if holds_adapter(self.folder / "bank"):
            model, tokenizer = load_bank(self.folder / "bank", base, device=device, dtype=dtype)
            learned = model.task_names
        else:
            config = self.entry.method.make_config(**self.entry.config)
            model, tokenizer = new_bank(base, config, self.entry.label.partition(":")[0], device=device, dtype=dtype)
            learned = []
        steps = self.record["steps"]
        if learned != [step["task"] for step in steps[: len(learned)]] or len(learned) < self.scored:
            raise ValueError(
                f"The bank in {self.folder} has the tasks {learned}, but {RECORD} has scores for "
                f"{self.order[: self.scored]}. Remove that folder to run it again."
            )
        return model, tokenizer

    def _options(self, model: PeftModel) -> Options:
        generation = self.record.setdefault("generation", self.benchmark.resolve_generation(model))
        routing = self.benchmark.routing
        context = context_length(model)
        if self.benchmark.stateful:  # As for other examples, no turn is turned away unless there is a threshold.
            routing = {"threshold": math.inf} | routing
        elif context and generation["max_new_tokens"] > context - _LEAST_PROMPT_TOKENS:
            raise ValueError(
                f"{generation['max_new_tokens']} new tokens leave no room for a prompt in {context}. "
                "Lower --max-new-tokens."
            )
        return Options(**generation, routing=routing, routed=self.benchmark.routed, scorer=self.benchmark.scorer)

    def _stored_cache(self) -> StoredCache | None:
        if self.benchmark.stateful or self.entry.changes_old_tasks:
            return None
        cases = cases_of([row for splits in self.benchmark.tasks.values() for row in splits["test"]])
        return StoredCache(self.folder / "cache", (case.key for case in cases), self.scored)

    def _evaluate(
        self,
        model: PeftModel,
        tokenizer: PreTrainedTokenizerBase,
        options: Options,
        stored: StoredCache | None,
        memory: PeakMemory,
    ) -> None:
        """Fill one row of the score matrix: the learned tasks and, for forward transfer, the next one."""
        start = time.perf_counter()
        steps = self.record["steps"]
        learned = len(steps)
        logger.info(f"{self.entry.label}, order {self.record['number']}: task {learned} of {len(self.order)}.")
        if self.benchmark.final_only and learned < len(self.order):
            steps[-1].update(evaluation_seconds=0.0, scores={})
            self._save(memory)
            return

        # A stateful task cannot answer before it has a schema, and joint training has seen the next task already.
        has_no_next = self.benchmark.stateful or self.entry.method.strategy == "Multi"
        tested = self.order[: learned if has_no_next else learned + 1]
        examples = [example for task in tested for example in self.benchmark.tasks[task]["test"]]
        cache = stored.cache if stored else None
        evaluation = evaluate(Router(model, tokenizer, progress=True), examples, options, cache)
        for task in tested[learned:]:  # No prompt can reach a task that is not learned.
            evaluation.scores[task]["routed"].pop("routing_accuracy", None)
        if learned == len(self.order):
            write_whole(self.folder / "predictions.jsonl", (json.dumps(row) + "\n" for row in evaluation.rows))
            shown = [row for row in evaluation.rows if row.get("kind") != "state"]
            self.record.update(confusion=confusion(shown), errors=sample_errors(shown))
        elif stored:
            stored.save(learned)
        steps[-1].update(evaluation_seconds=time.perf_counter() - start, scores=evaluation.scores)
        self._save(memory)

    def _save(self, memory: PeakMemory) -> None:
        self.record["peak_memory_bytes"] = max(self.record["peak_memory_bytes"], memory.bytes)
        write_record(self.folder / RECORD, self.record)


def _saved_arguments(method_folder: Path) -> dict[str, object] | None:
    """Those of the first order that has a record, or before its first task is finished, a journal."""
    for folder in sorted(method_folder.glob("order-*")):
        if (folder / RECORD).exists():
            return migrate_arguments(read_record(folder / RECORD)["training"])
        progress = Progress.saved_in(folder / "checkpoints", writes=False)
        if progress is not None:
            return progress.settings[[*progress.done, *progress.pending][0].settings]
    return None


def check_same(path: Path, saved: dict[str, object], ours: dict[str, object]) -> None:
    """Raise unless the settings saved in `path` are ours."""
    differing = [key for key in {**saved, **ours} if saved.get(key) != ours.get(key)]
    changes = [f"{key}={saved.get(key)!r} (now {ours.get(key)!r})" for key in differing if key != "data_hash"]
    if "data_hash" in differing:
        changes.append("other data (its examples, tasks or caps have changed)")
    if changes:
        raise ValueError(
            f"{path} was run with {', '.join(changes)}. Resume with the same settings and data, or pass another "
            "--output-dir."
        )
