"""Check what a trainer is asked to learn, and encode it in the bank's prompt format."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from typing import TypeAlias

from datasets import Dataset
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.manifest import DIALOGUE
from ..bank.tasks import Bank, require_bank
from ..chat.notes import Notes
from ..chat.prompts import DEFAULT_SEPARATOR, PromptFormat, context_length
from ..chat.sources import own_template, with_options
from ..chat.tools import Toolset
from ..formats.state_tracking.dialogues import DialogueSet
from ..formats.state_tracking.pseudonymising import pseudonymised as pseudonymised_dialogues
from ..formats.state_tracking.schema import Schema
from ..formats.state_tracking.state import Exchange, exchanges_of
from ..formats.state_tracking.transcript import Transcript
from ..generation.options import CHAT_NEW_TOKENS, default_new_tokens
from ..routing.ngrams import add_to_sketch
from ..routing.prototypes import as_texts, learn_prototypes
from ..tuners.selection import current_selection
from .arguments import SHORT_LENGTH, ContinualTrainingArguments
from .conversations import conversations, is_pair, requests_of, survey, template_options, turns_of
from .dialogues import add_dialogues_to_sketch, token_dataset
from .examples import encode, form_of, prompts_of
from .listing import with_listing
from .pseudonymising import pseudonymised, pseudonymised_corrections
from .screening.findings import Finding
from .screening.screen import Screening, screen

logger = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 16_384
VALIDATION_SPLITS = ("validation", "dev", "eval")

Examples: TypeAlias = Dataset | DialogueSet
TaskData: TypeAlias = Examples | Mapping[str, Examples]  # training examples, or splits of which one is `train`


@dataclass(frozen=True)
class Task:
    """A task's checked and encoded examples. `update` says that it is a finished task, to train further."""

    name: str
    update: bool
    train: Dataset
    validation: Dataset | None
    prompt_format: PromptFormat
    notes: Notes  # on the training examples
    original: Examples  # those, as they came
    given: Dataset  # and screened, with their rare identifiers replaced, as they were encoded
    toolset: Toolset | None  # if they are conversations
    named_sets: Mapping[str, Dataset] = field(default_factory=dict)  # if several came, with `validation` among them
    info: Mapping[str, object] = field(default_factory=dict)  # its schemas, as the bank records them
    dialogues: Sequence[Sequence[Exchange]] = ()  # if it tracks a state
    findings: Sequence[Finding] = ()  # which the notes have too

    def add_to_router(self, bank: Bank, tokenizer: PreTrainedTokenizerBase) -> None:
        """Make the finished task's sketch and prototypes from what its users said."""
        requests: Iterable[list[str]]
        if self.dialogues:
            add_dialogues_to_sketch(bank, self.name, tokenizer, self.dialogues)
            requests = ([exchange.user for exchange in exchanges] for exchanges in self.dialogues)
        elif self.toolset is not None:
            add_to_sketch(bank, self.name, tokenizer, turns_of(self.given, tokenizer))
            requests = requests_of(self.given)
        else:
            add_to_sketch(bank, self.name, tokenizer, ([prompt] for some in prompts_of(self.train) for prompt in some))
            requests = ([text] for some in prompts_of(self.train) for text in as_texts(tokenizer, some))
        learn_prototypes(bank, self.name, tokenizer, requests)


