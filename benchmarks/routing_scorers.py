"""How well prototypes and sketches route with no pass of the language model, so that no adapter has to be trained.

    python benchmarks/routing_scorers.py splits --output splits.json
    python benchmarks/routing_scorers.py conversations --output conversations.json
    python benchmarks/routing_scorers.py services --model HuggingFaceTB/SmolLM2-135M-Instruct --output services.json

`splits` cuts CLINC150 into tasks in several ways. `conversations` follows SGD's dialogues, and chats that are put
together from CLINC150's requests. `services` follows the dialogues of `sgd15` among stateful tasks.
"""

import argparse
import math
from collections import defaultdict
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from random import Random
from statistics import fmean

from common import report
from peft import get_peft_model
from routing_peer import Peer
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from peft_tcl import TWAConfig, add_prototypes, route_by_loss
from peft_tcl.assistant.decoding import Decoder
from peft_tcl.assistant.routes import route_dialogues
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.loading import DEFAULT_BASE_MODEL
from peft_tcl.bank.manifest import DIALOGUE
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tokens import token_ids
from peft_tcl.dialogue import load_dialogues, load_out_of_scope, load_stream
from peft_tcl.dialogue.streams import load_topic_changes
from peft_tcl.formats.state_tracking.schema import Schema
from peft_tcl.formats.state_tracking.state import exchanges_of
from peft_tcl.routing.choice import Rule
from peft_tcl.routing.ngrams import add_to_sketch
from peft_tcl.routing.prototypes import learn_prototypes
from peft_tcl.routing.router import Router
from peft_tcl.routing.turns import UserTurn
from peft_tcl.routing.viterbi import SWITCH_COST
from peft_tcl.training.dialogues import add_dialogues_to_sketch
from peft_tcl.utils.options import overridden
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


def add_described_tasks(model, tokenizer, conversations: dict[str, list[list[str]]], encoder=DEFAULT_ENCODER) -> None:
    """Tasks with the sketches and prototypes that training would give them, from the user's turns of conversations."""
    for task, own in conversations.items():
        if task not in model.task_names:
            model.add_task(task)
            model.finish_task()
        add_to_sketch(require_bank(model), task, tokenizer, (token_ids(tokenizer, turns) for turns in own))
    chats = {
        task: [[{"role": "user", "content": text} for text in turns] for turns in own]
        for task, own in conversations.items()
    }
    add_prototypes(model, tokenizer, chats, router_encoder=encoder)


def token_bank(args, conversations: dict[str, list[list[str]]]):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=len(tokenizer)))
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", router_encoder=args.router_encoder))
    if conversations:
        add_described_tasks(model, tokenizer, conversations, args.router_encoder)
    return model, tokenizer


def clinc_rows(args) -> dict[str, list[dict]]:
    stream = load_stream("clinc150", args.data_dir)
    return {split: [row for own in stream.values() for row in own[split]] for split in ("train", "validation", "test")}


def by_task(rows: list[dict]) -> dict[str, list[list[str]]]:
    tasks = defaultdict(list)
    for row in rows:
        tasks[row["task"]].append([row["prompt"]])
    return tasks


def percent(hits) -> float:
    return round(100 * fmean(hits), 2)


