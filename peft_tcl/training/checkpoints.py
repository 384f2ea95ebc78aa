"""The part of `ContinualTrainer` that lets a task go on from a checkpoint exactly as if it had not stopped."""

from __future__ import annotations

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import RandomSampler, Sampler
from transformers import TrainerCallback, set_seed
from transformers.trainer_callback import ExportableState
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import TrainOutput, rotate_checkpoints, sort_checkpoints

from .._compat import loss_counters, restore_loss_counters
from ..folders import flush, write_whole
from .passes import seeded
from .saving import SavingTrainer

logger = logging.getLogger(__name__)

SEAL = "complete.json"  # the last file of a checkpoint, with the sizes of the others


def last_whole_checkpoint(folder: str | Path) -> Path | None:
    """The latest checkpoint of a task that was written to its end, and has lost no file since."""
    return next((Path(path) for path in reversed(sort_checkpoints(str(folder))) if _seal_of(Path(path))), None)


def _seal_of(checkpoint: Path) -> dict[str, Any] | None:
    try:
        seal = json.loads((checkpoint / SEAL).read_bytes())
        whole = all((checkpoint / name).stat().st_size == size for name, size in seal["files"].items())
        return seal if whole and (checkpoint.parent / (seal["best"] or "")).is_dir() else None
    except (OSError, ValueError):
        return None


