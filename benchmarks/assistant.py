"""The stateful format on SGD: its JGA against the windowed format's, its valid calls, and the routing of turns.

python benchmarks/assistant.py state --data-dir DATA
python benchmarks/assistant.py routing --data-dir DATA
"""

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from common import report
from datasets import Dataset
from peft import get_peft_model
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.assistant import Schema, predict_dialogues, score_dialogues, train_dialogues
from peft_tcl.assistant.routes import THRESHOLD
from peft_tcl.bank.loading import DEFAULT_BASE_MODEL, new_bank
from peft_tcl.bank.manifest import DIALOGUE
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.prompts import DEFAULT_SEPARATOR, PromptFormat, context_length
from peft_tcl.dialogue import load_dialogues, load_out_of_scope, score_predictions
from peft_tcl.dialogue.examples import dialogue_examples
from peft_tcl.dialogue.streams import load_topic_changes
from peft_tcl.formats.state_tracking.state import annotated_exchanges, one_line
from peft_tcl.formats.state_tracking.transcript import Transcript
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.choice import Rule
from peft_tcl.routing.router import Router
from peft_tcl.routing.turns import UserTurn
from peft_tcl.routing.viterbi import SWITCH_COST
from peft_tcl.training.arguments import SHORT_LENGTH
from peft_tcl.training.dialogues import add_dialogues_to_sketch


def within_budget(items, length, args):
    """A seeded sample of at most `args.tokens`, repeating items only when all are used; and each one's length."""
    taken, lengths = [], []
    for item in cycle(Random(args.seed).sample(items, len(items))):
        if sum(lengths) + (size := length(item)) > args.tokens:
            return taken, lengths
        taken.append(item)
        lengths.append(size)


def learn(args, items_by_task, measure, train):
    """A bank that has made one pass over each task's sample, at about `args.batch_tokens` a step."""
    set_seed(args.seed)
    model, tokenizer = new_bank(args.model, TWAConfig(task_type="CAUSAL_LM"))
    length, spent = measure(model, tokenizer), {}
    for task, items in items_by_task.items():
        sample, lengths = within_budget(items, length, args)
        batch_size = max(1, round(args.batch_tokens / fmean(lengths)))
        with tempfile.TemporaryDirectory() as folder:
            options = {"num_train_epochs": 1, "per_device_train_batch_size": batch_size, "seed": args.seed}
            arguments = ContinualTrainingArguments(output_dir=folder, **options)
            run = train(ContinualTrainer(model=model, args=arguments, processing_class=tokenizer), {task: sample})[task]
        spent[task] = {"training_tokens": sum(lengths), "examples": len(sample), "steps": run.global_step}
    if arguments.bf16:  # both formats then generate in the precision that they trained in, and far sooner on a CPU
        model.to(torch.bfloat16)
    return model, tokenizer, spent


def windowed(args, data):
    def measure(model, tokenizer):
        form = PromptFormat.create(model, tokenizer, DEFAULT_SEPARATOR)
        return lambda row: (
            len(form.encode_prompts(tokenizer, [row["prompt"]], [""])[0].ids)
            + len(form.encode_completions(tokenizer, [row["completion"]])[0])
        )

    def train(trainer, tasks):
        return trainer.train_tasks({task: Dataset.from_list(rows) for task, rows in tasks.items()})

    def examples(dialogues):
        return [row for dialogue in dialogues for row in dialogue_examples(dialogue, "dst")]

    model, tokenizer, results = learn(args, {task: examples(data[task]["train"]) for task in data}, measure, train)
    for task, splits in data.items():
        rows = examples(splits[args.split])
        answers = Generator(Router(model, tokenizer)).answer(
            [row["prompt"] for row in rows], [task] * len(rows), max_new_tokens=args.max_new_tokens
        )
        scores = score_predictions([{**row, "prediction": text} for row, text in zip(rows, answers, strict=True)])
        results[task] |= {"turns": len(rows), "jga": scores["jga"], "intent_accuracy": scores["intent_accuracy"]}
    return {"windowed": results}


def stateful(args, data):
    def measure(model, tokenizer):
        limit = min(context_length(model), SHORT_LENGTH)
        transcript = Transcript(tokenizer, PromptFormat.of(model, tokenizer).start_token_id, limit)
        return lambda each: sum(map(len, transcript.training_sequences(list(annotated_exchanges(each)), False)))

    def train(trainer, tasks):
        return train_dialogues(trainer, tasks, replies=False)  # as `dst` learns no replies

    model, tokenizer, spent = learn(args, {task: data[task]["train"] for task in data}, measure, train)
    dialogues, results = [dialogue for splits in data.values() for dialogue in splits[args.split]], {}
    for name in args.decoding:
        options = {"constrained": name == "constrained", "routed": False, "max_new_tokens": args.max_new_tokens}
        rows = predict_dialogues(model, tokenizer, dialogues, **options)
        results[f"stateful_{name}"] = {
            task: spent[task]
            | {"turns": scores["examples"], **scores["known"]}
            | {"cut_short": sum(row["cut_short"] for row in rows if row["task"] == task)}
            for task, scores in score_dialogues(rows).items()
        }
    return results


