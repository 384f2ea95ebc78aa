"""The stages that score the sorting itself."""

import os
import subprocess
import sys
from collections import Counter
from itertools import cycle, islice
from random import Random

import numpy as np
from parts.discovery.traffic import command, discovered, domain_of, matched_percent, most_common, read_traffic, written
from parts.files import read_lines

from peft_tcl.data.discovery.api import Discovery

MONTHS = 3
LEAST = 10  # conversations of a domain in one month, for it to be expected as a task


def labelled_turns(found: Discovery, traffic) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each turn: its domain, its task, and whether it is a call."""
    domains = np.array([domain_of(service) for _, services in traffic for service in services])
    is_call = np.array([bool(turn.tools) for turn in found.logs["train"].turns])
    return domains, np.array(found.sorting.tasks("train")), is_call


def grouping(args) -> dict:
    traffic = read_traffic(args, args.split)
    found = discovered(args.traffic / f"{args.split}.jsonl")
    domains, tasks, is_call = labelled_turns(found, traffic)
    return {
        "conversations": len(traffic),
        "domains": len(set(domains)),
        "call_turns": int(is_call.sum()),
        "call_turns_with_their_domain": matched_percent(domains[is_call], tasks[is_call]),
        "all_turns_with_their_domain": matched_percent(domains, tasks),
        "left_out_turns": sum(group.turns for group in found.groups.values() if group.status == "too small"),
        "call_turns_by_task": {task: Counter(domains[is_call & (tasks == task)].tolist()) for task in found.groups},
    }


def monthly_parts(traffic, seed: int) -> list[list]:
    """The domains are dealt to the months in order of size. A conversation comes once all of its domains have."""
    sizes = Counter(domain_of(service) for _, services in traffic for service in sorted(set(services)))
    launches = {domain: rank % MONTHS for rank, (domain, _) in enumerate(sizes.most_common())}
    parts: list[list] = [[] for _ in range(MONTHS)]
    random = Random(seed)
    for log, services in traffic:
        first = max(launches[domain_of(service)] for service in services)
        parts[first if random.random() < 0.5 else random.randrange(first, MONTHS)].append((log, services))
    return parts


def months(args) -> list[dict]:
    """The adapters play no part in sorting, so a small base takes one step on each task."""
    homes: dict[str, str] = {}  # the task that got most of a domain's calls when it was new
    results = []
    bank = None
    for month, traffic in enumerate(monthly_parts(read_traffic(args, args.split), args.seed), 1):
        folder = args.work / "months" / args.split
        path = written(folder / f"{month}.jsonl", (log for log, _ in traffic))
        found = discovered(path, bank)
        domains, tasks, is_call = labelled_turns(found, traffic)
        sizes = Counter(domain for _, services in traffic for domain in sorted(set(map(domain_of, services))))
        main_tasks = {domain: most_common(tasks[is_call & (domains == domain)]) for domain in sizes}
        new_tasks = [task for task, group in found.groups.items() if group.status == "new"]
        main_domains = {task: most_common(domains[tasks == task]) for task in new_tasks}
        new = [domain for domain, size in sizes.items() if size >= LEAST and domain not in homes]
        is_old_call = is_call & np.isin(domains, list(homes))
        at_home = [homes[domain] == task for domain, task in zip(domains[is_old_call], tasks[is_old_call], strict=True)]
        results.append(
            {
                "conversations": len(traffic),
                "new_domains": {domain: main_tasks[domain] for domain in new},
                "without_a_task_of_their_own": [each for each in new if main_domains.get(main_tasks[each]) != each],
                "made_twice": {
                    task: domain
                    for task, domain in main_domains.items()
                    if main_tasks[domain] != task or domain in homes
                },
                "old_calls_with_their_task": round(100 * np.mean(at_home), 2) if at_home else None,
            }
        )
        homes |= {domain: main_tasks[domain] for domain in new}
        start = ["--from", bank, "--update"] if bank else ["--model", args.small_model]
        bank = folder / f"bank{month}"
        if month < MONTHS and not bank.exists():
            recipe = ["--max-steps", 1, "--batch-size", 1, "--max-examples", 40, "--max-length", 256, "--no-check"]
            recipe += ["--learning-rate", 1e-3, "--hypernetwork", "none", "--schemas-in-prompt", "false"]
            command("train", "--data", path, "--discover-tasks", "--output-dir", bank, *start, *recipe)
    return results


def copies(logs: list[dict], count: int):
    """Each with a number in its first request, so that no two are the same conversation."""
    for number, log in enumerate(islice(cycle(logs), count)):
        system, first, *rest = log["messages"]
        yield log | {"messages": [system, first | {"content": f"{first['content']} (ticket {number})"}, *rest]}


def scale(args) -> dict:
    logs = read_lines(args.traffic / "train.jsonl")
    results = {}
    for size in args.sizes:
        path = written(args.work / "scale.jsonl", copies(logs, size))
        arguments = [sys.executable, "-m", "peft_tcl", "data", path, "--discover-tasks"]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"Sorting {size} conversations failed.")
        results[size] = {
            "file_mb": round(path.stat().st_size / 1e6),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_memory_mb": round(usage.ru_maxrss * 1024 / 1e6),
        }
        path.unlink()
    return results


def others(args) -> dict:
    kept = ("status", "conversations", "turns", "tools")
    return {
        path.stem: {task: {key: getattr(group, key) for key in kept} for task, group in discovered(path).groups.items()}
        for path in args.logs
    }
