"""Decide whether the bank answers a request, or the upstream. Nothing here knows a wire format.

A calibration holds for one kind of reply: a single one, routed, greedy and constrained, in which the model chose to
call. So that is the only kind that is tried.
"""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import anyio

from ..bank.calibration import Calibration
from ..chat.messages import role_of
from ..chat.replies import Response
from ..generation.confidence import confidence
from .audit import Audits
from .errors import Refusal
from .planning import TASK_PREFIX, Planner
from .protocol import AUTO, BASE, ChatRequest
from .reload import ServedBank
from .sequence import Plan, SequenceState
from .service import Service
from .trial import Trial

logger = logging.getLogger(__name__)

# What the bank is asked for, whatever the client has set. The client's limits are held against the reply instead.
AS_CALIBRATED = {"temperature": 0, "parallel_tool_calls": True, "max_tokens": None, "max_completion_tokens": None}


class Reason(StrEnum):
    """Why a request went where it did. docs/upstream.md explains each."""

    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    NO_TOOLS = "no_tools"
    NO_BANK = "no_bank"
    NO_TASK = "no_task"
    UNCALIBRATED = "uncalibrated"
    SUSPENDED = "suspended"
    TEXT = "text"
    LOW_CONFIDENCE = "low_confidence"
    BUSY = "busy"
    ERROR = "error"


@dataclass(frozen=True)
class Attempt:
    """What the bank made of a request.

    Attributes:
        served: The bank, if it got as far as routing.
        task: The router's choice, which is a guess and no label.
        reply: The bank's, if it was written to its end.
    """

    reason: Reason
    served: ServedBank | None = None
    task: str | None = None
    reply: SequenceState | None = None

    @property
    def has_passed(self) -> bool:
        return self.reason is Reason.PASSED

    @property
    def calibration(self) -> Calibration | None:
        return self.served.calibrations.get(self.task) if self.served and self.task else None

    @property
    def confidence(self) -> float | None:
        if self.reply is None or self.reply.response is None:
            return None
        return confidence(self.reply.plan.job.chance, self.reply.response.likelihood)


