"""A task's dataset, in any accepted form, as tokenised examples and padded batches."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import islice
from typing import Any, NotRequired, TypedDict

import torch
from datasets import Dataset, Features, List, Value, concatenate_datasets
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..chat.arranging import arranged
from ..chat.layouts import FIELDS, VERDICTS
from ..chat.notes import Notes
from ..chat.offers import Offer
from ..chat.prompts import EncodedPrompt, PromptFormat, check_size, prompt_messages
from ..chat.records import Conversation, layout_of
from ..chat.sources import with_options
from ..chat.syntax import Syntax
from ..chat.template import any_of
from ..chat.tools import Toolset
from ..chat.turns import Pass, passes, special_token_note, too_long, whole_length
from ..kernels.losses import IGNORE
from .conversations import ROWS_AT_A_TIME, conversations, is_pair, rows_of

logger = logging.getLogger(__name__)

# `labels` is -100 on what the format adds. `prompt_length` counts the tokens before the completion.
FEATURES = Features(
    {
        "input_ids": List(Value("int32")),
        "labels": List(Value("int32")),
        "prompt_length": Value("int32"),
        "length": Value("int32"),
    }
)
# A task with tools has one more column, which marks its calls and the choices between a call and text.
DECISIVE = {"decisive": List(Value("bool"))}

LEAST_SAVED = 64  # tokens that a further pass over a batch must spare it, to pay for itself

Batch = dict[str, torch.Tensor]


class Row(TypedDict):
    """An encoded example, as `FEATURES` describes it."""

    input_ids: list[int]
    labels: list[int]
    prompt_length: int
    length: int
    decisive: NotRequired[list[bool]]


# A prompt, then the ids and the labels of its completion.
Example = tuple[EncodedPrompt, list[int], list[int]]


@dataclass
class _Length:
    """The `limit` on an example's tokens, the base's `context`, and how long the examples over the limit are."""

    limit: int | None
    context: int | None = None
    over: list[int] = field(default_factory=list)

    def note(self, examples: int) -> str:
        longest = max(self.over)
        if self.context is None or longest <= self.context:
            fix = f"Pass max_length={longest} (--max-length {longest}) to learn them whole"
        else:
            fix = f"The longest has {longest}, and the base's context is {self.context}"
            fix += "" if self.limit == self.context else f", which max_length={self.context} (--max-length) would use"
        return (
            f"{len(self.over)} of {examples} examples are over {self.limit} tokens, and lose their oldest text. {fix}"
        )


def form_of(dataset: object, what: str) -> str:
    """`"text"`, `"conversation"`, `"records"` in another layout, `"tokens"`, or `"encoded"` as by `encode`."""
    if not isinstance(dataset, Dataset):
        fix = "Pick one of its splits." if isinstance(dataset, Mapping) else "See Dataset.from_list."
        raise TypeError(f"{what} has the type {type(dataset).__name__}, and must be a datasets.Dataset. {fix}")
    if len(dataset) == 0:
        raise ValueError(f"{what} is empty. Give it at least one example.")
    columns = set(dataset.column_names)
    if dataset.features in (FEATURES, FEATURES | DECISIVE):
        return "encoded"
    if "input_ids" in columns:
        return "tokens"
    layout = layout_of(columns)
    if layout:
        first = dataset[0]
        if (
            layout not in ("prompt-completion", "alpaca")
            or "messages" in columns
            or isinstance(first.get("prompt"), list)
        ):
            return "conversation"
        is_text = layout == "prompt-completion" and not isinstance(first["completion"], list | dict)
        is_text = is_text and not any(isinstance(first.get(name), bool) for name in VERDICTS)
        return "text" if is_text else "records"
    missing = " and ".join(repr(name) for name in ("prompt", "completion") if name not in columns)
    raise ValueError(
        f"{what} lacks the column {missing}; it has {dataset.column_names}. "
        "Give it 'prompt' and 'completion' (see Dataset.rename_column), or 'messages', or 'input_ids'."
    )


def encode(
    dataset: Dataset,
    prompt_format: PromptFormat,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int | None,
    vocab_size: int,
    what: str,
    toolset: Toolset | None = None,
    notes: Notes | None = None,
    day: date | None = None,
    context: int | None = None,
    rows_read: int | None = None,
) -> Dataset:
    """Check and tokenise a dataset. A long example loses its oldest text, and never its completion.

    An odd row is skipped, unless there are many. That, and all that is cut, goes to `notes`, or else to the log.
    If the dataset is what is left of `rows_read` rows, then `notes` has what reading them has shown already.
    """
    form = form_of(dataset, what)
    own_notes = notes or Notes()
    if form == "encoded":
        return dataset
    if form != "tokens" and tokenizer is None:
        raise ValueError(f"{what} is text, and the trainer has no tokenizer. Pass processing_class=tokenizer.")
    length = _Length(max_length, context)
    encoder = _RowEncoder(prompt_format, tokenizer, length, toolset, own_notes, form, day)
    rows: Iterator[tuple[Mapping[str, Any] | Conversation, str]] = rows_of(dataset, what)
    if form in ("conversation", "records"):
        rows = conversations(dataset, what, own_notes if rows_read is None else None)
    for name in sorted(FIELDS.intersection(dataset.column_names) - {"prompt", "completion"}) if form == "text" else ():
        own_notes.add(f"the column {name!r} is not used, since only the prompt and the completion are read", what)
    parts = []
    while some := list(islice(rows, ROWS_AT_A_TIME)):
        records = []
        for record, where in encoder.rows(some):
            if not 0 <= min(record["input_ids"]) <= max(record["input_ids"]) < vocab_size:
                raise ValueError(f"{where} has a token outside the model's {vocab_size}. Use the model's tokenizer.")
            records.append(record)
        parts += [as_dataset(records)] if records else []
    own_notes.check(rows_read or len(dataset))
    if not parts:
        raise ValueError(f"{what} has nothing to learn: {' '.join(own_notes.lines())}")
    if length.over:
        own_notes.add(f"{what}: {length.note(len(dataset))}", "")
    if notes is None:
        own_notes.warn(logger)
    return concatenate_datasets(parts) if len(parts) > 1 else parts[0]


@dataclass
class _RowEncoder:
    prompt_format: PromptFormat
    tokenizer: PreTrainedTokenizerBase
    length: _Length
    toolset: Toolset | None
    notes: Notes
    form: str
    day: date | None

    def rows(self, given: Sequence[tuple[Mapping[str, Any] | Conversation, str]]) -> Iterator[tuple[Row, str]]:
        """The sequences of these rows, in order. Prompts and completions are tokenised all at once."""
        pairs: dict[int, tuple[str, str]] = {}
        done: dict[int, list[Row]] = {}
        for index, (row, where) in enumerate(given):
            with self._skipping(where):
                if isinstance(row, Conversation):
                    row = self._as_pair(row) or row
                elif self.form == "text":
                    _check_pair(row)
                if self.form == "tokens" and isinstance(row, Mapping):
                    done[index] = [self._record(_from_tokens(row, self.prompt_format))]
                elif isinstance(row, Mapping) and self._takes_pairs:
                    pairs[index] = row["prompt"], row["completion"]
                else:
                    done[index] = self._passes(row if isinstance(row, Conversation) else _as_conversation(row), where)
        if pairs:
            texts, completions = zip(*pairs.values(), strict=True)
            places = [given[index][1] for index in pairs]
            prompts = self.prompt_format.encode_prompts(self.tokenizer, texts, [f"{at}: the prompt" for at in places])
            tokens = self.prompt_format.encode_completions(self.tokenizer, completions)
            special = any_of({token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special})
            for index, where, prompt, ids, text in zip(pairs, places, prompts, tokens, completions, strict=True):
                if not self.prompt_format.is_bare and (found := special.search(text)):
                    self.notes.add(special_token_note(found[0]), where)
                with self._skipping(where):
                    done[index] = [self._record((prompt, ids, ids))]
        return ((record, given[index][1]) for index in sorted(done) for record in done[index])

    @contextmanager
    def _skipping(self, where: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.notes.skip(where, str(error))

    def _as_pair(self, conversation: Conversation) -> dict[str, str] | None:
        """A conversation that needs no template."""
        borrows = self.form == "conversation" and self.prompt_format.is_bare and self.tokenizer.chat_template
        if borrows or conversation.template_options or not is_pair(conversation):
            return None
        row = {key: turn["content"] for key, turn in zip(("prompt", "completion"), conversation.messages, strict=True)}
        _check_pair(row)
        return row

    @cached_property
    def _takes_pairs(self) -> bool:
        return self.toolset is None and not self.prompt_format.renders_replies(self.tokenizer)

    @cached_property
    def _syntax(self) -> Syntax:
        syntax = self.prompt_format.syntax(self.tokenizer, self.day)
        return replace(syntax, template=syntax.template.listing(self._offer.listed))

    @cached_property
    def _offer(self) -> Offer:
        return Offer.learned(self.toolset or Toolset())

    @cached_property
    def _own_tools(self) -> Toolset:
        """A call of another task's tool stays as it was written, as it does in a request."""
        return self._offer.toolset.only(self._offer.toolset.called)

    def _passes(self, conversation: Conversation, where: str) -> list[Row]:
        syntax = self._syntax
        note = partial(self.notes.add, where=where)
        messages = list(map(self._own_tools.ordered, self._offer.shown(conversation.messages)))
        check_size(sum(len(message["content"]) for message in messages), "the conversation")
        if with_options("", conversation.template_options) not in syntax.template.source:
            note("'chat_template_kwargs' differs from the bank's template options, which its first task fixed")
        if any("tool_calls" in message for message in messages) and syntax.calls is None:
            raise ValueError("the model's chat template cannot be made to render tool calls. Use another model.")
        shown = arranged(syntax, messages, note)
        found = passes(syntax, shown, self.length.limit, note)
        if any(each.is_cut for each in found):
            self.length.over.append(whole_length(syntax.template, shown))
        if len(found) > 1 and self.prompt_format.chat_template is None and not self.prompt_format.is_bare:
            note("this bank began with pairs, so a conversation takes a pass for each turn, and not just one")
        return [_pass_row(each, bool(self.toolset and self.toolset.called)) for each in found]

    def _record(self, example: Example) -> Row:
        whole, completion, labels = example
        limit = self.length.limit
        prompt = whole if limit is None else whole.shortened(limit - len(completion))
        if prompt is None:
            raise ValueError(too_long(len(completion), limit))
        if prompt.is_cut:
            self.length.over.append(len(whole.ids) + len(completion))
        return as_row(prompt, completion, labels)


