"""Generate the next line of many conversations at once: the change to the state, or the reply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import nn
from transformers import LogitsProcessorList, PreTrainedTokenizerBase, StoppingCriteria, StoppingCriteriaList

from ..chat.prompts import EncodedPrompt
from ..privacy.grounding import unsaid_identifiers
from ..routing.batching import run_batches
from ..routing.generation import left_padded, safe_batches
from ..routing.router import Router
from ..routing.tasks import without_dropout
from .grammar import GrammarProcessor, change_grammar, vocabulary
from .lines import Line, Reading, write_lines
from .pseudonymising import parts_of
from .schema import Schema
from .state import Exchange, State, apply_change, one_line, whole_items
from .transcript import Transcript

MAX_NEW_TOKENS = 128

OnText = Callable[[str], object]  # takes a reply in pieces, as they are generated


@dataclass(frozen=True)
class Tracked:
    """`change` is what the model wrote. It is `valid` if it parses and the state fits the schema."""

    state: State
    change: str
    valid: bool
    cut_short: bool
    dropped_turns: int


class Decoder:
    """A model and its dialogue tasks. It holds nothing of any conversation."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        constrained: bool = True,
        max_new_tokens: int = MAX_NEW_TOKENS,
        batch_size: int = 32,
        accelerator: Accelerator | None = None,
    ) -> None:
        if max_new_tokens < 1 or batch_size < 1:
            raise ValueError(f"max_new_tokens and batch_size must be 1 or more; got {max_new_tokens} and {batch_size}.")
        self.router, self.tokenizer = Router(model, tokenizer), tokenizer
        self.constrained, self.max_new_tokens = constrained, max_new_tokens
        self.batch_size, self.accelerator = batch_size, accelerator
        tasks = self.router.tasks
        self.schemas = {task: schema for task in tasks.names if (schema := Schema.of(tasks.bank, task))}
        lengths = {schema.max_length for schema in self.schemas.values()}
        shared = {length: Transcript(tokenizer, self.router.format.start_token_id, length) for length in lengths}
        self.transcripts = {task: shared[schema.max_length] for task, schema in self.schemas.items()}
        if constrained and self.schemas:
            vocabulary(tokenizer)

    def track(
        self, turns: Sequence[tuple[str, Sequence[Exchange], str]], readings: Sequence[Reading] = ()
    ) -> list[Tracked]:
        """For each (task, its exchanges so far, the user's text), the next state.

        A constrained change that runs out of tokens loses its last item. A free one that does so, or does not parse,
        leaves the slots as they were and calls nothing. So does any change with an identifier that nobody has said.
        `readings`, one for each turn, need a model that is `packed`.
        """
        prompts, dropped, grammars = [], [], []
        for task, history, user in turns:
            ids, first = self.transcripts[task].call_prompt(history, user)
            prompts.append((task, ids))
            dropped.append(first)
            if self.constrained:
                said = [text for each in history[max(first - 1, 0) :] for text in (each.user, each.reply)]
                # No token has that many characters, so what is cut here the model did not see.
                recent = " ".join([*said, user])[-16 * len(ids) :]
                grammars.append(change_grammar(self.schemas[task], recent, history[-1].state.slots if history else ()))
        tracked = []
        texts = self._lines_after(readings, prompts, grammars) if readings else self._lines(prompts, grammars)
        for (task, history, user), text, first in zip(turns, texts, dropped, strict=True):
            schema, before = self.schemas[task], history[-1].state if history else State(task)
            change, end, _ = text.partition("\n")
            if self.constrained:
                state = apply_change(before, change if end else whole_items(change))
                state = state and schema.narrowed(state)
            else:
                state = apply_change(before, change) if end else None
            said_so_far = [user, schema.shared, *(part.value for part in parts_of(history))]
            if state is not None and unsaid_identifiers(state.slots, said_so_far):
                state = None
            valid = state is not None and schema.fits(state)
            tracked.append(Tracked(state or State(task, None, before.slots), change.strip(), valid, not end, first))
        return tracked

    def word(
        self, histories: Sequence[Sequence[Exchange]], on_text: OnText | None = None, readings: Sequence[Reading] = ()
    ) -> list[str]:
        """The reply for the last exchange of each history. `on_text` follows that of a single history."""
        tasks = [history[-1].state.task for history in histories]
        prompts = [
            (task, self.transcripts[task].reply_prompt(each)) for task, each in zip(tasks, histories, strict=True)
        ]
        streamer = Streamer(lambda ids: _reply(self._decode(ids)), on_text) if on_text else None
        texts = self._lines_after(readings, prompts) if readings else self._lines(prompts, streamer=streamer)
        return list(map(_reply, texts))

    def _limit(self, task: str) -> int:
        """A prompt leaves room for one line with its tag, which is four tokens at most."""
        return min(self.max_new_tokens, self.transcripts[task].line_tokens - 4)

    def _lines_after(
        self, readings: Sequence[Reading], prompts: Sequence[tuple[str, list[int]]], grammars: Sequence[str] = ()
    ) -> list[str]:
        """What `_lines` gives, computing only what the readings do not have."""
        lines = [
            Line(task, ids, self._limit(task), grammars[index] if grammars else None, readings[index])
            for index, (task, ids) in enumerate(prompts)
        ]
        with without_dropout(self.router.model):
            write_lines(
                self.router, self.tokenizer, lines, self.router.options({})[0]["generation_config"].eos_token_id
            )
        return [self._decode(line.written) for line in lines]

    @torch.no_grad()
    def _lines(
        self, prompts: Sequence[tuple[str, list[int]]], grammars: Sequence[str] = (), streamer: Streamer | None = None
    ) -> list[str]:
        """What follows each (task, prompt), with its line break if the model got that far."""
        model = self.router.model

        def run(batch: list[int]) -> list[str]:
            tasks = [prompts[index][0] for index in batch]
            rows = [EncodedPrompt(prompts[index][1], []) for index in batch]
            limit = self._limit(tasks[0])
            options, _ = self.router.options({"max_new_tokens": limit, "num_beams": 1, "repetition_penalty": 1.0})
            processors = [GrammarProcessor(self.tokenizer, [grammars[index] for index in batch])] if grammars else []
            inputs = left_padded(rows, model.device)
            with self.router.tasks.run_as(tasks):
                output = model.generate(
                    **inputs,
                    **options,
                    logits_processor=LogitsProcessorList(processors),
                    stopping_criteria=StoppingCriteriaList([_LineBreak(self.tokenizer)]),
                    streamer=streamer,
                )
            return [self._decode(ids) for ids in output[:, inputs["input_ids"].shape[1] :].tolist()]

        batches = []
        for transcript in dict.fromkeys(self.transcripts.values()):
            members = [index for index, (task, _) in enumerate(prompts) if self.transcripts[task] is transcript]
            members.sort(key=lambda index: -len(prompts[index][1]))
            batches += [members[first : first + self.batch_size] for first in range(0, len(members), self.batch_size)]
        batches = safe_batches(model, batches, [len(ids) for _, ids in prompts])
        with without_dropout(model):
            return run_batches(run, batches, self.accelerator, None, model)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def _reply(text: str) -> str:
    return one_line(text.partition("\n")[0])


class _LineBreak(StoppingCriteria):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor | None, **kwargs: object) -> torch.Tensor:
        ends = ["\n" in self.tokenizer.decode(token) for token in input_ids[:, -1:].tolist()]
        return torch.tensor(ends, device=input_ids.device)


class Streamer:
    """A streamer for `generate`, whose pieces add up to exactly what `decode` makes of all the new tokens."""

    def __init__(self, decode: Callable[[list[int]], str], on_text: OnText) -> None:
        self.decode, self.on_text = decode, on_text
        self.ids: list[int] | None = None  # until the prompt has passed
        self.sent = 0

    def put(self, tokens: torch.Tensor) -> None:
        self.ids = [] if self.ids is None else self.ids + tokens.flatten().tolist()
        self.send(self.decode(self.ids).rstrip("\ufffd").rstrip())  # a character can span several tokens

    def end(self) -> None:
        self.send(self.decode(self.ids or []))

    def send(self, text: str) -> None:
        """Pass on what is new of the whole text so far."""
        if len(text) > self.sent:
            piece, self.sent = text[self.sent :], len(text)
            self.on_text(piece)