@dataclass(frozen=True)
class Encoder:
    """Datasets as a model's bank is to see them. In each method, `what` names the dataset for error messages."""

    model: PeftModel
    tokenizer: PreTrainedTokenizerBase | None
    args: ContinualTrainingArguments
    day: date | None = None  # for a template that prints the date

    @property
    def max_length(self) -> int:
        """Nothing is padded to it, so by default it is as long as the base and a machine's memory allow."""
        wanted = self.args.max_length or DEFAULT_MAX_LENGTH
        return min(wanted, context_length(self.model) or wanted)

    @property
    def _options(self) -> Mapping[str, object]:
        options = self.args.chat_template_kwargs or {}
        if not isinstance(options, Mapping):
            raise ValueError(f'chat_template_kwargs is {options!r}. Pass an object, as {{"enable_thinking": false}}.')
        return options

    def prompt_format(self, dataset: Dataset, what: str) -> PromptFormat:
        """The bank's format or, if it has none yet, the one that suits `dataset`."""
        args = self.args
        form = form_of(dataset, what)
        saved = PromptFormat.saved_in(self.model, self.tokenizer)
        if saved is None:
            return self._new_format(dataset, form)
        if with_options("", self._options) not in (saved.chat_template or ""):
            raise ValueError(
                "This bank's template options are fixed by its first task. Leave chat_template_kwargs out."
            )
        chat = saved.chat_template is not None
        if args.use_chat_template not in (None, chat) or (not chat and args.separator not in (None, saved.separator)):
            raise ValueError(
                f"This bank's format is fixed: separator={saved.separator!r}, use_chat_template={chat}. "
                "Leave both arguments out."
            )
        return saved

    def _new_format(self, dataset: Dataset, form: str) -> PromptFormat:
        args = self.args
        tokenizer = self.tokenizer
        # Tasks from another trainer have been getting their prompts as they are, and must go on doing so.
        bare = form == "tokens" or require_bank(self.model).has_trained_task
        has_rows = form in ("conversation", "records")
        is_chat = has_rows and not bare and not all(is_pair(each) for each, _ in conversations(dataset))
        has_template = (
            not bare and (is_chat or form == "conversation") and bool(getattr(tokenizer, "chat_template", None))
        )
        chat = has_template if args.use_chat_template is None else args.use_chat_template
        if self._options and not chat:
            raise ValueError("chat_template_kwargs is set, and no chat template is used. Set use_chat_template too.")
        separator = ("" if bare else DEFAULT_SEPARATOR) if args.separator is None else args.separator
        options = self._options or (template_options(dataset) if has_rows else {})
        created = PromptFormat.create(self.model, tokenizer, separator, chat, options)
        if is_chat and separator and not chat and args.use_chat_template is None and tokenizer is not None:
            return replace(created, chat_template=own_template(separator))
        return created

    def encode(
        self,
        dataset: Dataset,
        what: str,
        prompt_format: PromptFormat | None = None,
        toolset: Toolset | None = None,
        notes: Notes | None = None,
        rows_read: int | None = None,
    ) -> Dataset:
        vocab_size = len(self.model.get_input_embeddings().weight)
        prompt_format = prompt_format or self.prompt_format(dataset, what)
        limit = self.max_length
        context = context_length(self.model)
        return encode(
            dataset,
            prompt_format,
            self.tokenizer,
            limit,
            vocab_size,
            what,
            toolset,
            notes,
            self.day,
            context,
            rows_read,
        )

    def encode_as_selected(self, dataset: Dataset, what: str, prompt_format: PromptFormat | None = None) -> Dataset:
        """For the task that the model would run now, whose schemas the prompts then have."""
        bank = require_bank(self.model)
        tasks = current_selection(bank).names if bank.task_names else []
        return self.encode(dataset, what, prompt_format, self._listing_toolset(tasks[0]) if tasks else None)

    def _listing_toolset(self, task: str) -> Toolset | None:
        toolset = Toolset.of(require_bank(self.model), task)
        return toolset if toolset and toolset.in_prompt else None

    def _listed(self, toolset: Toolset, earlier: Toolset | None, prompt_format: PromptFormat, notes: Notes) -> Toolset:
        """The toolset, once it is settled whether the task reads its schemas. An update keeps the task's way."""
        assert self.tokenizer is not None
        if self.args.schemas_in_prompt is not None:
            return replace(toolset, in_prompt=self.args.schemas_in_prompt)
        # One model for all tasks has no router to pick a task's tools for it.
        if earlier is not None or getattr(require_bank(self.model).config, "single_model", False):
            return toolset
        context = context_length(self.model)
        room = self.max_length
        if context is not None:
            room = min(room, context - default_new_tokens(self.model, CHAT_NEW_TOKENS))
        return with_listing(toolset, prompt_format.syntax(self.tokenizer).template, room, notes)

    def corrections(self, task: str | None, dataset: Dataset) -> Dataset:
        """As they are to be learned, and kept for rehearsal."""
        if task is None or self.args.replace_identifiers is False or not isinstance(dataset, Dataset):
            return dataset
        toolset = Toolset.of(require_bank(self.model), task)
        return pseudonymised_corrections(dataset, f"The corrections of {task!r}", toolset.shared if toolset else ())

    def tasks(
        self, data: Mapping[str, TaskData], updates: Mapping[str, bool], eval_dataset: TaskData | None = None
    ) -> list[Task]:
        """The tasks named in `updates`, all in one format, which the first sets for a new bank."""
        tasks: list[Task] = []
        for name, update in updates.items():
            train, validation = splits_of(name, data[name])
            validation = validation if eval_dataset is None else eval_dataset
            if validation is None and (self.args.eval_strategy != "no" or self.args.eval_on_start):
                option = "eval_on_start" if self.args.eval_on_start else "eval_strategy"
                raise ValueError(f"{option} is set, but task {name!r} has no eval_dataset or 'validation' split.")
            encode_task = self._dialogue_task if isinstance(train, DialogueSet) else self._dataset_task
            task = encode_task(name, update, train, validation, tasks[-1].prompt_format if tasks else None)
            if self.args.dataloader_drop_last and len(task.train) < self.args.train_batch_size * self.args.world_size:
                raise ValueError(
                    f"Task {name!r} is smaller than a batch, which dataloader_drop_last would drop. Unset it."
                )
            tasks.append(task)
        return tasks

    def _dataset_task(
        self, name: str, update: bool, train: Dataset, validation: TaskData | None, prompt_format: PromptFormat | None
    ) -> Task:
        """Of pairs, conversations or token ids."""
        bank = require_bank(self.model)
        what = f"The dataset of task {name!r}"
        if update and Schema.of(bank, name):
            raise ValueError(
                f"Task {name!r} was learned from whole dialogues, and not from prompts. "
                "Pass --mode stateful, or call train_dialogues."
            )
        prompt_format = prompt_format or self.prompt_format(train, what)
        form = form_of(train, what)
        if form == "tokens" and (self.tokenizer is None or "completion_mask" not in train.column_names):
            logger.warning(f"Task {name!r} gets no sketch for routing, which takes a completion_mask and a tokenizer.")
        if form == "text" and prompt_format.is_bare and self.args.separator is None:
            logger.warning(f"This bank puts nothing between prompt and completion. End {name!r}'s prompts in a marker.")

        notes = Notes()
        earlier = Toolset.of(bank, name) if update else None
        original = train
        is_text = form not in ("tokens", "encoded")
        is_screened = self.args.screen_calls is not False
        screening = screen(train, what, earlier, is_screened) if is_text else Screening()
        for finding in screening.findings:
            notes.add(f"Task {name!r}: {finding.line(is_screened)}", "")
        rows_read = None
        if screening.changes_rows:
            rows_read = len(train)
            train = screening.applied_to(train, what, notes)
        if self.args.replace_identifiers is not False and is_text:
            train = pseudonymised(train, what, notes, earlier.shared if earlier else ())
        has_rows = form in ("conversation", "records") or (earlier is not None and form == "text")
        toolset = survey(train, what, earlier, notes) if has_rows else None
        toolset = screening.with_own_tools(toolset) if toolset else None
        if toolset is not None and toolset.called and self.tokenizer is not None:
            toolset = self._listed(toolset, earlier, prompt_format, notes)
            prompt_format = prompt_format.with_tools(self.tokenizer, toolset.in_prompt)
        encoded = self.encode(train, what, prompt_format, toolset, notes, rows_read)
        notes.warn(logger)

        named = {}
        if isinstance(validation, Mapping):
            own = _own_set(name, validation, bank.task_names)
            for key, dataset in validation.items():
                set_name = f"The validation set {key!r}"
                tools = toolset if key == own else self._listing_toolset(key)
                dataset = screening.renamed(dataset, set_name) if key == own else dataset
                named[key] = self.encode(dataset, set_name, prompt_format, tools)
            validation = named[own]
        elif validation is not None:
            set_name = f"The validation set of task {name!r}"
            validation = self.encode(screening.renamed(validation, set_name), set_name, prompt_format, toolset)
        info = toolset.as_info() if toolset else {}
        task = Task(name, update, encoded, validation, prompt_format, notes, original, train, toolset, named, info)
        return replace(task, findings=screening.findings)

    def _dialogue_task(
        self,
        name: str,
        update: bool,
        train: DialogueSet,
        validation: TaskData | None,
        prompt_format: PromptFormat | None,
    ) -> Task:
        """Of annotated dialogues. An update adds to the task's schema."""
        bank = require_bank(self.model)
        what = f"Task {name!r}"
        earlier = Schema.of(bank, name)
        if self.tokenizer is None:
            raise ValueError("Dialogues are text, and the trainer has no tokenizer. Pass processing_class=tokenizer.")
        if name in bank.manifest.tasks and earlier is None:
            raise ValueError(f"{what} was learned from prompts and completions. Give its dialogues a new name.")
        wanted = self.args.max_length or SHORT_LENGTH
        start = PromptFormat.of(self.model, self.tokenizer).start_token_id
        transcript = Transcript(self.tokenizer, start, min(wanted, context_length(self.model) or wanted))

        notes = Notes()
        dialogues = exchanges_of(name, train)
        if self.args.replace_identifiers is not False:
            dialogues, census = pseudonymised_dialogues(dialogues, earlier.shared if earlier else ())
            if census.pseudonyms:
                notes.add(f"{what}: {census.summary()}", "")
        schema = Schema.seen_in(dialogues, transcript.max_length, train.replies)
        if not schema.slots:
            raise ValueError(f"{what} has no training turn with an intent. Give it dialogues that have some.")
        sequences = token_dataset(transcript, dialogues, train.replies, notes, what)
        prompt_format = prompt_format or self._dialogue_format(sequences, what)
        encoded = self.encode(sequences, what, prompt_format, None, notes)
        held_out = None
        validation_dialogues = exchanges_of(name, validation if isinstance(validation, list) else ())
        if validation_dialogues:
            held_out = token_dataset(transcript, validation_dialogues, train.replies, notes, what)
            held_out = self.encode(held_out, what, prompt_format)
        notes.warn(logger)
        info = {DIALOGUE: asdict(schema.merged(earlier) if earlier else schema)}
        return Task(name, update, encoded, held_out, prompt_format, notes, train, sequences, None, {}, info, dialogues)

    def _dialogue_format(self, sequences: Dataset, what: str) -> PromptFormat:
        """Token ids alone would leave a new bank without a separator, which a later task of plain prompts needs."""
        bank = require_bank(self.model)
        if bank.manifest.prompt_format or bank.has_trained_task or self.args.use_chat_template:
            return self.prompt_format(sequences, what)
        separator = DEFAULT_SEPARATOR if self.args.separator is None else self.args.separator
        return PromptFormat.create(self.model, self.tokenizer, separator)


def _own_set(task: str, sets: Mapping[str, Dataset], learned: list[str]) -> str:
    """Which of several validation sets is the task's own: the one of its name, or the first of no task's."""
    own = task if task in sets else next((name for name in sets if name not in learned), None)
    if own is None:
        raise ValueError(f"Task {task!r} has no set of its own in eval_dataset, which has {list(sets)}. Add one.")
    return own


def splits_of(name: str, data: TaskData) -> tuple[Examples, Examples | None]:
    if not isinstance(data, Mapping):
        return data, None
    if "train" not in data:
        raise ValueError(f"Task {name!r} has {list(data)} and no 'train' split. Pass a Dataset or a DatasetDict.")
    validation = next((data[split] for split in VALIDATION_SPLITS if len(data.get(split, ()))), None)
    return data["train"], validation
