"""What generation needs to know of a task. `generate` and every engine of the server go by this alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from llguidance import LLMatcher

from ..chat.replies import Response
from ..chat.tokens import EncodedPrompt
from .likelihood import Step


class TaskFormat(Protocol):
    """How a task reads a conversation, and how it writes a reply."""

    @property
    def end_token_id(self) -> int:
        """The token that ends a constrained reply."""

    @property
    def line_tokens(self) -> int | None:
        """If this is set, a reply ends with its first line, and has at most so many tokens."""

    def encode(self, prompt: EncodedPrompt, limit: int | None) -> EncodedPrompt:
        """The router's prompt as the task is to read it, in at most `limit` tokens."""

    def constrain(self, prompt: EncodedPrompt, ids: Sequence[int]) -> LLMatcher | None:
        """A matcher for the rest of a reply that begins with `ids`, or None while the reply is free text."""

    def text_so_far(self, prompt: EncodedPrompt, ids: Sequence[int]) -> str:
        """The start of the message's content that an unfinished reply is sure to have."""

    def read(self, prompt: EncodedPrompt, ids: Sequence[int], is_cut: bool, steps: Sequence[Step]) -> Response:
        """The message in generated tokens, which lack the end token, and its likelihood."""
