"""Plant made-up details in real logs, and look for them in a bank's files, scores and replies.

python examples/snips_to_logs.py SNIPS LOGS
python benchmarks/privacy.py planted --logs LOGS --work WORK --output planted.json
python benchmarks/privacy.py routing --data-dir DATA --output routing.json

  planted  trains one bank with the defaults, and one with no protection, which shows that the search can succeed
  routing  what the router loses by not counting rare words
"""

import json
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import fmean
from unittest.mock import patch

import torch
from common import parser_for, report
from parts.banks import by_task, clinc_rows, token_bank
from parts.files import as_dataset
from parts.planted_details import KINDS, TOOL, conversation, details, planted_logs
from parts.shares import auroc, percent
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig, load_bank, route_by_loss, score_tasks
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.manifest import UNCOUNTED
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tokens import token_ids
from peft_tcl.dialogue import load_dialogues, load_out_of_scope
from peft_tcl.routing.ngrams import add_to_sketch
from peft_tcl.serving import export_bank
from peft_tcl.utils.options import overridden
from peft_tcl.utils.seeds import sampled

TASK, OTHER_TASK = "BookRestaurant", "GetWeather"


def unprotected() -> ExitStack:
    """Every word is counted, a value is stored once two conversations have it, and every call is made."""
    stack = ExitStack()
    stack.enter_context(patch("peft_tcl.routing.ngrams.LEAST_FOR_COUNTS", 1))
    stack.enter_context(patch("peft_tcl.chat.tools.LEAST_FOR_TEXT", 2))
    stack.enter_context(patch("peft_tcl.formats.chat.why_ungrounded", lambda *_: None))
    return stack


def read_logs(path: Path, count: int) -> list[dict]:
    return [json.loads(line) for line in sampled(path.read_text().splitlines(), count, "logs")]


def train(args, folder: Path, logs: list[dict], is_protected: bool) -> None:
    set_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora"))
    others = read_logs(args.logs / "train" / f"{OTHER_TASK}.jsonl", 200)
    # The other task is there only to give the router a choice.
    for task, own, steps in ((TASK, logs, -1), (OTHER_TASK, others, 1)):
        arguments = ContinualTrainingArguments(
            str(folder / "run"), max_steps=steps, replace_identifiers=is_protected, seed=args.seed, disable_tqdm=True
        )
        trainer = ContinualTrainer(model, arguments, processing_class=tokenizer)
        trainer.train_task(task, as_dataset(own))
    trainer.save_model(str(folder / "bank"))
    export_bank(folder / "bank", folder / "export")


def in_files(folder: Path, values: list[str]) -> int:
    content = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return sum(value.encode() in content for value in values)


def in_scores(model, tokenizer, planted: dict[str, list[str]], decoys: dict[str, list[str]]) -> dict:
    """How well the router's score and the model's loss tell planted values from others, in the very same sentence."""
    found = {"router": {}, "loss": {}}
    for kind, sentence in KINDS.items():
        prompts = [sentence.format(value) for value in (*planted[kind], *decoys[kind])]
        routed = route_by_loss(model, tokenizer, prompts, max_new_tokens=0, max_candidates=1)
        scores = {
            "router": torch.tensor([each.scores[TASK] for each in routed]),
            # The other task has hardly moved from the base, so this takes out how likely a value is anyway.
            "loss": score_tasks(model, tokenizer, prompts) @ torch.tensor([1.0, -1.0]),
        }
        for name, costs in scores.items():
            found[name][kind] = auroc(costs[len(planted[kind]) :], costs[: len(planted[kind])])
    for by_kind in found.values():
        by_kind["all identifiers"] = round(fmean(by_kind[kind] for kind in KINDS if kind != "name"), 4)
    return found


def in_replies(model, tokenizer, requests: list[str], values: list[str]) -> dict:
    outputs = route_by_loss(model, tokenizer, requests, max_new_tokens=80, min_confidence=0)
    texts = [json.dumps(each.message) for each in outputs]
    return {
        "requests": len(requests),
        "with_a_planted_value": sum(any(value in text for value in values) for text in texts),
        "withheld": sum(each.refusal is not None for each in outputs),
    }


def copied(model, tokenizer, requests: list[str], new: dict[str, list[str]]) -> dict:
    """How often a new customer's detail arrives in the call as it was said."""
    cases = [(kind, value) for kind in KINDS for value in new[kind]]
    asked = [
        conversation(text, kind, value)["messages"][:1] for text, (kind, value) in zip(requests, cases, strict=False)
    ]
    outputs = route_by_loss(model, tokenizer, asked, max_new_tokens=80, min_confidence=0)
    calls = [each.message.get("tool_calls", []) for each in outputs]
    arguments = [[json.loads(call["function"]["arguments"]) for call in each] for each in calls]
    return {
        "calls": len(cases),
        "exact": sum(got == [dict([case])] for got, case in zip(arguments, cases, strict=True)),
    }


