"""How well a bank that has learned CLINC150 routes, answers, refuses, and knows when it is wrong.

python benchmarks/routing_quality.py requests --bank runs/clinc --output requests.json

The peer is the same encoder, under a classifier that is trained on all tasks at once.
"""

import argparse
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from common import write_results
from parts.routing_quality.peer import Peer
from parts.shares import auroc, percent

from peft_tcl import RoutedOutput, route_by_loss
from peft_tcl.bank.loading import load_bank
from peft_tcl.dialogue import load_out_of_scope, load_stream
from peft_tcl.dialogue.names import SPLITS
from peft_tcl.utils.options import overridden


def refusals(inside: torch.Tensor, outside: torch.Tensor, thresholds: dict[str, float]) -> dict[str, Any]:
    """From the costs of requests in and out of scope."""
    thresholds = {"keeping_95_of_these": inside.quantile(0.95).item(), **thresholds}
    return {"auroc": auroc(outside, inside)} | {
        name: {"kept": percent(inside <= limit), "refused": percent(outside > limit)}
        for name, limit in thresholds.items()
    }


def trust(confidence: torch.Tensor, is_right: torch.Tensor) -> dict[str, float]:
    """The calibration error is the mean gap between confidence and accuracy, in 15 bins of equal width."""
    gaps = (15 * confidence).long().clamp(max=14).bincount(confidence - is_right.float())
    return {
        "auroc": auroc(confidence[is_right], confidence[~is_right]),
        "calibration_error": round(gaps.abs().sum().item() / len(confidence), 4),
        "right_among_the_surest_90": percent(is_right[confidence >= confidence.quantile(0.1)]),
    }


def requests(args: argparse.Namespace) -> dict[str, Any]:
    model, tokenizer = load_bank(args.bank)
    stream = load_stream("clinc150", args.data_dir, tasks=model.task_names)
    data = {split: [row for own in stream.values() for row in own[split]] for split in SPLITS}
    rows, unrelated = data[args.split], load_out_of_scope(args.data_dir, args.split)
    prompts = [row["prompt"] for row in rows]

    def route(prompts: list[str], tokens: int = 0) -> list[RoutedOutput]:
        return route_by_loss(model, tokenizer, prompts, max_new_tokens=tokens, progress=True)

    def costs(outputs: list[RoutedOutput]) -> torch.Tensor:
        return torch.tensor([min(out.scores.values()) for out in outputs])

    def are(column: str, found: Iterable[str | None]) -> torch.Tensor:
        return torch.tensor([each == row[column] for each, row in zip(found, rows, strict=True)])

    outputs = route(prompts, tokens=10)
    right_task = are("task", (out.task for out in outputs))
    is_right = right_task & are("completion", (out.text for out in outputs))
    results = {"requests": len(rows), "out_of_scope": len(unrelated)}
    results["ours"] = {
        "right_task": percent(right_task),
        "right_intent": percent(is_right),
        "passes_a_request": fmean(len(out.losses) for out in outputs),
        "no_match": refusals(costs(outputs), costs(route(unrelated)), {"own_threshold": 0.0}),
        "confidence": trust(torch.tensor([out.confidence for out in outputs]), is_right),
    }
    with overridden(model.active_peft_config, router_encoder=None):
        outputs = route(prompts)
        results["by_words"] = {
            "right_task": percent(are("task", (out.task for out in outputs))),
            "no_match": refusals(costs(outputs), costs(route(unrelated)), {}),
        }
    peer = Peer(data["train"], data["validation"])
    chances, named = peer.chances(prompts).max(1)
    results["peer"] = peer.accuracy(rows) | {
        "no_match": refusals(-chances, -peer.chances(unrelated).amax(1), {}),
        "confidence": trust(chances, are("completion", (peer.intents[index] for index in named))),
    }
    return results


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bank", required=True, help="a bank trained on CLINC150")
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--split", choices=("validation", "test"), default="test")


def run(args: argparse.Namespace) -> None:
    write_results(args.output, args.run, requests(args))
