"""What is kept of an exchange once it is over: its line in the record, its audit, and its part in the metrics."""

from __future__ import annotations

import asyncio
import logging
import random
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ..chat.layouts.server_record import FORMAT, MARK
from ..data.server_record import called_names
from ..evaluation.scores import gist
from .answers import LOCAL, UPSTREAM
from .audit import Audits
from .chat_wire import Json, is_finished
from .handover import Attempt, Reason
from .metrics import Metrics
from .record import Recorder
from .settings import ServeSettings

logger = logging.getLogger(__name__)

# Keys turn up in other fields, such as `prompt_cache_key` and those of gateways, and in tools that are no functions.
RECORDED = (
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
    *("response_format", "chat_template_kwargs", "n", "temperature", "top_p", "max_tokens", "max_completion_tokens"),
    "stream",
)
# With these, the upstream gets a request however hard it is for the bank.
UNTRIED = (Reason.NO_TOOLS, Reason.NO_BANK, Reason.NO_TASK, Reason.UNCALIBRATED, Reason.SUSPENDED)

_random = random.SystemRandom()  # which no library seeds

Outcome = Literal["complete", "failed", "cut", "dropped"]


@dataclass
class Exchange:
    """A request and what became of it, filled in as it goes. Replies are in the form of a chat completion.

    Attributes:
        is_drawn: For the audit. That is settled before anything is known of the request.
        attempt: None if the bank was not asked, or the client left before it was done.
        outcome: For the client. It is dropped until it has ended in some other way.
        response: The upstream's, as far as it came. For a local answer, it is the audit's.
    """

    request: Json | None
    is_drawn: bool
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    source: str = UPSTREAM
    attempt: Attempt | None = None
    status: int | None = None
    outcome: Outcome = "dropped"
    response: Json | None = None
    bank_response: Json | None = None
    version: str | None = None


class Ledger:
    def __init__(self, settings: ServeSettings, metrics: Metrics) -> None:
        self._settings = settings
        self._metrics = metrics
        folder = Path(settings.record).expanduser().absolute() if settings.record else None
        self._recorder = Recorder(folder, settings.record_days, metrics.recorded) if folder else None
        self.audits = Audits(folder)

    def begin(self, request: Json | None) -> Exchange:
        return Exchange(request, is_drawn=_random.random() < self._settings.audit_rate)

    def settle(self, exchange: Exchange) -> None:
        """In the event loop. The client has its answer, so no failure here may reach it."""
        try:
            fields = self._fields(exchange)
            if self._recorder:
                self._recorder.add(exchange.time, fields)
            if self._settings.upstream:
                self._count(exchange, fields)
        except Exception:
            logger.exception("An exchange could not be recorded.")
            self._metrics.recorded(False)

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()

    def _count(self, exchange: Exchange, fields: Json) -> None:
        saved = fields["tokens_saved"]
        self._metrics.exchanged(fields["task"], exchange.source, fields["reason"] or "dropped", saved)
        attempt = exchange.attempt
        if attempt and attempt.has_passed and fields["agrees"] is not None:
            assert attempt.task is not None and attempt.calibration is not None
            self._metrics.audited(attempt.task, fields["agrees"])
            verdict = attempt.task, attempt.calibration, fields["agrees"]
            asyncio.get_running_loop().run_in_executor(None, self.audits.add, *verdict)

    def _fields(self, exchange: Exchange) -> Json:
        """`response` is never the bank's and never partial, so that no reader of the file can learn either."""
        attempt = exchange.attempt
        own = exchange.bank_response or {}
        task = attempt.task if attempt else own.get("task")
        response = exchange.response if is_finished(exchange.response) else None
        agrees = _agrees(exchange.bank_response, response)
        is_saved = exchange.source == LOCAL and attempt is not None and not exchange.is_drawn
        return {
            MARK: FORMAT,
            "time": exchange.time.isoformat(timespec="microseconds"),
            "source": exchange.source,
            "reason": attempt and attempt.reason.value,
            "task": task,
            "version": attempt.served.versions.get(task) if attempt and attempt.served and task else exchange.version,
            "calibration": attempt and attempt.calibration and attempt.calibration.id,
            "confidence": own.get("confidence"),
            "status": exchange.status,
            "outcome": exchange.outcome,
            "agrees": agrees,
            "is_correction": agrees is False and _is_own_business(exchange),
            "in_sample": self._is_in_sample(exchange, response),
            "tokens_saved": own["usage"]["total_tokens"] if is_saved else 0,
            "request": exchange.request and _without_keys(exchange.request),
            "response": response,
            "partial_response": None if response else exchange.response,
            "bank_response": exchange.bank_response,
        }

    def _is_in_sample(self, exchange: Exchange, response: Json | None) -> bool:
        """Whether it is in a fair sample of its domain.

        The upstream answers all of a live task's hard requests, and of the easy ones only those that were drawn. So
        the hard ones count only if they were drawn too, those that the router failed to match included.
        """
        attempt = exchange.attempt
        if attempt is None or response is None or attempt.reason is Reason.UNSUPPORTED:
            return False
        if exchange.is_drawn or self._settings.shadow:
            return True
        if attempt.reason is Reason.NO_TASK and attempt.served:
            toolsets = attempt.served.router.toolsets
            live = {name for task in attempt.served.proved if task in toolsets for name in toolsets[task].called}
            return live.isdisjoint(called_names(response))
        return attempt.reason in UNTRIED


def _agrees(own: Json | None, upstreams: Json | None) -> bool | None:
    """As a calibration counts. None unless both replies are whole, and one of them calls."""
    if not (own and upstreams and is_finished(own)):
        return None
    choices = [each["choices"][0] for each in (own, upstreams)]
    if any(each["finish_reason"] in ("length", "content_filter") for each in choices):
        return None
    try:
        ours, theirs = (gist({"role": "assistant", **each["message"]}) for each in choices)
    except ValueError:  # The upstream's own call is malformed.
        return None
    return ours == theirs if isinstance(ours, list) or isinstance(theirs, list) else None


def _is_own_business(exchange: Exchange) -> bool:
    """Whether the upstream called no tool but the task's. Another domain's request is nothing for it to learn."""
    attempt = exchange.attempt
    toolset = attempt.served.router.toolsets.get(str(attempt.task)) if attempt and attempt.served else None
    own = {*(toolset.called if toolset else ()), *called_names(exchange.bank_response)}
    return own.issuperset(called_names(exchange.response))


def _without_keys(request: Json) -> Json:
    kept = {name: request[name] for name in RECORDED if name in request}
    if isinstance(kept.get("tools"), list):
        kept["tools"] = [_bare_tool(tool) for tool in kept["tools"]]
    return kept


def _bare_tool(tool: object) -> object:
    is_other = isinstance(tool, dict) and tool.get("type") not in (None, "function")
    return {"type": tool["type"]} if isinstance(tool, dict) and is_other else tool
