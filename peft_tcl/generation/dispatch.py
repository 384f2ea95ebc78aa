"""From a conversation and the caller's tools to who answers it, with which tools, and what becomes of the answer.

`route_by_loss`, `Assistant`, `evaluate` and the server all go by this.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..chat.messages import Message, Tool
from ..chat.offers import Catalog, Offer
from ..chat.replies import Response
from ..chat.tokens import EncodedPrompt
from ..formats.state_tracking.format import StateTrackingFormat
from ..routing.compound import Part, as_turns, last_ask, marked_id, parts_of, progress
from ..routing.ngrams import NgramSketches
from ..routing.overrides import Overrides
from ..routing.router import RoutedOutput
from ..routing.score_fusion import ScoreFusion
from ..routing.turns import user_turns
from ..routing.unknown_tools import Leaning, leaning
from .confidence import MIN_CONFIDENCE, check_floor, withheld
from .generator import Generator, Request


def ends_in_words(response: Response) -> bool:
    return response.finish_reason == "stop" and not response.failed_call


@dataclass(frozen=True)
class Job:
    """One generation that a conversation needs.

    Attributes:
        task: None for the base model.
        chance: That `task` is the right one to answer.
        prompt: The conversation as the task is to read it, before any schemas are added.
        parts, history, shares: For a turn of several parts: those, the messages before the turn, and the messages of
            each part as far as this job's.
        said: What the tasks of the earlier parts have said in this reply.
        tracks_state: A stateful task writes its state first. If that calls nothing, another job words the reply.
    """

    task: str | None
    routed: RoutedOutput
    chance: float
    prompt: EncodedPrompt
    offer: Offer | None
    parts: Sequence[Part] = ()
    history: Sequence[Message] = ()
    shares: Sequence[Sequence[Message]] = ()
    said: str = ""
    tracks_state: bool = False

    @property
    def is_last(self) -> bool:
        return len(self.shares) >= len(self.parts) and not self.tracks_state

    @property
    def request(self) -> Request:
        return Request(self.prompt, self.task, self.offer)

    def goes_on_after(self, response: Response) -> bool:
        """Words end a part, and the next part's task goes on with the reply."""
        return not self.is_last and ends_in_words(response) and not self.has_withheld_state(response)

    def has_withheld_state(self, response: Response) -> bool:
        return self.tracks_state and "refusal" in response.message

    def in_words(self) -> Job:
        """For a stateful task that makes no call at this turn."""
        return replace(self, offer=self.offer and self.offer.without_calls(), tracks_state=False)

    def joined(self, text: str) -> str:
        return "\n".join(filter(None, [self.said, text]))

    def finished(self, response: Response, min_confidence: float) -> Response:
        """The whole reply, less any call that is too doubtful."""
        message = copy.deepcopy(response.message)
        if self.said:
            message["content"] = self.joined(response.text)
        for call in message.get("tool_calls", ()):
            call["id"] = marked_id(call["id"], len(self.shares) - 1)
        response = replace(response, message=message)
        return withheld(response, self.chance * response.likelihood, min_confidence)


