"""`ContinualTrainer`: the loop over tasks, around the stock loop over steps."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from datasets import Dataset
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollatorForLanguageModeling, TrainerState, TrainingArguments, set_seed
from transformers.trainer_utils import TrainOutput

from .._compat import forget_eval_dataloaders, release_model
from ..losses import causal_lm
from ..prompts import DEFAULT_SEPARATOR, PromptFormat, context_length
from ..routing.sketch import add_to_sketch
from ..tuners.bank import require_bank
from ..tuners.masked.weights import MaskedBank
from ..tuners.selection import use_task
from .arguments import ContinualTrainingArguments
from .examples import collate, encode, form_of, prompts_of
from .memory import Memory
from .metaltds import MetaLTDS
from .steps import StepTrainer
from .strategy import Strategy

logger = logging.getLogger(__name__)

VALIDATION_SPLITS = ("validation", "dev", "eval")
MAX_EXTRA_EPOCHS = 20  # the most that `min_steps` asks of a tiny task


class ContinualTrainer(StepTrainer):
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
        if args.prompt_loss_weight != 1 and (args.label_smoothing_factor or kwargs.get("compute_loss_func")):
            raise ValueError(
                "prompt_loss_weight has no effect with label smoothing or compute_loss_func. Set just one."
            )
        if isinstance(data_collator, DataCollatorForLanguageModeling):
            raise ValueError(
                "This collator would replace the labels that mark the completion. Leave data_collator out."
            )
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
        self.strategy = strategy or (MetaLTDS() if isinstance(bank, MaskedBank) else Strategy())
        self.strategy.attach(self)
        self.add_callback(self.strategy)

    def train_task(
        self, name: str, train_dataset: Dataset, eval_dataset: Dataset | None = None, *, update: bool = False
    ) -> TrainOutput:
        """Open a task, train it and store it. Should anything raise, the bank is left as it was.

        Args:
            name: Any string that is not blank.
            train_dataset: The task's examples, or a `DatasetDict` with `train` and perhaps `validation`.
            eval_dataset: Evaluated as `eval_strategy` says, and once at the end for the returned metrics.
            update: Train a finished task further, leaving the hypernetwork and every other task alone.
        """
        require_bank(self.model).check_can_add(name, update)
        prompt_format = self._prompt_format(_splits(name, train_dataset)[0], f"The dataset of task {name!r}")
        train, validation = self._prepare(name, train_dataset, eval_dataset, prompt_format)
        self.strategy.preview(self, {name: train})
        return self._learn(name, train, validation, prompt_format, update)

    def train_tasks(
        self, tasks: Mapping[str, Any], *, update: bool = False, after_task: Callable[[str], None] | None = None
    ) -> dict[str, TrainOutput]:
        """Train a mapping of names to datasets or `DatasetDict`s in order. All data is checked before the first.

        Finished tasks are skipped, or with `update=True` trained further. `after_task` is called with each task's
        name once it is stored, which is the time to save the bank.
        """
        if not isinstance(tasks, Mapping) or not tasks:
            raise ValueError(f"train_tasks got {tasks!r:.80}. Pass a mapping of task names to datasets.")
        bank = require_bank(self.model)
        known = set(bank.manifest.tasks)
        if not update and (skipped := [name for name in tasks if name in known]):
            logger.warning(f"Skipping tasks that are already learned: {skipped}.")
        names = [name for name in tasks if update or name not in known]
        if not names:
            return {}
        for name in names:
            bank.check_can_add(name, name in known)
        prompt_format = self._prompt_format(_splits(names[0], tasks[names[0]])[0], f"The dataset of task {names[0]!r}")
        prepared = {name: self._prepare(name, tasks[name], None, prompt_format) for name in names}
        self.strategy.preview(self, {name: train for name, (train, _) in prepared.items()})
        outputs = {}
        for name, (train, validation) in prepared.items():
            outputs[name] = self._learn(name, train, validation, prompt_format, name in known)
            if after_task is not None:
                after_task(name)
        return outputs

    def evaluate_task(self, name: str, dataset: Dataset) -> dict[str, float]:
        """Evaluate with the task known: `loss`, `completion_loss` and `prompt_loss` for each token, and any metrics."""
        forget_eval_dataloaders(self)
        with use_task(self.model, name):
            metrics = self.evaluate(self._encode(dataset, f"The dataset to evaluate {name!r} on"))
        return {key.removeprefix("eval_"): value for key, value in metrics.items()}

    def _learn(
        self, name: str, train: Dataset, validation: Dataset | None, prompt_format: PromptFormat, update: bool
    ) -> TrainOutput:
        bank = require_bank(self.model)
        logger.info(f"Learning task {name!r} from {len(train)} examples.")
        with bank.undone_on_error():
            bank.update(prompt_format=dataclasses.asdict(prompt_format))
            # By name, so that a task trains alike in an unbroken run and after a reload.
            set_seed((self.args.seed + zlib.crc32(name.encode())) % 2**32)
            self.strategy.begin_task(self, name, update)
            with self._fresh_run(name, self.strategy.training_data(self, name, train), validation):
                output = self.train() if len(self.train_dataset) else self._no_steps()
                if not all(weight.isfinite().all() for weight in self.model.parameters() if weight.requires_grad):
                    raise FloatingPointError(f"Task {name!r} diverged and was not stored. Lower the learning rate.")
                if validation is not None:
                    output.metrics.update(self._final_evaluation())
                output.metrics.update(self.strategy.end_task(self, name, train) or {})

            if self.processing_class is not None:
                add_to_sketch(bank, name, self.processing_class, prompts_of(train))
            info = bank.task_info(name)
            info["examples"] = info.get("examples", 0) + len(train)
            info["metrics"] = {key: value for key, value in output.metrics.items() if key.endswith("loss")}
            bank.update(task_info={**bank.manifest.task_info, name: info})
        return output

    @contextmanager
    def _fresh_run(self, name: str, train: Dataset, validation: Dataset | None) -> Iterator[None]:
        """All that changes from one task to the next. `Trainer` itself restarts its state and its step count."""
        args = self.args
        before = args.output_dir, args.num_train_epochs, self.train_dataset, self.eval_dataset
        args.output_dir = str(_unused_folder(args.output_dir, self.model.task_names.index(name), name))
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

    # Data.

    def _prepare(
        self, name: str, data: Any, eval_dataset: Dataset | None, prompt_format: PromptFormat
    ) -> tuple[Dataset, Dataset | None]:
        train, validation = _splits(name, data)
        validation = validation if eval_dataset is None else eval_dataset
        if validation is None and self.args.eval_strategy != "no":
            raise ValueError(f"eval_strategy is set, but task {name!r} has no eval_dataset or 'validation' split.")
        what = f"The dataset of task {name!r}"
        form = form_of(train, what)
        if form == "tokens" and (self.processing_class is None or "completion_mask" not in train.column_names):
            logger.warning(f"Task {name!r} gets no sketch for routing, which takes a completion_mask and a tokenizer.")
        if form == "text" and prompt_format.is_bare and self.args.separator is None:
            logger.warning(f"This bank puts nothing between prompt and completion. End {name!r}'s prompts in a marker.")
        train = self._encode(train, what, prompt_format)
        if validation is not None:
            validation = self._encode(validation, f"The validation set of task {name!r}", prompt_format)
        return train, validation

    def _prompt_format(self, dataset: Dataset, what: str) -> PromptFormat:
        """The bank's format or, if it has none yet, the one that suits `dataset`."""
        args, tokenizer, form = self.args, self.processing_class, form_of(dataset, what)
        saved = PromptFormat.saved_in(self.model, tokenizer)
        if saved is None:
            # Tasks from another trainer have been getting their prompts as they are, and must go on doing so.
            bare = form == "tokens" or require_bank(self.model).has_trained_task
            has_template = not bare and form == "conversation" and bool(getattr(tokenizer, "chat_template", None))
            chat = has_template if args.use_chat_template is None else args.use_chat_template
            separator = "" if bare else DEFAULT_SEPARATOR
            separator = separator if args.separator is None else args.separator
            return PromptFormat.create(self.model, tokenizer, separator, chat)
        chat = saved.chat_template is not None
        if args.use_chat_template not in (None, chat) or (not chat and args.separator not in (None, saved.separator)):
            raise ValueError(
                f"This bank's format is fixed: separator={saved.separator!r}, use_chat_template={chat}. "
                "Leave both arguments out."
            )
        return saved

    def _encode(self, dataset: Dataset, what: str, prompt_format: PromptFormat | None = None) -> Dataset:
        limits = [limit for limit in (self.args.max_length, context_length(self.model)) if limit]
        vocab_size = len(self.model.get_input_embeddings().weight)
        prompt_format = prompt_format or self._prompt_format(dataset, what)
        return encode(dataset, prompt_format, self.processing_class, min(limits, default=None), vocab_size, what)

    # `train`, `evaluate` and `predict` take the same datasets as `train_task`.

    def get_train_dataloader(self) -> DataLoader:
        bank = require_bank(self.model)
        if self.train_dataset is None or bank.manifest.open_task is None:
            raise ValueError("train() needs an open task and a train_dataset. Call train_task(name, dataset) instead.")
        prompt_format = self._prompt_format(self.train_dataset, "train_dataset")
        self.train_dataset = self._encode(self.train_dataset, "train_dataset", prompt_format)
        bank.update(prompt_format=dataclasses.asdict(prompt_format))
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if isinstance(eval_dataset, str):
            forget_eval_dataloaders(self)
            eval_dataset = self.eval_dataset[eval_dataset]
        eval_dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        return super().get_eval_dataloader(self._encode(eval_dataset, "eval_dataset"))

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        return super().get_test_dataloader(self._encode(test_dataset, "test_dataset"))


def _splits(name: str, data: Any) -> tuple[Dataset, Dataset | None]:
    if not isinstance(data, Mapping):
        return data, None
    if "train" not in data:
        raise ValueError(f"Task {name!r} has {list(data)} and no 'train' split. Pass a Dataset or a DatasetDict.")
    return data["train"], next((data[split] for split in VALIDATION_SPLITS if len(data.get(split, ()))), None)


def _unused_folder(root: str, position: int, name: str) -> Path:
    """A folder for a task's checkpoints. `Trainer` would take an earlier run's for its own, and load that bank."""
    label = f"task-{position:03d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:40]}"
    folders = (Path(root, label if run == 1 else f"{label}.{run}") for run in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
