"""Commands as they are printed, so that they run when they are pasted into a shell."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable


def command_line(command: str, *arguments: object, **flags: object) -> str:
    """A `peft-tcl` command, whatever its positional `arguments` and the values of its `flags` begin with or hold.

    >>> command_line("tasks rollback", "bank", "-x", to=2)
    'peft-tcl tasks rollback --to=2 -- bank -x'
    """
    positional = [str(each) for each in arguments]
    options = [(f"--{name.replace('_', '-')}", str(value)) for name, value in flags.items()]
    if any(word.startswith("-") for word in [*positional, *(value for _, value in options)]):
        words = [*map("=".join, options), "--", *positional]
    else:
        words = [*positional, *(word for option in options for word in option)]
    return f"peft-tcl {command} {quoted(words)}"


def quoted(words: Iterable[str]) -> str:
    """As `shlex.join`, but on one line and with nothing that a terminal would act on."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    plain = [char if char.isprintable() and char not in "\\'" else _in_octal(char) for char in word]
    return f"$'{''.join(plain)}'"


def _in_octal(char: str) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
