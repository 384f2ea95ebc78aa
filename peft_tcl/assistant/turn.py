"""The assistant's side of one turn: its messages, and the calls between them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from ..chat.messages import Tool
from ..chat.prompts import Messages
from ..chat.replies import Response
from ..generation.dispatch import Dispatcher, Job
from ..generation.generator import Generator
from ..generation.options import default_new_tokens
from ..generation.prefix_cache import PrefixCache
from ..routing.router import RoutedOutput
from .decoding import OnText, Streamer
from .functions import CallMade, Function, run_call

logger = logging.getLogger(__name__)


@dataclass
class AssistantTurn:
    task: str | None = None  # that of the last message
    messages: list[dict[str, object]] = field(default_factory=list)
    said: list[str] = field(default_factory=list)  # the text of those messages that is meant for the user
    calls: list[CallMade] = field(default_factory=list)
    confidence: float = 1.0  # of all the messages
    refusal: str | None = None


class Responder:
    """It gives what `route_by_loss` would, as a stream and without computing the history again."""

    def __init__(
        self,
        generator: Generator,
        functions: Mapping[str, Function],
        tools: list[Tool] | None,
        *,
        constrained: bool,
        max_new_tokens: int,
        max_rounds: int,
        min_confidence: float,
    ) -> None:
        self.generator = generator
        self.router = generator.router
        self.functions = functions
        self.constrained = constrained
        self.max_rounds = max_rounds
        self.min_confidence = min_confidence
        self.max_new_tokens = default_new_tokens(generator.model, max_new_tokens)
        self.dispatcher = Dispatcher(generator, tools, self.max_new_tokens)
        self.reset()

    def reset(self) -> None:
        self._prefixes = PrefixCache(self.router.model, self.router.tasks)

    def job(self, messages: Messages, routed: RoutedOutput) -> Job | None:
        """None unless a task of conversations or the base model, with tools, is to answer."""
        if self.dispatcher.catalog is None and not self.router.toolsets:
            return None
        (prompt,) = self.router.encode([messages], self.max_new_tokens, quietly=True)
        job = self.dispatcher.job(prompt, routed)
        return job if job and job.offer and job.task not in self.router.stateful else None

    def take_turn(
        self, job: Job, history: Messages, error_reply: str, unsure_reply: str, on_text: OnText | None
    ) -> AssistantTurn:
        """Let the model call tools until it answers."""
        turn = AssistantTurn()
        likelihood = 1.0
        for rounds in range(self.max_rounds + 1):
            job, response = self._reply(job, _following(turn, on_text))
            likelihood *= response.likelihood
            turn.task = job.routed.task
            turn.confidence = job.chance * likelihood
            turn.said += [response.spoken] if response.spoken else []
            turn.refusal = response.message.get("refusal")
            calls = response.message.get("tool_calls", [])
            if turn.refusal:
                logger.warning(turn.refusal)
                _apologise(turn, unsure_reply, on_text)
                break
            if response.failed_call or (calls and rounds == self.max_rounds):
                logger.warning(
                    f"Task {job.task!r} wrote no whole call, or too many. Raise max_new_tokens or max_rounds."
                )
                _apologise(turn, error_reply, on_text)
                turn.confidence = 0.0
                break
            turn.messages.append(dict(response.message))
            for call in calls:
                turn.calls.append(run_call(self.functions, call, job.chance * response.likelihood))
                turn.messages.append({"role": "tool", "tool_call_id": call["id"], "content": turn.calls[-1].content})
            if not calls:
                break
            (prompt,) = self.router.encode([[*history, *turn.messages]], self.max_new_tokens, quietly=True)
            job = self.dispatcher.resumed(job, prompt)
        return turn

    def _reply(self, job: Job, on_text: OnText | None) -> tuple[Job, Response]:
        """One message, and the job that ended it. The words of a part are streamed only once they are known to stay."""
        while True:
            streamer = self._streamer(job, on_text) if on_text else None
            generation = {"max_new_tokens": self.max_new_tokens, "streamer": streamer if job.is_last else None}
            options, _ = self.generator.options(generation, has_tools=job.offer is not None and bool(job.offer.listed))
            [[response]] = self.generator.responses([job.request], options, 1, self.constrained, self._prefixes)
            if not job.goes_on_after(response):
                break
            job = self.dispatcher.after(job, response)
        response = job.finished(response, self.min_confidence)
        if streamer:
            streamer.send(response.spoken)  # what might have become a call, and did not
        return job, response

    def _streamer(self, job: Job, on_text: OnText) -> Streamer:
        so_far = partial(self.generator.format_of(job.task, job.offer).text_so_far, job.prompt)
        return Streamer(lambda ids: job.joined(so_far(ids)).rstrip(), on_text)


def _apologise(turn: AssistantTurn, words: str, on_text: OnText | None) -> None:
    stream = _following(turn, on_text)
    if stream:
        stream(words)
    turn.said.append(words)
    turn.messages.append({"role": "assistant", "content": words})


def _following(turn: AssistantTurn, on_text: OnText | None) -> OnText | None:
    """`on_text` for the turn's next message: a line break parts its text, if it has any, from what was said."""
    breaks = ["\n"] if turn.said else []
    return None if on_text is None else lambda piece: on_text((breaks.pop() if breaks else "") + piece)
