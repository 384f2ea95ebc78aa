"""The command line, timing, memory and the record of a run, for the commands in this folder."""

import argparse
import json
import platform
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from peft_tcl.utils.cpu import cpu_capabilities

PACKAGES = (
    *("peft-tcl", "torch", "triton", "peft", "transformers", "datasets", "trl", "llguidance", "jsonschema"),
    *("liger-kernel", "cut-cross-entropy"),
)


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


def without_local_paths(argv: list[str]) -> list[str]:
    """A file's absolute path becomes its name, and a folder's becomes its flag in capitals, as in `--logs LOGS`."""
    words = [part for word in argv for part in (word.split("=", 1) if re.match(r"--[\w-]+=/", word) else [word])]
    flag = ""
    for place, word in enumerate(words):
        path = Path(word)
        if word.startswith("--"):
            flag = word.removeprefix("--").replace("-", "_")
        elif path.is_absolute():
            is_file = path.suffix and not path.is_dir()
            words[place] = path.name if is_file else (flag or path.name).upper()
    return words


def describe_run(script: str, argv: list[str], device: str = "cpu") -> dict[str, Any]:
    # Of two copies of a package, the first on the path is the one that is imported.
    installed = {package.name.replace("_", "-"): package.version for package in [*distributions()][::-1]}
    git = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    return {
        "command": shlex.join(["python", f"benchmarks/{Path(script).name}", *without_local_paths(argv)]),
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


def write_results(output: Path, run: dict[str, Any], results: Any) -> None:
    """Print the results, and write them with the record of their run."""
    print(json.dumps(results, indent=2))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(run | {"results": results}, indent=2) + "\n")


def report(script: str, output: Path, results: dict[str, Any], device: str = "cpu") -> None:
    """`write_results`, for the command line of this process."""
    write_results(output, describe_run(script, sys.argv[1:], device), results)


def parser_for(doc: str | None, prog: str | None = None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog, description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)


def run_case(script: str, doc: str, cases: tuple[str, ...], argv: list[str], default: str | None = None) -> int:
    """Run the case that the first argument names, which is the module `parts/<script>/<case>.py`.

    That module has `add_flags(parser)`, and `run(args)`, which may return an exit status. It finds the file to write in
    `args.output`, and the record of the run in `args.run`.
    """
    if default and argv and argv[0] not in (*cases, "-h", "--help"):
        argv = [default, *argv]
    chooser = parser_for(doc)
    chooser.add_argument("case", choices=cases, help="each has a --help of its own")
    name = chooser.parse_args(argv[:1]).case
    case = import_module(f"parts.{Path(script).stem}.{name}")

    parser = parser_for(case.__doc__, f"{Path(script).name} {name}")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.set_defaults(device="cpu")
    case.add_flags(parser)
    args = parser.parse_args(argv[1:])
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no GPU was found.")
    args.run = describe_run(script, argv, args.device)
    return case.run(args) or 0
