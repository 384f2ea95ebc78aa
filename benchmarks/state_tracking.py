"""Recipes for state tracking, and their errors by kind, on SGD services that `sgd15` does not have.

python benchmarks/state_tracking.py --recipes default lora swapped --output state_tracking.json

Each recipe learns the services in turn, and is scored on all their other dialogues with the task known.
"""

import argparse
import re
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

from common import report
from transformers import set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.assistant import predict_dialogues, score_dialogues, train_dialogues
from peft_tcl.assistant.evaluation import state_losses
from peft_tcl.bank.loading import new_bank
from peft_tcl.dialogue import load_dialogues
from peft_tcl.formats.state_tracking.calls import Call

# The tuner's settings, the training arguments, and the swapped copies of each dialogue.
RECIPES = {
    "default": ({}, {}, 0),
    "lora": ({"adapter_type": "lora"}, {}, 0),
    "two-places": ({"target_modules": ["self_attn", "mlp"]}, {}, 0),
    "slower": ({}, {"learning_rate": 1.2e-3}, 0),
    "swapped": ({}, {}, 7),
    "lora-swapped": ({"adapter_type": "lora"}, {}, 7),
}


def spellings(dialogue):
    """For each slot whose values were all said: those, in the order of saying, and the pattern that they make."""
    text, forms = "\n".join(turn.text for turn in dialogue.turns), defaultdict(set)
    for turn in dialogue.turns:
        for slot, values in turn.listed or ():
            forms[slot].update(values)
    for slot, values in forms.items():
        if all(len(value) > 2 and value in text and value != "dontcare" for value in values):
            said = sorted(values, key=lambda value: (text.index(value), value))
            yield slot, said, tuple(sorted(said).index(value) for value in said)


def swapped(dialogues, copies):
    """The dialogues, and copies in which each slot has the values of another dialogue with the same pattern."""
    donors, random = defaultdict(list), Random(0)
    for slot, said, pattern in (each for dialogue in dialogues for each in spellings(dialogue)):
        donors[slot, pattern].append(said)

    def copy(dialogue):
        pairs = (zip(said, random.choice(donors[slot, key]), strict=True) for slot, said, key in spellings(dialogue))
        new = {old: value for each in pairs for old, value in each}
        found = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, sorted(new, key=len, reverse=True)))})(?!\w)")
        turns = [
            replace(
                turn,
                text=found.sub(lambda match: new.get(match[0], ""), turn.text),
                calls=tuple(Call(call.name, tuple((k, new.get(v, v)) for k, v in call.slots)) for call in turn.calls),
            )
            for turn in dialogue.turns
        ]
        return replace(dialogue, turns=tuple(turns))

    return [*dialogues, *(copy(dialogue) for dialogue in dialogues for _ in range(copies))]


def errors(rows):
    """The wrong slots of the `state` rows, by kind. A slot counts in every turn in which it is wrong."""
    kinds = Counter()
    for row in (row for row in rows if row["kind"] == "state"):
        for slot in {*row["completion"], *row["prediction"]}:
            gold, found = [each.lower() for each in row["completion"].get(slot, ())], row["prediction"].get(slot, "")
            if not gold or not found:
                kinds["missing" if gold else "extra"] += 1
            elif found.lower() != gold[0]:
                kinds["another listed spelling" if found.lower() in gold else "wrong value"] += 1
    return dict(kinds.most_common())


def measure(recipe, data, args):
    config, training, copies = RECIPES[recipe]
    set_seed(0)
    model, tokenizer = new_bank(args.model, TWAConfig(task_type="CAUSAL_LM", router_encoder=None, **config))
    with tempfile.TemporaryDirectory() as folder:
        budget = {"max_steps": args.steps, "per_device_train_batch_size": args.batch_size}
        arguments = ContinualTrainingArguments(folder, disable_tqdm=True, **budget, **training)
        tasks = {name: swapped(data[name]["train"][: args.max_examples], copies) for name in args.services}
        train_dialogues(ContinualTrainer(model, arguments, processing_class=tokenizer), tasks, replies=False)
    held = [each for name in args.services for split in ("validation", "test") for each in data[name][split]]
    held = held[:: -(-len(held) // args.dialogues)]
    rows = predict_dialogues(model, tokenizer, held, routed=False, batch_size=64, max_new_tokens=80)
    scores, losses = score_dialogues(rows), state_losses(model, tokenizer, held)
    services = {name: {"loss": losses[name], **scores[name]["known"]} for name in scores}
    means = {key: fmean(each[key] for each in services.values()) for key in ("jga", "jga_any_value", "loss")}
    return {**means, "errors": errors(rows), "services": services}, rows, model.device.type


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--services", nargs="+", default=["restaurants_2", "flights_2"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100, help="for each service")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-examples", type=int, help="training dialogues of each service")
    parser.add_argument("--dialogues", type=int, default=200, help="scored, at most")
    parser.add_argument("--data-dir")
    args = parser.parse_args(argv)
    data, results = load_dialogues("sgd15", args.data_dir, tasks=args.services), {}
    for recipe in args.recipes:
        results[recipe], rows, device = measure(recipe, data, args)
        report(__file__, args.output, results, device)
    return rows


if __name__ == "__main__":
    main()
