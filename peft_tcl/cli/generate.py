"""Route prompts to their tasks, and answer them.

peft-tcl generate bank "I need a cab at five"
peft-tcl generate bank --data prompts.csv --json
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from accelerate import Accelerator

from ..bank.tasks import require_bank
from ..chat.prompts import Prompt
from ..dialogue.names import SPLITS, STREAMS
from ..generation.api import route_by_loss
from ..generation.dispatch import Dispatcher
from ..generation.generator import Generator
from ..routing.router import Router
from . import devices, flags
from .output import Result, printable
from .sources import load_tasks, read_rows, request_in


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="default: one on each line of standard input")
    parser.add_argument("--data", metavar="SOURCE", help=f"take the prompts from {flags.SOURCE_HELP}")
    parser.add_argument("--split", choices=SPLITS, default="test", help="of a stream or Hub dataset (default: test)")
    parser.add_argument("--task", help="answer under this task, and do not route")
    flags.add_generation(parser)
    flags.add_fallback(parser)
    flags.add_min_confidence(parser)
    flags.add_unconstrained(parser)
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    accelerator = Accelerator(cpu=devices.on_cpu(args))
    prompts = _prompts(args, accelerator)
    model, tokenizer = flags.load(args.bank, args)
    options = flags.generation_options(args, model)
    shared: dict[str, Any] = {"accelerator": accelerator, "progress": len(prompts) > 32}
    rows: list[dict[str, Any]]
    if args.task is not None:
        require_bank(model).index_of(args.task)
        router = Router(model, tokenizer, **shared)
        generator = Generator(router)
        generation, new_tokens = generator.options(options)
        dispatcher = Dispatcher(generator)
        jobs = [dispatcher.job_under(args.task, prompt) for prompt in router.encode(prompts, new_tokens)]
        rows = [{"task": args.task, "text": "", "message": None, "finish_reason": None} for _ in jobs]
        ended = dispatcher.run(jobs if new_tokens else [], generation, 32, not args.unconstrained, args.min_confidence)
        for row, (_, (first, *_)) in zip(rows, ended, strict=False):
            row.update(text=first.text, message=first.message, finish_reason=first.finish_reason)
    else:
        options |= {**flags.routing_options(args), "constrained": not args.unconstrained, "fallback": args.fallback}
        keys = ("task", "text", "message", "finish_reason", "confidence", "margin", "scores", "losses")
        outputs = route_by_loss(model, tokenizer, prompts, min_confidence=args.min_confidence, **shared, **options)
        rows = [{key: getattr(out, key) for key in keys} for out in outputs]
    unrouted = [_shown(row) if row.get("scores") == {} else f"(no match) {_shown(row)}".rstrip() for row in rows]
    lines = [
        printable(f"[{row['task']}] {_shown(row)}" if row["task"] else line)
        for row, line in zip(rows, unrouted, strict=True)
    ]
    return Result([{"prompt": prompt, **row} for prompt, row in zip(prompts, rows, strict=True)], lines)


def _shown(row: dict[str, Any]) -> str:
    message = row["message"] or {}
    calls = ["{name}({arguments})".format(**call["function"]) for call in message.get("tool_calls", ())]
    return " ".join(filter(None, [row["text"], *calls, message.get("refusal")]))


def _prompts(args: Namespace, accelerator: Accelerator) -> Sequence[Prompt]:
    if accelerator.num_processes > 1 and (args.data == "-" or not (args.data or args.prompts)):
        raise ValueError("Several processes cannot share standard input. Pass the prompts, or a file as --data.")
    if args.data and args.prompts:
        raise ValueError("There are prompts both on the command line and in --data. Pass one of the two.")
    if args.data and (args.data in STREAMS or args.tasks or args.max_examples):
        tasks = load_tasks(args.data, args, {args.split: args.max_examples})
        return [request_in(row) for splits in tasks.values() for row in splits[args.split]]
    if args.data:
        return list(map(request_in, read_rows(args.data, args, required=("prompt",), split=args.split)))
    prompts = args.prompts or ([] if sys.stdin.isatty() else [line.strip() for line in sys.stdin if line.strip()])
    if not prompts:
        raise ValueError("There is no prompt. Give some after the bank, with --data, or on standard input.")
    return prompts
