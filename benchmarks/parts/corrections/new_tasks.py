"""The parts of `corrections.py` that add a task: what it takes from old ones, and what a bad one does to the next."""

from collections.abc import Iterator
from random import Random

from datasets import Dataset
from parts.corrections.cases import (
    DOMAINS,
    Case,
    intent_cases,
    new_trainer,
    pairs,
    read_logs,
    shuffled,
    train_once,
)
from parts.files import as_dataset

from peft_tcl.dialogue import load_stream
from peft_tcl.evaluation.interference import MAX_TAKEN, estimated, measured
from peft_tcl.routing.router import Router
from peft_tcl.utils.options import overridden

# For `check`: ten siblings of those services, and ten services of other domains.
NEW_SERVICES = (
    *("Banks_2", "Media_2", "Movies_2", "Movies_3", "Media_3", "Music_1", "Services_1", "Services_2", "Music_3"),
    *("Services_4", "Alarm_1", "Hotels_1", "Buses_1", "Flights_2", "Payment_1", "RentalCars_1", "RideSharing_1"),
    *("Homes_1", "Trains_1", "Weather_1"),
)


def taking(args, old: dict[str, tuple[Dataset, dict]], new: dict[str, Dataset]) -> Iterator[tuple[str, dict]]:
    """Each new task joins the old ones alone. For each old one: the estimate, and the share taken of each named set."""
    trainer = new_trainer(args)
    model, tokenizer = trainer.model, trainer.processing_class
    for task, (train, _) in old.items():
        train_once(args, task, train)
        model.import_tasks(args.work / task)
    for name, train in new.items():
        with overridden(trainer.args, max_steps=args.check_steps):
            trainer.train_task(name, train)
        router, record = Router(model, tokenizer), {}
        for task, (_, sets) in old.items():
            found = {key: measured(router, task, requests[: args.tests]) for key, requests in sets.items()}
            found["estimate"] = estimated(router, task)
            record[task] = {key: round(100 * each.taken.get(name, 0), 2) for key, each in found.items()}
        model.delete_task(name)
        yield name, record


def check_intents(args) -> Iterator[tuple[str, dict]]:
    """A new task is half of another domain, alone or with new examples of one to three of an old task's intents."""
    stream, old, spare, new = load_stream("clinc150", args.data_dir), {}, {}, {}
    for domain in args.domains:
        cases = intent_cases(shuffled(args, stream[domain]["train"]))
        old[domain] = pairs(cases[: args.examples]), {"real": list(stream[domain][args.split]["prompt"])}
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
    """The requests are those that open a conversation.

    The `real` ones are drawn at random from the same logs as the task's own, and it has not seen them. Those of the
    split are `drifted`: a service is cut by position, and SGD has like dialogues together.
    """

    def openings(logs: list[dict]) -> list[list[dict]]:
        talks = [log["messages"] for log in logs]
        return [turns[: [turn["role"] for turn in turns].index("user") + 1] for turns in talks]

    def requests(service: str) -> dict[str, list]:
        if not (unseen := read_logs(args, service, "train")[args.dialogues :]):
            raise ValueError(f"{service} would learn all its dialogues, and leave none to route. Lower --dialogues.")
        return {"real": openings(unseen), "drifted": openings(read_logs(args, service, args.split))}

    def train(service: str) -> Dataset:
        return as_dataset(read_logs(args, service, "train")[: args.dialogues])

    old = {service: (train(service), requests(service)) for service in args.services}
    mixed = [service for pair in zip(NEW_SERVICES[:10], NEW_SERVICES[10:], strict=True) for service in pair]
    return taking(args, old, {service: train(service) for service in mixed[: args.new_tasks]})


def bad_task(args) -> Iterator[tuple[str, dict]]:
    """The second of two tasks, with nothing or a bad task before it. Its loss is that of its held-out completions.

    Another seed in the clean bank shows how far that loss moves by chance.
    """
    stream = load_stream("clinc150", args.data_dir, tasks=["banking", "travel", *args.domains[1:]])
    data = {task: intent_cases(shuffled(args, splits["train"]))[: args.examples] for task, splits in stream.items()}
    replies = shuffled(args, [case.reply for case in data["travel"]])
    mislabelled = [Case(case.request, reply) for case, reply in zip(data["travel"], replies, strict=True)]
    trainer = new_trainer(args)
    model = trainer.model

    def learn(task: str, cases: list[Case], **options: float) -> None:
        with overridden(trainer.args, max_steps=args.check_steps, **options):
            trainer.train_task(task, pairs(cases))

    def next_losses(**options: float) -> dict[str, float]:
        losses = {}
        for task in args.domains[1 : 1 + args.next_tasks]:
            learn(task, data[task], **options)
            held_out = pairs(intent_cases(shuffled(args, stream[task][args.split]))[: args.tests])
            losses[task] = round(trainer.evaluate_task(task, held_out)["completion_loss"], 4)
            model.delete_task(task)
        return losses

    learn("banking", data["banking"])
    yield "clean", {"losses": next_losses()}
    yield "clean, another seed", {"losses": next_losses(seed=args.seed + 1)}
    runs = {f"rate {rate}": (data["travel"], {"learning_rate": rate}) for rate in (0.3, 0.03)}
    for name, (cases, options) in (runs | {"wrong labels": (mislabelled, {})}).items():
        try:
            learn("bad", cases, **options)
        except FloatingPointError:
            yield name, {"refused": True, "losses": next_losses()}
            continue
        yield name, {"refused": False, "losses": next_losses()}
        model.delete_task("bad")
    yield "all deleted", {"losses": next_losses()}


def summary_of_taking(records: list[dict]) -> dict:
    """A new task counts by the old one of which it takes most, and is flagged if any estimate is over the limit."""
    keys = list(next(iter(records[0].values())))
    worst = [{key: max(each[key] for each in record.values()) for key in keys} for record in records]

    def counts(group: list[dict]) -> dict[str, int]:
        return {"new_tasks": len(group), "flagged": sum(each["estimate"] > 100 * MAX_TAKEN for each in group)}

    return {
        key: {
            "over_5": counts([each for each in worst if each[key] > 5]),
            "under_1": counts([each for each in worst if each[key] < 1]),
        }
        for key in keys
        if key != "estimate"
    }