def _check_pair(row: Mapping[str, Any]) -> None:
    prompt_messages(row["prompt"], "the prompt")
    if not isinstance(completion := row["completion"], str):
        raise ValueError(f"the completion is {completion!r:.80}. Pass text, or one assistant message.")
    check_size(len(completion), "the completion")


def _as_conversation(row: Mapping[str, Any]) -> Conversation:
    return Conversation(
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}], [], {}
    )


def _pass_row(sequence: Pass, has_tools: bool) -> Row:
    """Of the user's turns only one has labels, since all that has some after it counts as completion."""
    ids = sequence.ids
    labels = [IGNORE] * len(sequence.ids)
    first = sequence.replies[0][0]
    for start, end in (sequence.prompt, *sequence.replies):
        labels[start:end] = ids[start:end]
    row = Row(input_ids=ids, labels=labels, prompt_length=first, length=len(ids))
    if has_tools:
        marked = {index for span in sequence.decisive for index in range(*span)}
        row["decisive"] = [index in marked for index in range(len(ids))]
    return row


def as_dataset(rows: Sequence[Row]) -> Dataset:
    features = Features(FEATURES | DECISIVE) if any(row.get("decisive") for row in rows) else FEATURES
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in features}, features)


def _from_tokens(row: Mapping[str, Any], prompt_format: PromptFormat) -> Example:
    """Token ids are taken as they are, but for padding, which is dropped, and a start token, which is added."""
    ids = row["input_ids"] or []
    columns = {name: row.get(name) for name in ("attention_mask", "labels", "completion_mask")}
    for name, values in columns.items():
        if values is not None and (not isinstance(values, list) or len(values) != len(ids)):
            raise ValueError(f"{name} must be a list as long as input_ids ({len(ids)}).")
    kept = [index for index, real in enumerate(columns["attention_mask"] or [1] * len(ids)) if real]
    if kept and ids[kept[0]] == prompt_format.start_token_id:
        kept = kept[1:]
    ids, labels, mask = (
        [values[index] for index in kept]
        for values in (ids, columns["labels"] or ids, columns["completion_mask"] or [1] * len(ids))
    )
    split = mask.index(1) if 1 in mask else len(ids)
    labels = [label if wanted else IGNORE for label, wanted in zip(labels[split:], mask[split:], strict=True)]
    if all(label == IGNORE for label in labels):
        raise ValueError("it has no completion token to learn. Check its input_ids, labels and masks.")
    return EncodedPrompt([prompt_format.start_token_id, *ids[:split]], [False, *[True] * split]), ids[split:], labels


