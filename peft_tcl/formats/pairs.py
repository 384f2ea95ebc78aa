"""Tasks that answer a prompt with a completion, in plain text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from ..chat.prompts import PromptFormat
from ..chat.replies import Response, read_reply, text_so_far
from ..chat.syntax import Syntax
from ..chat.tokens import EncodedPrompt
from .likelihood import Step, of_tokens


class PairFormat:
    """The `TaskFormat` of pairs, and of the base model without tools.

    Args:
        syntax: That of the chat template, if a completion is what the template makes of it.
    """

    line_tokens = None

    def __init__(self, prompt_format: PromptFormat, tokenizer: PreTrainedTokenizerBase, syntax: Syntax | None) -> None:
        self._prompt_format = prompt_format
        self._tokenizer = tokenizer
        self._syntax = syntax
        self.end_token_id = prompt_format.end_token_id

    def encode(self, prompt: EncodedPrompt, limit: int | None) -> EncodedPrompt:
        return prompt

    def constrain(self, prompt: EncodedPrompt, ids: Sequence[int]) -> None:
        return None

    def text_so_far(self, prompt: EncodedPrompt, ids: Sequence[int]) -> str:
        if self._syntax is not None:
            return text_so_far(self._syntax, None, ids)
        return self._prompt_format.decode_completion(self._tokenizer, list(ids))

    def read(self, prompt: EncodedPrompt, ids: Sequence[int], is_cut: bool, steps: Sequence[Step]) -> Response:
        if self._syntax is not None:
            response = read_reply(self._syntax, None, prompt.ids, ids, is_cut)
        else:
            response = Response.of_text(self.text_so_far(prompt, ids), is_cut)
        return replace(response, likelihood=of_tokens(steps))
