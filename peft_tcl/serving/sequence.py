"""One reply while it is written: which tokens may come next, what can be shown of it, and when it ends.

Every engine drives the same `SequenceState`, which is why they give the same replies.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from llguidance import LLMatcher

from ..chat.budget import TooCostly
from ..chat.offers import Offer
from ..chat.replies import Response
from ..chat.tokens import EncodedPrompt
from ..chat.tools import Toolset
from ..formats.base import TaskFormat
from ..formats.chat import ChatFormat
from ..formats.likelihood import Step
from ..generation.constraints import ends_line, token_mask
from ..generation.dispatch import Job, ends_in_words
from .errors import Refusal
from .reload import ServedBank
from .sender import Sender

MAX_FORCED_TOKENS = 4096  # in a row. llguidance works all of them out again for each token that is written.

Owner = tuple[str | None, str]  # a task, and a sender's scope


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """All that decides a reply.

    Attributes:
        sender: Whose request it is.
        job: Who answers, and what the reply has of earlier parts.
        prompt: As the model reads it.
        public_tokens: How many of the prompt's first tokens are the bank's own, and no client's.
        offer: The tools whose calls are read as calls. With `holds_calls`, no other can be written.
        call_matcher: For those calls, if the request has schemas that the task has not learned.
        must_call: A reply that ends without a valid call is an error.
        opening: Tokens that the reply must begin with.
        form: A matcher for what must follow those. The reply may still be a call, if it begins as `other_opening`.
        banned: Tokens that it must not have.
        is_raw: The prompt is plain text, and the reply its continuation.
        is_draft: If the reply is words, another plan follows, so none of it is shown before it has ended.
        routing_seconds: What routing took, if the request was routed.
    """

    served: ServedBank
    sender: Sender
    job: Job
    prompt: EncodedPrompt
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: Sequence[str] = ()
    public_tokens: int = 0
    offer: Offer | None = None
    holds_calls: bool = False
    call_matcher: LLMatcher | None = None
    opening: Sequence[int] = ()
    form: LLMatcher | None = None
    other_opening: Sequence[int] = ()
    banned: Sequence[int] = ()
    is_raw: bool = False
    must_call: bool = False
    is_draft: bool = False
    min_confidence: float = 0.0
    routing_seconds: float | None = None

    @property
    def task(self) -> str | None:
        """None for the base model."""
        return self.job.task

    @property
    def owner(self) -> Owner:
        return self.task, self.sender.scope

    @property
    def toolset(self) -> Toolset | None:
        return self.offer.toolset if self.offer else None

    @cached_property
    def format(self) -> TaskFormat:
        task_format = self.served.generator.format_of(self.task, self.offer)
        return replace(task_format, matcher=self.call_matcher) if isinstance(task_format, ChatFormat) else task_format


class SequenceState:
    """An engine calls `add` with each token that is `allowed`, until there is a `response` or it `is_cancelled`.

    Args:
        on_text: Gets the message's content in pieces, as they become certain.

    Attributes:
        max_tokens: At which the reply is cut. An engine with a shorter context lowers it before the first token.
    """

    def __init__(self, plan: Plan, on_text: Callable[[str], None] | None = None) -> None:
        self.plan = plan
        self._on_text = on_text
        self._router = plan.served.router
        self.max_tokens = min(plan.max_tokens, plan.format.line_tokens or plan.max_tokens)
        self.ids: list[int] = []
        self.response: Response | None = None
        self.is_cancelled = False
        self.goes_on = False  # whether the response is a draft, after which another plan follows
        self.reused_tokens = 0  # of the prompt, which the engine had computed before
        self._steps: list[Step] = []
        self._due = list(plan.opening)
        self._matcher = plan.form and plan.form.deep_copy()
        self._ends = plan.served.end_tokens
        self._sent = ""

    def allowed(self, size: int) -> np.ndarray | None:
        """A mask over `size` tokens, or None if any may come."""
        if not (self._due or self._matcher or self.plan.banned):
            return None
        if self._due:
            mask = np.arange(size) == self._due[0]
        elif self._matcher is None:
            mask = np.ones(size, dtype=bool)
            mask[self.plan.banned] = False
        else:
            mask = self._allowed_by(self._matcher, size)
        if not self.ids:
            mask[list(self.plan.other_opening[:1])] = True
        return mask

    def allowed_along(self, guess: Sequence[int], size: int) -> list[np.ndarray | None]:
        """`allowed` now, and after each guessed token, for as far as the reply could follow the guess."""
        masks = [self.allowed(size)]
        ahead = copy.copy(self)
        ahead.ids = list(self.ids)
        ahead._due = list(self._due)
        ahead._matcher = self._matcher and self._matcher.deep_copy()
        with suppress(Exception):  # A reply that does get so far meets the error itself.
            for token in guess:
                is_barred = masks[-1] is not None and not masks[-1][token]
                if is_barred or not ahead._follow(token):
                    break
                masks.append(ahead.allowed(size))
        return masks

    def _allowed_by(self, matcher: LLMatcher, size: int) -> np.ndarray:
        if len(matcher.compute_ff_tokens()) > MAX_FORCED_TOKENS:
            raise Refusal(400, f"The schema forces more than {MAX_FORCED_TOKENS} tokens in a row. Let it take less.")
        end = self._router.format.end_token_id if self._is_in_form else self.plan.format.end_token_id
        try:
            mask = token_mask(matcher, self._router.tokenizer, size, end)
        except ValueError as error:  # llguidance has limits of its own on the work for one token.
            raise Refusal(400, str(error)) from error
        mask[list(self._ends - {end})] = False
        return mask

    @property
    def _is_in_form(self) -> bool:
        other = self.plan.other_opening
        return self.plan.form is not None and not (other and self.ids[:1] == list(other[:1]))

    def forced(self) -> list[int]:
        """The tokens that are sure to come next."""
        if self.plan.other_opening and not self.ids:
            return []
        return list(self._due) or (self._matcher.compute_ff_tokens() if self._matcher else [])

    def guess(self, following: Callable[[list[int]], int | None] | None, limit: int) -> list[int]:
        """Up to `limit` tokens that may come next: the forced ones, and any others from `following(so_far)`."""
        tokens = list(self._due)
        limit = min(limit, self.max_tokens - len(self.ids) - 1)
        matcher = self._matcher and self._matcher.deep_copy()
        while len(tokens) < limit:
            more = matcher.compute_ff_tokens() if matcher else []
            if not more:
                token = following(tokens) if following else None
                if token is None or token in self._ends:
                    break
                more = [token]
            if matcher and matcher.try_consume_tokens(more) < len(more):
                break
            tokens += more
        return tokens[:limit]

    def add(self, token: int, top: dict[int, float]) -> None:
        """`top` has the chances that the model gave to its likeliest tokens. Without them, this one counts as sure."""
        is_demanded = self.plan.must_call and bool(self._due)  # which is the caller's choice, and not the model's
        self._steps.append((token, {} if is_demanded else top))
        if not self._follow(token):
            return self._finish(self.ids[:-1], is_cut=False)
        if self._on_text or self.plan.stop:
            text = self._text()
            end = self._stop_in(text)
            if end is not None:
                return self._finish(self.ids, is_cut=False, text=text[:end])
            if not self.plan.is_draft:
                self._send(self.plan.job.joined(self._certain(text)))
        if self.plan.format.line_tokens and ends_line(self._router.tokenizer, token):
            self._finish(self.ids, is_cut=False)
        elif len(self.ids) >= self.max_tokens:
            self._finish(self.ids, is_cut=True)

    def _follow(self, token: int) -> bool:
        """Move on all that `allowed` rests on. False if the token ends the reply."""
        self.ids.append(token)
        if self.plan.form is not None and len(self.ids) == 1 and not self._is_in_form:
            self._due = list(self.plan.other_opening)
            self._matcher = None
        if self._due:
            self._due.pop(0)
        elif token in self._ends:
            return False
        elif self._matcher is not None:
            self._matcher.consume_token(token)
        if self._matcher is None and self.plan.holds_calls and not self._due:
            matcher = self.plan.format.constrain(self.plan.prompt, self.ids)
            self._matcher = None if matcher is None or matcher.is_error() else matcher
        return True

    def _text(self) -> str:
        router = self._router
        if self.plan.is_raw:
            context, decode = self.plan.prompt.ids[-4:], router.tokenizer.decode  # a lone first token loses its space
            options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
            return decode([*context, *self.ids], **options).removeprefix(decode(context, **options))
        return self.plan.format.text_so_far(self.plan.prompt, self.ids)

    def _stop_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.plan.stop if stop in text), default=None)

    def _certain(self, text: str) -> str:
        """Less half a character, the start of a stop string, and the spaces that a call would take off."""
        text = text.rstrip("\ufffd")
        begun = (size for stop in self.plan.stop for size in range(1, len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(begun, default=0)].rstrip()

    def _send(self, text: str) -> None:
        if self._on_text and len(text) > len(self._sent) and text.startswith(self._sent):
            self._on_text(text[len(self._sent) :])
            self._sent = text

    def _finish(self, ids: list[int], is_cut: bool, text: str | None = None) -> None:
        response = self._read(ids, is_cut)
        is_demanded = self.plan.must_call or (self.plan.is_draft and self.plan.job.is_last and response.failed_call)
        if is_demanded and response.finish_reason == "stop":
            cause = response.message.get("refusal") or "The model wrote no call that fits the tool's schema."
            raise Refusal(400, cause, "invalid_tool_call")
        if text is not None or self.plan.is_raw:
            plain = Response.of_text(self._text() if text is None else text, is_cut)
            response = replace(plain, likelihood=response.likelihood)
        is_refusal = self.plan.job.has_withheld_state(response)
        self.goes_on = self.plan.is_draft and ends_in_words(response) and text is None and not is_refusal
        if not self.goes_on:
            response = self.plan.job.finished(response, self.plan.min_confidence)
            self._send(response.text)
        self.response = response

    def _read(self, ids: list[int], is_cut: bool) -> Response:
        """The check of its calls is charged to the request, since the engine waits for it."""
        plan = self.plan
        with plan.sender.at_work(), suppress(TooCostly):
            response = plan.format.read(plan.prompt, ids, is_cut, self._steps)
        if plan.sender.budget.is_spent:
            raise Refusal(400, str(TooCostly()), None, "tools")
        return response