def as_row(prompt: EncodedPrompt, completion: list[int], labels: list[int] | None = None) -> Row:
    """`labels` are the completion's, if not all of its tokens are to be learned."""
    own = [token if own else IGNORE for token, own in zip(prompt.ids, prompt.own, strict=True)]
    ids = prompt.ids + completion
    return Row(input_ids=ids, labels=own + (labels or completion), prompt_length=len(prompt.ids), length=len(ids))


def prompts_of(dataset: Dataset) -> Iterator[list[list[int]]]:
    """The prompts' own tokens in an encoded dataset, some rows at a time."""
    for rows in dataset.iter(ROWS_AT_A_TIME):
        pairs = zip(rows["labels"], rows["prompt_length"], strict=True)
        yield [[token for token in labels[:length] if token != IGNORE] for labels, length in pairs]


def collate(examples: Sequence[Row]) -> Batch:
    """Pad on the right. Padding is told by position, so an end token that is also the pad token keeps its label.

    `shared` has the tokens that all rows begin with, if they are many. Its shape tells their count with no wait for
    the device.
    """
    ids = [torch.tensor(example["input_ids"]) for example in examples]
    batch = {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([torch.tensor(example["labels"]) for example in examples], True, IGNORE),
        "prompt_length": torch.tensor([example["prompt_length"] for example in examples]),
    }
    if any(example.get("decisive") for example in examples):
        marks = (example.get("decisive") or [False] * len(example["input_ids"]) for example in examples)
        batch["decisive"] = pad_sequence(list(map(torch.tensor, marks)), batch_first=True)
    alike = ((batch["input_ids"] == batch["input_ids"][0]) & (batch["labels"] == batch["labels"][0])).all(0)
    # The last of them predicts a token in which the rows differ.
    shared = min(int(alike.cumprod(0).sum()), *(example["prompt_length"] for example in examples)) - 1
    if shared * (len(examples) - 1) >= LEAST_SAVED:
        batch["shared"] = batch["input_ids"][:, :shared]
    return batch
