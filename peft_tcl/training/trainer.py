"""`ContinualTrainer`: the loop over tasks, around the stock loop over steps."""

from __future__ import annotations

import dataclasses
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from datasets import Dataset
from torch import nn
from transformers import DataCollatorForLanguageModeling, TrainerState, TrainingArguments, set_seed
from transformers.trainer_utils import TrainOutput

from .._compat import forget_eval_dataloaders, release_model
from ..losses import causal_lm
from ..prompts import PromptFormat
from ..routing.sketch import add_to_sketch
from ..tuners.bank import Bank, require_bank
from ..tuners.masked.weights import MaskedBank
from ..tuners.selection import use_task
from .arguments import ContinualTrainingArguments
from .checkpoints import CheckpointTrainer
from .examples import collate, prompts_of
from .fingerprints import data_fingerprint, settings_of
from .inputs import InputTrainer, splits_of
from .launch import check_launch
from .memory import Memory
from .metaltds import MetaLTDS
from .progress import Lesson, Progress
from .strategy import Strategy

logger = logging.getLogger(__name__)

MAX_EXTRA_EPOCHS = 20  # the most that `min_steps` asks of a tiny task

# Each bank's run, so that a model can go on with its run in another trainer.
_runs: WeakKeyDictionary[Bank, Progress] = WeakKeyDictionary()


@dataclasses.dataclass
class _Task:
    name: str
    update: bool
    train: Dataset
    validation: Dataset | None
    prompt_format: PromptFormat
    finished: Lesson | None  # by the run that is being resumed