class HandOver:
    def __init__(self, service: Service, audits: Audits) -> None:
        self._service = service
        self._settings = service.settings
        self._audits = audits

    async def attempt(self, request: ChatRequest, size: int) -> Attempt:
        """Let the bank try a request of `size` bytes. Whatever goes wrong is a reason to forward it, and no error."""
        served = self._service.reloader.loaded
        if not _is_as_calibrated(request, served):
            return Attempt(Reason.UNSUPPORTED)
        if not request.tools:
            return Attempt(Reason.NO_TOOLS)
        if served is None:
            return Attempt(Reason.NO_BANK)
        try:
            with anyio.move_on_after(self._settings.local_timeout), self._service.places(1):
                return await self._tried(request, size)
        except Refusal as refusal:
            return Attempt({400: Reason.UNSUPPORTED, 429: Reason.BUSY}.get(refusal.status, Reason.ERROR))
        except Exception:
            logger.exception("The bank failed on a request, which goes upstream.")
            return Attempt(Reason.ERROR)
        return Attempt(Reason.BUSY)

    def suspended(self) -> dict[str, bool]:
        """For each task that has a threshold, whether its audits have stopped it."""
        served = self._service.reloader.loaded
        proved = served.proved if served else {}
        return {task: self._audits.is_suspended(task, calibration) for task, calibration in proved.items()}

    async def _tried(self, request: ChatRequest, size: int) -> Attempt:
        start = time.perf_counter()
        planner = self._service.planner(request.prompt_cache_key)
        attempt, plan = await self._service.planned(planner, partial(self._planned, request), size)
        if plan is None:
            return attempt
        calibration = attempt.calibration
        speaks_first = calibration is not None and calibration.speaks_first
        floor = None if self._settings.shadow or calibration is None else calibration.threshold
        trial = Trial(plan, floor, speaks_first)
        try:
            await asyncio.shield(asyncio.wrap_future(self._service.engine.submit(trial)))
        finally:
            trial.is_cancelled = True
        if trial.response is not None:
            trial.response = _without_words(trial.response) if speaks_first else trial.response
            self._service.metrics.ended(trial, time.perf_counter() - start, has_failed=False)
            attempt = replace(attempt, reply=trial)
        return replace(attempt, reason=_verdict(attempt, trial, request)) if attempt.has_passed else attempt

    def _planned(self, request: ChatRequest, planner: Planner) -> tuple[Attempt, Plan | None]:
        """How the attempt stands before any generation, and the plan if one is worth running."""
        served = planner.served
        is_shadow = self._settings.shadow
        greedy = request.model_copy(update=AS_CALIBRATED)
        claim = planner.claim(greedy, may_answer=is_shadow or bool(served.proved))
        if claim is None:
            return Attempt(Reason.NO_TASK, served), None
        calibration = served.proved.get(claim.task)
        if calibration is None:
            reason = Reason.UNCALIBRATED
        elif self._audits.is_suspended(claim.task, calibration):
            reason = Reason.SUSPENDED
        elif not calibration.accepts(claim.chance):
            reason = Reason.LOW_CONFIDENCE
        else:
            reason = Reason.PASSED
        attempt = Attempt(reason, served, claim.task)
        if claim.plan is None or not (attempt.has_passed or is_shadow):
            return attempt, None
        try:
            plan = claim.plan()
        except (Refusal, ValueError):  # as when the tools' schemas leave no room
            return replace(attempt, reason=Reason.UNSUPPORTED), None
        if plan.prompt.is_cut or plan.job.prompt.is_cut:
            return replace(attempt, reason=Reason.UNSUPPORTED), None
        if claim.task in served.router.stateful and not plan.job.tracks_state:
            return replace(attempt, reason=Reason.TEXT) if attempt.has_passed else attempt, None
        wanted = request.max_completion_tokens or request.max_tokens or plan.max_tokens
        return attempt, replace(plan, max_tokens=min(wanted, plan.max_tokens))


def _is_as_calibrated(request: ChatRequest, served: ServedBank | None) -> bool:
    """A temperature or a seed is no obstacle, since the likeliest reply is one that sampling could have given."""
    tasks = served.bank.task_names if served else ()
    is_named = request.model != AUTO and (request.model in (BASE, *tasks) or request.model.startswith(TASK_PREFIX))
    is_steered = bool(request.frequency_penalty or request.presence_penalty or request.logit_bias)
    is_free = request.tool_choice == "auto" and not request.is_narrowed and request.response_format.type == "text"
    is_begun = role_of(request.messages[-1].get("role")) == "assistant"  # which some providers go on from
    return request.n == 1 and is_free and not (is_named or is_steered or is_begun)


def _without_words(response: Response) -> Response:
    """What comes before a call is dropped, since only the call is proved."""
    message = response.message.copy()
    if "tool_calls" in message:
        message["content"] = None
    return replace(response, message=message)


def _verdict(attempt: Attempt, trial: Trial, request: ChatRequest) -> Reason:
    """On the reply of a task that may answer. No log has checked any words, so a call must come without them."""
    response = trial.response
    if response is None:
        return Reason.TEXT if trial.is_text else Reason.LOW_CONFIDENCE
    calls = response.message.get("tool_calls", ())
    if response.finish_reason == "length" or (len(calls) > 1 and not request.parallel_tool_calls):
        return Reason.UNSUPPORTED
    if response.failed_call or "refusal" in response.message:
        return Reason.LOW_CONFIDENCE
    if not calls or response.text:
        return Reason.TEXT
    assert attempt.calibration is not None and attempt.confidence is not None
    return Reason.PASSED if attempt.calibration.accepts(attempt.confidence) else Reason.LOW_CONFIDENCE
