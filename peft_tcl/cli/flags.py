"""Flags that several commands share, so that each means the same everywhere."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any

from accelerate import PartialState
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..bank.loading import is_hub_id, load_bank
from ..bank.placement import fsdp_is_launched
from ..bank.quantizing import INT8, halve_weights, keeps_base
from ..bank.tasks import require_bank
from ..dialogue.names import MODES, SCORERS, STATEFUL, STREAMS
from ..formats.state_tracking.dialogues import Dialogue
from ..generation.confidence import MIN_CONFIDENCE
from ..generation.options import default_new_tokens
from ..tuners.sharding import check_fsdp_settings, shard_base
from . import devices

SOURCE_HELP = (
    f"a stream ({', '.join(STREAMS)}); chat logs or prompts in a JSON Lines, JSON, CSV, TSV, Parquet, Excel or Rasa "
    "YAML file, compressed or not; a folder with one file for each task; a Hub dataset id; or - for JSON Lines on "
    "standard input"
)
COLUMNS = ("task", "prompt", "completion")
SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def at_least(minimum: float | None, kind: type = int, exclusive: bool = False) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not math.isfinite(value):
            raise ArgumentTypeError(f"must be a finite number; got {text}")
        if minimum is not None and (value < minimum or (exclusive and value == minimum)):
            raise ArgumentTypeError(f"must be {'above' if exclusive else 'at least'} {minimum}; got {text}")
        return value

    return number


def share(text: str) -> float:
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= value <= 1:
        raise ArgumentTypeError(f"must be from 0 to 1, as 0.05, or a percentage, as 5%; got {text}")
    return value


def boolean(text: str) -> bool:
    if text.lower() not in SWITCH:
        raise ArgumentTypeError(f"must be true or false; got {text}")
    return SWITCH[text.lower()]


count = at_least(1)
positive = at_least(0, float, exclusive=True)


def add_bank(parser: ArgumentParser, encoder: str = "the same for the router's encoder, or none to do without") -> None:
    parser.add_argument("bank", metavar="BANK", help="the folder of a saved bank")
    parser.add_argument("--model", help="the base model, if it is no longer where the bank has it")
    parser.add_argument("--router-encoder", metavar="NAME", help=encoder)
    devices.add_arguments(parser)


def add_quantize(parser: ArgumentParser) -> None:
    parser.add_argument("--quantize", choices=[INT8], help="round the base model, as `serve --quantize` does")


def load_as_served(source: str, args: Namespace) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    """For many answers, and no training."""
    model, tokenizer = load(source, args, args.quantize)
    if keeps_base(require_bank(model).config):
        halve_weights(model.get_base_model())
    return model, tokenizer


def load(source: str, args: Namespace, quantize: str | None = None) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    if fsdp_is_launched():
        check_fsdp_settings()
    encoder = ... if args.router_encoder is None else args.router_encoder
    placement = devices.placement(args)
    model, tokenizer = load_bank(source, args.model, router_encoder=encoder, quantize=quantize, **placement)
    if fsdp_is_launched():
        shard_base(model, PartialState(cpu=devices.on_cpu(args)).device)
    return model, tokenizer


def check_changeable(bank: str) -> None:
    if is_hub_id(bank):
        raise ValueError(f"{bank} is no folder to change in place. Pass --output-dir if it is a Hub id.")


def add_fallback(parser: ArgumentParser) -> None:
    parser.add_argument("--fallback", choices=["base"], help="let the base model answer what no task claims")


def add_min_confidence(parser: ArgumentParser) -> None:
    described = f"withhold a call with less confidence; 0 withholds none (default: {MIN_CONFIDENCE})"
    parser.add_argument("--min-confidence", type=float, default=MIN_CONFIDENCE, metavar="P", help=described)


def add_unconstrained(parser: ArgumentParser) -> None:
    parser.add_argument("--unconstrained", action="store_true", help="do not hold calls to the task's schemas")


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
    add_columns(parser, (*COLUMNS, "messages"))


def add_generation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("routing and generation")
    group.add_argument("--exact", action="store_true", help="route by the model's loss under every task")
    group.add_argument("--max-candidates", type=count, metavar="N", help="the most tasks to run for a close call")
    group.add_argument("--threshold", type=float, help="no task matches a best score above this (0: the bank's own)")
    group.add_argument(
        "--max-new-tokens", type=at_least(0), metavar="N", help="the longest reply (default: 128); 0 gives none"
    )
    group.add_argument("--num-beams", type=count, default=1, metavar="N", help="beams (default: 1, greedy)")


def add_scorer(parser: ArgumentParser) -> None:
    parser.add_argument("--scorer", choices=SCORERS, help="add the dialogue metrics (default for a stream: strict)")


def scorer_for(args: Namespace, example: Mapping[str, object] | Dialogue) -> str | None:
    """The scorer that was asked for, or else the strict one if this example is from a stream or a dialogue."""
    if isinstance(example, Dialogue):
        return args.scorer or "strict"
    if "messages" in example and args.scorer:
        raise ValueError("--scorer is for the dialogue streams' examples, and not for chat logs. Leave it out.")
    is_dialogue = args.data in STREAMS or example.get("kind") in ("api", "response")
    return args.scorer or ("strict" if is_dialogue else None)


def routing_options(args: Namespace) -> dict[str, Any]:
    if args.mode == STATEFUL and (args.exact or args.max_candidates or args.num_beams != 1):
        raise ValueError("--exact, --max-candidates and --num-beams do not apply to --mode stateful. Leave them out.")
    options = {"exact": args.exact, "max_candidates": args.max_candidates, "threshold": args.threshold}
    return {key: value for key, value in options.items() if value is not None}


def generation_options(args: Namespace, model: PeftModel) -> dict[str, Any]:
    tokens = default_new_tokens(model, 128) if args.max_new_tokens is None else args.max_new_tokens
    return {"max_new_tokens": tokens, "num_beams": args.num_beams}
