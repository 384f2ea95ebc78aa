"""The results file of the tool-call benchmark, from whatever predictions a work folder holds."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

from parts.shares import share
from parts.tool_calls.changes import CHANGES, NEW_TOOL, PLAIN, change_turn
from parts.tool_calls.peers import RATE_SEARCH
from parts.tool_calls.scores import (
    Turn,
    is_exact,
    normal_forms,
    paired_difference,
    schemas,
    score,
    score_floor,
    with_floor,
)
from parts.tool_calls.turns import read_turns
from parts.tool_calls.work import lines_so_far, read_predictions

from peft_tcl.generation import confidence

ROOT = Path(__file__).parents[3]
FLOORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)
TRL_PEERS = ("peer", "joint")
SIDES = {
    "peer": "One TRL LoRA for each service. It is told the task, and given that service's tools.",
    "joint": "One TRL LoRA for all services. Generously, each turn is given its own service's tools alone.",
    "base": "The untrained base. Each turn is given its own service's tools alone.",
    "ours": "One bank that learns the services in order. It is given the tools of all, and no task.",
}

Predictions = dict[tuple, dict]  # by `Turn.key`


def all_turns(args, services: list[str]) -> list[Turn]:
    """Every turn of the split. Those of SGD get its normal forms, which only the scores may see."""
    turns = [turn for service in services for turn in read_turns(args, service, args.split, None, None)]
    if args.corpus != "sgd":
        return turns
    corpus = runpy.run_path(str(ROOT / "examples" / "sgd_to_logs.py"))["read_sgd"](args.sgd, services)
    dialogues = {service: splits[args.split] for service, (_, splits) in corpus.items()}
    return [
        replace(turn, normal_forms=normal_forms(dialogues[turn.service][turn.dialogue], turn.history)) for turn in turns
    ]


def pick(predictions: Predictions, turns: list[Turn]) -> list[dict]:
    return [predictions[turn.key] for turn in turns]


def exact_calls(turns: list[Turn], predictions: Predictions) -> dict:
    return share([is_exact(turn, predictions[turn.key]) for turn in turns])


def against_better_peer(turns: list[Turn], own: Predictions, peers: dict[str, Predictions], seed: int) -> dict | None:
    """On a row's calls, beside the best of the peers that have answered them all. A missed call is a wrong one."""
    calls = [turn for turn in turns if turn.is_call]
    covering = {name: each for name, each in peers.items() if all(turn.key in each for turn in calls)}
    if not covering or not calls:
        return None
    scores = {name: exact_calls(calls, each) for name, each in covering.items()}
    better = max(scores, key=lambda name: scores[name]["count"])
    wrong = len(calls) - exact_calls(calls, own)["count"]
    peer_wrong = len(calls) - scores[better]["count"]
    return {
        "peer": better,
        "exact_calls_of_peers": scores,
        "difference": paired_difference(calls, pick(own, calls), pick(peers[better], calls), seed),
        "wrong_calls": wrong,
        "wrong_calls_of_peer": peer_wrong,
        "wrong_call_ratio": round(wrong / peer_wrong, 3) if peer_wrong else None,
    }


def score_plain(args, turns: list[Turn], own: Predictions, side: str, peers: dict[str, Predictions]) -> dict:
    turns = [turn for turn in turns if turn.key in own]
    tools = {name: schema for turn in turns for name, schema in schemas(turn).items()}
    results = {"overall": score(turns, pick(own, turns), tools)}
    if side not in TRL_PEERS:
        results["against_better_peer"] = against_better_peer(turns, own, peers, args.seed)
    if side == "ours":
        floored = {key: with_floor(each, confidence.MIN_CONFIDENCE) for key, each in own.items()}
        results["default_floor"] = score_floor(turns, pick(own, turns), confidence.MIN_CONFIDENCE)
        results["against_better_peer_with_default_floor"] = against_better_peer(turns, floored, peers, args.seed)
        results["floors"] = [score_floor(turns, pick(own, turns), each) for each in FLOORS]
    results["by_service"] = {}
    for service in dict.fromkeys(turn.service for turn in turns):
        group = [turn for turn in turns if turn.service == service]
        results["by_service"][service] = score(group, pick(own, group), tools)
    return {name: each for name, each in results.items() if each is not None}


