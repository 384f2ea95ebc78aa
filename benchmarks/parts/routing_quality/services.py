"""How well the dialogues of `sgd15` are routed among stateful tasks, with no pass of the language model.

python benchmarks/routing_quality.py services --model HuggingFaceTB/SmolLM2-135M-Instruct --output services.json
"""

import argparse
import math
from dataclasses import asdict
from itertools import chain

from common import write_results
from parts.banks import add_router_flags, token_bank

from peft_tcl.assistant.decoding import Decoder
from peft_tcl.assistant.routes import route_dialogues
from peft_tcl.bank.loading import DEFAULT_BASE_MODEL
from peft_tcl.bank.manifest import DIALOGUE
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import load_dialogues
from peft_tcl.formats.state_tracking.schema import Schema
from peft_tcl.formats.state_tracking.state import exchanges_of
from peft_tcl.routing.prototypes import learn_prototypes
from peft_tcl.training.dialogues import add_dialogues_to_sketch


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


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_router_flags(parser, DEFAULT_BASE_MODEL)


def run(args: argparse.Namespace) -> None:
    write_results(args.output, args.run, services(args))
