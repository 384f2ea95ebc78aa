"""The `peft-tcl` command."""

from .app import main

__all__ = ["main"]
