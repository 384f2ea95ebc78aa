"""Corrections without old data, the estimate of `peft-tcl check`, and a task that follows a bad one.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/corrections.py intents calls check-intents check-calls bad-task --data-dir DATA --logs LOGS --output F

Each part trains its own banks, and the file is written anew after every step. So parts, and the tasks of the first two,
can run as processes of their own, whose files `--merge` then joins.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from common import describe_run
from datasets import Dataset
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PrinterCallback, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.dialogue import load_stream
from peft_tcl.routing.router import Router
from peft_tcl.routing.taking import MAX_TAKEN, estimated, measured
from peft_tcl.training.correction.task import MAX_DAMAGE
from peft_tcl.utils.files import write_whole
from peft_tcl.utils.options import overridden

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time  # which other work on the machine does not stretch
DOMAINS = ("banking", "credit_cards", "home", "auto_and_commute", "work")
SERVICES = ("Movies_1", "Banks_1", "Media_1", "Services_3", "Music_2")
# For `check`: ten siblings of those services, and ten services of other domains.
NEW_SERVICES = (
    *("Banks_2", "Media_2", "Movies_2", "Movies_3", "Media_3", "Music_1", "Services_1", "Services_2", "Music_3"),
    *("Services_4", "Alarm_1", "Hotels_1", "Buses_1", "Flights_2", "Payment_1", "RentalCars_1", "RideSharing_1"),
    *("Homes_1", "Trains_1", "Weather_1"),
)
CORRECTIONS = 8
PLACES = ("model", "encoder", "data_dir", "logs", "output", "work")  # flags whose values depend on the machine


@dataclass(frozen=True)
class Case:
    """A request, and the reply that it should get."""

    request: str | list[dict]
    reply: dict
    tools: str = ""

    @property
    def row(self) -> dict:
        if isinstance(self.request, str):
            return {"prompt": self.request, "completion": self.reply["content"]}
        return {"messages": json.dumps([*self.request, self.reply]), "tools": self.tools}

    def is_met_by(self, message: dict) -> bool:
        """In a conversation, any text is right in place of text."""
        if isinstance(self.request, str):
            return message["content"].strip() == self.reply["content"]
        return calls_in(message) == calls_in(self.reply)


def calls_in(message: dict) -> list:
    return [
        (call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in message.get("tool_calls") or ()
    ]


def new_trainer(args) -> ContinualTrainer:
    set_seed(args.seed)
    config = TWAConfig(task_type="CAUSAL_LM", router_encoder=args.encoder, adapter_type=args.adapter_type)
    return trainer_of(args, get_peft_model(base_model(args), config))


def base_model(args) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)


def trainer_of(args, model) -> ContinualTrainer:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    sizes = {"max_steps": args.max_steps, "per_device_train_batch_size": args.batch_size}
    arguments = ContinualTrainingArguments(args.scratch, seed=args.seed, disable_tqdm=True, **sizes)
    trainer = ContinualTrainer(model=model, args=arguments, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def trained(args, task: str, train: Dataset) -> tuple[ContinualTrainer, dict]:
    """A bank with this task alone, and what its training took. It is kept in `--work` for other parts and runs."""
    folder = args.work / task
    if not (note := folder / "training.json").exists():
        trainer = new_trainer(args)
        record = {"examples": len(train), "training_seconds": timed(lambda: trainer.train_task(task, train))}
        trainer.save_model(folder)
        note.write_text(json.dumps(record | {"training_steps": trainer.state.global_step}))
    return trainer_of(args, PeftModel.from_pretrained(base_model(args), folder)), json.loads(note.read_bytes())


def timed(job: Callable[[], object]) -> float:
    start = CLOCK()
    job()
    torch.get_device_module(DEVICE).synchronize()
    return round(CLOCK() - start, 2)


def are_met(trainer, task: str, cases: list[Case]) -> list[bool]:
    """By greedy generation under the task. The model sees the requests alone."""
    if not cases:
        return []
    router, tokens = Router(trainer.model, trainer.processing_class), 12 if isinstance(cases[0].request, str) else 80
    replies = router.respond(
        [case.request for case in cases], [task] * len(cases), 512 if tokens < 20 else 32, max_new_tokens=tokens
    )
    return [case.is_met_by(reply.message) for case, reply in zip(cases, replies, strict=True)]


def shuffled(args, rows) -> list:
    return Random(args.seed).sample(list(rows), len(rows))


def intent_cases(rows) -> list[Case]:
    return [Case(row["prompt"], {"content": row["completion"]}) for row in rows]


def read_logs(args, service: str, split: str) -> list[dict]:
    logs = [json.loads(line) for line in (args.logs / split / f"{service}.jsonl").open()]
    for turns in (log["messages"] for log in logs if args.first_calls):
        del turns[next((place for place, turn in enumerate(turns) if "tool_calls" in turn), len(turns)) + 1 :]
    return shuffled(args, logs)


def as_dataset(logs: list[dict]) -> Dataset:
    return Dataset.from_list([{column: json.dumps(value) for column, value in log.items()} for log in logs])


def pairs(cases: list[Case]) -> Dataset:
    return Dataset.from_list([case.row for case in cases])


def turn_cases(logs: list[dict], are_calls: bool) -> list[Case]:
    return [
        Case(log["messages"][:position], message, json.dumps(log["tools"]))
        for log in logs
        for position, message in enumerate(log["messages"])
        if message["role"] == "assistant" and ("tool_calls" in message) == are_calls
    ]


def next_mistakes(trainer, task: str, pool: list[Case]) -> list[Case]:
    """Take requests from the front of the pool until the task, as it is now, has got 8 of them wrong."""
    wrong: list[Case] = []
    while pool and len(wrong) < CORRECTIONS:
        some = pool[: 32 if isinstance(pool[0].request, str) else CORRECTIONS]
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

    trainer, record = trained(args, task, train)
    record |= {"tests": {name: len(each) for name, each in tests.items()}, "right_before": scores(), "rounds": []}
    tested = {json.dumps(case.request) for cases in tests.values() for case in cases}
    pool = [case for key, case in {json.dumps(case.request): case for case in pool}.items() if key not in tested]
    taught: list[Case] = []
    while len(record["rounds"]) < args.rounds and (new := next_mistakes(trainer, task, pool)):
        if args.updates and not taught:
            record["updates"] = dict(updates(trainer, task, new, scores))
        # With no limit, so that the scores show what the limit would have kept out.
        start, report = CLOCK(), trainer.correct_task(task, pairs(new), max_damage=1)
        entry = {key: getattr(report, key) for key in ("corrections", "changed", "compared", "steps")}
        entry |= {"seconds": round(CLOCK() - start, 2), "over_the_limit": report.damage > MAX_DAMAGE}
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


def calls(args) -> Iterator[tuple[str, dict]]:
    for service in args.services:
        logs, test = read_logs(args, service, "train"), read_logs(args, service, args.split)
        tests = {"calls": turn_cases(test, True)[: args.tests]}
        tests["turns_without_a_call"] = shuffled(args, turn_cases(test, False))[: args.tests // 4]
        unseen = [*logs[args.dialogues :], *(read_logs(args, service, "validation") if args.split == "test" else ())]
        found = rounds(args, service, as_dataset(logs[: args.dialogues]), turn_cases(unseen, True), tests)
        yield from ((service, record) for record in found)


def taking(args, old: dict[str, tuple[Dataset, list]], new: dict[str, Dataset]) -> Iterator[tuple[str, dict]]:
    """Each new task joins the old ones alone. For each old one: the share of its requests taken, and the estimate."""
    trainer = new_trainer(args)
    model, tokenizer = trainer.model, trainer.processing_class
    for task, (train, _) in old.items():
        trained(args, task, train)
        model.import_tasks(args.work / task)
    for name, train in new.items():
        with overridden(trainer.args, max_steps=args.check_steps):
            trainer.train_task(name, train)
        router, record = Router(model, tokenizer), {}
        for task, (_, requests) in old.items():
            found = measured(router, task, requests[: args.tests]), estimated(router, task)
            record[task] = {
                key: round(100 * each.taken.get(name, 0), 2)
                for key, each in zip(("real", "estimate"), found, strict=True)
            }
        model.delete_task(name)
        yield name, record


def check_intents(args) -> Iterator[tuple[str, dict]]:
    """A new task is half of another domain, alone or with new examples of one to three of an old task's intents."""
    stream, old, spare, new = load_stream("clinc150", args.data_dir), {}, {}, {}
    for domain in args.domains:
        cases = intent_cases(shuffled(args, stream[domain]["train"]))
        old[domain] = pairs(cases[: args.examples]), list(stream[domain][args.split]["prompt"])
        spare[domain] = cases[args.examples :]
    others = [(domain, half) for half in (0, 1) for domain in stream if domain not in DOMAINS]
    for number, (domain, half) in enumerate(others[: args.new_tasks // 2]):
        cases, victim = intent_cases(stream[domain]["train"]), args.domains[number % len(args.domains)]
        names = sorted({case.reply["content"] for case in cases})[half::2]
        own = shuffled(args, [case for case in cases if case.reply["content"] in names])[: args.examples]
        shared = Random(number).sample(sorted({case.reply["content"] for case in spare[victim]}), 1 + number % 3)
        new[f"{domain} {half + 1}"] = pairs(own)
        borrowed = [case for case in spare[victim] if case.reply["content"] in shared]
        new[f"{domain} {half + 1} with {len(shared)} of {victim}"] = pairs([*own, *borrowed])
    return taking(args, old, new)


def check_calls(args) -> Iterator[tuple[str, dict]]:
    """The requests are those that open a conversation."""

    def openings(service: str) -> list[list[dict]]:
        logs = [log["messages"] for log in read_logs(args, service, args.split)]
        return [turns[: [turn["role"] for turn in turns].index("user") + 1] for turns in logs]

    def train(service: str) -> Dataset:
        return as_dataset(read_logs(args, service, "train")[: args.dialogues])

    old = {service: (train(service), openings(service)) for service in args.services}
    mixed = [service for pair in zip(NEW_SERVICES[:10], NEW_SERVICES[10:], strict=True) for service in pair]
    return taking(args, old, {service: train(service) for service in mixed[: args.new_tasks]})


def bad_task(args) -> Iterator[tuple[str, dict]]:
    """The second of two tasks, with nothing or a bad task before it. Its loss is that of its held-out completions."""
    stream = load_stream("clinc150", args.data_dir, tasks=["banking", "travel", *args.domains[1:]])
    data = {task: intent_cases(shuffled(args, splits["train"]))[: args.examples] for task, splits in stream.items()}
    replies = shuffled(args, [case.reply for case in data["travel"]])
    mislabelled = [Case(case.request, reply) for case, reply in zip(data["travel"], replies, strict=True)]
    trainer = new_trainer(args)
    model = trainer.model

    def learn(task: str, cases: list[Case], rate: float = 3e-3) -> None:
        with overridden(trainer.args, learning_rate=rate, max_steps=args.check_steps):
            trainer.train_task(task, pairs(cases))

    def next_losses() -> dict[str, float]:
        losses = {}
        for task in args.domains[1 : 1 + args.next_tasks]:
            learn(task, data[task])
            held_out = pairs(intent_cases(shuffled(args, stream[task][args.split]))[: args.tests])
            losses[task] = round(trainer.evaluate_task(task, held_out)["completion_loss"], 4)
            model.delete_task(task)
        return losses

    learn("banking", data["banking"])
    yield "clean", {"losses": next_losses()}
    runs = {"rate 0.3": (data["travel"], 0.3), "rate 0.03": (data["travel"], 0.03), "wrong labels": (mislabelled, 3e-3)}
    for name, (cases, rate) in runs.items():
        try:
            learn("bad", cases, rate)
        except FloatingPointError:
            yield name, {"refused": True, "losses": next_losses()}
            continue
        yield name, {"refused": False, "losses": next_losses()}
        model.delete_task("bad")
    yield "all deleted", {"losses": next_losses()}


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

    def percent(entries: list[dict], part: str, whole: str) -> float:
        return round(100 * sum(each[part] for each in entries) / max(sum(each[whole] for each in entries), 1), 1)

    def right(counts: list[dict]) -> dict[str, float]:
        totals = {name: sum(record["tests"][name] for record in records) for name in counts[0]}
        return {name: round(100 * sum(each[name] for each in counts) / total, 2) for name, total in totals.items()}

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


def summary_of_taking(records: list[dict]) -> dict:
    """A new task counts by the old one of which it takes most, and is flagged if any estimate is over the limit."""
    worst = [{key: max(each[key] for each in record.values()) for key in ("real", "estimate")} for record in records]
    groups = {
        "over_5": [each for each in worst if each["real"] > 5],
        "under_1": [each for each in worst if each["real"] < 1],
    }
    return {
        name: {"new_tasks": len(group), "flagged": sum(each["estimate"] > 100 * MAX_TAKEN for each in group)}
        for name, group in groups.items()
    }


def summary_of(part: str, results: dict[str, dict]) -> dict:
    if part == "bad-task":
        clean = results["clean"]["losses"]
        ratios = {name: [each["losses"][task] / loss for task, loss in clean.items()] for name, each in results.items()}
        return {
            name: {"mean_ratio": round(fmean(each), 3), "worst": round(max(each), 3)} for name, each in ratios.items()
        }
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
    for earlier in (json.loads(path.read_bytes()) for path in args.merge):
        runs += earlier["runs"]
        for part, found in earlier["results"].items():
            results.setdefault(part, {}).update(found)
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
