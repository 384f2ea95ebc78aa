"""Write each task of a bank of LoRA tasks as a stock adapter, with the template and the router beside them.

peft-tcl export bank --format peft --output-dir loras   # for PEFT and vLLM
peft-tcl export bank --format gguf --output-dir ggufs   # for llama.cpp
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..serving.export import export_bank
from ..utils.shell import quoted
from .output import Result, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bank", metavar="BANK", help="the folder or Hub id of a saved bank")
    parser.add_argument("--format", choices=("peft", "gguf"), default="peft", help="(default: peft)")
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="a new folder, or an export to replace")
    parser.add_argument("--model", help="the base model, if it is no longer where the bank has it")


def run(args: Namespace) -> Result:
    try:
        adapters = export_bank(args.bank, args.output_dir, args.format, args.model)
    except ModuleNotFoundError as error:
        raise ImportError(f"This format needs {error.name}. Install the extra: pip install 'peft-tcl[gguf]'") from error
    paths = {each["name"]: str(Path(args.output_dir, each["path"])) for each in adapters.values()}
    if args.format == "gguf":
        engine = "llama-server"
        flags = ["--lora-init-without-apply", "--lora", ",".join(paths.values())]
    else:
        rank = max(8, *(1 << (each["rank"] - 1).bit_length() for each in adapters.values()))
        engine = "vllm serve"
        flags = ["--enable-lora", "--max-lora-rank", str(rank), "--max-loras", str(min(len(paths), 16))]
        flags += ["--lora-modules", *(f"{name}={path}" for name, path in paths.items())]
    rows = [[task, each["rank"], paths[each["name"]]] for task, each in adapters.items()]
    lines = [
        table(["task", "rank", "adapter"], rows),
        "",
        f"Give `{engine}` these flags:",
        quoted(flags),
    ]
    return Result({"output_dir": args.output_dir, "adapters": adapters, "engine_flags": flags}, lines)