def state(args):
    caps = {args.split: args.dialogues}
    data = load_dialogues("sgd", args.data_dir, tasks=args.tasks, max_examples=caps, seed=args.seed)
    by_format, seconds = {}, {}
    for name in args.formats:
        start = time.perf_counter()
        by_format |= {"windowed": windowed, "stateful": stateful}[name](args, data)
        seconds[name] = round(time.perf_counter() - start)
    jga = {name: fmean(task["jga"] for task in tasks.values()) for name, tasks in by_format.items()}
    ratios = {name: value / jga["windowed"] for name, value in jga.items() if jga.get("windowed")}
    return {"split": args.split, "jga": jga, "jga_over_windowed": ratios, "seconds": seconds, **by_format}


def routing(args):
    """NgramSketches need no model, so they go in the bank of a token one."""
    data = load_dialogues("sgd", args.data_dir, max_examples={"train": args.train_dialogues}, seed=args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM"))
    bank = require_bank(model)
    for task, splits in data.items():
        model.add_task(task)
        model.finish_task()
        train = [list(annotated_exchanges(each)) for each in splits["train"]]
        add_dialogues_to_sketch(bank, task, tokenizer, train)
        bank.record(task, {DIALOGUE: asdict(Schema.seen_in(train[:1], SHORT_LENGTH, replies=False))})
    router = Router(model, tokenizer)

    single = [
        [(user.text, task, system.text) for user, system in each.exchanges()]
        for task in data
        for each in data[task][args.split]
    ]
    mixed = load_topic_changes(args.data_dir, args.split, replies=True)
    multi = [turns for turns in mixed if all(task in data for _, task, _ in turns)]
    results = {"split": args.split, "tasks": len(data), "left_out_for_an_unlearned_domain": len(mixed) - len(multi)}
    for cost in args.switch_costs:
        measure = partial(accuracy, router, Rule(threshold=THRESHOLD, switch_cost=cost))
        results[f"switch_cost_{cost:g}"] = {"single": measure(single), "multi": measure(multi)}
    if args.thresholds:
        openings = [[UserTurn(one_line(turns[0][0]))] for turns in single]
        unrelated = [[UserTurn(text)] for text in load_out_of_scope(args.data_dir, args.split)]
        for threshold in args.thresholds:
            rule = Rule(threshold=threshold)
            results[f"no_match_above_{threshold:g}"] = {
                name: round(100 * fmean(routed.task is None for (routed,) in router.follow(texts, rule)), 2)
                for name, texts in (("sgd_openings", openings), ("clinc150_out_of_scope", unrelated))
            }
    return results


def accuracy(router, rule, conversations):
    spoken = [
        [UserTurn(one_line(text), turns[index - 1][2] if index else "") for index, (text, _, _) in enumerate(turns)]
        for turns in conversations
    ]
    hits = defaultdict(list)
    for turns, routes in zip(conversations, router.follow(spoken, rule), strict=True):
        for (_, gold, _), routed in zip(turns, routes, strict=True):
            hits[gold].append(routed.task == gold)
    pooled = [hit for own in hits.values() for hit in own]
    return {
        "turns": len(pooled),
        "right_task": round(100 * fmean(pooled), 2),
        "mean_over_tasks": round(100 * fmean(map(fmean, hits.values())), 2),
        "worst_tasks": {
            task: round(100 * fmean(hits[task]), 1) for task in sorted(hits, key=lambda t: fmean(hits[t]))[:4]
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("state", "routing"))
    parser.add_argument("--data-dir")
    parser.add_argument("--model", default=DEFAULT_BASE_MODEL)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", type=Path)
    group = parser.add_argument_group("state")
    group.add_argument("--tasks", nargs="+", default=["sgd_homes", "sgd_restaurants"])
    group.add_argument("--tokens", type=int, default=60_000, help="training tokens for each task and format")
    group.add_argument("--batch-tokens", type=int, default=400, help="about how many of them a step takes")
    group.add_argument("--dialogues", type=int, default=30, help="evaluated for each task")
    group.add_argument("--max-new-tokens", type=int, default=96)
    formats, decoding = ["windowed", "stateful"], ["free", "constrained"]
    group.add_argument("--formats", nargs="+", choices=formats, default=formats)
    group.add_argument("--decoding", nargs="+", choices=decoding, default=decoding)
    group = parser.add_argument_group("routing")
    group.add_argument("--train-dialogues", type=int, help="for each task (default: all)")
    group.add_argument("--switch-costs", nargs="+", type=float, default=[SWITCH_COST])
    group.add_argument("--thresholds", nargs="*", type=float, default=[THRESHOLD], help="these need CLINC150")
    args = parser.parse_args()
    output = args.output or Path(__file__).parent / "results" / f"assistant_{args.part}_{args.split}.json"
    report(__file__, output, {"state": state, "routing": routing}[args.part](args))


if __name__ == "__main__":
    main()
