"""A server's Prometheus metrics. No label holds anything that a client wrote."""

from __future__ import annotations

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..generation.confidence import confidence
from .planning import model_id
from .sequence import SequenceState

SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
CHANCES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict = {"namespace": "peft_tcl", "registry": self.registry}
        self._replies = Counter("replies", "Replies, by how they ended.", ["task", "outcome"], **own)
        self._tokens = Counter("tokens", "Tokens of prompts, those reused, and written.", ["task", "kind"], **own)
        self._seconds = Histogram(
            "reply_seconds", "From a request to its reply's end.", ["task"], buckets=SECONDS, **own
        )
        self._routing = Histogram("routing_seconds", "The part spent routing.", ["task"], buckets=SECONDS, **own)
        self.confidence = Histogram("confidence", "Of replies, rounded up.", ["task"], buckets=CHANCES, **own)
        self.errors = Counter("errors", "Requests that got an error.", ["status"], **own)
        self.under_way = Gauge("replies_under_way", "Replies that are waiting or being written.", **own)
        self.reloads = Counter("reloads", "Changes to the bank.", ["result"], **own)
        self.trying = Histogram("trying_seconds", "The bank's time before it answers or not.", buckets=SECONDS, **own)
        self._exchanges = Counter("exchanges", "Chat requests, by who answered.", ["task", "source", "reason"], **own)
        self._saved = Counter("tokens_saved", "Tokens of the answers that cost no upstream.", ["task"], **own)
        self._audits = Counter("audits", "Passing calls, compared with the upstream's.", ["task", "result"], **own)
        self._suspended = Gauge("suspended", "1 where audits have sent a task back to forwarding.", ["task"], **own)
        self.upstream = Counter("upstream_responses", "By status, or by the failure.", ["status"], **own)
        self._records = Counter("records", "Exchanges for the record.", ["result"], **own)

    def exchanged(self, task: str | None, source: str, reason: str, tokens_saved: int) -> None:
        self._exchanges.labels(model_id(task) if task else "", source, reason).inc()
        if tokens_saved:
            self._saved.labels(model_id(task)).inc(tokens_saved)

    def audited(self, task: str, agrees: bool) -> None:
        self._audits.labels(model_id(task), "agreed" if agrees else "differed").inc()

    def show_suspended(self, tasks: Mapping[str, bool]) -> None:
        self._suspended.clear()
        for task, is_suspended in tasks.items():
            self._suspended.labels(model_id(task)).set(is_suspended)

    def recorded(self, is_written: bool) -> None:
        self._records.labels("written" if is_written else "lost").inc()

    def reloaded(self, has_loaded: bool) -> None:
        self.reloads.labels("loaded" if has_loaded else "failed").inc()

    def ended(self, sequence: SequenceState, seconds: float, has_failed: bool) -> None:
        task = model_id(sequence.plan.task)
        outcome = "error" if has_failed else sequence.response.finish_reason if sequence.response else "dropped"
        self._replies.labels(task, outcome).inc()
        counts = {
            "prompt": len(sequence.plan.prompt.ids),
            "reused": sequence.reused_tokens,
            "completion": len(sequence.ids),
        }
        for kind, count in counts.items():
            self._tokens.labels(task, kind).inc(count)
        self._seconds.labels(task).observe(seconds)
        if sequence.plan.routing_seconds is not None:
            self._routing.labels(task).observe(sequence.plan.routing_seconds)
        if sequence.response:
            # The sum would give away the exact figure, by which a reader could confirm a guess at the request.
            exact = confidence(sequence.plan.job.chance, sequence.response.likelihood)
            self.confidence.labels(task).observe(next((edge for edge in CHANCES if exact <= edge), 1))