def score_change(args, change: str, turns: list[Turn], own: Predictions, reference: Predictions, side: str) -> dict:
    """Beside the same turns with plain tools, or for a new tool beside the untrained base."""
    originals = [turn for turn in turns if turn.key in own]
    changed = [change_turn(change, turn, args.seed) for turn in originals]
    scores = score(changed, pick(own, changed))
    results = {name: scores[name] for name in ("exact_calls", "missed_calls", "valid_calls")}
    if side == "ours":
        results["default_floor"] = score_floor(changed, pick(own, changed), confidence.MIN_CONFIDENCE)
        if change != NEW_TOOL:
            results["right_task"] = scores["right_task"]
    if all(turn.key in reference for turn in originals):
        difference = paired_difference(
            changed, pick(own, changed), pick(reference, originals), args.seed, second_turns=originals
        )
        name = "against_base" if change == NEW_TOOL else "against_plain"
        results[name] = {"exact_calls": exact_calls(originals, reference), "difference": difference}
    return results


def print_summary(rows: dict[str, dict]) -> None:
    def shown(each: dict) -> str:
        return f"{each['percent']}% ({each['count']}/{each['of']})"

    for name, row in rows.items():
        if "overall" in row:
            overall = row["overall"]
            print(f"{name}: exact {shown(overall['exact_calls'])}, needless {shown(overall['needless_calls'])}")
        if "against_better_peer" in row:
            against = row["against_better_peer"]
            print(f"  against {against['peer']}: {against['difference']}, wrong calls x{against['wrong_call_ratio']}")
        for change, scores in row.get("changed_tools", {}).items():
            against = scores.get("against_plain") or scores.get("against_base") or {}
            print(f"  {change}: exact {shown(scores['exact_calls'])} {against.get('difference', '')}")


def report(args) -> None:
    """Score each row on the turns that it has answered."""
    folders = {path.parent.name: path.parent for path in sorted((args.work / args.corpus).glob("*/settings.json"))}
    predictions = {
        (name, change): read_predictions(folder, args.split, change)
        for name, folder in folders.items()
        for change in CHANGES
    }
    services = sorted({service for each in predictions.values() for service, _, _ in each})
    if not services:
        raise ValueError(f"{args.work} holds no predictions for --corpus {args.corpus} --split {args.split}.")
    turns = all_turns(args, services)
    peers = {name: predictions[name, PLAIN] for name in TRL_PEERS if name in folders}

    rows = {}
    for name, folder in folders.items():
        settings = json.loads((folder / "settings.json").read_text())
        side = settings["side"]
        plain = predictions[name, PLAIN]
        results = score_plain(args, turns, plain, side, peers) if plain else {}
        for change in CHANGES:
            own = predictions[name, change]
            if change == PLAIN or not own:
                continue
            if settings["seed"] != args.seed:
                raise ValueError(f"The tools of {name} were changed with --seed {settings['seed']}. Pass that seed.")
            reference = plain
            if change == NEW_TOOL:
                reference = {} if side == "base" else predictions.get(("base", NEW_TOOL), {})
            results.setdefault("changed_tools", {})[change] = score_change(args, change, turns, own, reference, side)
        if results:
            runs = [{key: run[key] for key in ("command", "commit")} for run in lines_so_far(folder / "runs.jsonl")]
            rows[name] = {"description": SIDES[side], "settings": settings, "runs": runs, **results}
    print_summary(rows)

    results = {"corpus": args.corpus, "split": args.split}
    if (args.work / RATE_SEARCH).exists():
        results["peer_rate_search"] = json.loads((args.work / RATE_SEARCH).read_text())
    suffix = "" if args.split == "test" else f"_{args.split}"
    output = args.output or ROOT / "benchmarks" / "results" / f"tool_calls_{args.corpus}{suffix}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({**args.run, "results": results | {"rows": rows}}, indent=2) + "\n")
