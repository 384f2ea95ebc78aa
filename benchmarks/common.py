"""Timing, memory and the record of a run, for the scripts in this folder."""

import json
import platform
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from peft_tcl.utils.cpu import cpu_capabilities

PACKAGES = ("peft-tcl", "torch", "triton", "peft", "transformers", "datasets", "liger-kernel", "cut-cross-entropy")


def time_ms(step: Callable[[], Any], device: str = "cpu") -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return 1000 * (time.perf_counter() - start)


def race(steps: dict[str, Callable[[], Any]], repeats: int, device: str = "cpu") -> dict[str, dict[str, Any]]:
    """Time steps that are already warm. They take turns, so that a slow spell of the machine hits all alike."""
    rounds = [{name: time_ms(step, device) for name, step in steps.items()} for _ in range(repeats)]
    times = {name: [each[name] for each in rounds] for name in steps}
    return {name: {"median_ms": statistics.median(ms), "range_ms": [min(ms), max(ms)]} for name, ms in times.items()}


def peak_bytes(step: Callable[[], Any], device: str = "cpu") -> int:
    """The most tensor memory held during one step, beyond its inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return peak


def profile(step: Callable[[], Any]) -> dict[str, float]:
    """Where one step's operators spend their time on the CPU, in milliseconds."""
    with torch.autograd.profiler.profile() as recording:
        step()
    times = {event.key: event.self_cpu_time_total / 1000 for event in recording.key_averages()}
    products = sum(times.pop(f"aten::{name}", 0) for name in ("mm", "addmm", "addmm_", "bmm", "baddbmm"))
    products += times.pop("mkldnn::_linear_pointwise", 0)
    largest = {name: times.pop(name) for name in sorted(times, key=times.__getitem__, reverse=True)[:5]}
    parts = {"matrix products": products, **largest, "other": sum(times.values())}
    return {name: round(ms, 1) for name, ms in parts.items()}


def describe_run(script: str, argv: list[str], device: str = "cpu") -> dict[str, Any]:
    # Of two copies of a package, the first on the path is the one that is imported.
    installed = {package.name.replace("_", "-"): package.version for package in [*distributions()][::-1]}
    git = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    return {
        "command": shlex.join(["python", f"benchmarks/{Path(script).name}", *argv]),
        "commit": subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip() or None,
        "date": time.strftime("%Y-%m-%d"),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: installed[name] for name in PACKAGES if name in installed},
        "hardware": {
            "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
            "cpu": cpu_capabilities().get("cpu_name"),
            "threads": torch.get_num_threads(),
        },
    }


def report(script: str, output: Path, results: dict[str, Any], device: str = "cpu") -> None:
    """Print the results, and write them with the record of this run."""
    print(json.dumps(results, indent=2))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({**describe_run(script, sys.argv[1:], device), "results": results}, indent=2) + "\n")
