"""Checkpoints from which a task goes on exactly as if it had not stopped.

`Trainer` saves at an epoch's last step before it evaluates that epoch, and would skip the evaluation on a resume.
So a checkpoint is sealed as one to resume from only once all that belongs to its step has happened.
"""

from __future__ import annotations

import json
import logging
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import rotate_checkpoints, sort_checkpoints

from ..._compat import LossCounters
from ...utils.files import flush, write_whole
from ...utils.options import overridden
from ..stopping import Termination

logger = logging.getLogger(__name__)

SEAL = "complete.json"


class Seal(TypedDict):
    """A checkpoint's last file. It has what `Trainer` leaves out, and the sizes of the other files."""

    best: str | None
    stopped: bool
    losses: list[dict[str, float]]  # for each process
    callbacks: dict[str, list[dict[str, object]]]
    files: dict[str, int]


def last_whole_checkpoint(folder: str | Path) -> Path | None:
    """The latest checkpoint of a task that was written to its end, and has lost no file since."""
    return next((Path(path) for path in reversed(sort_checkpoints(str(folder))) if _seal_of(Path(path))), None)


def _seal_of(checkpoint: Path) -> Seal | None:
    try:
        seal = json.loads((checkpoint / SEAL).read_bytes())
        whole = all((checkpoint / name).stat().st_size == size for name, size in seal["files"].items())
        return seal if whole and (checkpoint.parent / (seal["best"] or "")).is_dir() else None
    except (OSError, ValueError):
        return None


def _folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


class Checkpoints(TrainerCallback):
    """Says when a task's checkpoints are due, seals them, and restores what their seals hold.

    Args:
        save: Has the trainer write a checkpoint of the current step, inside `writing`.
        callbacks: Gives the trainer's callbacks, whose states are kept.
    """

    def __init__(
        self, save: Callable[[], None], counters: LossCounters, callbacks: Callable[[], Sequence[TrainerCallback]]
    ) -> None:
        self.save = save
        self.counters = counters
        self.callbacks = callbacks
        self.resumed: Path | None = None
        self.is_periodic = False  # whether to save every `save_steps`, though `save_strategy` would not
        self.is_due = self.is_written = False
        self.termination = Termination()

    @contextmanager
    def resuming(self, args: TrainingArguments) -> Iterator[Path | None]:
        """The checkpoint in `output_dir` to go on from, if any. Within the block, more are written to resume from."""
        checkpoint = last_whole_checkpoint(args.output_dir)
        for path in map(Path, reversed(sort_checkpoints(args.output_dir)) if args.should_save else ()):
            if path == checkpoint:
                break
            shutil.rmtree(path)
        if checkpoint:
            logger.info(f"Resuming from {checkpoint}.")
        is_periodic = not args.save_only_model and args.save_strategy in ("no", "best")
        with (
            overridden(self, resumed=checkpoint, is_periodic=is_periodic),
            overridden(args, eval_on_start=args.eval_on_start and not checkpoint),
        ):
            yield checkpoint

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.is_due = False
        if self.resumed is None or (seal := _seal_of(self.resumed)) is None:
            return
        self.counters.write(seal["losses"][args.process_index])
        state.best_model_checkpoint = seal["best"] and str(self.resumed.parent / seal["best"])
        control.should_training_stop = seal["stopped"]
        # In place, because `Trainer`'s own option swaps the user's callbacks for new ones.
        for callback in self._stateful_callbacks():
            saved = seal["callbacks"].get(type(callback).__name__)
            if saved:
                vars(callback).update(saved.pop(0))

    @contextmanager
    def step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, epoch: int
    ) -> Iterator[None]:
        """Around the trainer's logging, evaluating and saving. At an epoch's last step, the save waits for `settle`."""

        def epoch_is_over() -> bool:
            return state.epoch == epoch + 1 or control.should_epoch_stop or control.should_training_stop

        self.is_written = False
        if control.should_save and args.save_strategy == "steps" and not args.save_only_model and epoch_is_over():
            control.should_save = False
            self.is_due = True
        yield
        is_periodic = self.is_periodic and state.save_steps and state.global_step % state.save_steps == 0
        self.is_due |= bool(self.is_written or is_periodic)
        if not epoch_is_over():
            self.settle(args, state, control)

    @contextmanager
    def writing(self, args: TrainingArguments, state: TrainerState) -> Iterator[Path]:
        """Around the trainer's writing of a checkpoint. The older ones stay until this one is sealed."""
        folder = _folder(args, state)
        if args.should_save:
            (folder / SEAL).unlink(missing_ok=True)
        try:
            with overridden(args, save_total_limit=args.save_total_limit if args.save_only_model else None):
                yield folder
        except RuntimeError as error:  # which is how `torch.save` reports a full disk
            raise OSError(f"{folder} cannot be written. If the disk is full, make room: {error}") from error
        self.is_written = True

    def settle(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        """Write and seal the checkpoint that is due, if one is. After a SIGTERM one is, and the process then ends."""
        due, self.is_due, stops = self.is_due, False, self.termination.is_due()
        if (due or stops) and not args.save_only_model:
            self._seal(args, state, control)
        if stops:
            logger.warning(f"SIGTERM stopped the task at step {state.global_step}. Resume with resume_from_checkpoint.")
            raise SystemExit(128 + signal.SIGTERM)

    def _seal(self, args: TrainingArguments, state: TrainerState, control: TrainerControl) -> None:
        if not self.is_written:
            self.save()
        losses = gather_object([self.counters.read()])  # which also waits for the files of every process
        if args.should_save:
            folder = _folder(args, state)
            best = state.best_model_checkpoint
            states: dict[str, list[dict[str, object]]] = {}
            for callback in self._stateful_callbacks():
                states.setdefault(type(callback).__name__, []).append(callback.state().get("attributes", {}))
            name = best and Path(best).name
            stopped = control.should_training_stop
            seal = Seal(best=name, stopped=stopped, losses=losses, callbacks=states, files=flush(folder))
            write_whole(folder / SEAL, json.dumps(seal))
            rotate_checkpoints(args.output_dir, args.save_total_limit, best)

    def _stateful_callbacks(self) -> list[ExportableState]:
        return [callback for callback in self.callbacks() if isinstance(callback, ExportableState)]
