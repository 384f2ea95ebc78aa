"""What holds the rows of a `generate` call to their grammars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher
from transformers import LogitsProcessor, PreTrainedTokenizerBase, StoppingCriteria

from ..chat.grammar import allowed_tokens, vocabulary


class Constraint(NamedTuple):
    """`begin` gets a reply's tokens so far, and gives a matcher for the rest once that is to be constrained."""

    begin: Callable[[Sequence[int]], LLMatcher | None]
    end_token_id: int


def token_mask(matcher: LLMatcher, tokenizer: PreTrainedTokenizerBase, size: int, end_token_id: int) -> np.ndarray:
    """Which of `size` tokens may come next. The reply can end only where the grammar does."""
    mask = allowed_tokens(matcher, size)
    mask[vocabulary(tokenizer).eos_token] = False
    mask[end_token_id] = matcher.is_accepting()
    return mask


class GrammarProcessor(LogitsProcessor):
    """For one `generate` call, with a constraint for each prompt. Beams are followed too."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, constraints: Sequence[Constraint]) -> None:
        self._tokenizer = tokenizer
        self._constraints = constraints
        self._prompt_length: int | None = None
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}  # by the prompt's number and the tokens so far

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._prompt_length = self._prompt_length or input_ids.shape[1]
        allowed = np.ones(scores.shape, dtype=bool)
        matchers = {}
        for row, tokens in enumerate(input_ids[:, self._prompt_length :].tolist()):
            prompt = row * len(self._constraints) // len(input_ids)
            end = self._constraints[prompt].end_token_id
            matcher = None if end in tokens else self._matcher(prompt, tokens)
            if matcher is None:
                continue
            matchers[prompt, *tokens] = matcher
            if not matcher.is_error():
                allowed[row] = token_mask(matcher, self._tokenizer, scores.shape[1], end)
        self._matchers = matchers
        if not matchers:
            return scores
        return scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)

    def _matcher(self, prompt: int, tokens: list[int]) -> LLMatcher | None:
        earlier = self._matchers.get((prompt, *tokens[:-1])) if tokens else None
        if earlier is None:
            return self._constraints[prompt].begin(tokens)
        matcher = earlier.deep_copy()
        matcher.consume_token(tokens[-1])
        return matcher


class BannedTokens(LogitsProcessor):
    """Unlike `suppress_tokens`, it takes a list for each prompt."""

    def __init__(self, tokens: Sequence[list[int]]) -> None:
        self._tokens = tokens

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.clone()
        for rows, tokens in zip(scores.chunk(len(self._tokens)), self._tokens, strict=True):
            rows[:, tokens] = -torch.inf
        return scores


def ends_line(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    return "\n" in tokenizer.decode([token])


class LineBreak(StoppingCriteria):
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor | None, **kwargs: object) -> torch.Tensor:
        ends = [ends_line(self._tokenizer, token) for token in input_ids[:, -1].tolist()]
        return torch.tensor(ends, device=input_ids.device)
