"""Sum up a server's record: what the bank has taken over, how well, and what no task knows yet."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..chat.messages import checked_messages
from ..data.server_record import Exchange, called_names

UNKNOWN = ("no_task", "no_bank")  # the reasons of the requests that no task knows
SHOWN_CHARACTERS = 200


@dataclass
class Tally:
    """Of some exchanges.

    Attributes:
        calls: The requests whose answer was a call, whoever gave it.
        local: The requests that the bank answered.
        passed: The calls that passed their threshold. Under `shadow`, the bank would have answered those.
        audited, agreed: How many of those were compared with the upstream's reply, and how many were the same.
        tokens_saved: The bank's own count for the answers that the upstream never saw.
        failed: The requests that got an error, a cut stream, or were dropped.
    """

    requests: int = 0
    calls: int = 0
    local: int = 0
    local_calls: int = 0
    passed: int = 0
    audited: int = 0
    agreed: int = 0
    tokens_saved: int = 0
    failed: int = 0

    def add(self, exchange: Exchange) -> None:
        is_local = exchange["source"] == "local"
        is_call = bool(called_names(exchange["bank_response" if is_local else "response"]))
        has_passed = exchange["reason"] == "passed"
        self.requests += 1
        self.calls += is_call
        self.local += is_local
        self.local_calls += is_local and is_call
        self.passed += has_passed
        self.audited += has_passed and exchange["agrees"] is not None
        self.agreed += has_passed and exchange["agrees"] is True
        self.tokens_saved += exchange["tokens_saved"]
        self.failed += exchange["outcome"] != "complete"


@dataclass
class Traffic:
    """`by_day` is by the day in UTC and the router's task. `reasons` says why requests went upstream.

    Of the requests that no task knew, `unknown_tools` counts what the upstream called, and `unknown_requests` the
    words that opened a conversation, since later turns such as "Yes" say nothing of their subject.
    """

    total: Tally = field(default_factory=Tally)
    by_day: dict[tuple[str, str | None], Tally] = field(default_factory=lambda: defaultdict(Tally))
    reasons: Counter[str] = field(default_factory=Counter)
    unknown_tools: Counter[str] = field(default_factory=Counter)
    unknown_requests: Counter[str] = field(default_factory=Counter)


def traffic_of(exchanges: Iterable[tuple[str, Exchange]]) -> Traffic:
    traffic = Traffic()
    for place, exchange in exchanges:
        try:
            _add(traffic, exchange)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{place} is not as the server wrote it ({error!r}). Restore it, or delete it.") from None
    return traffic


def _add(traffic: Traffic, exchange: Exchange) -> None:
    traffic.total.add(exchange)
    traffic.by_day[exchange["time"][:10], exchange["task"]].add(exchange)
    if exchange["source"] == "upstream" and exchange["reason"]:
        traffic.reasons[exchange["reason"]] += 1
    if exchange["reason"] in UNKNOWN:
        traffic.unknown_tools.update(set(called_names(exchange["response"])))
        traffic.unknown_requests.update(_opening(exchange))


def _opening(exchange: Exchange) -> list[str]:
    """The user's words, in one spelling, if they are the first of the conversation and the request's last."""
    turns = exchange["request"]["messages"]
    if [turn.get("role") for turn in turns].count("user") != 1 or turns[-1].get("role") != "user":
        return []
    try:
        (message,) = checked_messages(turns[-1:])
    except ValueError:  # as for an image
        return []
    words = " ".join(message["content"].casefold().split()).rstrip(" .!?")
    return [words[:SHOWN_CHARACTERS]] if words else []
