"""On validation prompts: accuracy and cost for a grid of the shortlist's settings, and the confidence's constants.

python benchmarks/routing_quality.py tuning --bank runs/clinc --data clinc150 --output tuning.json

The model is run once, for the widest shortlist of the grid; each setting then reads the losses that it would have had.
`--router-encoder none` does the same for routing by words alone.
"""

import argparse
from itertools import product

import torch
import torch.nn.functional as F
from common import write_results

from peft_tcl import load_bank, route_by_loss
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import load_out_of_scope, load_stream
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.ngrams import NgramSketches
from peft_tcl.routing.router import Router
from peft_tcl.routing.score_fusion import NATS_A_SCORE
from peft_tcl.routing.shortlist import combine, shortlist

MARGINS = (1.0, 2.0, 3.0, 4.0, 6.0)
CANDIDATES = (2, 3, 4)
MODEL_WEIGHTS = (0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 1000.0)  # the last leaves the choice within the shortlist to the model
ODDS = (1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 6.0, 8.0)
NO_TASK = (0.25, 0.5, 0.75, 1.0, 1.5)
POWERS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0)


def fit_confidence(
    model, tokenizer, rows: list[dict], scores: torch.Tensor, unrelated: torch.Tensor, new_tokens: int
) -> dict:
    """The constants with the least log loss: the task's for routing alone, and then the reply's.

    `unrelated` are the scores of requests that are out of scope.
    """
    tasks = [model.task_names[index] for index in scores.argmin(1)]
    replies = Generator(Router(model, tokenizer)).respond(
        [row["prompt"] for row in rows], tasks, max_new_tokens=new_tokens
    )
    task_is_right = torch.tensor([task == row["task"] for task, row in zip(tasks, rows, strict=True)]).float()
    reply_is_right = torch.tensor([each.text == row["completion"] for each, row in zip(replies, rows, strict=True)])
    likelihoods = torch.tensor([each.likelihood for each in replies])
    chances, targets = {}, F.pad(task_is_right, (0, len(unrelated)))
    for odds, none in product(ODDS, NO_TASK if len(unrelated) else [torch.inf]):
        with_none = F.pad(torch.cat([scores, unrelated]), (0, 1), value=none)
        chances[f"{odds}, no task at {none}"] = (-odds * with_none).softmax(1)[:, :-1].amax(1).clamp(max=1 - 1e-6)
    by_odds = {key: round(F.binary_cross_entropy(each, targets).item(), 4) for key, each in chances.items()}
    best, is_right = chances[min(by_odds, key=by_odds.get)][: len(rows)], task_is_right * reply_is_right
    by_power = {power: F.binary_cross_entropy(best * likelihoods**power, is_right).item() for power in POWERS}
    return {"right_reply": 100 * is_right.mean().item(), "log_loss_by_odds": by_odds, "log_loss_by_power": by_power}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bank", required=True)
    parser.add_argument("--data", required=True, help="the stream that the bank learned")
    parser.add_argument("--data-dir", help="where the corpus is (default: download it)")
    parser.add_argument("--router-encoder", default=...)
    parser.add_argument("--max-examples", type=int, help="validation prompts for each task")
    parser.add_argument("--max-new-tokens", type=int, default=10)


def run(args: argparse.Namespace) -> None:
    model, tokenizer = load_bank(args.bank, router_encoder=args.router_encoder)
    names = model.task_names
    stream = load_stream(args.data, args.data_dir, tasks=names, max_examples=args.max_examples)
    rows = [row for splits in stream.values() for row in splits["validation"]]
    prompts, gold = [row["prompt"] for row in rows], torch.tensor([names.index(row["task"]) for row in rows])

    alone = route_by_loss(model, tokenizer, prompts, max_new_tokens=0, max_candidates=1)
    scores, unseen = (
        torch.tensor([list(out.scores.values()) for out in alone]),
        NgramSketches.of(require_bank(model)).unseen_tokens,
    )
    lengths = torch.tensor([[len(ids)] for ids in tokenizer(prompts, add_special_tokens=False)["input_ids"]])
    costs = scores * (NATS_A_SCORE if model.active_peft_config.router_encoder else lengths)
    widest = {"shortlist_margin": max(MARGINS), "max_candidates": max(CANDIDATES)}
    outputs = route_by_loss(model, tokenizer, prompts, max_new_tokens=0, progress=True, **widest)
    losses = torch.tensor([[out.losses.get(name, torch.nan) for name in names] for out in outputs])

    def accuracy(scores: torch.Tensor) -> float:
        return round(100 * (scores.argmin(1) == gold).float().mean().item(), 2)

    grid = []
    for margin, candidates in product(MARGINS, CANDIDATES):
        wanted = shortlist(costs, margin, candidates)
        known = losses.masked_fill(~wanted, torch.nan)
        by_weight = {weight: accuracy(combine(scores, known, unseen, weight)) for weight in MODEL_WEIGHTS}
        passes = round(wanted.sum().item() / len(prompts), 3)
        grid.append({"margin": margin, "max_candidates": candidates, "passes": passes, "accuracy": by_weight})
    has_unrelated = args.data == "clinc150" and model.active_peft_config.router_encoder
    others = load_out_of_scope(args.data_dir, "validation") if has_unrelated else []
    defaults = route_by_loss(model, tokenizer, [*prompts, *others], max_new_tokens=0)
    settled, unrelated = torch.tensor([list(out.scores.values()) for out in defaults]).tensor_split([len(prompts)])
    results = {"prompts": len(prompts), "without_the_model": accuracy(scores), "default": accuracy(settled)}
    results["confidence"] = fit_confidence(model, tokenizer, rows, settled, unrelated, args.max_new_tokens)
    write_results(args.output, args.run, results | {"grid": grid})
