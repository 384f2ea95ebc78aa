"""Teach a model to write a task's prompts, and have it write some. All of it works on tokens."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

from ...chat.prompts import EncodedPrompt, PromptFormat, context_length
from ...generation.decoding import generate, safe_batches
from ...generation.options import generation_options
from ...kernels.losses import IGNORE, causal_lm
from ...routing.batching import run_batches
from ...routing.tasks import without_dropout
from ...training.arguments import SHORT_LENGTH
from ...training.examples import Row, as_row
from ...training.strategy import Learner, Strategy
from ...utils.seeds import seeded

BATCH_SIZE = 50
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 1.0, "temperature": 1.0, "min_new_tokens": 1}


def own_tokens(row: Row) -> list[int]:
    return [token for token in row["labels"][: row["prompt_length"]] if token != IGNORE]


def check_has_tokenizer(strategy: Strategy, trainer: Learner) -> None:
    if trainer.processing_class is None:
        raise ValueError(f"{type(strategy).__name__} generates prompts. Pass processing_class=tokenizer.")


class ExampleWriter:
    """A trainer's model as the writer of prompts and completions in its bank's format."""

    def __init__(self, trainer: Learner) -> None:
        self.trainer = trainer
        self.model = causal_lm(trainer.model, "generating examples")
        self.format = PromptFormat.of(self.model, trainer.processing_class)
        self.limit = min(filter(None, (trainer.args.max_length or SHORT_LENGTH, context_length(self.model))))
        frame = self.format.encode_prompts(trainer.processing_class, ["x"], ["A prompt"])[0]
        self.head = frame.ids[: frame.own.index(True)]
        self.tail = frame.ids[len(frame.own) - frame.own[::-1].index(True) :]

    def cue(self, text: str = "") -> EncodedPrompt:
        """What a written prompt follows: the start token and `text`, in at most a quarter of the room."""
        ids = self.format.encode_completions(self.trainer.processing_class, [text])[0][:-1] if text else []
        ids = [self.format.start_token_id, *ids[: self.limit // 4]]
        return EncodedPrompt(ids, [False] * len(ids))

    def lesson(self, cue: EncodedPrompt, tokens: list[int]) -> Row:
        """The example that teaches the model to write a prompt's `tokens` after `cue`."""
        return as_row(cue, [*tokens, self.format.end_token_id][: self.limit - len(cue.ids)])

    def prompts(self, cue: EncodedPrompt, count: int, longest: int, seed: str) -> list[EncodedPrompt]:
        """`count` sampled prompts in the bank's format, each with room for one token more."""
        room = self.limit - max(len(cue.ids), len(self.head) + len(self.tail) + 1)
        end = self.format.end_token_id
        prompts = []
        for ids in self._generate([cue] * count, min(longest, room), seed, SAMPLING):
            own = ids[:-1] if ids[-1] == end else ids
            mask = [False] * len(self.head) + [True] * len(own) + [False] * len(self.tail)
            prompts.append(EncodedPrompt(self.head + own + self.tail, mask))
        return prompts

    def examples(self, prompts: Sequence[EncodedPrompt], longest: int) -> list[Row]:
        """The prompts with their greedy completions, less those whose completion does not end in time."""
        fitted = [short for prompt in prompts if (short := prompt.shortened(self.limit - longest))]
        pairs = zip(fitted, self._generate(fitted, longest, "", {}), strict=True)
        return [as_row(prompt, ids) for prompt, ids in pairs if ids[-1] == self.format.end_token_id]

    def _generate(
        self, prompts: Sequence[EncodedPrompt], new_tokens: int, seed: str, decoding: Mapping[str, object]
    ) -> list[list[int]]:
        """Each continuation, up to and with its end token. Processes share the batches, and all get all results."""
        end = self.format.end_token_id
        accelerator = self.trainer.accelerator
        plain = {"max_new_tokens": new_tokens, "num_beams": 1, "num_return_sequences": 1, "eos_token_id": end}
        options = generation_options(self.model, self.format, {**plain, **decoding})

        def run(batch: list[int]) -> list[list[int]]:
            with seeded(zlib.crc32(f"{seed}/{batch[0]}".encode())), accelerator.autocast():
                rows = generate(self.model, [prompts[index].ids for index in batch], options)
            return [row[: row.index(end) + 1] if end in row else row for row in rows]

        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
        batches = [order[first : first + BATCH_SIZE] for first in range(0, len(order), BATCH_SIZE)]
        batches = safe_batches(self.model, batches, [len(prompt.ids) for prompt in prompts])
        with without_dropout(self.model):
            return run_batches(run, batches, accelerator, None)
