"""Requests like those that a task learned from, written by its own adapter, which has modelled them too."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from .._compat import cache_argument
from ..bank.prototypes import TaskPrototypes
from ..chat.messages import Message
from ..chat.tokens import EncodedPrompt
from ..routing.batching import by_length
from ..routing.ngrams import endings_of, pair_counters, token_keys
from ..routing.router import Router
from ..routing.tasks import without_dropout
from .decoding import generate, safe_batches
from .generator import Generator
from .options import default_new_tokens, generation_options
from .prefix_cache import PrefixCache

USUAL_TOKENS, MAX_TOKENS = 20, 96  # of a request: where its task does not say, and at most
BATCH_TOKENS, BATCH_ROWS = 32_768, 256
# Chosen on CLINC150's validation data.
CANDIDATES = 200  # the likeliest next tokens, among which one is drawn
NEW_PAIR = 0.2  # the weight of a token that the task never saw after the one before it
LEAST_TOKENS = 3
USUAL_ENDING = 0.05  # the chance that any token is the last, where a task has not counted its endings


def pseudo_queries(router: Router, task: str, histories: Sequence[Sequence[Message]], seed: int) -> list[str]:
    """For each history, which may be empty, what a user of the task might say next. Some may be blank."""
    return requests_after(router, task, request_prompts(router, task, histories), seed)


def request_prompts(router: Router, task: str, histories: Sequence[Sequence[Message]]) -> list[EncodedPrompt]:
    """Each history as the task reads it, with its tools' schemas, up to where the user's next words begin."""
    asked = [[*history, {"role": "user", "content": "x"}] if history else "x" for history in histories]
    new_tokens = _longest(router, task)
    generator = Generator(router)
    prompts = router.encode(asked, new_tokens, quietly=True)
    return [_before_last_turn(generator.for_task(prompt, task, new_tokens)) for prompt in prompts]


def requests_after(
    router: Router, task: str, prompts: Sequence[EncodedPrompt], seed: int, room: int = MAX_TOKENS
) -> list[str]:
    """The requests that follow such prompts, which have `room` for so many more tokens."""
    writer = RequestWriter(router, task, seed)
    texts = [""] * len(prompts)
    new_tokens = min(writer.limit, room)
    options = generation_options(router.model, router.format, {"max_new_tokens": new_tokens})
    prefixes = PrefixCache(router.model, router.tasks)
    shares_schemas = any(prompt.preamble for prompt in prompts) and prefixes.is_exact([task], options)
    lengths = [len(each.ids) + new_tokens for each in prompts]
    for batch in safe_batches(router.model, by_length(lengths, BATCH_TOKENS, BATCH_ROWS), lengths):
        own = [prompts[row] for row in batch]
        with torch.no_grad(), without_dropout(router.model), router.tasks.run_as([task]):
            cache = cache_argument(router.model, prefixes.filled(own, [task] * len(own))) if shares_schemas else {}
            written = generate(router.model, [prompt.ids for prompt in own], options | cache, [writer.choose])
        for row, ids in zip(batch, written, strict=True):
            texts[row] = writer.text_of(ids)
    return texts


def _longest(router: Router, task: str) -> int:
    assert router.tasks.bank is not None
    prototypes = TaskPrototypes.of(router.tasks.bank.manifest, task)
    longest = min(int(prototypes.held_out[:, 1].quantile(0.95)) + 1, MAX_TOKENS) if prototypes else USUAL_TOKENS
    return default_new_tokens(router.model, longest)


def _before_last_turn(prompt: EncodedPrompt) -> EncodedPrompt:
    start = prompt.last_turn[0] if prompt.last_turn else prompt.own.index(True)
    return replace(prompt, ids=prompt.ids[:start], own=prompt.own[:start])


class RequestWriter:
    """Draws each next token from a generator of its own, and leaves greedy decoding no other choice.

    The task's sketch keeps a request to the task's words. No adapter has learned where a request ends, so two tokens
    end it as often as they ended the task's own.
    """

    def __init__(self, router: Router, task: str, seed: int) -> None:
        bank = router.tasks.bank
        tokenizer = router.tokenizer
        assert bank is not None
        self.limit = _longest(router, task)
        self._tokenizer = tokenizer
        self._end = router.format.end_token_id
        self._generator = torch.Generator().manual_seed((seed + zlib.crc32(task.encode(errors="replace"))) % 2**32)
        self._keys = token_keys(tokenizer, range(len(tokenizer)))
        allowed = torch.ones(len(self._keys), dtype=torch.bool)
        sketch = bank.shared.sketch[bank.index_of(task)].cpu().float()
        self._sketch = sketch if sketch.any() else None
        self._endings = endings_of(bank, task)
        if self._sketch is not None:
            allowed = sketch[self._keys % (len(sketch) // 2)] > 0
        allowed[[index for index, token in tokenizer.added_tokens_decoder.items() if token.special]] = False
        self._allowed = allowed.nonzero().flatten()

    def text_of(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()

    def choose(self, written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Scores that leave one token to follow the `written` ones of each row."""
        allowed = self._allowed[self._allowed < scores.shape[1]]
        logits, places = scores[:, allowed.to(scores.device)].float().topk(min(CANDIDATES, len(allowed)))
        chances = logits.softmax(1).nan_to_num().cpu() + 1e-12
        tokens = allowed[places.cpu()]
        keys = self._keys[written[:, -2:].cpu().clamp(max=len(self._keys) - 1)]
        before_last, last = F.pad(keys, (2 - keys.shape[1], 0), value=1).T
        if self._sketch is not None:
            pairs = self._sketch[pair_counters(last[:, None], self._keys[tokens], len(self._sketch))]
            chances = chances * torch.where(pairs > 0, 1.0, NEW_PAIR)
        drawn = tokens.gather(1, torch.multinomial(chances, 1, generator=self._generator))
        ends = (torch.rand(len(tokens), generator=self._generator) < self._ending(before_last, last)) & (
            written.shape[1] >= LEAST_TOKENS
        )
        chosen = drawn.masked_fill(ends[:, None], self._end).to(scores.device)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)

    def _ending(self, before: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        """The chance of an end after two tokens. The last alone has the weight of one more count of the pair."""
        if self._sketch is None or not self._endings.any():
            return torch.tensor(USUAL_ENDING)
        single = last % (len(self._sketch) // 2)
        pair = pair_counters(before, last, len(self._sketch))
        alone = self._endings[single] / self._sketch[single].clamp(min=1)
        return (self._endings[pair] + alone) / (self._sketch[pair] + 1)
