"""Parse the command line, run one command, and print its result."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from types import ModuleType

from safetensors import SafetensorError
from transformers.utils.logging import set_tqdm_hook

from peft_tcl_launcher import with_hyphens

from .. import __version__
from ..methods import register_installed_methods
from . import (
    benchmark,
    calibrate,
    chat,
    check,
    correct,
    data,
    demo,
    evaluate,
    export,
    generate,
    info,
    prototypes,
    score,
    serve,
    tasks,
    traffic,
    train,
)
from .config_file import flags_in
from .output import Result, as_json

# Each module has `add_arguments(parser)` and `run(args) -> Result`. Its docstring is its help.
COMMANDS: dict[str, ModuleType] = {
    "demo": demo,
    "train": train,
    "check": check,
    "calibrate": calibrate,
    "correct": correct,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "traffic": traffic,
    "export": export,
    "evaluate": evaluate,
    "benchmark": benchmark,
    "data": data,
    "score": score,
    "info": info,
    "tasks": tasks,
    "prototypes": prototypes,
}


def build_parsers(only: str | None = None) -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and each command's own. `only` spares the others' imports."""
    parser = argparse.ArgumentParser(
        prog="peft-tcl", description="Teach a language model one task after another, and answer without a task id."
    )
    parser.add_argument("--version", action="version", version=f"peft-tcl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would stop working once a later flag shared it
        )
        if only in (None, name):
            module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--config", metavar="FILE", help="YAML with flags as keys; the command line overrides it")
    return parser, commands.choices


def parse(argv: Sequence[str]) -> argparse.Namespace:
    command = list(argv[:1])
    rest = list(argv[1:])
    parser, subparsers = build_parsers("".join(command))
    if not command or command[0] not in COMMANDS:
        return parser.parse_args(argv)
    subparser = subparsers[command[0]]
    rest = with_hyphens(rest)
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    config = finder.parse_known_args(rest)[0].config
    # The trailing --config keeps a list in the file from swallowing the positional arguments that follow.
    from_file = [*flags_in(config, subparser, rest), "--config", config] if config else []
    # Intermixed, so that prompts may come after flags.
    return subparser.parse_intermixed_args([*from_file, *rest], argparse.Namespace(command=command[0]))


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    """Standard output is for results, and Transformers' bars for loading and saving weights are noise."""
    logger = logging.getLogger("peft_tcl")
    handler = logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    hook = set_tqdm_hook(lambda make_bar, args, options: make_bar(*args, **{**options, "disable": True}))
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        set_tqdm_hook(hook)
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `peft-tcl` with these arguments, and return its exit status."""
    status = 0
    register_installed_methods()
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        with _progress_on_stderr():
            result: Result = COMMANDS[args.command].run(args)
        status = result.status
        if os.environ.get("RANK", "0") == "0":
            lines = [as_json(result.data)] if args.json and result.data is not None else result.lines
            sys.stdout.writelines(f"{line}\n" for line in lines)
            sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`; Python would complain again as it closes the stream
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, FloatingPointError, ImportError, SafetensorError) as error:
        print(f"peft-tcl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
