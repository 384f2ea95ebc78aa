"""Corrections without old data, the estimate of `peft-tcl check`, and a task that follows a bad one.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/corrections.py intents check-intents check-calls bad-task --data-dir DATA --logs LOGS --output F
python benchmarks/corrections.py calls --bank BANK --sgd SGD --services Buses_2 Events_2 Services_1 --output G

`calls` corrects a bank that has learned those services, and goes on where its `--output` ends. The other parts train
their own banks. The file is written after every step, so parts can run apart, and `--merge` then joins their files.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from common import describe_run, parser_for
from parts.corrections.calls import KINDS, calls, summary_of_calls
from parts.corrections.cases import (
    CLOCK,
    DEVICE,
    DOMAINS,
    SERVICES,
)
from parts.corrections.intents import intents, summary_of_rounds
from parts.corrections.new_tasks import bad_task, check_calls, check_intents, summary_of_taking

from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.utils.files import write_whole

COUNTS = (*(5, 5, 5, 0, 5), *(3, 3, 3, 5, 2), *(2, 2, 0, 0, 5))  # of each kind, for three services


PARTS = {
    "intents": intents,
    "calls": calls,
    "check-intents": check_intents,
    "check-calls": check_calls,
    "bad-task": bad_task,
}


def summary_of(part: str, results: dict[str, dict]) -> dict:
    if part == "bad-task":
        clean = results["clean"]["losses"]
        ratios = {name: [each["losses"][task] / loss for task, loss in clean.items()] for name, each in results.items()}
        return {
            name: {"mean_ratio": round(fmean(each), 3), "worst": round(max(each), 3)} for name, each in ratios.items()
        }
    if part == "calls":
        return summary_of_calls(list(results.values()))
    return (summary_of_taking if part.startswith("check") else summary_of_rounds)(list(results.values()))


def write(output: Path, runs: list[dict], results: dict[str, dict]) -> None:
    summary = {part: summary_of(part, each) for part, each in results.items()}
    write_whole(output, [json.dumps({"runs": runs, "summary": summary, "results": results}, indent=1), "\n"])


def parse(argv: list[str]) -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--merge", type=Path, nargs="+", default=[], help="the files of earlier runs")
    parser.add_argument("--work", type=Path, help="keeps the trained tasks, for runs with the same model and sizes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--data-dir", help="the folder that has clinc150/")
    parser.add_argument("--logs", type=Path, help="what examples/sgd_to_logs.py wrote")
    parser.add_argument("--sgd", type=Path, help="the corpus itself, whose dialogue acts `calls` needs")
    parser.add_argument("--bank", type=Path, help="that `calls` corrects")
    kinds = f"for each service in turn, how many corrections of each kind: {', '.join(KINDS)}"
    parser.add_argument("--kinds", type=int, nargs="+", default=COUNTS, help=kinds)
    harmful = "the kinds that are also learned so as to do harm, to try the guard"
    parser.add_argument("--harmful", nargs="*", choices=KINDS, default=KINDS[1:4], help=harmful)
    parser.add_argument("--domains", nargs="+", default=DOMAINS)
    parser.add_argument("--services", nargs="+", default=SERVICES)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--adapter-type", choices=("bottleneck", "lora"), default="bottleneck")
    parser.add_argument("--first-calls", action="store_true", help="end each dialogue at its first call, to save time")
    numbers = {
        "examples": (450, "that a domain trains on"),
        "dialogues": (100, "that a service trains on"),
        "max-steps": (-1, "of a task that is then corrected or checked; by default, as `train` has it"),
        "corrections": (4, "in one batch of `calls`"),
        "alternatives": (10, "the real messages that are tried at each corrected turn"),
        "other-dialogues": (3, "that are never corrected, and are scored after each batch"),
        "rounds": (10, "of corrections"),
        "batch-size": (8, "of training"),
        "tests": (450, "the most requests that a task is scored on"),
        "check-steps": (30, "of a new task of `check`, and of the tasks of `bad-task`"),
        "new-tasks": (20, "that `check` is tried on"),
        "next-tasks": (4, "that are tried after each bad one"),
        "seed": (42, "of samples and training"),
    }
    for name, (default, text) in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=text)
    args = parser.parse_args(argv)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    return args


def main(argv: list[str]) -> None:
    args, runs, results = parse(argv), [], {}
    is_resumed = "calls" in args.parts and args.output.exists()
    for earlier in (json.loads(path.read_bytes()) for path in [*args.merge, *[args.output] * is_resumed]):
        runs += earlier["runs"]
        for part, found in earlier["results"].items():
            results.setdefault(part, {}).update(found)
    args.finished = set(results.get("calls", ()))
    runs += [describe_run(__file__, argv, DEVICE)] if args.parts else []
    with tempfile.TemporaryDirectory() as args.scratch:
        args.work = args.work or Path(args.scratch, "tasks")
        for part in args.parts:
            start = CLOCK()
            for name, record in PARTS[part](args):
                results.setdefault(part, {})[name] = record
                write(args.output, runs, results)
                print(f"{part}, {name}: {CLOCK() - start:.0f} s", flush=True)
    write(args.output, runs, results)
    print(json.dumps(json.loads(args.output.read_bytes())["summary"], indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
