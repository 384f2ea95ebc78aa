"""Our server in front of a mock upstream, with a bank whose thresholds are given."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import chats
from clients import RIDE, STAY, ask, eventually, http
from mock_upstream import WORDS, MockUpstream
from prometheus_client.parser import text_string_to_metric_families
from servers import listening, serving

from peft_tcl.bank.loading import open_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.serving.service import Service

KEY = "sk-upstream-secret"
OTHER_CALL = chats.calls(("book_ride", {"to": "Ely", "seats": 3, "options": {"shared": False, "stops": ["Ash"]}}))


def tools_of(bank):
    saved = open_bank(bank).bank
    return [tool for task in saved.task_names for tool in Toolset.of(saved, task).tools]


def as_logged(messages):
    """The reply that the logs have at this point."""
    return next((log[len(messages)] for log in (RIDE, STAY) if log[0] == messages[0]), WORDS)


@dataclass
class Front:
    url: str
    service: Service
    upstream: MockUpstream
    record: Path
    tools: list

    def ask(self, messages, **options):
        return ask(self.url, messages, **{"model": "gpt-4o", "tools": self.tools, **options})

    def post(self, messages, headers=None, **fields):
        with http(self.url) as own:
            body = {"model": "gpt-4o", "messages": messages, "tools": self.tools, **fields}
            return own.post("/v1/chat/completions", json=body, headers=headers)

    def reason(self, messages, **fields):
        return self.post(messages, **fields).headers["x-peft-tcl-reason"]

    def lines(self, count):
        """The record, once it has so many lines."""

        def read():
            text = "".join(path.read_text() for path in self.record.glob("traffic-*.jsonl"))
            return sorted(map(json.loads, text.split("\n")[:-1]), key=lambda line: line["time"])

        eventually(lambda: len(read()) >= count)
        assert len(read()) == count
        return read()

    def metric(self, name, **labels):
        with http(self.url) as own:
            families = text_string_to_metric_families(own.get("/metrics").text)
        found = [each for family in families for each in family.samples if each.name == f"peft_tcl_{name}"]
        return sum(each.value for each in found if labels.items() <= each.labels.items())


@contextmanager
def front(bank, record, tools, **settings):
    upstream = MockUpstream(as_logged)
    defaults = {"upstream_api_key": KEY, "audit_rate": 0, "reload_seconds": 0.02, "record": record}
    with (
        listening(upstream) as url,
        serving(bank, **{"upstream": f"{url}/v1", **defaults, **settings}) as (own_url, service),
    ):
        yield Front(own_url, service, upstream, record, tools)
