"""Tasks that read a whole conversation, and answer in words or with tool calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from ..chat.grammar import begun_call
from ..chat.offers import Offer
from ..chat.prompts import PromptFormat, prompt_with_tools
from ..chat.replies import Response, read_reply, text_so_far, why_ungrounded
from ..chat.syntax import Syntax
from ..chat.tokens import EncodedPrompt
from .likelihood import Step, of_calls, of_tokens


@dataclass(frozen=True)
class ChatFormat:
    """The `TaskFormat` of chat logs, for the tools of one `offer`. `matcher` is for its calls, if one is at hand."""

    prompt_format: PromptFormat
    syntax: Syntax
    offer: Offer
    matcher: LLMatcher | None = None
    line_tokens = None

    @property
    def end_token_id(self) -> int:
        return self.syntax.calls.end_token_id if self.syntax.calls else self.prompt_format.end_token_id

    def encode(self, prompt: EncodedPrompt, limit: int | None) -> EncodedPrompt:
        """With the offer's schemas, and the conversation's calls in the offer's form.

        A lone request has its markers guarded, since the task could take them for turns of a conversation.
        """
        messages = self.offer.shown(prompt.messages)
        if self.offer.listed:
            return prompt_with_tools(self.syntax, messages, self.offer.listed, limit)
        is_unguarded = len(messages) == 1 and self.prompt_format.chat_template is None
        if not is_unguarded and messages == list(prompt.messages):
            return prompt
        tokenizer = self.syntax.template.tokenizer
        return self.prompt_format.encode_prompts(tokenizer, [messages], ["A prompt"], limit, as_chat=True)[0]

    def constrain(self, prompt: EncodedPrompt, ids: Sequence[int]) -> LLMatcher | None:
        return begun_call(self.syntax, prompt.messages, self.offer.toolset, ids, self.matcher)

    def text_so_far(self, prompt: EncodedPrompt, ids: Sequence[int]) -> str:
        return text_so_far(self.syntax, self.offer.toolset, ids)

    def read(self, prompt: EncodedPrompt, ids: Sequence[int], is_cut: bool, steps: Sequence[Step]) -> Response:
        response = read_reply(self.syntax, self.offer.toolset, prompt.ids, ids, is_cut)
        if "tool_calls" not in response.message:
            return replace(response, likelihood=0.0 if response.failed_call else of_tokens(steps))
        returned = self.offer.returned(response)
        reason = why_ungrounded(response, self.offer.toolset, prompt.messages)
        if reason:
            return replace(returned.withheld(reason), likelihood=0.0, ids=())
        return replace(returned, likelihood=of_calls(self.syntax, prompt.messages, response, steps))
