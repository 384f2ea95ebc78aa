"""Let a saved bank's tasks be routed by meaning, from a sample of their prompts and without training.

peft-tcl prototypes bank --data sample.jsonl
peft-tcl prototypes bank --data logs/ --router-encoder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from ..bank.files import check_new_folder, copy_tokenizer
from ..bank.loading import load_tokenizer, locate, open_bank
from ..bank.prototypes import encoders_of
from ..bank.saving import save_bank
from ..chat.prompts import PromptFormat, prompt_messages
from ..dialogue.names import STREAMS
from ..formats.state_tracking.dialogues import Dialogue
from ..routing.prototypes import replace_prototypes
from ..routing.turns import user_turns
from ..utils.locks import locked
from . import devices, flags
from .output import Result, printable
from .sources import load_tasks, request_in


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser, "the encoder to use (default: the bank's, or else the usual one)")
    parser.add_argument("--data", required=True, metavar="SOURCE", help=f"the prompts, from {flags.SOURCE_HELP}")
    parser.add_argument("--output-dir", metavar="DIR", help="save the result as a new bank, and leave BANK as it is")
    flags.add_data_options(parser)


def run(args: Namespace) -> Result:
    if not args.output_dir:
        flags.check_changeable(args.bank)
    if args.dtype not in (None, "auto", "float32"):
        raise ValueError("This command runs only the router's encoder, which is always in float32. Leave --dtype out.")
    device = devices.placement(args)["device"]
    folder = locate(args.bank)
    output = args.output_dir or args.bank
    tasks = load_tasks(args.data, args, {"train": args.max_examples}, required=("task", "prompt"))
    with nullcontext() if args.output_dir else locked(folder), locked(output):
        if args.output_dir:
            check_new_folder(output)
        saved = open_bank(folder)
        bank = saved.bank
        config = saved.bank.config
        if args.data in STREAMS and not args.tasks:
            tasks = {task: splits for task, splits in tasks.items() if task in bank.manifest.tasks} or tasks
        unknown = [task for task in tasks if task not in bank.manifest.tasks]
        if unknown:
            raise ValueError(f"Unknown task {unknown[0]!r}. The bank has {bank.manifest.tasks}; choose with --tasks.")
        revision = None if args.model else config.revision
        tokenizer = load_tokenizer(folder, args.model or config.base_model_name_or_path, revision)
        PromptFormat.saved_in(bank, tokenizer)  # which refuses another tokenizer
        requests = {task: [_turns(row, task) for row in splits["train"]] for task, splits in tasks.items()}
        bank.shared.to(device)  # where the encoder then runs
        replace_prototypes(bank, tokenizer, requests, args.router_encoder)
        if args.output_dir:
            copy_tokenizer(folder, Path(output))
        save_bank(saved, output)
    lacking = [task for task in bank.task_names if task not in encoders_of(bank.manifest)]
    lines = [f"{len(tasks)} task(s) of the bank in {output} have new prototypes, from {config.router_encoder}."]
    lines += [f"{lacking} have none yet, and are told apart by their words alone."] if lacking else []
    data = {"bank": output, "router_encoder": config.router_encoder, "tasks": list(tasks), "lacking": lacking}
    return Result(data, map(printable, lines))


def _turns(row: Dialogue | Mapping[str, str], task: str) -> list[str]:
    if isinstance(row, Dialogue):
        return [user.text for user, _ in row.exchanges()]
    return user_turns(prompt_messages(request_in(row), f"A prompt of {task!r}"))
