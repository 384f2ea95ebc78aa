"""`discover_tasks`, and the object behind it that the commands share."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import torch
from datasets import Dataset
from torch import nn

from peft_tcl.bank.config import DEFAULT_ENCODER, encoder_name
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.prototypes import encoders_of
from peft_tcl.bank.tasks import Bank, require_bank
from peft_tcl.data.discovery.known import Known
from peft_tcl.data.discovery.log import Log, ToolIndex
from peft_tcl.data.discovery.rows import as_tasks, task_rows
from peft_tcl.data.discovery.sorting import Sorting, sort_turns
from peft_tcl.data.discovery.summary import Group, counted, groups_in
from peft_tcl.data.examples import TextExample
from peft_tcl.routing.encoder import load_encoder
from peft_tcl.utils.files import write_whole

logger = logging.getLogger(__name__)

MIN_CONVERSATIONS = 10
TRAIN = "train"


def discover_tasks(
    examples: Dataset | Mapping[str, Dataset],
    bank: nn.Module | str | Path | None = None,
    *,
    min_conversations: int = MIN_CONVERSATIONS,
    router_encoder: str | Path | None = None,
) -> dict[str, Dataset] | dict[str, dict[str, Dataset]]:
    """Sort examples that have no labels into tasks, by the tools that they call and by meaning, and name the tasks.

    A conversation that changes its subject gives a row to each of its tasks. That row has the whole history, in which
    the other tasks' replies have the weight 0. The same examples always give the same result.

    Args:
        examples: Conversations, or prompts and completions. A `task` column is ignored. Of a mapping of splits,
            `train` decides what the tasks are, and the others are sorted into those.
        bank: A model with a bank, or a saved bank's folder or Hub id. Turns that belong to one of its tasks come
            under that task's name, and `train_tasks` learns those only with `update=True`.
        min_conversations: How many conversations make a new task. A smaller group is left out, with a warning.
        router_encoder: The sentence encoder that compares requests. By default the bank's, or else the usual one.

    Returns:
        Each task's examples, or its splits if splits were given, as `train_tasks` takes them.

    Raises:
        ValueError: No group is large enough to be a task, or many rows are broken.

    Example:
        >>> tasks = discover_tasks(homes, "bank", min_conversations=3)
        >>> outputs = trainer.train_tasks(tasks)
    """
    if isinstance(examples, Mapping):
        return Discovery(examples, bank, min_conversations, router_encoder).tasks()
    tasks = Discovery({TRAIN: examples}, bank, min_conversations, router_encoder).tasks()
    return {task: splits[TRAIN] for task, splits in tasks.items()}


class Discovery:
    """Some splits, sorted into tasks. The arguments are `discover_tasks`'s.

    A run changes its bank, which would then sort the same logs in another way. So a run saves its sorting, and one
    that resumes passes that folder as `saved_in`.
    """

    def __init__(
        self,
        splits: Mapping[str, Dataset],
        bank: nn.Module | str | Path | None = None,
        min_conversations: int = MIN_CONVERSATIONS,
        router_encoder: str | Path | None = None,
        saved_in: Path | None = None,
    ) -> None:
        _check(splits, min_conversations)
        self.min_conversations = min_conversations
        known_bank = None if bank is None else require_bank(open_bank(bank) if isinstance(bank, str | Path) else bank)
        encoder = load_encoder(_encoder_name(router_encoder, known_bank), torch.device("cpu"))
        self._tools = ToolIndex()
        known = Known() if known_bank is None else Known.of(known_bank, self._tools, encoder.probe)
        self.logs = {TRAIN: Log.of(splits[TRAIN], self._tools, "The examples to sort")}
        functions = list(self._tools.functions)
        for split in splits:
            if split != TRAIN and len(splits[split]):
                self.logs[split] = Log.of(splits[split], self._tools, f"The split {split!r}")

        if saved_in is not None and (saved_in / self._file_name).exists():
            self.sorting = Sorting(**json.loads((saved_in / self._file_name).read_bytes()))
        else:
            self.sorting = sort_turns(
                self.logs, functions, known, lambda texts: encoder.embed(texts).numpy(), min_conversations
            )
            encoder.forget()  # The last digits of an embedding depend on its batch, and the router's are to be its own.
        self.groups = self._groups_in(TRAIN)
        if known.unrecognisable:
            logger.warning(
                f"The tasks {known.unrecognisable} have neither tools nor prototypes by this encoder, so their "
                "requests may become new tasks. `peft-tcl prototypes` gives them some."
            )
        self._warn_of_leftovers()

    def rows(self, split: str = TRAIN) -> Iterator[TextExample]:
        """Each with its `task`, in the order of the log."""
        return task_rows(self.logs[split], self._tools, self.sorting.tasks(split), self._wanted)

    def tasks(self) -> dict[str, dict[str, Dataset]]:
        """Task, then split, then examples."""
        tasks: dict[str, dict[str, Dataset]] = {}
        for split in self.logs:
            for task, examples in as_tasks(self.rows(split)).items():
                tasks.setdefault(task, {})[split] = examples
        return tasks

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_whole(folder / self._file_name, json.dumps(vars(self.sorting)).encode())

    @property
    def _wanted(self) -> set[str]:
        return {name for name, group in self.groups.items() if group.status != "too small"}

    @cached_property
    def _file_name(self) -> str:
        digest = hashlib.sha256(str(self.min_conversations).encode())
        for log in self.logs.values():
            digest.update(log.starts.tobytes())
            for turn in log.turns:
                names = [self._tools.functions[tool]["name"] for tool in turn.tools]
                digest.update(ascii([turn.request, turn.reply, names, turn.is_learned]).encode())
        return f"tasks-{digest.hexdigest()[:16]}.json"

    def _groups_in(self, split: str) -> dict[str, Group]:
        return groups_in(self.logs[split], split, self.sorting, self._tools.functions)

    def _warn_of_leftovers(self) -> None:
        small = counted(self.groups, "too small")
        fix = "Keep those logs until there are more, or lower min_conversations (--min-conversations)."
        if not self._wanted:
            raise ValueError(f"No group has the {self.min_conversations} conversations of a task: {small}. {fix}")
        if small:
            logger.warning(f"Left out: {small}, since a task takes {self.min_conversations} conversations. {fix}")
        for split in list(self.logs)[1:]:
            turns = sum(group.turns for name, group in self._groups_in(split).items() if name not in self._wanted)
            if turns:
                logger.warning(f"Left out of the split {split!r}: {turns:,} turn(s) of no task in the training data.")


def _check(splits: Mapping[str, Dataset], min_conversations: int) -> None:
    if TRAIN not in splits:
        raise ValueError(f"The examples have the splits {list(splits)}, and no 'train'. Pass that, or one Dataset.")
    for examples in splits.values():
        if not isinstance(examples, Dataset):
            raise TypeError(f"The examples are a {type(examples).__name__}. Pass a Dataset, as read_examples gives.")
    if min_conversations < 1:
        raise ValueError(f"min_conversations must be at least 1; got {min_conversations}.")


def _encoder_name(given: str | Path | None, bank: Bank | None) -> str:
    """A bank that is to route without an encoder is still sorted with one."""
    own = None if bank is None else bank.config.router_encoder or next(iter(encoders_of(bank.manifest).values()), None)
    return encoder_name(given) or own or DEFAULT_ENCODER
