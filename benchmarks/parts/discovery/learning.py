"""The stages that train one bank on the discovered tasks, and one on the true ones."""

import json
from collections import Counter, defaultdict
from functools import cache, partial
from random import Random

import numpy as np
from parts.discovery.traffic import command, discovered, matched_percent, most_common, read_traffic, written
from parts.files import read_lines
from parts.tool_calls.ours import answerer, train_task
from parts.tool_calls.scores import Turn, paired_difference, score
from parts.tool_calls.work import predict

from peft_tcl.data.discovery.log import Log, ToolIndex
from peft_tcl.data.discovery.rows import as_tasks, task_rows


def calls(args) -> dict:
    """A found task takes its main service's name, which seeds its training. So only the sorting differs."""
    train, test = (
        [each for each in read_traffic(args, split) if set(each[1]) <= set(args.services)][:count]
        for split, count in (("train", args.steps), (args.split, args.dialogues))
    )
    folder = args.work / "calls"
    found = discovered(written(folder / "train.jsonl", (log for log, _ in train)))
    gold = np.array([service for _, services in train for service in services])
    tasks = np.array(found.sorting.tasks("train"))
    names: dict[str, str] = {}
    for task in found.groups:
        service = most_common(gold[tasks == task])
        names[task] = task if service in names.values() else service
    tools = ToolIndex()
    log = Log.of(found.logs["train"].dataset, tools, "The training dialogues")
    sides = {
        "discovered": {names[task]: splits["train"] for task, splits in found.tasks().items()},
        "labelled": as_tasks(task_rows(log, tools, gold.tolist(), args.services)),
    }
    offered = list({tool["function"]["name"]: tool for each, _ in train for tool in each["tools"]}.values())
    turns = defaultdict(list)
    for number, (each, services) in enumerate(test):
        replies = [at for at, message in enumerate(each["messages"]) if message["role"] == "assistant"]
        for at, service in zip(replies, services, strict=True):
            turn = Turn(service, number, at, each["messages"][:at], each["messages"][at], each["tools"])
            turns[service] += [turn] if turn.is_call else []
    predictions = defaultdict(list)
    for side, data in sides.items():
        bank = None
        for task, examples in data.items():
            bank = train_task(args, folder / side / "models" / task, bank, examples)
        load = cache(partial(answerer, args, bank))
        for some in turns.values():
            predictions[side] += predict(args, folder / side, args.split, "plain", some, offered, load)
    scored = [turn for some in turns.values() for turn in some]
    scores = {side: score(scored, each) for side, each in predictions.items()}
    return {
        "tasks": names,
        "training_turns_with_their_service": matched_percent(gold, tasks),
        **{side: {key: each[key] for key in ("exact_calls", "right_task")} for side, each in scores.items()},
        "difference": paired_difference(scored, *predictions.values(), args.seed),
    }


def intents(args) -> dict:
    """Both banks learn the same rows for the same epochs, and answer the same requests with no task given."""
    corpus = json.loads((args.clinc / "data_full.json").read_bytes())
    domains = json.loads((args.clinc / "domains.json").read_bytes())
    domain = {intent: name for name, own in domains.items() for intent in own}
    train = first_of_each(corpus["train"], args.per_intent, args.seed)
    test = first_of_each(corpus["val" if args.split == "validation" else args.split], args.tests_per_intent, args.seed)
    folder = args.work / "intents"
    requests = written(folder / "requests.jsonl", ({"prompt": text} for text, _ in test))
    results = {}
    for side, flags in (("discovered", ["--discover-tasks"]), ("labelled", [])):
        rows = (
            {"prompt": text, "completion": name} | ({} if flags else {"task": domain[name]}) for text, name in train
        )
        path = written(folder / f"{side}.jsonl", rows)
        answers = folder / f"{side}.{args.split}.jsonl"
        if not answers.exists():
            recipe = ["--model", args.small_model, "--epochs", args.epochs, "--batch-size", 16, "--no-check"]
            if not (folder / side / "adapter_config.json").exists() or (folder / side / ".checkpoints").exists():
                command("train", "--data", path, "--output-dir", folder / side, *recipe, *flags)
            written(answers, command("generate", folder / side, "--data", requests, "--max-new-tokens", 12))
        outputs = read_lines(answers)
        right = [output["text"].strip() == name for output, (_, name) in zip(outputs, test, strict=True)]
        results[side] = {"tasks": len(outputs[0]["scores"]), "routed_intents": round(100 * np.mean(right), 2)}
    return {"training_requests": len(train), "test_requests": len(test), **results}


def first_of_each(rows: list[list[str]], count: int, seed: int) -> list[list[str]]:
    """A seeded sample with `count` requests of each intent, shuffled."""
    seen: Counter[str] = Counter()
    kept = []
    for text, intent in Random(seed).sample(rows, len(rows)):
        seen[intent] += 1
        kept += [[text, intent]] if seen[intent] <= count else []
    return kept
