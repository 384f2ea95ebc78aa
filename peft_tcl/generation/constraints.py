"""What holds the rows of a `generate` call to their grammars."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerBase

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


class GrammarProcessor:
    """For one `generate` call, with a constraint for each prompt. Beams are followed too."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, constraints: Sequence[Constraint]) -> None:
        self._tokenizer = tokenizer
        self._constraints = constraints
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}  # by the prompt's number and the tokens so far

    def __call__(self, written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masks = {}
        matchers = {}
        for row, tokens in enumerate(written.tolist()):
            prompt = row * len(self._constraints) // len(written)
            end = self._constraints[prompt].end_token_id
            matcher = None if end in tokens else self._matcher(prompt, tokens)
            if matcher is None:
                continue
            matchers[prompt, *tokens] = matcher
            if not matcher.is_error():
                masks[row] = token_mask(matcher, self._tokenizer, scores.shape[1], end)
        self._matchers = matchers
        if not masks:
            return scores
        allowed = np.ones(scores.shape, dtype=bool)
        allowed[list(masks)] = list(masks.values())
        return scores.masked_fill(~torch.from_numpy(allowed).to(scores.device), -torch.inf)

    def _matcher(self, prompt: int, tokens: list[int]) -> LLMatcher | None:
        earlier = self._matchers.get((prompt, *tokens[:-1])) if tokens else None
        if earlier is None:
            return self._constraints[prompt].begin(tokens)
        matcher = earlier.deep_copy()
        matcher.consume_token(tokens[-1])
        return matcher


def without_tokens(banned: Sequence[Sequence[int]], written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Unlike `suppress_tokens`, it takes a list for each prompt."""
    scores = scores.clone()
    for rows, tokens in zip(scores.chunk(len(banned)), banned, strict=True):
        rows[:, list(tokens)] = -torch.inf
    return scores


def ends_line(tokenizer: PreTrainedTokenizerBase, token: int) -> bool:
    return "\n" in tokenizer.decode([token])
