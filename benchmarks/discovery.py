"""How well `--discover-tasks` sorts logs that have no labels, and what a bank loses by it.

python examples/sgd_to_logs.py SGD TRAFFIC --mixed
python benchmarks/discovery.py grouping months scale calls --traffic TRAFFIC --work WORK
python benchmarks/discovery.py intents --clinc CLINC150 --work WORK
python benchmarks/discovery.py others --logs FILE ... --work WORK

  grouping  SGD's dialogues that change domain, as one file: the share of turns that are grouped with their own domain
  months    the same in three parts with new domains in each, learned with --from and --update
  scale     CPU time and peak memory of `peft-tcl data --discover-tasks`, on copies of those dialogues
  calls     exact calls of a bank on discovered tasks, and of one on the true services
  intents   routed intents on CLINC150, without its domains and with them
  others    the tasks that are found in any logs

Each stage writes benchmarks/results/discovery_<stage>.json. Finished banks and predictions are kept in WORK.
"""

import argparse
import io
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np
from common import describe_run
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix
from tool_call_ours import answerer, load_bank
from tool_call_scores import Turn, paired_difference, score
from tool_call_work import predict, read_lines, shared_arguments, unit
from transformers import set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments
from peft_tcl.cli import main as peft_tcl
from peft_tcl.data import read_examples
from peft_tcl.data.discovery.api import Discovery
from peft_tcl.data.discovery.log import Log, ToolIndex
from peft_tcl.data.discovery.rows import as_tasks, task_rows

RESULTS = Path(__file__).parent / "results"
MONTHS = 3
LEAST = 10  # conversations of a domain in one month, for it to be expected as a task


def read_traffic(args, split: str) -> list[tuple[dict, list[str]]]:
    """Each conversation, and the service of each of its assistant messages, which discovery never gets."""
    logs = read_lines(args.traffic / f"{split}.jsonl")
    return list(zip(logs, read_lines(args.traffic / "labels" / f"{split}.jsonl"), strict=True))


def domain_of(service: str) -> str:
    return service.partition("_")[0]


def written(path: Path, rows) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def discovered(path: Path, bank: Path | None = None) -> Discovery:
    return Discovery({"train": read_examples(path, required=("prompt", "completion"), skip_broken=True)}, bank)


def command(*arguments) -> dict:
    with redirect_stdout(io.StringIO()) as output:
        status = peft_tcl([*map(str, arguments), "--json"])
    if status:
        raise SystemExit(status)
    return json.loads(output.getvalue())


def matched_percent(gold, found) -> float:
    """The share that is right under the best one-to-one pairing, so that merging and splitting both cost."""
    table = contingency_matrix(gold, found)
    return round(100 * table[linear_sum_assignment(table, maximize=True)].sum() / table.sum(), 2)


