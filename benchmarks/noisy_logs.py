"""What wrong calls, or a tool that was renamed halfway, do to the calls of a task that learns from such logs.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/noisy_logs.py screening --logs LOGS
python benchmarks/noisy_logs.py training --logs LOGS --work WORK

  screening  with no model, on every service: which calls are kept out of training, and which renamings are found
  training   one service's exact calls on clean test dialogues, after it has learned from the logs of each condition

The conditions are `clean`, `corrupted` and `renamed`. With `_unscreened`, the last two are learned as they are.
Finished training runs and predictions are kept in WORK. A condition whose training tokens are all the same as an
earlier one's would give the same model, and is not trained again.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

from common import describe_run, parser_for, write_results
from datasets import Dataset
from parts.blocked_attention import use_blocked_attention
from parts.damaged_logs import KINDS, OLD_NAME, corrupted, functions_in, most_called, renamed
from parts.files import as_dataset, read_lines
from parts.shares import share
from parts.tool_calls.changes import PLAIN
from parts.tool_calls.ours import answerer, load_bank, train_task, training_options
from parts.tool_calls.scores import paired_difference, score
from parts.tool_calls.turns import scored_turns, service_tools, training_logs
from parts.tool_calls.work import TRAINING, open_row, predict

from peft_tcl import ContinualTrainingArguments
from peft_tcl.training.inputs import Encoder
from peft_tcl.training.resume.fingerprints import data_fingerprint
from peft_tcl.training.screening.screen import Screening, screen

CONDITIONS = ("clean", "corrupted", "renamed", "corrupted_unscreened", "renamed_unscreened")
UNSCREENED = "_unscreened"


def screened(logs: list[dict]) -> Screening:
    return screen(as_dataset(logs), "The logs", None)


def left_out(screening: Screening) -> set[tuple[int, int]]:
    return {(row, turn) for row, turns in screening.muted.items() for turn in turns}


def screening(args) -> dict:
    """The rules were chosen on the training logs. The test logs are fewer, too few for some rules."""
    return {split: screening_of(args, split) for split in ("train", "test")}


def screening_of(args, split: str) -> dict:
    calls = defaultdict(list)
    renames = defaultdict(list)
    findings = Counter()
    paths = sorted((args.logs / split).glob("*.jsonl"))
    for path in paths:
        logs = read_lines(path)
        clean = screened(logs)
        findings.update(finding.kind for finding in clean.findings)
        missing = left_out(clean)
        calls["clean_logs"] += [place in missing for place in functions_in(logs)]
        damaged, kinds = corrupted(logs, args.seed)
        missing = left_out(screened(damaged))
        for place in functions_in(logs):
            calls[kinds.get(place, "clean_among_corrupted")].append(place in missing)
        name = most_called(logs)
        bare = [{"messages": log["messages"]} for log in logs]
        cases = {"same_description": renamed(logs, name), "no_description": renamed(logs, name, False)}
        for case, changed in (cases | {"no_schemas": renamed(bare, name)}).items():
            renames[case].append(screened(changed).renames.names == {OLD_NAME: name})
    calls["all_corrupted"] = [each for kind in KINDS for each in calls[kind]]
    return {
        "services": len(paths),
        "services_with_a_finding_on_clean_logs": dict(findings),
        "calls_left_out": {
            kind: share(calls[kind]) for kind in (*KINDS, "all_corrupted", "clean_among_corrupted", "clean_logs")
        },
        "renamed_tools_learned_as_one": {case: share(hits) for case, hits in renames.items()},
    }


def logs_of(args, condition: str) -> list[dict]:
    logs = training_logs(args, args.service)
    if condition.startswith("corrupted"):
        return corrupted(logs, args.seed)[0]
    return renamed(logs, most_called(logs)) if condition.startswith("renamed") else logs


def training(args) -> dict:
    turns = scored_turns(args, args.service)
    tools = service_tools(args, args.service)
    first_with: dict[str, str] = {}  # By the digest of its training tokens, the first condition.
    predictions = {}
    results = {}
    for condition in sorted(args.conditions, key=CONDITIONS.index):
        logs = logs_of(args, condition)
        options = {"screen_calls": False} if condition.endswith(UNSCREENED) else {}
        digest, findings = encoded(args, as_dataset(logs), options)
        trained_as = first_with.setdefault(digest, condition)
        row = open_row(args, trained_as, (*TRAINING, "services", "rate", "no_schemas"), side="ours", tokens=digest)
        bank = train_task(args, row / "models" / args.service, None, as_dataset(logs), **options)
        load = cache(partial(answerer, args, bank))
        predictions[condition] = predict(args, row, args.split, PLAIN, turns, tools, load)
        scores = score(turns, predictions[condition])
        results[condition] = {
            "findings": findings,
            "same_training_tokens_as": None if trained_as == condition else trained_as,
            **{name: scores[name] for name in ("exact_calls", "missed_calls")},
        }
        if "clean" in predictions:
            difference = paired_difference(turns, predictions[condition], predictions["clean"], args.seed)
            results[condition]["against_clean"] = difference
    return results


def encoded(args, dataset: Dataset, options: dict) -> tuple[str, dict[str, int]]:
    """A digest of what training would get, and the counts of its report."""
    model, tokenizer = load_bank(args, None)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = ContinualTrainingArguments(output_dir=scratch, **training_options(args), **options)
        [task] = Encoder(model, tokenizer, arguments).tasks({args.service: dataset}, {args.service: False})
    digest = hashlib.sha256(json.dumps([data_fingerprint(task.train), task.info]).encode()).hexdigest()
    return digest, {finding.kind: finding.count for finding in task.findings}


STAGES = {stage.__name__: stage for stage in (screening, training)}


def build_parser() -> argparse.ArgumentParser:
    parser = parser_for(__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--logs", type=Path, required=True, help="the output of a converter in examples/")
    parser.add_argument("--work", type=Path, help="where models and predictions are kept")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results", help="a folder")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--service", default="Media_1")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=list(CONDITIONS))
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="float32")
    parser.add_argument("--steps", type=int, default=40, help="of one dialogue each")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--dialogues", type=int, help="scored, at most (default: all)")
    parser.set_defaults(corpus="sgd", batch_size=1, rate=None, no_schemas=False, other_turns=0)
    parser.set_defaults(max_new_tokens=160, other_new_tokens=8, generation_batch_size=16)
    return parser


def main(argv: list[str]) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    if "training" in args.stages and args.work is None:
        parser.error("`training` keeps its models in a folder. Pass it as --work.")
    args.run = describe_run(__file__, argv)
    args.services = [args.service]
    use_blocked_attention()
    for stage in args.stages:
        write_results(args.output / f"noisy_logs_{stage}.json", args.run, STAGES[stage](args))


if __name__ == "__main__":
    main(sys.argv[1:])
