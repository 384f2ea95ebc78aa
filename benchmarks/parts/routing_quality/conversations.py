"""How well conversations are followed, with no pass of the language model, so that no adapter has to be trained.

python benchmarks/routing_quality.py conversations --dialogues 1000 --output conversations.json

They are SGD's dialogues, and chats that are put together from CLINC150's requests.
"""

import argparse
from dataclasses import replace
from random import Random

from common import write_results
from parts.banks import add_router_flags, by_task, clinc_rows, token_bank
from parts.shares import percent

from peft_tcl.bank.loading import DEFAULT_BASE_MODEL
from peft_tcl.dialogue import load_dialogues, load_out_of_scope
from peft_tcl.dialogue.streams import load_topic_changes
from peft_tcl.routing.choice import Rule
from peft_tcl.routing.router import Router
from peft_tcl.routing.turns import UserTurn
from peft_tcl.routing.viterbi import SWITCH_COST
from peft_tcl.utils.seeds import sampled

SHORT_ANSWERS = {
    "validation": (
        "yes please",
        "the second one",
        "ok",
        "no, thanks",
        "Tuesday",
        "Ely",
        "2 people",
        "sounds right to me",
    ),
    "test": (
        *("yep", "the third", "go for it", "not that one", "tomorrow", "Chicago", "$40", "fine by me", "at 7pm"),
        *("the cheaper one", "nope", "please do", "both of them", "yes, that one please", "Maria", "that's perfect"),
    ),
}


def followed(model, tokenizer, conversations: list[list[UserTurn]], **options) -> list[list[str | None]]:
    routes = Router(model, tokenizer).follow(conversations, Rule(max_candidates=1, **options))
    return [[routed.task for routed in each] for each in routes]


def sgd(args):
    data = load_dialogues("sgd", args.data_dir, max_examples={"train": args.train_dialogues})
    train = {task: [[user.text for user, _ in each.exchanges()] for each in own["train"]] for task, own in data.items()}
    model, tokenizer = token_bank(args, train)
    dialogues = [each for own in data.values() for each in own[args.split]]
    single = [[(user.text, each.task, system.text) for user, system in each.exchanges()] for each in dialogues]
    mixed = load_topic_changes(args.data_dir, args.split, replies=True)
    multi = [turns for turns in mixed if all(task in data for _, task, _ in turns)]
    results = {"tasks": len(data), "left_out_for_an_unlearned_domain": len(mixed) - len(multi)}
    for kind, every in (("single", single), ("multi", multi)):
        some = sampled(every, args.dialogues or len(every), kind)
        gold = [task for turns in some for _, task, _ in turns]
        whole = [
            [UserTurn(text, turns[index - 1][2] if index else "") for index, (text, _, _) in enumerate(turns)]
            for turns in some
        ]

        def tasks(conversations, **options):
            return [task for each in followed(model, tokenizer, conversations, **options) for task in each]

        def right(found, gold=gold):
            return percent(task == own for task, own in zip(found, gold, strict=True))

        results[kind] = {
            "turns": len(gold),
            "right_task": {f"{cost:g}": right(tasks(whole, switch_cost=cost)) for cost in args.switch_costs},
            "without_replies": right(tasks([[replace(turn, before="") for turn in turns] for turns in whole])),
            "kept": percent(task is not None for task in tasks(whole, threshold=0.0)),
            "first_turns_kept": percent(
                task is not None for task in tasks([each[:1] for each in whole], threshold=0.0)
            ),
        }
    unrelated = load_out_of_scope(args.data_dir, args.split)
    for name, before in (("first", 0), ("fourth", 3)):
        chats = [[*whole[row % len(whole)][:before], UserTurn(text)] for row, text in enumerate(unrelated)]
        refused = (each[-1] is None for each in followed(model, tokenizer, chats, threshold=0.0))
        results[f"out_of_scope_refused_as_{name}_turn"] = percent(refused)
    return results


def clinc_chats(args):
    """Four requests of one domain, a short answer, and a request of another: in a bank that saw no conversation."""
    rows, random = clinc_rows(args), Random(0)
    model, tokenizer = token_bank(args, by_task(rows["train"]))
    requests, chats, new = by_task(rows[args.split]), [], []
    for _ in range(1000):
        first, second = random.sample(list(requests), 2)
        texts = [text for (text,) in random.sample(requests[first], 4)]
        chats.append(
            list(map(UserTurn, [*texts, random.choice(SHORT_ANSWERS[args.split]), *random.choice(requests[second])]))
        )
        new.append(second)
    found, alone = followed(model, tokenizer, chats), followed(model, tokenizer, [each[-1:] for each in chats])
    return {
        "short_answer_stays": percent(each[4] == each[3] for each in found),
        "new_topic_followed": percent(each[5] == task for each, task in zip(found, new, strict=True)),
        "the_same_request_alone": percent(each == [task] for each, task in zip(alone, new, strict=True)),
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_router_flags(parser, DEFAULT_BASE_MODEL)
    parser.add_argument("--train-dialogues", type=int, default=100, help="for each SGD domain, at most")
    parser.add_argument("--dialogues", type=int, help="SGD dialogues of each kind to score (default: all)")
    parser.add_argument("--switch-costs", nargs="+", type=float, default=[SWITCH_COST])


def run(args: argparse.Namespace) -> None:
    write_results(args.output, args.run, {"split": args.split, "sgd": sgd(args), "clinc150": clinc_chats(args)})