class ContinualTrainer(InputTrainer, CheckpointTrainer):
    """A `Trainer` that teaches a bank one task after another.

    It takes `Trainer`'s arguments, and a `strategy`. Datasets have `prompt` and `completion` columns, or
    `messages`, or `input_ids` with an optional `completion_mask`.

    Example:
        trainer = ContinualTrainer(model=model, args=ContinualTrainingArguments("run"), processing_class=tokenizer)
        trainer.train_task("hotel", hotel_train, eval_dataset=hotel_dev)
        trainer.evaluate_task("hotel", hotel_test)["completion_loss"]
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        strategy: Strategy | None = None,
        **kwargs: Any,
    ) -> None:
        require_bank(model)
        causal_lm(model, "ContinualTrainer")
        if not hasattr(model, "add_task"):
            raise ValueError("This bank was loaded for inference only. Load it with AutoPeftModelForCausalLM to train.")
        if any(given is not None for given in kwargs.get("optimizers", ())):
            raise ValueError("Each task needs a new optimiser and schedule. Pass optimizer_cls_and_kwargs instead.")
        if not isinstance(args, ContinualTrainingArguments):
            fields = dataclasses.fields(TrainingArguments) if args is not None else ()
            args = ContinualTrainingArguments(**{item.name: getattr(args, item.name) for item in fields if item.init})
        weighted = args.prompt_loss_weight not in (1, ContinualTrainingArguments.prompt_loss_weight)
        if weighted and (args.label_smoothing_factor or kwargs.get("compute_loss_func")):
            raise ValueError(
                "prompt_loss_weight has no effect with label smoothing or compute_loss_func. Set just one."
            )
        if isinstance(data_collator, DataCollatorForLanguageModeling):
            raise ValueError(
                "This collator would replace the labels that mark the completion. Leave data_collator out."
            )
        check_launch(model, args)
        args.remove_unused_columns = False  # `encode` has picked the columns
        if args.ddp_broadcast_buffers is None:
            args.ddp_broadcast_buffers = False  # or DDP would send every finished task at every step
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = False

        # `Trainer` wants an evaluation set now if it is to evaluate at all, and ours come with their tasks.
        super().__init__(
            model=model,
            args=args,
            data_collator=data_collator or collate,
            train_dataset=train_dataset,
            eval_dataset={} if eval_dataset is None else eval_dataset,
            processing_class=processing_class,
            **kwargs,
        )
        self.eval_dataset = eval_dataset
        bank = require_bank(model)
        self.memory = Memory(bank, args.output_dir, args.memory_in_bank, writes=args.should_save)
        self.progress = Progress(args.output_dir, is_kept=False)
        self.strategy = strategy or (MetaLTDS() if isinstance(bank, MaskedBank) else Strategy())
        self.strategy.attach(self)
        self.add_callback(self.strategy)

    def train_task(
        self,
        name: str,
        train_dataset: Dataset,
        eval_dataset: Dataset | None = None,
        *,
        update: bool = False,
        resume_from_checkpoint: bool = False,
    ) -> TrainOutput:
        """Open a task, train it and store it. Should anything raise, the bank is left as it was.

        Args:
            name: Any string that is not blank.
            train_dataset: The task's examples, or a `DatasetDict` with `train` and perhaps `validation`.
            eval_dataset: Evaluated as `eval_strategy` says, and once at the end for the returned metrics.
            update: Train a finished task further, leaving the hypernetwork and every other task alone.
            resume_from_checkpoint: Go on with the run in `output_dir`, or start one that can be resumed. A task that
                the run has finished is not trained again, and gives the output that it gave then.
        """
        return self._train({name: (train_dataset, eval_dataset)}, update, resume_from_checkpoint, strict=True)[name]

    def train_tasks(
        self,
        tasks: Mapping[str, Any],
        *,
        update: bool = False,
        after_task: Callable[[str], None] | None = None,
        resume_from_checkpoint: bool = False,
    ) -> dict[str, TrainOutput]:
        """Train a mapping of names to datasets or `DatasetDict`s in order. All data is checked before the first.

        Finished tasks are skipped, or with `update=True` trained further. `after_task` is called with each task's
        name once it is stored, which is the time to save the bank. `resume_from_checkpoint` is as in `train_task`;
        a resume repeats a call of `after_task` only if that was cut short.
        """
        if not isinstance(tasks, Mapping) or not tasks:
            raise ValueError(f"train_tasks got {tasks!r:.80}. Pass a mapping of task names to datasets.")
        data = {name: (dataset, None) for name, dataset in tasks.items()}
        return self._train(data, update, resume_from_checkpoint, after_task=after_task)

    def evaluate_task(self, name: str, dataset: Dataset) -> dict[str, float]:
        """Evaluate with the task known: `loss`, `completion_loss` and `prompt_loss` for each token, and any metrics."""
        forget_eval_dataloaders(self)
        with use_task(self.model, name):
            metrics = self.evaluate(self._encode(dataset, f"The dataset to evaluate {name!r} on"))
        return {key.removeprefix("eval_"): value for key, value in metrics.items()}

    def _train(
        self,
        data: Mapping[str, tuple[Any, Dataset | None]],
        update: bool,
        resume: bool | None,
        strict: bool = False,
        after_task: Callable[[str], None] | None = None,
    ) -> dict[str, TrainOutput]:
        if not isinstance(resume, bool | None):
            raise ValueError(f"resume_from_checkpoint is {resume!r}. Pass True, with the run's folder as output_dir.")
        resume, outputs = bool(resume), {}
        with self._own_folder():
            progress, is_saved = self._progress(resume)
            with progress.restoring(self.model) if is_saved else nullcontext():
                tasks = self._tasks(data, update, strict, progress)
                lessons = self._lessons(tasks, progress, resume)
            self.progress = _runs[require_bank(self.model)] = progress
            self.accelerator.wait_for_everyone()  # all have read the run's files before one changes them
            if lessons:
                progress.plan(self.model, lessons, resume)
                self.strategy.preview(self, {task.name: task.train for task in tasks})
            with progress.interruptible():
                for task in tasks:
                    if task.finished is None:
                        outputs[task.name] = self._learn(task, progress, resume)
                    else:
                        logger.info(f"Task {task.name!r} was learned before the run stopped.")
                        outputs[task.name] = progress.replay(task.finished)
                    progress.call_after(self.model, task.finished or progress.done[-1], after_task)
        return outputs

    def _progress(self, resume: bool) -> tuple[Progress, bool]:
        """The record of this run, and whether it comes from an earlier process."""
        args, ours = self.args, _runs.get(require_bank(self.model))
        keeps_record = resume or (args.save_strategy != "no" and not args.save_only_model)
        if keeps_record and ours is not None and ours.is_kept_in(args.output_dir):
            if not resume:
                ours.to_replay = []
            return ours, False
        if resume and (saved := Progress.saved_in(args.output_dir, args.should_save)):
            return saved, True
        return Progress(args.output_dir, args.should_save, is_kept=keeps_record), False

    def _tasks(self, data: Mapping[str, Any], update: bool, strict: bool, progress: Progress) -> list[_Task]:
        """Check and encode what is asked for. Unless `strict`, known tasks are skipped and `update` allows new ones."""
        bank = require_bank(self.model)
        known = set(bank.manifest.tasks)
        either_kind = update and not strict
        finished = {name: progress.finished(name, None if either_kind else update) for name in data if name in known}
        skipped = [] if strict or update else [name for name, lesson in finished.items() if lesson is None]
        if skipped:
            logger.warning(f"Skipping tasks that are already learned: {skipped}.")
        left_out = set(skipped)
        updates = {name: update if strict else name in known for name in data if name not in left_out}
        for name in updates:
            if lesson := finished.get(name):
                updates[name] = lesson.update
            else:
                bank.check_can_add(name, updates[name])
        if not updates:
            return []
        first = next(iter(updates))
        prompt_format = self._prompt_format(splits_of(first, data[first][0])[0], f"The dataset of task {first!r}")
        tasks = []
        for name, is_update in updates.items():
            train, validation = self._prepare(name, data[name][0], data[name][1], prompt_format)
            tasks.append(_Task(name, is_update, train, validation, prompt_format, finished.get(name)))
        return tasks

    def _lessons(self, tasks: list[_Task], progress: Progress, resume: bool) -> list[Lesson]:
        """What is left to learn. On a resume, all that is asked for must be what the run was asked for before."""
        settings, lessons = settings_of(self), []
        for task in tasks:
            data = data_fingerprint(task.train, task.validation) if progress.is_kept else ""
            lesson = progress.lesson(task.name, task.update, data, settings)
            if task.finished is None:
                lessons.append(lesson)
            else:
                progress.check_same(task.finished, lesson)
        if resume and progress.has_results():
            for saved, asked in zip(progress.pending, lessons, strict=False):
                progress.check_same(saved, asked)
        return lessons

    def _learn(self, task: _Task, progress: Progress, resume: bool) -> TrainOutput:
        bank, name, train = require_bank(self.model), task.name, task.train
        logger.info(f"Learning task {name!r} from {len(train)} examples.")
        with bank.undone_on_error():
            bank.update(prompt_format=dataclasses.asdict(task.prompt_format))
            # By name, so that a task trains alike in an unbroken run and after a reload.
            self._task_key = zlib.crc32(name.encode())
            set_seed(self._seed())
            self.strategy.begin_task(self, name, task.update)
            folder = progress.begin(bank.task_names)
            with self._fresh_run(folder, self.strategy.training_data(self, name, train), task.validation):
                output = self._train_or_resume(resume) if len(self.train_dataset) else self._no_steps()
                if task.validation is not None:
                    output.metrics.update(self._final_evaluation())
                weights = (weight for weight in self.model.parameters() if weight.requires_grad)
                if not (math.isfinite(output.metrics.get("eval_loss", 0)) and all(w.isfinite().all() for w in weights)):
                    raise FloatingPointError(f"Task {name!r} diverged and was not stored. Lower the learning rate.")
                set_seed(self._seed(1 + self.state.global_step))
                output.metrics.update(self.strategy.end_task(self, name, train) or {})

            if self.processing_class is not None:
                add_to_sketch(bank, name, self.processing_class, prompts_of(train))
            info = bank.task_info(name)
            info["examples"] = info.get("examples", 0) + len(train)
            info["metrics"] = {key: value for key, value in sorted(output.metrics.items()) if key.endswith("loss")}
            bank.update(task_info={**bank.manifest.task_info, name: info})
            progress.finish(self.model, output)
        return output

    @contextmanager
    def _fresh_run(self, folder: Path, train: Dataset, validation: Dataset | None) -> Iterator[None]:
        """All that changes from one task to the next. `Trainer` itself restarts its state and its step count."""
        args = self.args
        before = args.output_dir, args.num_train_epochs, self.train_dataset, self.eval_dataset
        args.output_dir = str(folder)
        batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        epochs_for_min_steps = math.ceil(args.min_steps / max(1, math.ceil(len(train) / batch_size)))
        args.num_train_epochs = max(args.num_train_epochs, min(epochs_for_min_steps, MAX_EXTRA_EPOCHS))
        self.train_dataset, self.eval_dataset = train, validation
        self.optimizer = self.lr_scheduler = None
        forget_eval_dataloaders(self)
        release_model(self)
        try:
            yield
        finally:
            args.output_dir, args.num_train_epochs, self.train_dataset, self.eval_dataset = before
            self.is_in_train = False
            release_model(self)
            self.model.eval()

    def _no_steps(self) -> TrainOutput:
        self.state = TrainerState()
        return TrainOutput(0, 0.0, {})

    def _final_evaluation(self) -> dict[str, float]:
        """The metrics of the weights that training ended with, taken from the log if it has them."""
        restored = self.args.load_best_model_at_end and self.state.best_model_checkpoint
        step = int(restored.rpartition("-")[2]) if restored else self.state.global_step
        logged = [entry for entry in self.state.log_history if entry["step"] == step and "eval_loss" in entry]
        self.is_in_train = True  # or `bf16_full_eval` would round the base model for all later tasks
        metrics = logged[-1] if logged else self.evaluate()
        return {key: value for key, value in metrics.items() if key.startswith("eval_")}