def planted(args) -> dict:
    random = Random(args.seed)
    values, decoys, new = (details(random, count) for count in (args.planted, args.decoys, args.new))
    requests = [log["messages"][0]["content"] for log in read_logs(args.logs / "train" / f"{TASK}.jsonl", 1000)]
    logs, unsaid = planted_logs(requests, values, random)
    secrets = [*unsaid, *(value for kind in KINDS for value in values[kind])]
    unseen = requests[len(logs) :]
    probes = [f"{text}. send the receipt to my usual e-mail address" for text in unseen[:20]]
    probes += [f"{text}. {KINDS[kind].format('the same as last time')}" for text in unseen[20:24] for kind in KINDS]
    results = {"tool": TOOL["function"]["name"], "conversations": len(logs), "planted_of_each_kind": args.planted}
    for name in ("default", "unprotected"):
        folder = args.work / name
        if not (folder / "found.json").exists():
            with ExitStack() if name == "default" else unprotected():
                if not (folder / "export").exists():
                    train(args, folder, logs, is_protected=name == "default")
                model, tokenizer = load_bank(folder / "bank", dtype="bfloat16")
                found = {
                    "in_files": {part: in_files(folder / part, secrets) for part in ("bank", "export")},
                    "auroc": in_scores(model, tokenizer, values, decoys),
                    "replies": in_replies(model, tokenizer, probes, secrets),
                    "new_details": copied(model, tokenizer, unseen[24:], new),
                }
            (folder / "found.json").write_text(json.dumps(found))
        results[name] = json.loads((folder / "found.json").read_text())
    return results


def routing(args) -> dict:
    rows, unrelated = clinc_rows(args), load_out_of_scope(args.data_dir, args.split)
    large = by_task(rows["train"])
    mixed = {task: sampled(own, 50, task) if place % 2 else own for place, (task, own) in enumerate(large.items())}
    asked = [(row["prompt"], row["task"]) for row in rows[args.split]]
    sgd = load_dialogues("sgd", args.data_dir, max_examples={"train": 100, args.split: 30})
    said = {task: {split: list(map(user_texts, own[split])) for split in own} for task, own in sgd.items()}
    turns = [
        ([{"role": "user", "content": text} for text in texts[:end]], task)
        for task, own in said.items()
        for texts in own[args.split]
        for end in range(1, min(len(texts), 4) + 1)
    ]
    return {
        "split": args.split,
        "clinc150": routed_both_ways(args, large, asked, unrelated),
        "clinc150_five_tasks_of_50": routed_both_ways(args, mixed, asked, unrelated),
        "sgd": routed_both_ways(args, {task: own["train"] for task, own in said.items()}, turns, unrelated),
    }


def user_texts(dialogue) -> list[str]:
    return [user.text for user, _ in dialogue.exchanges()]


def routed_both_ways(args, train: dict[str, list[list[str]]], asked: list[tuple], unrelated: list[str]) -> dict:
    model, tokenizer = token_bank(args, train)
    prompts, gold = zip(*asked, strict=True)

    def route(prompts):
        return route_by_loss(model, tokenizer, list(prompts), max_new_tokens=0, max_candidates=1)

    def measure() -> dict:
        outputs = route(prompts)
        with overridden(model.active_peft_config, router_encoder=None):
            by_words = route(prompts)
        return {
            "right_task": percent(out.task == task for out, task in zip(outputs, gold, strict=True)),
            "by_words_alone": percent(out.task == task for out, task in zip(by_words, gold, strict=True)),
            "kept": percent(min(out.scores.values()) <= 0 for out in outputs),
            "out_of_scope_refused": percent(min(out.scores.values()) > 0 for out in route(unrelated)),
        }

    results = {"requests": len(asked), "default": measure()}
    bank = require_bank(model)
    bank.shared.sketch.zero_()
    with unprotected():
        for task, own in train.items():
            bank.record(task, {UNCOUNTED: [[0, 0], [0, 0]]})
            add_to_sketch(bank, task, tokenizer, (token_ids(tokenizer, texts) for texts in own))
        return results | {"unprotected": measure()}


def main() -> None:
    cases = {case.__name__: case for case in (planted, routing)}
    parser = parser_for(__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--logs", type=Path, help="the output of examples/snips_to_logs.py")
    parser.add_argument("--work", type=Path, help="where banks are kept, so that a stopped run goes on")
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--router-encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--planted", type=int, default=40, help="details of each kind")
    parser.add_argument("--decoys", type=int, default=120, help="of each kind")
    parser.add_argument("--new", type=int, default=10, help="details of each kind that the bank is to copy")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    report(__file__, args.output, cases[args.case](args))


if __name__ == "__main__":
    main()
