"""The months of the takeover benchmark, and their way through the server and the `openai` client."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

from mock_upstream import MockUpstream
from openai import OpenAI
from parts.files import read_lines
from servers import listening, serving

CLIENTS = 16


@dataclass(frozen=True)
class Month:
    """Each part is a list of conversations. Every request lists the `tools` of all services so far."""

    number: int
    tools: list[dict]
    service_of: dict[str, str]  # by tool
    train: list[list[dict]]
    held_out: list[list[dict]]
    test: list[list[dict]]


def read_months(args) -> list[Month]:
    """One service arrives each month. Those before it go on with a few new dialogues, and keep their test dialogues."""

    def logs(service, *splits):
        paths = [args.logs / split / f"{service}.jsonl" for split in splits]
        found = [log for path in paths for log in read_lines(path)]
        return Random(args.seed).sample(found, len(found))

    def taken(service, count):
        if len(unused[service]) < count:
            raise ValueError(f"{service} has too few dialogues. Lower --dialogues or --held-out.")
        return [unused[service].pop()["messages"] for _ in range(count)]

    unused = {service: logs(service, "train", "validation") for service in args.services}
    months = []
    tools = []
    service_of = {}
    test = []
    for number, service in enumerate(args.services, 1):
        own = unused[service][0]["tools"]
        if any(tool["function"]["name"] in service_of for tool in own):
            raise ValueError(f"{service} has a tool of an earlier service's name. Choose other --services.")
        tools = [*tools, *own]
        service_of = service_of | {tool["function"]["name"]: service for tool in own}
        test = [*test, *(log["messages"] for log in logs(service, "test")[: args.test])]
        train = taken(service, args.dialogues)
        for earlier in args.services[: number - 1]:
            train += taken(earlier, args.later_dialogues)
        months.append(Month(number, tools, service_of, train, taken(service, args.held_out), test))
    return months


def turns_of(conversations: list[list[dict]]) -> list[tuple[int, list[dict], dict]]:
    """For each assistant message: its conversation's number, the messages before it, and itself."""
    return [
        (number, messages[:position], message)
        for number, messages in enumerate(conversations)
        for position, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


def play(args, bank: Path, conversations: list[list[dict]], tools: list[dict], **settings) -> list[dict]:
    """Ask for each logged turn after its logged history. Returns each reply's `source` and `message`.

    The upstream is no model: it replays the logged answer, which the bank never sees.
    """
    turns = turns_of(conversations)
    logged = {}
    upstream = MockUpstream(lambda messages: logged[json.dumps(messages)].pop())
    for _, history, message in turns:
        logged.setdefault(json.dumps(history), []).append(message)
    settings |= {"dtype": args.dtype, "local_timeout": 3600, "shared_cache": True}
    with listening(upstream) as upstream_url, serving(bank, upstream=f"{upstream_url}/v1", **settings) as (url, _):
        client = OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=3600)

        def ask(history):
            answer = client.chat.completions.create(model="large", messages=history, tools=tools)
            return {"source": answer.source, "message": answer.choices[0].message.model_dump(exclude_none=True)}

        def converse(messages):
            return [ask(history) for _, history, _ in turns_of([messages])]

        with ThreadPoolExecutor(CLIENTS) as pool:
            return [reply for replies in pool.map(converse, conversations) for reply in replies]
