"""Measure the time that our server adds to a request on its way upstream, by the reason for which it went there.

python benchmarks/takeover.py forwarding bank --logs logs/test --output upstream.json

`--logs` is a folder from examples/sgd_to_logs.py, with a file for each of the bank's tasks and of the `--others`.
Every request offers the tools of all those services. The upstream is a local mock that answers at once. Each request
goes through OpenAI's client to the mock, and then to our server, which has a process of its own and keeps a record.
Every task is given `--threshold`, since this measures time and not precision. Run it on an idle machine.
"""

import argparse
import shlex
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from random import Random

import httpx2
import numpy as np
import psutil
from common import write_results
from mock_upstream import MockUpstream
from openai import OpenAI
from parts.files import read_lines
from servers import calibrated, listening, server_process

from peft_tcl.bank.loading import open_bank

OTHERS = ("Banks_1", "Homes_1", "Music_2")


def logs_of(folder: Path, services: list[str]) -> list[dict]:
    return [log for name in services for log in read_lines(folder / f"{name}.jsonl")]


def requests_in(logs: list[dict], are_calls: bool | None = None) -> list[list[dict]]:
    """The history before each of the assistant's turns, in a seeded order."""
    found = [
        log["messages"][:place]
        for log in logs
        for place, turn in enumerate(log["messages"])
        if turn["role"] == "assistant" and are_calls in (None, "tool_calls" in turn)
    ]
    return Random(0).sample(found, len(found))


def timed(client: OpenAI, messages: list[dict], tools: list[dict]) -> tuple[float, str | None]:
    """The milliseconds, and our server's reason."""
    start = time.perf_counter()
    answer = client.chat.completions.with_raw_response.create(model="large", messages=messages, tools=tools)
    return 1000 * (time.perf_counter() - start), answer.headers.get("x-peft-tcl-reason")


def cpu_ms(process: psutil.Process) -> float:
    return 1000 * sum(process.cpu_times()[:2])


def measure(bank: Path, folder: Path, requests: list[list[dict]], tools: list[dict], given: list[str]) -> dict:
    added = defaultdict(list)
    worked = defaultdict(list)
    flags = ("--record", str(folder / "traffic"), "--audit-rate", "0", "--local-timeout", "600", *given)
    with listening(MockUpstream()) as mock, server_process(bank, "--upstream", mock, *flags) as (ours, process):
        direct, through = (
            OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=httpx2.Client(trust_env=False))
            for url in (mock, ours)
        )
        for client in (direct, through):
            timed(client, [{"role": "user", "content": "Hello"}], tools)
        for messages in requests:
            before = cpu_ms(process)
            alone, _ = timed(direct, messages, tools)
            with_ours, reason = timed(through, messages, tools)
            added[reason].append(with_ours - alone)
            worked[reason].append(cpu_ms(process) - before)
    return {
        reason: {
            "requests": len(times),
            "added_ms": {f"p{share}": round(float(np.percentile(times, share)), 1) for share in (50, 95)},
            "server_cpu_ms": {
                "mean": round(statistics.fmean(worked[reason]), 1),
                "p50": round(statistics.median(worked[reason]), 1),
            },
        }
        for reason, times in added.items()
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bank", type=Path)
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--others", nargs="+", default=OTHERS, help="services that the bank has not learned")
    parser.add_argument("--threshold", type=float, default=0.9)
    parser.add_argument("--unknown", type=int, default=60, help="how many requests of the other services to send")
    parser.add_argument("--known", type=int, default=5, help="how many of the tasks' that are due a call, and words")
    parser.add_argument("--server-flags", type=shlex.split, default=[], help="as in --server-flags=--shared-cache")


def run(args: argparse.Namespace) -> None:
    saved = open_bank(args.bank).bank
    known = logs_of(args.logs, saved.task_names)
    unknown = logs_of(args.logs, args.others)
    tools = list({tool["function"]["name"]: tool for log in (*unknown, *known) for tool in log["tools"]}.values())
    requests = requests_in(unknown)[: args.unknown]
    for are_calls in (True, False):
        requests += requests_in(known, are_calls)[: args.known]
    with tempfile.TemporaryDirectory() as folder:
        bank = calibrated(args.bank, Path(folder, "bank"), **dict.fromkeys(saved.task_names, args.threshold))
        by_reason = measure(bank, Path(folder), requests, tools, args.server_flags)
    setting = {"base": saved.config.base_model_name_or_path, "tasks": saved.task_names, "tools": len(tools)}
    write_results(args.output, args.run, setting | {"by_reason": by_reason})
