"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from ..dialogue.names import MODES, STREAMS
from ..routing.generation import default_new_tokens

SOURCE_HELP = (
    f"a stream ({', '.join(STREAMS)}); a JSON Lines, JSON, CSV, TSV or Parquet file; a folder with one file for each "
    "task; a Hub dataset id; or - for JSON Lines on standard input"
)
COLUMNS = ("task", "prompt", "completion")


def at_least(minimum: float, kind: type = int, exclusive: bool = False) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not minimum <= value < float("inf") or (exclusive and value == minimum):
            raise ArgumentTypeError(f"must be {'above' if exclusive else 'at least'} {minimum}; got {text}")
        return value

    return number


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"must be true or false; got {text}")
    return text.lower() == "true"


count = at_least(1)
positive = at_least(0, float, exclusive=True)

# Flag: (the field that it sets, its type, its help).
TRAINING = {
    "--epochs": ("num_train_epochs", positive, "epochs for each task (default: 3, or more for a small task)"),
    "--max-steps": ("max_steps", count, "steps for each task, in place of --epochs"),
    "--learning-rate": ("learning_rate", positive, "the peak learning rate"),
    "--lr-scheduler-type": ("lr_scheduler_type", str, "linear, constant, cosine or another of Transformers' schedules"),
    "--batch-size": ("per_device_train_batch_size", count, "examples in a batch"),
    "--gradient-accumulation-steps": ("gradient_accumulation_steps", count, "batches in a step"),
    "--max-length": ("max_length", count, "tokens in an example; a longer one loses the start of its prompt"),
    "--prompt-loss-weight": ("prompt_loss_weight", at_least(0, float), "the weight of prompt tokens in the loss"),
    "--orthogonal-updates": ("orthogonal_updates", boolean, "true takes Muon-style steps on a TWA's projections"),
    "--memory-size": ("memory_size", count, "examples kept of all old tasks, by a method that keeps some"),
    "--memory-sampling": ("memory_sampling", str, "metaltds: uncertainty (default) or random"),
    "--meta-steps": ("meta_steps", at_least(0), "metaltds: meta steps after each task; 0 for none"),
    "--meta-learning-rate": ("meta_learning_rate", positive, "metaltds: the rate of the meta stage's outer step"),
    "--meta-second-order": ("meta_second_order", boolean, "metaltds: true takes the gradient through the inner step"),
    "--sparsity-weight": ("sparsity_weight", at_least(0, float), "metaltds: the penalty on newly claimed units"),
    "--penalty-weight": ("penalty_weight", at_least(0, float), "l2, ewc, olora, sapt: the strength of the penalty"),
    "--fisher-examples": ("fisher_examples", count, "ewc: examples of a task that give its Fisher information"),
    "--pseudo-examples": ("pseudo_examples", count, "lamol: examples generated of each old task"),
    "--generator-steps": ("generator_steps", count, "sapt: steps that train a task's generator of prompts"),
}
TUNER = {
    "--bottleneck-size": ("bottleneck_size", count, "the adapters' inner width (default: 24; metaltds: 300)"),
    "--task-embedding-dim": ("task_embedding_dim", count, "the size of a task's embedding (default: 1)"),
    "--hypernetwork": ("hypernetwork", str, "affine, linear or none"),
    "--norm": ("norm", str, "pre or post"),
    "--sketch-size": ("sketch_size", at_least(0), "counters in a task's routing sketch; 0 keeps none"),
    "--capacity-limit": ("capacity_limit", at_least(0, float), "metaltds: the claimed share that opens a new adapter"),
    "--masks": ("masks", boolean, "metaltds: false lets all tasks share all of one adapter"),
    "--rank": ("rank", count, "lora, olora, sapt: the rank of a task's LoRA (default: 8)"),
    "--lora-alpha": ("lora_alpha", positive, "lora, olora, sapt: a LoRA is scaled by this over its rank"),
    "--pseudo-prompts": ("pseudo_prompts", count, "sapt: generated prompts that hold a task's attention in place"),
}
# The methods that read a field of `TRAINING`, where not all do.
ONLY_FOR = {
    **{field: ["metaltds"] for field, _, description in TRAINING.values() if description.startswith("metaltds:")},
    "memory_size": ["metaltds", "agem", "replay"],
    "penalty_weight": ["l2", "ewc", "olora", "sapt"],
    "fisher_examples": ["ewc"],
    "pseudo_examples": ["lamol"],
    "generator_steps": ["sapt"],
}


def add_bank(parser: ArgumentParser) -> None:
    parser.add_argument("bank", metavar="BANK", help="the folder of a saved bank")
    parser.add_argument("--model", help="the base model, if it is no longer where the bank has it")


def add_columns(parser: ArgumentParser, columns: tuple[str, ...] = COLUMNS) -> None:
    group = parser.add_argument_group("your own files")
    for name in columns:
        group.add_argument(f"--{name}-column", metavar="NAME", help=f"the column that holds the {name}")
    group.add_argument("--encoding", help="the text encoding, if not UTF-8, UTF-16 or Windows-1252")


def add_data_options(parser: ArgumentParser) -> None:
    """All that `sources.load_tasks` reads, but for the source itself."""
    group = parser.add_argument_group("data")
    group.add_argument("--data-dir", metavar="DIR", help="where a stream's corpus is (default: download it)")
    group.add_argument("--mode", choices=MODES, help="what a dialogue stream predicts (default: e2e)")
    group.add_argument("--tasks", nargs="+", metavar="TASK", help="only these tasks, in this order")
    group.add_argument("--max-examples", type=count, metavar="N", help="a seeded sample of at most N for each task")
    group.add_argument("--seed", type=at_least(0), default=42, help="seeds samples and training (default: 42)")
    add_columns(parser)


def add_training(parser: ArgumentParser) -> None:
    for title, flags in (("training (default: the method's)", TRAINING), ("a new bank's shape", TUNER)):
        group = parser.add_argument_group(title)
        for flag, (field, kind, description) in flags.items():
            group.add_argument(flag, dest=field, type=kind, metavar="VALUE", help=description)


def given(args: Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    """The fields of `TRAINING` or `TUNER` that the user set."""
    return {field: getattr(args, field) for field, _, _ in flags.values() if getattr(args, field) is not None}


def add_generation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("routing and generation")
    group.add_argument("--exact", action="store_true", help="route by the model's loss under every task")
    group.add_argument("--max-candidates", type=count, metavar="N", help="the most tasks to run for a close call")
    group.add_argument("--threshold", type=float, help="no task matches a prompt whose best score is above this")
    group.add_argument(
        "--max-new-tokens", type=at_least(0), metavar="N", help="the longest reply (default: 128); 0 gives none"
    )
    group.add_argument("--num-beams", type=count, default=1, metavar="N", help="beams (default: 1, greedy)")


def routing_options(args: Namespace) -> dict[str, Any]:
    options = {"exact": args.exact, "max_candidates": args.max_candidates, "threshold": args.threshold}
    return {key: value for key, value in options.items() if value is not None}


def generation_options(args: Namespace, model: Any) -> dict[str, Any]:
    tokens = default_new_tokens(model, 128) if args.max_new_tokens is None else args.max_new_tokens
    return {"max_new_tokens": tokens, "num_beams": args.num_beams}