def splits(args):
    rows, unrelated = clinc_rows(args), load_out_of_scope(args.data_dir, args.split)
    domains = list(by_task(rows["train"]))

    def dealt(kept: list[str], count: int) -> dict[str, list[dict]]:
        intents = sorted({row["completion"] for row in rows["train"] if row["task"] in kept})
        tasks = {intent: str(place % count) for place, intent in enumerate(sampled(intents, len(intents), "deal"))}
        return {
            split: [{**row, "task": tasks[row["completion"]]} for row in own if row["task"] in kept]
            for split, own in rows.items()
        }

    def shrunk(small: list[str]) -> dict[str, list[dict]]:
        own = {task: [row for row in rows["train"] if row["task"] == task] for task in domains}
        return rows | {
            "train": [row for task in own for row in (sampled(own[task], 50, task) if task in small else own[task])]
        }

    def measure(data: dict[str, list[dict]], scored: list[str] | None = None, with_peer: bool = True) -> dict:
        model, tokenizer = token_bank(args, by_task(data["train"]))
        test = [row for row in data[args.split] if not scored or row["task"] in scored]

        def route(prompts):
            return route_by_loss(model, tokenizer, prompts, max_new_tokens=0, max_candidates=1)

        outputs = route([row["prompt"] for row in test])
        with overridden(model.active_peft_config, router_encoder=None):
            by_words = route([row["prompt"] for row in test])
        return {
            "right_task": percent(out.task == row["task"] for out, row in zip(outputs, test, strict=True)),
            "sketches_alone": percent(out.task == row["task"] for out, row in zip(by_words, test, strict=True)),
            "kept": percent(min(out.scores.values()) <= 0 for out in outputs),
            "out_of_scope_refused": percent(min(out.scores.values()) > 0 for out in route(unrelated)),
        } | (
            {"peer": round(Peer(data["train"], data["validation"]).accuracy(test)["right_task"], 2)}
            if with_peer
            else {}
        )

    small = {task: measure(shrunk([task]), [task], with_peer=False) for task in domains}
    return {
        "split": args.split,
        "ten_domains": measure(rows),
        "one_domain": measure(dealt(["banking"], 1), with_peer=False),
        "banking_dealt_into_7": measure(dealt(["banking"], 7)),
        "all_intents_dealt_into_10": measure(dealt(domains, 10)),
        "five_small_five_large": measure(shrunk(domains[::2])),
        "one_small_nine_large": {
            key: round(fmean(each[key] for each in small.values()), 2) for key in small[domains[0]]
        },
        "each_small_domain": {task: each["right_task"] for task, each in small.items()},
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


def conversations(args):
    return {"split": args.split, "sgd": sgd(args), "clinc150": clinc_chats(args)}


def services(args):
    """A turn whose state has no slot is tracked rightly under any task, so those with slots are counted apart."""
    data, (model, tokenizer) = load_dialogues("sgd15", args.data_dir), token_bank(args, {})
    bank = require_bank(model)
    for task, own in data.items():
        train = exchanges_of(task, own["train"])
        model.add_task(task)
        model.finish_task()
        add_dialogues_to_sketch(bank, task, tokenizer, train)
        learn_prototypes(bank, task, tokenizer, ([each.user for each in exchanges] for exchanges in train))
        bank.record(task, {DIALOGUE: asdict(Schema.seen_in(train, 1024, replies=False))})
    dialogues = [each for own in data.values() for each in own[args.split]]
    gold = [(each.task, bool(user.listed)) for each in dialogues for user, _ in each.exchanges()]
    results = {"split": args.split, "turns": len(gold)}
    for name, threshold in (("no_threshold", math.inf), ("assistant", None)):
        found, _ = route_dialogues(Decoder(model, tokenizer, constrained=False), dialogues, threshold=threshold)
        wrong = [(task, *own) for task, own in zip(chain(*found), gold, strict=True) if task != own[0]]
        results[name] = {
            "wrong": len(wrong),
            "with_slots": sum(has_slots for _, _, has_slots in wrong),
            "same_domain": sum(bool(task) and task.split("_")[0] == own.split("_")[0] for task, own, _ in wrong),
            "refused": sum(task is None for task, _, _ in wrong),
        }
    return results


def main() -> None:
    cases = {"splits": splits, "conversations": conversations, "services": services}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--model", default=DEFAULT_BASE_MODEL, help="whose tokens the sketches count")
    parser.add_argument("--router-encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--train-dialogues", type=int, default=100, help="for each SGD domain, at most")
    parser.add_argument("--dialogues", type=int, help="SGD dialogues of each kind to score (default: all)")
    parser.add_argument("--switch-costs", nargs="+", type=float, default=[SWITCH_COST])
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    report(__file__, args.output, cases[args.case](args))


if __name__ == "__main__":
    main()