class CheckpointTrainer(SavingTrainer):
    """Each epoch's order and each step's dropout follow from a seed, so neither depends on what ran before.

    `Trainer` saves at an epoch's last step before it evaluates that epoch, and would skip the evaluation on a resume.
    So a checkpoint is sealed as one to resume from only once all that belongs to its step has happened.
    """

    control: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._task_key = 0  # sets one task's random draws apart from another's
        self._saves_periodically = False
        self._resumed: Path | None = None
        self._epoch = 0
        self._just_saved = self._save_is_due = False
        self._step_loss: Any = 0.0
        self.add_callback(_Events(self))

    def _seed(self, offset: int = 0, base: int | None = None) -> int:
        return ((self.args.seed if base is None else base) + self._task_key + offset) % 2**32

    def _train_or_resume(self, resume: bool) -> TrainOutput:
        """`train`, from the last whole checkpoint in `output_dir` if there is one and `resume` is set."""
        args = self.args
        checkpoint = last_whole_checkpoint(args.output_dir) if resume else None
        if resume and args.should_save:
            for path in map(Path, reversed(sort_checkpoints(args.output_dir))):
                if path == checkpoint:
                    break
                shutil.rmtree(path)
        self._saves_periodically = resume and not args.save_only_model and args.save_strategy in ("no", "best")
        self._resumed, eval_on_start = checkpoint, args.eval_on_start
        try:
            if checkpoint is None:
                return self.train()
            logger.info(f"Resuming from {checkpoint}.")
            args.eval_on_start = False
            output = self.train(resume_from_checkpoint=str(checkpoint))
        finally:
            self._resumed, self._saves_periodically, args.eval_on_start = None, False, eval_on_start
        loss = loss_counters(self)["logged"] / output.global_step  # `Trainer` divides by the steps of this call
        return TrainOutput(output.global_step, loss, {**output.metrics, "train_loss": loss})

    def _begin_training(self) -> None:
        self._save_is_due, self._step_loss = False, 0.0
        if self._resumed is None or (seal := _seal_of(self._resumed)) is None:
            return
        restore_loss_counters(self, seal["losses"][self.args.process_index])
        self.state.best_model_checkpoint = seal["best"] and str(self._resumed.parent / seal["best"])
        self.control.should_training_stop = seal["stopped"]
        # In place, because `Trainer`'s own option swaps the user's callbacks for new ones.
        for callback in self._stateful_callbacks():
            if saved := seal["callbacks"].get(type(callback).__name__):
                vars(callback).update(saved.pop(0))

    def _stateful_callbacks(self) -> list[Any]:
        return [callback for callback in self.callback_handler.callbacks if isinstance(callback, ExportableState)]

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self.args.world_size  # so that processes share the batches that one alone would get
            sampler.lengths = sampler.lengths[:]  # a list, where a dataset's column is read a row at a time
        elif not isinstance(sampler, RandomSampler):
            return sampler
        return _SeededSampler(sampler, lambda: self._seed(-1 - self._epoch, self.args.data_seed))

    def _run_epoch(self, model: Any, epoch: int, **kwargs: Any) -> None:
        if not self.control.should_training_stop:  # as it is after a resume from a task's last step
            self._epoch = epoch
            super()._run_epoch(model=model, epoch=epoch, **kwargs)
            self._settle_checkpoint()

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Stop at a loss that is not finite. Gradients that overflow in fp16 are not that, and only skip their step."""
        loss = super().training_step(*args, **kwargs)
        self._step_loss = self._step_loss + loss
        if self.accelerator.sync_gradients:
            total, self._step_loss = self.accelerator.reduce(self._step_loss, "sum"), 0.0  # so all processes stop
            if not total.isfinite():
                raise FloatingPointError(
                    f"Task {self.model.open_task!r} diverged: its loss is {total.item()} at step "
                    f"{self.state.global_step + 1}. Lower the learning rate, or use bf16 in place of fp16."
                )
        return loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        state, self._just_saved = self.state, False
        waits = self.args.save_strategy == "steps" and not self.args.save_only_model and self._epoch_is_over()
        if waits and self.control.should_save:
            self.control.should_save, self._save_is_due = False, True
        super()._maybe_log_save_evaluate(*args, **kwargs)
        is_periodic = self._saves_periodically and state.save_steps and state.global_step % state.save_steps == 0
        self._save_is_due |= bool(self._just_saved or is_periodic)
        if not self._epoch_is_over():
            self._settle_checkpoint()

    def _epoch_is_over(self) -> bool:
        control = self.control
        return self.state.epoch == self._epoch + 1 or control.should_epoch_stop or control.should_training_stop

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        args, limit = self.args, self.args.save_total_limit
        if not args.save_only_model:
            args.save_total_limit = None  # the older checkpoints stay until this one is sealed
        if args.should_save:
            (self._checkpoint() / SEAL).unlink(missing_ok=True)
        try:
            super()._save_checkpoint(model, trial)
        except RuntimeError as error:  # which is how `torch.save` reports a full disk
            raise OSError(f"{self._checkpoint()} cannot be written. If the disk is full, make room: {error}") from error
        finally:
            args.save_total_limit = limit
        self._just_saved = True

    def _checkpoint(self) -> Path:
        return Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")

    def _settle_checkpoint(self) -> None:
        args, due, self._save_is_due = self.args, self._save_is_due, False
        if not due or args.save_only_model:
            return
        if not self._just_saved:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(args, self.state, self.control)
        losses = gather_object([loss_counters(self)])  # which also waits for the files of every process
        if args.should_save:
            best = self.state.best_model_checkpoint
            callbacks: dict[str, list[Any]] = {}
            for callback in self._stateful_callbacks():
                callbacks.setdefault(type(callback).__name__, []).append(callback.state().get("attributes", {}))
            seal = {"best": best and Path(best).name, "stopped": self.control.should_training_stop}
            seal |= {"losses": losses, "callbacks": callbacks, "files": flush(self._checkpoint())}
            write_whole(self._checkpoint() / SEAL, json.dumps(seal))
            rotate_checkpoints(args.output_dir, args.save_total_limit, best)


class _Events(TrainerCallback):
    def __init__(self, trainer: CheckpointTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.trainer._begin_training()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        set_seed(self.trainer._seed(1 + state.global_step))


class _SeededSampler(Sampler[int]):
    """A sampler that draws from the global generator, made to draw from the epoch's own seed."""

    def __init__(self, inner: Any, seed: Callable[[], int]) -> None:
        self.inner, self.seed = inner, seed

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[int]:
        with seeded(self.seed()):
            return iter(list(self.inner))
