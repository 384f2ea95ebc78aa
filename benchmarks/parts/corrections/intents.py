"""Rounds of corrections to tasks that name CLINC150's intents."""

import json
from collections.abc import Iterator
from contextlib import suppress
from statistics import fmean

from datasets import Dataset
from parts.corrections.cases import (
    CLOCK,
    Case,
    are_met,
    intent_cases,
    pairs,
    shuffled,
    train_once,
    trainer_with,
)

from peft_tcl.dialogue import load_stream
from peft_tcl.training.correction.guard import MAX_DAMAGE

CORRECTIONS = 8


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


def intents(args) -> Iterator[tuple[str, dict]]:
    """The mistakes come from the training examples that the task has not seen."""
    for domain, splits in load_stream("clinc150", args.data_dir, tasks=args.domains).items():
        cases, tests = intent_cases(shuffled(args, splits["train"])), intent_cases(splits[args.split])[: args.tests]
        pool = [*cases[args.examples :], *intent_cases(splits["validation"] if args.split == "test" else ())]
        found = rounds(args, domain, pairs(cases[: args.examples]), pool, {"requests": tests})
        yield from ((domain, record) for record in found)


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
    return summary | {"time_against_training": round(fmean(times), 3) if times else None}