class Dispatcher:
    """For one set of tools. Without `tools`, each task has those that it learned, and the base model has none."""

    def __init__(self, generator: Generator, tools: list[Tool] | None = None, new_tokens: int = 0) -> None:
        self.generator = generator
        self.router = generator.router
        self._new_tokens = new_tokens
        self._offered = [tool["function"]["name"] for tool in tools or ()]
        intents = {intent for each in generator.state_formats.values() for intent in each.intents}
        intents -= {name for toolset in self.router.toolsets.values() for name in toolset.called}
        others = [tool for tool in tools or () if tool["function"]["name"] not in intents]
        self.catalog = None if tools is None else Catalog(others, self.router.toolsets)

    def for_routing(self, prompt: EncodedPrompt) -> EncodedPrompt:
        if self.catalog is None:
            return prompt
        return replace(prompt, messages=self.catalog.with_learned_names(prompt.messages))

    def job_under(self, task: str | None, prompt: EncodedPrompt, routed: RoutedOutput | None = None) -> Job:
        """The whole turn for this task, or for the base model."""
        routed = routed or RoutedOutput(task, "", {}, float("inf"), {}, confidence=1.0)
        offer = self._offer(task)
        task_format = self.generator.format_of(task, offer)
        tracks_state = isinstance(task_format, StateTrackingFormat) and task_format.tracks_state(prompt)
        return Job(task, routed, routed.confidence, prompt, offer, tracks_state=tracks_state)

    def job(self, prompt: EncodedPrompt, routed: RoutedOutput) -> Job | None:
        """The first job of a routed conversation. None if it matches no task, nor a tool that no task knows."""
        if self.router.tasks.single_model:
            return self.job_under(self.router.tasks.names[-1], prompt, routed)
        pins = Overrides.of(self.router.tasks.bank)
        turns = user_turns(prompt.messages)
        if pins and turns and pins.along(turns)[-1] is not None:  # A correction has said where this turn belongs.
            return None if routed.task is None else self.job_under(routed.task, prompt, routed)
        if routed.task is not None and (parts := self._parts(prompt)):
            return self._part_in_hand(parts, prompt)
        job = self._job_for_base(prompt, routed)
        if job:
            return job
        return None if routed.task is None else self.job_under(routed.task, prompt, routed)

    def job_for_fallback(self, prompt: EncodedPrompt, routed: RoutedOutput) -> Job:
        """The base model's answer to what no task claims. With tools, its confidence is the base model's own."""
        job = self.job_under(None, prompt, routed)
        return replace(job, chance=1.0) if job.offer else job

    def resumed(self, job: Job, prompt: EncodedPrompt) -> Job:
        """The next job of the same turn, once `prompt` has the results of its calls."""
        return self._part_in_hand(job.parts, prompt) if job.parts else replace(job, prompt=prompt)

    def after(self, job: Job, response: Response) -> Job:
        """The job of the next part. What a task says to a mere "Thanks" is dropped."""
        if job.tracks_state:
            return job.in_words()
        *earlier, own = job.shares
        is_kept = bool(response.text.strip()) and (bool(own) or job.parts[len(earlier)].is_request)
        words: list[Message] = [{"role": "assistant", "content": response.text}] if is_kept else []
        said = job.joined(response.text) if is_kept else job.said
        return self._job_of_part(job.parts, job.history, [*earlier, [*own, *words], []], said)

    def _offer(self, task: str | None) -> Offer | None:
        router = self.router
        catalog = self.catalog
        learned = self.generator.own_offer(task)
        if catalog is None:
            return learned
        if learned is not None and task in router.stateful:
            return learned.only(self._offered)
        own = catalog.offer(task) if task is not None and task in router.toolsets else None
        reads_any_schema = task is None or task in router.imported
        if reads_any_schema and catalog.tools and not (own and own.toolset.called):
            return Offer.unlearned(catalog.tools)
        return own

    def _job_for_base(self, prompt: EncodedPrompt, routed: RoutedOutput) -> Job | None:
        """The base model takes a request for a tool that the routed task has not learned, or cannot recognise."""
        catalog = self.catalog
        task = routed.task
        if catalog is None or task in self.router.learned_replies_only:
            return None
        own = catalog.of_task(task)
        found = leaning(self.router.tasks.bank, prompt.messages, routed, own, catalog.unknown)
        if found is Leaning.UNKNOWN_ALONE:
            tools = catalog.unknown
        elif found is Leaning.UNKNOWN or (task is not None and not catalog.is_readable_by(task)):
            tools = [*own, *catalog.unknown]
        else:
            return None
        return Job(None, replace(routed, task=None), 1.0, prompt, Offer.unlearned(tools))

    def _parts(self, prompt: EncodedPrompt) -> list[Part]:
        bank = self.router.tasks.bank
        callers = [task for task in self.router.toolsets if self.tools_of(task)]
        if bank is None or len(callers) < 2 or not (ScoreFusion.of(bank) or NgramSketches.of(bank)):
            return []
        return parts_of(self.for_routing(prompt).messages, self._route_quickly, callers)

    def _route_quickly(self, conversations: Sequence[Sequence[Message]]) -> list[RoutedOutput]:
        """With no pass of the model."""
        return self.router.choose(self.router.encode(conversations, quietly=True), max_candidates=1)

    def tools_of(self, task: str | None) -> list[str]:
        """The caller's names for the tools that a task has learned."""
        if self.catalog is not None:
            return [tool["function"]["name"] for tool in self.catalog.of_task(task)]
        return list(self.router.toolsets[task].called) if task is not None and task in self.router.toolsets else []

    def _part_in_hand(self, parts: Sequence[Part], prompt: EncodedPrompt) -> Job:
        ask = last_ask(prompt.messages) or 0
        shares = progress(prompt.messages[ask + 1 :], parts, self.tools_of)
        return self._job_of_part(parts, prompt.messages[:ask], shares, "")

    def _job_of_part(
        self, parts: Sequence[Part], history: Sequence[Message], shares: Sequence[Sequence[Message]], said: str
    ) -> Job:
        routed = parts[len(shares) - 1].routed
        (prompt,) = self.router.encode([[*history, *as_turns(parts, shares)]], self._new_tokens, quietly=True)
        job = self.job_under(routed.task, prompt, routed)
        return replace(job, parts=parts, history=history, shares=shares, said=said)

    def run(
        self,
        jobs: Sequence[Job],
        options: dict[str, Any],
        batch_size: int,
        constrained: bool = True,
        min_confidence: float = MIN_CONFIDENCE,
    ) -> list[tuple[Job, list[Response]]]:
        """For each job, the one that ended its reply, and that one's returned sequences."""
        check_floor(min_confidence)
        waiting = dict(enumerate(jobs))
        ended: dict[int, tuple[Job, list[Response]]] = {}
        while waiting:
            requests = [job.request for job in waiting.values()]
            found = self.generator.responses(requests, options, batch_size, constrained)
            current = waiting
            waiting = {}
            for (row, job), responses in zip(current.items(), found, strict=True):
                if job.goes_on_after(responses[0]):
                    waiting[row] = self.after(job, responses[0])
                else:
                    ended[row] = job, [job.finished(each, min_confidence) for each in responses]
        return [ended[row] for row in range(len(jobs))]
