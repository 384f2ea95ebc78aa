"""A finished task as the one who answers: its prompts, its replies as tokens, and those as words."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from datasets import Dataset

from ...bank.tasks import require_bank
from ...chat.messages import Message, checked_messages
from ...chat.notes import Notes
from ...chat.records import Conversation
from ...chat.replies import Response, text_so_far
from ...chat.template import ANSWER, QUESTION
from ...chat.tokens import EncodedPrompt, shared_length
from ...generation.generator import Generator
from ...generation.options import CHAT_NEW_TOKENS, default_new_tokens
from ...generation.pseudo_queries import RequestWriter, request_prompts
from ...routing.prototypes import encoder_in_use
from ...routing.router import Router
from ...routing.turns import user_turns
from ...tuners.selection import use_task
from ..conversations import is_pair
from ..examples import Row
from ..inputs import Encoder
from .anchors import Answer
from .examples import as_log, as_pair
from .replies import LIKELY, Tokens, decisive_tokens, replies_of, reply_tokens, single_replies
from .wording import Rewordings

PAIR_TOKENS = 80  # of a written reply, in a task without conversations
WRITTEN = "requests that the task wrote"
SHOWN_TOKENS = 40  # of the end of a prompt that is known only as tokens


class Speaker:
    """Its methods run the model, so the task must be in force. With `upper_only`, its lower blocks will not change."""

    def __init__(self, encoder: Encoder, task: str, upper_only: bool = False) -> None:
        assert encoder.tokenizer is not None
        self.encoder = encoder
        self.task = task
        self.router = Router(encoder.model, encoder.tokenizer)
        self.generator = Generator(self.router)
        self.toolset = self.router.toolsets.get(task)
        self.reply_limit = default_new_tokens(self.router.model, CHAT_NEW_TOKENS if self.toolset else PAIR_TOKENS)
        with use_task(encoder.model, task):
            self.replies = replies_of(encoder, self.toolset is not None, upper_only)

    @cached_property
    def rewordings(self) -> Rewordings:
        return Rewordings(encoder_in_use(require_bank(self.encoder.model)))

    @cached_property
    def ends(self) -> set[int]:
        """The tokens that end a reply."""
        return set(self.generator.options({})[0]["generation_config"].eos_token_id)

    @cached_property
    def call_opening(self) -> Tokens | None:
        """The first tokens of a call, up to the one that tells it from text. None in a task that makes no calls."""
        if not self.toolset or not self.toolset.called:
            return None
        function = {"name": next(iter(self.toolset.called)), "arguments": {}}
        calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        turns = checked_messages([calling, {"role": "assistant", "content": ANSWER}])
        rows = self.rows([[QUESTION, turn] for turn in turns])
        if len(rows) != len(turns):
            return None
        call, text = map(reply_tokens, rows)
        return call[: shared_length(call, text) + 1]

    def prompts(self, talks: Sequence[Sequence[Message]]) -> list[Tokens]:
        asked = [list(talk) if self.toolset else talk[0]["content"] for talk in talks]
        encoded = self.router.encode(asked, self.reply_limit, quietly=True)
        return [self.generator.for_task(each, self.task, self.reply_limit).ids for each in encoded]

    def rows(self, talks: Iterable[Sequence[Message]]) -> list[Row]:
        """With the task's present schemas. A conversation that the bank's format cannot hold has none."""
        toolset = self.toolset
        read = [Conversation(list(talk), [], {}) for talk in talks]
        examples = [as_log(each) if toolset or not is_pair(each) else as_pair(each.messages) for each in read]
        try:
            return self.encoder.encode(Dataset.from_list(examples), "The rehearsal", None, toolset, Notes()).to_list()
        except ValueError:
            return []

    def requests(self, histories: Sequence[Sequence[Message]], seed: int) -> list[str]:
        """For each history, what a user of the task might say next. Some may be blank."""
        if not histories:
            return []
        writer = RequestWriter(self.router, self.task, seed)
        prompts = [each.ids for each in request_prompts(self.router, self.task, histories)]
        end = self.router.format.end_token_id
        written = self.replies.write(prompts, writer.limit, lambda _, tokens: tokens[-1] == end, writer.choose)
        return list(map(writer.text_of, written))

    def write(self, prompts: Sequence[Tokens]) -> list[Tokens]:
        """The whole reply to each, with its end token unless it ran out of tokens."""
        return self.replies.write(prompts, self.reply_limit, lambda _, tokens: tokens[-1] in self.ends)

    def read(self, tokens: Tokens) -> Response:
        is_cut = tokens[-1] not in self.ends
        if self.task in self.router.stateful:  # whose lines are shown as they are
            return Response.of_text(self.generator.state_formats[self.task].decode(tokens), is_cut)
        task_format = self.generator.format_of(self.task, self.generator.own_offer(self.task))
        return task_format.read(EncodedPrompt([], []), tokens if is_cut else tokens[:-1], is_cut, [])

    def message(self, tokens: Tokens, may_be_cut: bool = False) -> Message | None:
        """None for a reply that is blank or a broken call."""
        response = self.read(tokens)
        is_whole = (may_be_cut or response.finish_reason != "length") and not response.failed_call
        has_content = response.text.strip() or "tool_calls" in response.message
        return checked_messages([response.message])[0] if is_whole and has_content else None

    def has_text(self, tokens: Tokens) -> bool:
        """Whether the start of a reply has words for the user."""
        return bool(text_so_far(self.generator.syntax, self.toolset, tokens).strip())

    def calls_text(self, tokens: Tokens) -> str | None:
        """The part of a reply, or of its start, from where its calls begin."""
        if self.call_opening is None or (calls := self.generator.syntax.calls) is None:
            return None
        text = self.generator.syntax.split(self.generator.syntax.decode(tokens))[1]
        start = calls.start_in(text)
        return None if start is None else text[start:]

    def tool_in(self, tokens: Tokens) -> str | None:
        """The first tool that a reply calls, once its name is whole."""
        text = self.calls_text(tokens)
        calls = self.generator.syntax.calls
        if text is None or calls is None or self.toolset is None:
            return None
        places = {name: text.find(name + calls.middle[:1]) for name in sorted(self.toolset.called, key=len)}
        ends = {name: place + len(name) for name, place in places.items() if place >= 0}
        return min(reversed(ends), key=ends.__getitem__, default=None)

    def in_words(self, tokens: Tokens) -> str:
        """A reply as a person would want to read it."""
        message = self.read(tokens).message
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [f"{function['name']}({_arguments(function['arguments'])})" for function in functions]
        return " ".join([message["content"] or "", *calls]).strip()

    def answer(self, source: str, request: str, row: Row, is_near: bool = False, is_real: bool = False) -> Answer:
        """For a row with one reply."""
        is_text = self.calls_text(reply_tokens(row)) is None
        return Answer(source, request, row, self.call_opening if is_text else None, None, is_near, is_real)

    def answers_in(self, source: str, talk: Sequence[Message], is_real: bool = False) -> list[Answer]:
        """One for each reply of a conversation that has a weight."""
        turns = [at for at, turn in enumerate(talk) if at and turn["role"] == "assistant" and turn.get("weight", 1)]
        rows = [each for row in self.rows([talk]) for each in single_replies(row)]
        if len(rows) != len(turns):
            return self.answers_of(source, rows, is_real)
        requests = ["".join(user_turns(talk[:at])[-1:]) for at in turns]
        return [self.answer(source, *each, is_real=is_real) for each in zip(requests, rows, strict=True)]

    def answers_of(self, source: str, rows: Iterable[Row], is_real: bool = False) -> list[Answer]:
        """The same for rows of tokens."""
        singles = [each for row in rows for each in single_replies(row)]
        ends = [row["input_ids"][: row["prompt_length"]][-SHOWN_TOKENS:] for row in singles]
        requests = [self.router.tokenizer.decode(end, skip_special_tokens=True).strip() for end in ends]
        answers = [self.answer(source, *each, is_real=is_real) for each in zip(requests, singles, strict=True)]
        return [replace(each, end=each.row["input_ids"][-1]) for each in answers]

    def written_answers(self, talks: Iterable[Sequence[Message]]) -> list[Answer]:
        """Those of conversations that the task has written, less its guesses."""
        answers = [answer for talk in talks for answer in self.answers_in(WRITTEN, talk)]
        guesses = self.are_guesses([answer.row for answer in answers])
        return [answer for answer, is_guess in zip(answers, guesses, strict=True) if not is_guess]

    def are_guesses(self, rows: Sequence[Row]) -> list[bool]:
        """Whether each reply is a call of no tool, or one that the task itself thinks more likely wrong than right."""
        calls = {index: row for index, row in enumerate(rows) if self.calls_text(reply_tokens(row)) is not None}
        guesses = [False] * len(rows)
        for (index, row), chances in zip(calls.items(), self.replies.chances(list(calls.values())), strict=True):
            guesses[index] = not self.tool_in(reply_tokens(row)) or bool(chances[decisive_tokens(row)].prod() < LIKELY)
        return guesses


def _arguments(text: str) -> str:
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in json.loads(text).items())
