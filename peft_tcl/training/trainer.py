"""`ContinualTrainer`: the loop over tasks, around the stock loop over steps."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from huggingface_hub import CommitInfo
from torch import nn
from torch.utils.data import DataLoader, Sampler
from transformers import DataCollator, PreTrainedTokenizerBase, Trainer, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import ModelOutput

from .._compat import LossCounters, forget_eval_dataloaders, release_model
from ..bank.card import merge_into_card
from ..bank.history import Change, changing
from ..bank.manifest import RATE
from ..bank.migrations.generator import dropping_generator_state
from ..bank.saving import save_bank
from ..bank.tasks import Bank, require_bank
from ..bank.uploading import upload_bank
from ..overlap.search import record_learned
from ..routing.prototypes import check_encoder
from ..tuners.selection import use_task
from ..tuners.sharding import copy_from_first_process, is_sharded
from ..tuners.twa.weights import HyperBank
from ..utils.locks import locked_by_run
from ..utils.options import overridden
from .batches import fitting_batches, for_evaluation
from .correction.task import MAX_DAMAGE, CorrectionReport, correct
from .correction.update import Protection
from .divergence import LossWatch, Probe, check_weights
from .evaluation import LossTotals, evaluate_named, logged_evaluation, unobserved
from .examples import Batch, collate
from .inputs import Encoder, Task, TaskData
from .launch import checked_arguments
from .memory import Memory
from .objective import OUR_COLUMNS, BatchLosses
from .optimizer import set_hypernetwork_rate, with_orthogonal_steps
from .plan import Request, make_plan
from .publishing import card_metadata, push_finished
from .rates import default_rate_in_force
from .resume.checkpoints import Checkpoints
from .resume.fingerprints import data_fingerprint, settings_of
from .resume.progress import Progress
from .resume.seeds import Seeds
from .resume.settings import stopped_settings_in_force
from .sharded import average_gradients, leave_unwrapped, sharded_if_asked
from .strategy import Strategy, default_strategy

logger = logging.getLogger(__name__)


class ContinualTrainer(Trainer):
    """A `Trainer` that teaches a bank one task after another, each with a new optimiser, schedule and seed.

    Datasets have `prompt` and `completion` columns, or `messages`, or `input_ids` with an optional `completion_mask`.
    The first task fixes the bank's prompt format. A bank begun with token ids, another trainer or `separator=""` leaves
    formatting to you. The vocabulary is never resized, no pad token is needed, and the bank is saved only when you ask.

    Args:
        model: A causal language model with a bank, from `get_peft_model` or `load_bank`.
        args: The `ContinualTrainingArguments`.
        data_collator: Leave it out, and the trainer pads batches itself.
        train_dataset: The examples for a plain `train()` of the open task. `train_task` brings its own.
        eval_dataset: The same for a plain `evaluate()`.
        processing_class: The base model's tokenizer.
        strategy: The continual-learning method. By default, the one that belongs to the model's tuner.
        **kwargs: `Trainer`'s other arguments, such as `callbacks`.

    Example:
        >>> trainer = ContinualTrainer(model, ContinualTrainingArguments("run"), processing_class=tokenizer)
        >>> output = trainer.train_task("homes", homes)
        >>> trainer.save_model("bank")
    """

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *,
        strategy: Strategy | None = None,
        **kwargs: object,
    ) -> None:
        self.strategy = strategy or default_strategy(type(require_bank(model).config))()
        args = checked_arguments(model, args, self.strategy.arguments, data_collator, kwargs)
        # `Trainer` wants an evaluation set now if it is to evaluate at all, and ours come with their tasks.
        with sharded_if_asked(model, args):
            super().__init__(
                model=model,
                args=args,
                data_collator=data_collator or collate,
                train_dataset=train_dataset,
                eval_dataset={} if eval_dataset is None else eval_dataset,
                processing_class=processing_class,
                **kwargs,
            )
        if is_sharded(model):
            leave_unwrapped(self.accelerator)
        self.train_dataset: Dataset = train_dataset
        self.eval_dataset: Dataset = eval_dataset
        self.memory = Memory(self._bank, args.output_dir, args.memory_in_bank, writes=args.should_save)
        self.progress = Progress(args.output_dir, is_kept=False)
        self._seeds, self._totals, self._counters = Seeds(), LossTotals(), LossCounters(self)
        self._checkpoints = Checkpoints(self._save_now, self._counters, lambda: self.callback_handler.callbacks)
        self._holds_folder = self._last_set_was_own = False
        self._watch = LossWatch()
        self._named_sets: Mapping[str, Dataset] = {}
        self.strategy.attach(self)
        for callback in (self._checkpoints, self._seeds, self.strategy):
            self.add_callback(callback)

    @property
    def _bank(self) -> Bank:
        return require_bank(self.model)

    @property
    def _encoder(self) -> Encoder:
        return Encoder(self.model, self.processing_class, self.args)

    # The loop over tasks.

    def train_task(
        self,
        name: str,
        train_dataset: Dataset,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        *,
        update: bool = False,
        resume_from_checkpoint: bool = False,
    ) -> TrainOutput:
        """Open a task, train it and store it. Should anything raise, the bank is left as it was.

        Args:
            name: Any string that is not blank.
            train_dataset: The task's examples, or a `DatasetDict` with `train` and perhaps `validation`.
            eval_dataset: Evaluated as `eval_strategy` says, and once at the end for the returned metrics. In a
                mapping of several, one that is named as an earlier task is evaluated under that task, and logged as
                `eval_NAME_loss`. `eval_loss` is that of the set with this task's name, or else the first of no task's.
                A warning says if 5% or more of a set are training examples.
            update: Train a finished task further, leaving the hypernetwork and every other task alone. For a few
                examples, `correct_task` is quicker and changes less.
            resume_from_checkpoint: Go on with the run in `output_dir`, or start one that can be resumed. A task that
                the run has finished is not trained again, and gives the output that it gave then.

        Returns:
            `Trainer`'s output, with the steps, the training loss and the metrics.

        Example:
            >>> output = trainer.train_task("homes", homes)
            >>> trainer.model.task_names
            ['rides', 'weather', 'homes']
        """
        request = Request({name: train_dataset}, update, resume_from_checkpoint, strict=True, validation=eval_dataset)
        return self._train(request)[name]

    def train_tasks(
        self,
        tasks: Mapping[str, TaskData],
        *,
        update: bool = False,
        after_task: Callable[[str], None] | None = None,
        resume_from_checkpoint: bool = False,
    ) -> dict[str, TrainOutput]:
        """Train several tasks in order. All data is checked before the first, and finished tasks are skipped.

        Args:
            tasks: For each task's name, its dataset, or a `DatasetDict` with `train` and perhaps `validation`.
            update: Train finished tasks further instead of skipping them.
            after_task: Called with each task's name once it is stored, which is the time to save or change the bank.
                A resume repeats a call only if that was cut short.
            resume_from_checkpoint: As in `train_task`. Pass it from the first start, and the script can run again
                from its top. Other data, settings or numbers of processes are refused. If the bank's weights or tasks
                have changed since the stop, the open task starts again from the bank as it is now, and a finished
                task that was rolled back, renamed or deleted is not learned again. With `save_only_model` a task
                restarts from its first step, as MetaLTDS's meta stage always does.

        Returns:
            The output of each task that was trained.

        Example:
            >>> outputs = trainer.train_tasks({"homes": homes}, after_task=lambda name: trainer.save_model("bank"))
        """
        if not isinstance(tasks, Mapping) or not tasks:
            raise ValueError(f"train_tasks got {tasks!r:.80}. Pass a mapping of task names to datasets.")
        return self._train(Request(tasks, update, resume_from_checkpoint), after_task)

    def correct_task(
        self,
        name: str | None,
        corrections: Dataset,
        eval_dataset: Dataset | None = None,
        *,
        max_damage: float = MAX_DAMAGE,
    ) -> CorrectionReport:
        """Teach a finished task a few corrections, and keep the rest of it, with none of its old data.

        The requests are routed to the task from then on. `model.rollback_task(name)` undoes it all. Of the trainer's
        arguments it reads the seed, the precision and the lengths, and no callback is called.

        Args:
            name: The task that the requests belong to, or None if they belong to no task.
            corrections: Examples as for `train_task`. Of a conversation, the calls and the last reply are learned. A
                row without a reply only says where its request belongs.
            eval_dataset: Real examples to measure the damage on, in place of ones that the task writes.
            max_damage: The share of the task's other answers that may change.

        Returns:
            What was fixed and rerouted, and which other answers changed.

        Raises:
            ValueError: The damage would pass `max_damage`, or a row is broken. Nothing has changed.

        Example:
            >>> from datasets import Dataset
            >>> trainer.correct_task("weather", Dataset.from_list([{"prompt": "A cab in the rain"}])).corrections
            1
        """
        try:
            return correct(self._encoder, name, self._encoder.corrections(name, corrections), eval_dataset, max_damage)
        finally:
            self.model.eval()

    def _train(self, request: Request, after_task: Callable[[str], None] | None = None) -> dict[str, TrainOutput]:
        outputs = {}
        with (
            self._own_folder(),
            self._checkpoints.termination.in_place_of_stock(self),
            stopped_settings_in_force(self._bank, self.args, request.data) if request.resume else nullcontext(),
        ):
            plan = make_plan(request, self._encoder, settings_of(self))
            if plan.lessons and self.processing_class is not None:
                check_encoder(self._bank)
            self.progress = progress = plan.progress
            self.accelerator.wait_for_everyone()  # all have read the run's files before one changes them
            if plan.lessons:
                progress.plan(self.model, plan.lessons, request.resume)
                self.strategy.preview(self, {task.name: task.train for task in plan.tasks})
            with progress.interruptible():
                for task in plan.tasks:
                    lesson = plan.finished.get(task.name)
                    outputs[task.name] = progress.replay(lesson) if lesson else self._learn(task, request.resume)
                    progress.call_after(self.model, lesson or progress.done[-1], after_task)
                    if lesson is None:
                        push_finished(self, task.name)
        return outputs

    def _learn(self, task: Task, resume: bool) -> TrainOutput:
        bank = self._bank
        name = task.name
        logger.info(f"Learning task {name!r} from {len(task.train)} examples.")
        change = Change("update" if task.update else "train", data_fingerprint(task.train))
        with changing(bank, bank.tasks_changed_by(name), change), bank.undone_on_error():
            bank.update(prompt_format=dataclasses.asdict(task.prompt_format))
            protection = Protection.of(self._encoder, task)
            self._seeds.begin_task(name, self.args)
            self.strategy.begin_task(self, name, task.update)
            bank.record(name, task.info)
            self.strategy.read_task(self, name, task.train)
            folder = self.progress.begin(bank.task_names)
            examples = protection.added_to(self.strategy.training_data(self, name, task.train))
            with self._fresh_run(folder, examples, task.validation), overridden(self, _named_sets=task.named_sets):
                rate = max(bank.task_info(name).get(RATE, 0.0), self.args.learning_rate)
                probe = Probe.of(self, examples)
                output = self._take_steps(name, resume)
                if task.validation is not None:
                    output.metrics.update(self._final_evaluation())
                probe.check(name, output.metrics)
                self._seeds.seed_step(self.args, self.state)
                output.metrics.update(self.strategy.end_task(self, name, task.train) or {})
            if self.processing_class is not None:
                task.add_to_router(bank, self.processing_class)
            record_learned(bank, name, task.original)
            losses = {key: value for key, value in sorted(output.metrics.items()) if key.endswith("loss")}
            known = bank.task_info(name)
            bank.record(name, {"examples": known.get("examples", 0) + len(task.train), RATE: rate, "metrics": losses})
            output.metrics.update(damage := protection.damage(self._encoder, name))
            change.scores = losses | damage
            change.corrections = protection.corrections(self._encoder, name)
            self.progress.finish(self.model, output)
        return output

    @contextmanager
    def _fresh_run(self, folder: Path, train: Dataset, validation: Dataset | None) -> Iterator[None]:
        """All that changes from one task to the next. `Trainer` itself restarts its state and its step count."""
        self.optimizer: torch.optim.Optimizer | None = None
        self.lr_scheduler = None
        forget_eval_dataloaders(self)
        release_model(self)
        try:
            with (
                overridden(self.args, output_dir=str(folder), num_train_epochs=self.args.epochs_for(len(train))),
                overridden(self, train_dataset=train, eval_dataset=validation),
                default_rate_in_force(self),
                fitting_batches(self, train),
            ):
                yield
        finally:
            self.is_in_train = False
            release_model(self)
            self.model.eval()

    def _take_steps(self, name: str, resume: bool) -> TrainOutput:
        if not len(self.train_dataset):
            self.state = TrainerState()
            return TrainOutput(0, 0.0, {})
        with self._checkpoints.resuming(self.args) if resume else nullcontext() as checkpoint:
            output = self.train(resume_from_checkpoint=str(checkpoint)) if checkpoint else self.train()
        if not output.global_step:
            raise ValueError(
                f"Task {name!r} was stopped before its first step, and was not stored. Check the callbacks."
            )
        if checkpoint is None:
            return output
        loss = self._counters.read()["logged"] / output.global_step  # `Trainer` divides by the steps of this call
        return TrainOutput(output.global_step, loss, {**output.metrics, "train_loss": loss})

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        """Keep other runs out of `output_dir`."""
        with (
            nullcontext() if self._holds_folder else locked_by_run(self.args.output_dir, self.args.should_save),
            overridden(self, _holds_folder=True),
        ):
            yield

    # The steps of one task.

    def train(self, *args: object, **kwargs: object) -> TrainOutput:
        if is_sharded(self.model):
            copy_from_first_process(weight for weight in self.model.parameters() if weight.requires_grad)
        self._watch = LossWatch()
        # The stock filter would wait for the device at every step, to hide losses that end this run anyway.
        with self._own_folder(), overridden(self.args, logging_nan_inf_filter=False), default_rate_in_force(self):
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader:
        if self.train_dataset is None or self._bank.manifest.open_task is None:
            raise ValueError("train() needs an open task and a train_dataset. Call train_task(name, dataset) instead.")
        prompt_format = self._encoder.prompt_format(self.train_dataset, "train_dataset")
        self.train_dataset = self._encoder.encode_as_selected(self.train_dataset, "train_dataset", prompt_format)
        self._bank.update(prompt_format=dataclasses.asdict(prompt_format))
        return super().get_train_dataloader()

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        with default_rate_in_force(self) if is_new else nullcontext():
            optimizer = super().create_optimizer(*args, **kwargs)
        is_adamw = self.optimizer_cls_and_kwargs is None and self.args.optim in ("adamw_torch", "adamw_torch_fused")
        if is_new and is_adamw and self.args.orthogonal_updates:
            optimizer = self.optimizer = with_orthogonal_steps(optimizer, self.model)
        if is_new and self.args.hypernetwork_learning_rate is not None:
            set_hypernetwork_rate(optimizer, self.model, self.args.hypernetwork_learning_rate)
        return optimizer

    def _losses(self, model: nn.Module, batch: Batch, with_outputs: bool, one_task: bool = False) -> BatchLosses:
        with_prompt = not model.training or self.args.prompt_loss_weight != 0
        with self.accelerator.autocast():
            return BatchLosses.of(model, batch, self.args.fused_loss, with_outputs, with_prompt, one_task)

    def loss_sums(self, model: nn.Module, batch: Batch, with_outputs: bool) -> tuple[torch.Tensor, ModelOutput]:
        """`(rows, 4)`: the prompt's summed loss and its tokens, then the completion's. And the outputs, if asked."""
        losses = self._losses(model, batch, with_outputs)
        return losses.sums(), losses.outputs

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor | tuple[torch.Tensor, ModelOutput]:
        """The paper's Eq. 7 for each token, scaled as `Trainer` scales its own, plus the strategy's penalty."""
        if self.compute_loss_func is not None or self.label_smoother is not None:
            stock = {key: value for key, value in inputs.items() if key not in OUR_COLUMNS}
            loss, outputs = super().compute_loss(model, stock, True, num_items_in_batch)
        else:
            # Some batches then take further passes, and a sharded base needs every process in each.
            shares = isinstance(self._bank, HyperBank) and not is_sharded(self.model)
            losses = self._losses(model, inputs, return_outputs, one_task=shares)
            loss = losses.weighted_sum(self.args.prompt_loss_weight, self.args.call_loss_weight, inputs.get("decisive"))
            outputs = losses.outputs
            if num_items_in_batch is None:
                loss = loss / losses.tokens
            else:
                # The count covers all accumulated batches, and all processes, whose gradients DDP then averages.
                processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
                loss = loss * processes / num_items_in_batch

        if model.training and (penalty := self.strategy.penalty(self)) is not None:
            # Without a count, `Trainer` divides the whole loss by the number of accumulated batches.
            batches = 1 if num_items_in_batch is None else getattr(self, "current_gradient_accumulation_steps", 1)
            loss = loss + penalty / batches
        return (loss, outputs) if return_outputs else loss

    def training_step(self, *args: object, **kwargs: object) -> torch.Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients and is_sharded(self.model):
            average_gradients(self.model, self.accelerator)
        self._watch.add(loss, self.state.global_step + 1 if self.accelerator.sync_gradients else None)
        return loss

    # Evaluation.

    def evaluate_task(self, name: str, dataset: Dataset) -> dict[str, float]:
        """Evaluate under one task, with no routing.

        Args:
            name: The task.
            dataset: Examples as for `train_task`.

        Returns:
            `loss`, `completion_loss` and `prompt_loss` for each token, and any other metrics. While a task trains, as
            from a callback, they are only returned: no log and no callback gets them.

        Example:
            >>> loss = trainer.evaluate_task("rides", homes)["completion_loss"]
        """
        with use_task(self.model, name), unobserved(self) if self.is_in_train else nullcontext():
            metrics = self.evaluate(self._encoder.encode_as_selected(dataset, f"The dataset to evaluate {name!r} on"))
        return {key.removeprefix("eval_"): value for key, value in metrics.items()}

    def evaluate(
        self,
        eval_dataset: Dataset | Mapping[str, Dataset] | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        if eval_dataset is None and self._named_sets:
            evaluate = partial(self.evaluate, ignore_keys=ignore_keys)
            return evaluate_named(self, self._named_sets, evaluate, metric_key_prefix)
        return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix)

    def _final_evaluation(self) -> dict[str, float]:
        self.is_in_train = True  # or `bf16_full_eval` would round the base model for all later tasks
        metrics = logged_evaluation(self.state, self.args.load_best_model_at_end) or self.evaluate()
        return {key: value for key, value in metrics.items() if key.startswith("eval_")}

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> DataLoader:
        if eval_dataset is not None or not self._last_set_was_own:
            forget_eval_dataloaders(self)
        self._last_set_was_own = eval_dataset is None
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        encoded = self._encoder.encode_as_selected(
            self.eval_dataset if eval_dataset is None else eval_dataset, "eval_dataset"
        )
        with for_evaluation(self.args, encoded):
            return super().get_eval_dataloader(encoded)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        encoded = self._encoder.encode_as_selected(test_dataset, "test_dataset")
        with for_evaluation(self.args, encoded):
            return super().get_test_dataloader(encoded)

    @torch.no_grad()
    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        sums, outputs = self.loss_sums(model, inputs, not prediction_loss_only)
        self._totals.add(self.accelerator.gather_for_metrics(sums))
        loss = sums[:, 0::2].sum() / sums[:, 1::2].sum()
        return (loss, None, None) if prediction_loss_only else (loss, outputs.logits, inputs["labels"])

    def evaluation_loop(self, *args: object, metric_key_prefix: str = "eval", **kwargs: object) -> EvalLoopOutput:
        self._totals = LossTotals()
        try:
            output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        finally:
            if not self.is_in_train:
                release_model(self)
        output.metrics.update(self._totals.metrics(metric_key_prefix))
        return output

    # Saving and publishing.

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the bank, its card and the tokenizer, whole or not at all and with no pickle."""
        is_checkpoint = _internal_call and output_dir is not None
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            self._saved_files = save_bank(self.model, folder, self.processing_class, is_scratch=is_checkpoint)
        if not is_checkpoint:
            self.memory.forget_deleted()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: str | list[str] | None,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the bank, its card and the tokenizer in `output_dir`, and upload those files.

        Checkpoints and the memory stay behind. Kept examples go along only if `memory_in_bank` put them in the bank.
        Edits to the card on the Hub are kept; where both cards set a value, the local one wins. `kwargs` are those of
        `create_model_card`.

        With `push_to_hub=True` and a `save_strategy`, the trainer also pushes after each finished task, and only warns
        if that fails. `hub_strategy="end"` leaves it to `save_model`, and those that upload checkpoints are refused.
        """
        args = self.args
        metadata = card_metadata(**kwargs)
        self.callback_handler.on_push_begin(args, self.state, self.control)
        if self.hub_model_id is None:
            with overridden(args, hub_private_repo=args.hub_private_repo if private is None else private):
                self.init_hf_repo(token=token)  # which takes no `private` in Transformers 5.17
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        token = token or args.hub_token
        revision = revision or args.hub_revision
        return upload_bank(
            args.output_dir, self.hub_model_id, commit_message, token, revision, self._saved_files, blocking, metadata
        )

    def create_model_card(self, *args: str | list[str] | None, **kwargs: str | list[str] | None) -> None:
        """Put `Trainer`'s `language`, `license`, `tags` and so on in the card in `output_dir`, which saves keep."""
        metadata = card_metadata(*args, **kwargs)
        if self.is_world_process_zero():
            merge_into_card(self.args.output_dir, None, metadata)

    def _save_now(self) -> None:
        self._save_checkpoint(self.model_wrapped, None)
        self.callback_handler.on_save(self.args, self.state, self.control)

    # Private methods of `Trainer`, each for what no public method or callback of Transformers 5.27 can do.

    def _get_train_sampler(self, *args: object, **kwargs: object) -> Sampler[int] | None:
        """Reason: the stock samplers draw from the global generator, so a resumed epoch would have another order."""
        return self._seeds.sampler(super()._get_train_sampler(*args, **kwargs), self.args)

    def _run_epoch(self, model: nn.Module, epoch: int, **kwargs: object) -> None:
        """Reason: `Trainer` takes one more step after a resume from a task's last, and no event follows an epoch's
        evaluation."""
        if not self.control.should_training_stop:
            self._seeds.epoch = epoch
            super()._run_epoch(model=model, epoch=epoch, **kwargs)
            self._watch.check(self.model)
            self._checkpoints.settle(self.args, self.state, self.control)

    def _maybe_log_save_evaluate(self, *args: object, **kwargs: object) -> None:
        """Reason: no event follows a step's evaluation, after which its checkpoint is to be written and sealed."""
        if self.control.should_log or self.control.should_evaluate:  # which wait for the device anyway
            self._watch.check(self.model)
        with self._checkpoints.step_end(self.args, self.state, self.control, self._seeds.epoch):
            super()._maybe_log_save_evaluate(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Reason: no event comes between reading an optimiser's state and loading it, where it has to be migrated."""
        assert self.optimizer is not None
        with dropping_generator_state(self.optimizer) if isinstance(self._bank, HyperBank) else nullcontext():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_checkpoint(self, model: nn.Module, trial: object) -> None:
        """Reason: `Trainer` would remove older checkpoints before this one is sealed, and upload half a task."""
        self._watch.check(self.model)
        check_weights(self.model)
        with self._checkpoints.writing(self.args, self.state), overridden(self.args, push_to_hub=False):
            super()._save_checkpoint(model, trial)
