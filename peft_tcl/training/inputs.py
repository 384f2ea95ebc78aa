"""The part of `ContinualTrainer` that checks and encodes datasets in the bank's prompt format."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from datasets import Dataset
from torch.utils.data import DataLoader

from .._compat import forget_eval_dataloaders
from ..prompts import DEFAULT_SEPARATOR, PromptFormat, context_length
from ..tuners.bank import require_bank
from .examples import encode, form_of
from .steps import StepTrainer

logger = logging.getLogger(__name__)

VALIDATION_SPLITS = ("validation", "dev", "eval")


class InputTrainer(StepTrainer):
    def _prepare(
        self, name: str, data: Any, eval_dataset: Dataset | None, prompt_format: PromptFormat
    ) -> tuple[Dataset, Dataset | None]:
        train, validation = splits_of(name, data)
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


def splits_of(name: str, data: Any) -> tuple[Dataset, Dataset | None]:
    if not isinstance(data, Mapping):
        return data, None
    if "train" not in data:
        raise ValueError(f"Task {name!r} has {list(data)} and no 'train' split. Pass a Dataset or a DatasetDict.")
    return data["train"], next((data[split] for split in VALIDATION_SPLITS if len(data.get(split, ()))), None)
