"""Write `flags.json` from the real parsers. Run it after a change to any flag: `python -m peft_tcl_launcher`."""

from __future__ import annotations

import argparse
import json

from peft_tcl import __version__
from peft_tcl.cli.app import build_parsers

from . import FLAGS_FILE, library_versions

DEFAULT_GROUPS = ("positional arguments", "options")


def described_flags() -> str:
    parser, commands = build_parsers()
    spec = {
        "description": parser.description,
        "version": f"peft-tcl {__version__}",
        "libraries": library_versions(),
        "commands": {name: _described_command(command) for name, command in commands.items()},
    }
    return json.dumps(spec).replace('{"names"', '\n{"names"') + "\n"  # a line for each flag


def _described_command(parser: argparse.ArgumentParser) -> dict[str, object]:
    titles = {action: group.title for group in parser._action_groups for action in group._group_actions}
    arguments = [
        _described_argument(action) | ({} if titles[action] in DEFAULT_GROUPS else {"group": titles[action]})
        for action in parser._actions
        if action.dest != "help"
    ]
    return {"description": parser.description, "usage": parser.usage, "arguments": arguments}


def _described_argument(action: argparse.Action) -> dict[str, object]:
    """The keywords for `add_argument`, with its `names`."""
    options: dict[str, object] = {"names": action.option_strings or [action.dest], "help": action.help}
    if action.nargs == 0:
        return options | {"action": "store_true"}
    options |= {"nargs": action.nargs, "metavar": action.metavar, "choices": action.choices and list(action.choices)}
    if action.option_strings:
        options |= {"dest": action.dest, "required": action.required or None}
    if "%(default)" in (action.help or ""):
        options["default"] = action.default
    options["is_number"] = _takes_only_numbers(action) or None
    return {key: value for key, value in options.items() if value is not None}


def _takes_only_numbers(action: argparse.Action) -> bool:
    def takes(text: str) -> bool:
        try:
            action.type(text)  # type: ignore[misc, operator]
        except (ValueError, argparse.ArgumentTypeError):
            return False
        return True

    return action.type is not None and takes("1") and not takes("text")


if __name__ == "__main__":
    FLAGS_FILE.write_text(described_flags())
