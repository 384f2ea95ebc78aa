"""The part of `ContinualTrainer` that writes the bank, to a folder or to the Hub."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME

from ..folders import locked_by_run, save_bank
from ..tuners.card import CARD_NAME, write_card
from .steps import StepTrainer


class SavingTrainer(StepTrainer):
    """Saves are whole or not at all and hold no pickle. An upload has the bank's files and nothing else."""

    _holds_folder = False

    @contextmanager
    def _own_folder(self) -> Iterator[None]:
        """Keep other runs out of `output_dir`."""
        if self._holds_folder:
            yield
            return
        with locked_by_run(self.args.output_dir, self.args.should_save):
            self._holds_folder = True
            try:
                yield
            finally:
                self._holds_folder = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._own_folder():
            return super().train(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if self.args.should_save:
            self._saved_files = save_bank(self.model, output_dir or self.args.output_dir, self.processing_class)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
    ) -> Any:
        """Save the bank, its card and the tokenizer in `output_dir`, and upload those files.

        Checkpoints and the memory stay behind. Kept examples go along only if `memory_in_bank` put them in the bank.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        return self._upload(self.args.output_dir, self._saved_files, commit_message, token, revision, blocking)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            message = f"Training in progress, step {self.state.global_step}"
            self._upload(checkpoint_folder, [SAFETENSORS_WEIGHTS_NAME, CONFIG_NAME, CARD_NAME], message)

    def _upload(
        self,
        folder: str | Path,
        files: list[str],
        message: str | None,
        token: str | None = None,
        revision: str | None = None,
        blocking: bool = True,
    ) -> Any:
        revision = revision or self.args.hub_revision
        write_card(folder, self.hub_model_id, revision)
        api: Any = HfApi(token=token or self.args.hub_token)
        return api.upload_folder(
            repo_id=self.hub_model_id,
            folder_path=folder,
            allow_patterns=files,
            commit_message=message,
            revision=revision,
            run_as_future=not blocking,
        )
