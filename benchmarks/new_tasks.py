"""The parts of `corrections.py` that add a task: what it takes from old ones, and what a bad one does to the next."""

from collections.abc import Iterator
from random import Random

from correction_cases import DOMAINS, Case, as_dataset, intent_cases, new_trainer, pairs, read_logs, shuffled, trained
from datasets import Dataset

from peft_tcl.dialogue import load_stream
from peft_tcl.routing.router import Router
from peft_tcl.routing.taking import MAX_TAKEN, estimated, measured
from peft_tcl.utils.options import overridden

# For `check`: ten siblings of those services, and ten services of other domains.
NEW_SERVICES = (
    *("Banks_2", "Media_2", "Movies_2", "Movies_3", "Media_3", "Music_1", "Services_1", "Services_2", "Music_3"),
    *("Services_4", "Alarm_1", "Hotels_1", "Buses_1", "Flights_2", "Payment_1", "RentalCars_1", "RideSharing_1"),
    *("Homes_1", "Trains_1", "Weather_1"),
)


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