def labelled_turns(found: Discovery, traffic) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each turn: its domain, its task, and whether it is a call."""
    domains = np.array([domain_of(service) for _, services in traffic for service in services])
    is_call = np.array([bool(turn.tools) for turn in found.logs["train"].turns])
    return domains, np.array(found.sorting.tasks("train")), is_call


def grouping(args) -> dict:
    traffic = read_traffic(args, args.split)
    found = discovered(args.traffic / f"{args.split}.jsonl")
    domains, tasks, is_call = labelled_turns(found, traffic)
    return {
        "conversations": len(traffic),
        "domains": len(set(domains)),
        "call_turns": int(is_call.sum()),
        "call_turns_with_their_domain": matched_percent(domains[is_call], tasks[is_call]),
        "all_turns_with_their_domain": matched_percent(domains, tasks),
        "left_out_turns": sum(group.turns for group in found.groups.values() if group.status == "too small"),
        "call_turns_by_task": {task: Counter(domains[is_call & (tasks == task)].tolist()) for task in found.groups},
    }


def monthly_parts(traffic, seed: int) -> list[list]:
    """The domains are dealt to the months in order of size. A conversation comes once all of its domains have."""
    sizes = Counter(domain_of(service) for _, services in traffic for service in sorted(set(services)))
    launches = {domain: rank % MONTHS for rank, (domain, _) in enumerate(sizes.most_common())}
    parts: list[list] = [[] for _ in range(MONTHS)]
    random = Random(seed)
    for log, services in traffic:
        first = max(launches[domain_of(service)] for service in services)
        parts[first if random.random() < 0.5 else random.randrange(first, MONTHS)].append((log, services))
    return parts


def months(args) -> list[dict]:
    """The adapters play no part in sorting, so a small base takes one step on each task."""
    homes: dict[str, str] = {}  # the task that got most of a domain's calls when it was new
    results = []
    bank = None
    for month, traffic in enumerate(monthly_parts(read_traffic(args, args.split), args.seed), 1):
        folder = args.work / "months" / args.split
        path = written(folder / f"{month}.jsonl", (log for log, _ in traffic))
        found = discovered(path, bank)
        domains, tasks, is_call = labelled_turns(found, traffic)
        sizes = Counter(domain for _, services in traffic for domain in sorted(set(map(domain_of, services))))
        main_tasks = {domain: most_common(tasks[is_call & (domains == domain)]) for domain in sizes}
        new_tasks = [task for task, group in found.groups.items() if group.status == "new"]
        main_domains = {task: most_common(domains[tasks == task]) for task in new_tasks}
        new = [domain for domain, size in sizes.items() if size >= LEAST and domain not in homes]
        is_old_call = is_call & np.isin(domains, list(homes))
        at_home = [homes[domain] == task for domain, task in zip(domains[is_old_call], tasks[is_old_call], strict=True)]
        results.append(
            {
                "conversations": len(traffic),
                "new_domains": {domain: main_tasks[domain] for domain in new},
                "without_a_task_of_their_own": [each for each in new if main_domains.get(main_tasks[each]) != each],
                "made_twice": {
                    task: domain
                    for task, domain in main_domains.items()
                    if main_tasks[domain] != task or domain in homes
                },
                "old_calls_with_their_task": round(100 * np.mean(at_home), 2) if at_home else None,
            }
        )
        homes |= {domain: main_tasks[domain] for domain in new}
        start = ["--from", bank, "--update"] if bank else ["--model", args.small_model]
        bank = folder / f"bank{month}"
        if month < MONTHS and not bank.exists():
            recipe = ["--max-steps", 1, "--batch-size", 1, "--max-examples", 40, "--max-length", 256, "--no-check"]
            recipe += ["--learning-rate", 1e-3, "--hypernetwork", "none", "--schemas-in-prompt", "false"]
            command("train", "--data", path, "--discover-tasks", "--output-dir", bank, *start, *recipe)
    return results


def most_common(values: np.ndarray) -> str | None:
    return Counter(values.tolist()).most_common(1)[0][0] if len(values) else None


def copies(logs: list[dict], count: int):
    """Each with a number in its first request, so that no two are the same conversation."""
    for number, log in enumerate(islice(cycle(logs), count)):
        system, first, *rest = log["messages"]
        yield log | {"messages": [system, first | {"content": f"{first['content']} (ticket {number})"}, *rest]}


def scale(args) -> dict:
    logs = read_lines(args.traffic / "train.jsonl")
    results = {}
    for size in args.sizes:
        path = written(args.work / "scale.jsonl", copies(logs, size))
        arguments = [sys.executable, "-m", "peft_tcl", "data", path, "--discover-tasks"]
        process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"Sorting {size} conversations failed.")
        results[size] = {
            "file_mb": round(path.stat().st_size / 1e6),
            "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
            "peak_memory_mb": round(usage.ru_maxrss * 1024 / 1e6),
        }
        path.unlink()
    return results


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
            bank = trained(args, folder / side / "models" / task, bank, examples)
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


def trained(args, folder: Path, previous: Path | None, examples) -> Path:
    if not folder.exists():
        with unit(args, folder) as draft:
            set_seed(args.seed)
            model, tokenizer = load_bank(args, previous)
            arguments = ContinualTrainingArguments(str(args.work / "scratch"), **shared_arguments(args, args.steps))
            ContinualTrainer(model, arguments, processing_class=tokenizer).train_task(folder.name, examples)
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
    return folder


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


def others(args) -> dict:
    kept = ("status", "conversations", "turns", "tools")
    return {
        path.stem: {task: {key: getattr(group, key) for key in kept} for task, group in discovered(path).groups.items()}
        for path in args.logs
    }


STAGES = {stage.__name__: stage for stage in (grouping, months, scale, calls, intents, others)}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--traffic", type=Path, help="the output of examples/sgd_to_logs.py --mixed")
    parser.add_argument("--clinc", type=Path, help="the folder with data_full.json and domains.json")
    parser.add_argument("--logs", type=Path, nargs="+", default=[], help="for `others`")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--split", choices=("train", "validation", "test"), default="test")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000], help="for `scale`")
    parser.add_argument("--small-model", default="EleutherAI/pythia-31m", help="for `months` and `intents`")
    group = parser.add_argument_group("intents")
    group.add_argument("--per-intent", type=int, default=20, help="training requests, of 100")
    group.add_argument("--tests-per-intent", type=int, default=10, help="of 30")
    group.add_argument("--epochs", type=int, default=3)
    group = parser.add_argument_group("calls")
    group.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    group.add_argument("--dtype", choices=("bfloat16", "float32"), default="float32")
    group.add_argument("--services", nargs="+", default=["Buses_2", "Events_2"])
    group.add_argument("--steps", type=int, default=14, help="for each task, and as many training dialogues")
    group.add_argument("--dialogues", type=int, default=14, help="whose calls are scored")
    parser.set_defaults(batch_size=1, max_new_tokens=160, other_new_tokens=8, generation_batch_size=16)
    args = parser.parse_args(argv)
    # With no local paths.
    args.run = describe_run(__file__, [Path(each).name.upper() if os.sep in each else each for each in argv])
    for stage in args.stages:
        results = STAGES[stage](args)
        print(json.dumps(results, indent=2))
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / f"discovery_{stage}.json").write_text(
            json.dumps(args.run | {"results": results}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
