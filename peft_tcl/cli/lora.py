"""`tasks import` of a stock LoRA, which also starts a bank where there is none."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from peft import LoraConfig

from ..bank.files import check_new_folder, has_tokenizer, holds_adapter
from ..bank.loading import load_tokenizer, locate, new_bank, own_tokenizer
from ..bank.saving import save_bank
from ..methods import METHODS
from ..routing.importing import import_lora
from ..utils.locks import locked
from . import devices, flags
from .output import Result, printable
from .sources import read_rows, request_in

METHOD = "tcl-lora"


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("importing a stock LoRA")
    group.add_argument("--data", metavar="SOURCE", help="a sample of its prompts or conversations, for the router")
    group.add_argument("--model", help="the base model (default: the bank's, or for a new bank the LoRA's)")
    group.add_argument("--router-encoder", metavar="NAME", help="the router's encoder, or none")
    flags.add_columns(parser, ("task", "prompt", "messages"))
    devices.add_arguments(parser)


def run(args: Namespace, config: LoraConfig) -> Result:
    if not args.data or len(args.names) > 1:
        raise ValueError(f"{args.source} is a stock LoRA. Give it one name, and a sample of its prompts as --data.")
    name = args.names[0] if args.names else Path(args.source).resolve().name
    output = args.output_dir or args.bank
    rows = read_rows(args.data, args, required=("prompt",))
    if len(named := {row.get("task") for row in rows}) > 1:
        if name not in named:
            raise ValueError(f"{args.data} has the prompts of several tasks, and none is {name!r}. Name the task.")
        rows = [row for row in rows if row["task"] == name]
    with locked(output):
        if args.output_dir or not holds_adapter(output):
            check_new_folder(output)
        if args.output_dir or holds_adapter(output):
            model, tokenizer = flags.load(args.bank, args)
        elif base := args.model or config.base_model_name_or_path:
            chosen = {"router_encoder": args.router_encoder} if args.router_encoder else {}
            model, tokenizer = new_bank(base, METHODS[METHOD].make_config(**chosen), METHOD, **devices.placement(args))
            if has_tokenizer(folder := locate(args.source)):  # which has the template that it was trained with
                tokenizer = load_tokenizer(folder, base)
        else:
            raise ValueError(f"{args.source} does not name its base model. Pass --model.")
        import_lora(model, tokenizer, name, args.source, map(request_in, rows))
        save_bank(model, output, own_tokenizer(tokenizer))
    tasks = model.task_names
    return Result({"bank": output, "tasks": tasks}, [printable(f"The bank in {output} has the tasks {tasks}.")])
