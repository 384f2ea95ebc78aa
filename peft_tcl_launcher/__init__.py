"""The `peft-tcl` command. It answers `--help` and mistakes in the flags at once, and hands all else to `peft_tcl.cli`.

Importing `peft_tcl` has to register its tuners with PEFT, which takes seconds. So this package stands apart from it,
and knows the flags from `flags.json`, which `python -m peft_tcl_launcher` writes from the real parsers.
"""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any

FLAGS_FILE = Path(__file__).with_name("flags.json")
LIBRARIES = ("peft", "transformers")  # whose dataclasses give flags to the `OPEN_COMMANDS`
OPEN_COMMANDS = ("train", "benchmark")  # which other packages' methods add to


def main() -> int:
    check(sys.argv[1:])
    from peft_tcl.cli import main

    return main()


def check(argv: Sequence[str]) -> None:
    """Exit with the help or the error that the real parser would give, where that is known. Otherwise return."""
    spec = json.loads(FLAGS_FILE.read_bytes())
    parser = argparse.ArgumentParser(prog="peft-tcl", description=spec["description"])
    parser.add_argument("--version", action="version", version=spec["version"])
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in spec["commands"].items():
        subparsers.add_parser(
            name,
            help=command["description"].partition("\n")[0],
            description=command["description"],
            usage=command["usage"],
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
    if not argv or argv[0] not in spec["commands"]:
        parser.parse_args(argv)
        return

    name, *words = argv
    words = with_hyphens(words)
    if any(word.partition("=")[0] in ("--config", "--help-all") for word in words):
        return
    if name in OPEN_COMMANDS and not _has_stock_flags(spec["libraries"]):
        return
    _add_arguments(subparsers.choices[name], spec["commands"][name]["arguments"])
    subparsers.choices[name].parse_intermixed_args(words)


def with_hyphens(words: Sequence[str]) -> list[str]:
    """`--learning_rate`, as Transformers' scripts spell it, becomes `--learning-rate`."""
    end = words.index("--") if "--" in words else len(words)
    flags = [re.sub(r"^--\w+(?==|$)", lambda flag: flag[0].replace("_", "-"), word) for word in words[:end]]
    return [*flags, *words[end:]]


def library_versions() -> dict[str, str]:
    """As far as their flags can differ."""
    return {name: ".".join(version(name).split(".")[:2]) for name in LIBRARIES}


def _has_stock_flags(libraries: dict[str, str]) -> bool:
    return library_versions() == libraries and not entry_points(group="peft_tcl.methods")


def _add_arguments(parser: argparse.ArgumentParser, arguments: list[dict[str, Any]]) -> None:
    titles = dict.fromkeys(options["group"] for options in arguments if "group" in options)
    groups = {title: parser.add_argument_group(title) for title in titles}
    for options in arguments:
        group = groups.get(options.pop("group", None), parser)
        if options.get("help") == argparse.SUPPRESS:
            options["help"] = argparse.SUPPRESS  # which argparse knows by its identity
        if options.pop("is_number", False):
            options["type"] = number
        group.add_argument(*options.pop("names"), **options)


def number(text: str) -> str:
    """Only the real parser knows each flag's range."""
    float(text.removesuffix("%"))
    return text
