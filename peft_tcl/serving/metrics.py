"""A server's Prometheus metrics. No label holds anything that a client wrote."""

from __future__ import annotations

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
