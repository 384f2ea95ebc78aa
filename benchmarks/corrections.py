"""Corrections without old data, the estimate of `peft-tcl check`, and a task that follows a bad one.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/corrections.py intents check-intents check-calls bad-task --data-dir DATA --logs LOGS --output F
python benchmarks/corrections.py calls --bank BANK --sgd SGD --services Buses_2 Events_2 Services_1 --output G

`calls` corrects a bank that `tool_calls.py ours` has made, and goes on where its `--output` ends. The other parts train
their own banks. The file is written after every step, so parts can run apart, and `--merge` then joins their files.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from common import describe_run
from correction_calls import KINDS, calls, summary_of_calls
from correction_cases import (
    CLOCK,
    DEVICE,
    DOMAINS,
    SERVICES,
    Case,
    are_met,
    intent_cases,
    pairs,
    shuffled,
    timed,
    train_once,
    trainer_with,
)
from datasets import Dataset
from new_tasks import bad_task, check_calls, check_intents, summary_of_taking

from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.dialogue import load_stream
from peft_tcl.training.correction.guard import MAX_DAMAGE
from peft_tcl.utils.files import write_whole
from peft_tcl.utils.options import overridden

CORRECTIONS = 8
COUNTS = (*(5, 5, 5, 0, 5), *(3, 3, 3, 5, 2), *(2, 2, 0, 0, 5))  # of each kind, for three services
# The flags whose values depend on the machine.
PLACES = ("model", "encoder", "data_dir", "logs", "output", "work", "bank", "sgd")


def next_mistakes(trainer, task: str, pool: list[Case]) -> list[Case]:
    """Take requests from the front of the pool until the task, as it is now, has got 8 of them wrong."""
    wrong: list[Case] = []
    while pool and len(wrong) < CORRECTIONS:
        some = pool[:32]
        wrong += [case for case, is_met in zip(some, are_met(trainer, task, some), strict=True) if not is_met]
        del pool[: len(some)]
    pool[:0] = wrong[CORRECTIONS:]
    return wrong[:CORRECTIONS]


def rounds(args, task: str, train: Dataset, pool: list[Case], tests: dict[str, list[Case]]) -> Iterator[dict]:
    """Train a task, then correct 8 of its present mistakes among the `pool` in each round. Yields the record so far."""

    def scores() -> dict[str, int]:
        return {name: sum(are_met(trainer, task, cases)) for name, cases in tests.items()}

    def score(entry: dict) -> None:
        earlier = taught[: -entry["corrections"]]
        entry |= {"right": scores(), "earlier": len(earlier), "earlier_held": sum(are_met(trainer, task, earlier))}

    record, trainer = train_once(args, task, train), trainer_with(args, task)
    record |= {"tests": {name: len(each) for name, each in tests.items()}, "right_before": scores(), "rounds": []}
    tested = {json.dumps(case.request) for cases in tests.values() for case in cases}
    pool = [case for key, case in {json.dumps(case.request): case for case in pool}.items() if key not in tested]
    taught: list[Case] = []
    with suppress(KeyboardInterrupt):  # A correction that is cut off is undone, and the rounds so far are scored.
        while len(record["rounds"]) < args.rounds and (new := next_mistakes(trainer, task, pool)):
            if args.updates and not taught:
                record["updates"] = dict(updates(trainer, task, new, scores))
            # With no limit, so that the scores show what the limit would have kept out.
            start, report = CLOCK(), trainer.correct_task(task, pairs(new), max_damage=1)
            entry = {key: getattr(report, key) for key in ("corrections", "changed", "compared", "steps")}
            entry |= {"seconds": round(CLOCK() - start, 2), "over_the_limit": report.damage > MAX_DAMAGE}
            entry["unlearned_in_report"] = len(report.unlearned)
            entry["learned"] = sum(are_met(trainer, task, new))
            taught += new
            record["rounds"].append(entry)
            if len(record["rounds"]) == 1:
                score(entry)
            yield record
    if len(record["rounds"]) > 1:
        score(record["rounds"][-1])
    yield record


def updates(trainer, task: str, new: list[Case], scores: Callable[[], dict]) -> Iterator[tuple[str, dict]]:
    """The same corrections through `update=True`, each time rolled back."""
    for name, rehearse in (("with_rehearsal", True), ("without", False)):
        with overridden(trainer.args, rehearse=rehearse):
            seconds = timed(lambda: trainer.train_task(task, pairs(new), update=True))
        yield name, {"seconds": seconds, "learned": sum(are_met(trainer, task, new)), "right": scores()}
        trainer.model.rollback_task(task)


def intents(args) -> Iterator[tuple[str, dict]]:
    """The mistakes come from the training examples that the task has not seen."""
    for domain, splits in load_stream("clinc150", args.data_dir, tasks=args.domains).items():
        cases, tests = intent_cases(shuffled(args, splits["train"])), intent_cases(splits[args.split])[: args.tests]
        pool = [*cases[args.examples :], *intent_cases(splits["validation"] if args.split == "test" else ())]
        found = rounds(args, domain, pairs(cases[: args.examples]), pool, {"requests": tests})
        yield from ((domain, record) for record in found)


PARTS = {
    "intents": intents,
    "calls": calls,
    "check-intents": check_intents,
    "check-calls": check_calls,
    "bad-task": bad_task,
}


def summary_of_rounds(records: list[dict]) -> dict:
    """Percentages and points over all tasks together. The last round is each task's last with scores."""
    records = [record for record in records if record["rounds"]]
    every = [entry for record in records for entry in record["rounds"]]
    ends = {"first": [record["rounds"][0] for record in records]}
    ends["last"] = [[entry for entry in record["rounds"] if "right" in entry][-1] for record in records]

    def percent(entries: list[dict], part: str, whole: str) -> float | None:
        total = sum(each[whole] for each in entries)
        return round(100 * sum(each[part] for each in entries) / total, 1) if total else None

    def right(counts: list[dict]) -> dict[str, float]:
        totals = {name: sum(record["tests"][name] for record in records) for name in counts[0]}
        return {name: round(100 * sum(each[name] for each in counts) / n, 2) for name, n in totals.items() if n}

    times = [entry["seconds"] / record["training_seconds"] for record in records for entry in record["rounds"]]
    summary = {
        "tasks": len(records),
        "rounds": len(every),
        "over_the_limit": sum(entry["over_the_limit"] for entry in every),
    }
    summary |= {
        "learned_in_first": percent(ends["first"], "learned", "corrections"),
        "learned": percent(every, "learned", "corrections"),
    }
    summary |= {"earlier_held_in_last": percent(ends["last"], "earlier_held", "earlier")}
    summary |= {"right_before": right([record["right_before"] for record in records])}
    summary |= {f"right_after_{end}": right([entry["right"] for entry in entries]) for end, entries in ends.items()}
    for name in records[0].get("updates", ()):
        summary[f"right_after_update_{name}"] = right([record["updates"][name]["right"] for record in records])
    return summary | {"time_against_training": round(fmean(times), 3) if times else None}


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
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
    parser.add_argument("--updates", action="store_true", help="also give the first corrections to `train --update`")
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
    places = {key: str(value) for key in PLACES if (value := getattr(args, key)) and Path(value).is_absolute()}
    names = {value: key.upper() for key, value in places.items()}
    runs += [describe_run(__file__, [names.get(word, word) for word in argv], DEVICE)] if args.parts else []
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
