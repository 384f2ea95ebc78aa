"""Talk to a bank, and see each turn's task, margin and state.

peft-tcl chat bank
peft-tcl chat bank --tools functions.py

Type /state for the state of every task, /reset to start again, and /quit or Ctrl-D to leave.
Ctrl-C during a reply takes that turn back.
"""

from __future__ import annotations

import json
import re
import runpy
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path

from ..assistant import Assistant, Reply, State
from ..assistant.conversation import Backend
from ..assistant.functions import Function
from ..formats.state_tracking.calls import format_calls
from ..routing.tasks import Tasks
from . import flags
from .output import Result, as_json, printable

COMMANDS = "/state, /reset, /quit"


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_bank(parser)
    parser.add_argument(
        "--tools",
        "--backend",
        dest="backend",
        metavar="FILE",
        help="run this Python file, whose TOOLS lists the functions (or whose BACKEND maps intents to them)",
    )
    parser.add_argument(
        "--switch-cost", type=flags.at_least(0, float), metavar="NATS", help="the evidence it takes to change task"
    )
    parser.add_argument("--threshold", type=float, help="a message whose best score is above this starts no task")
    flags.add_fallback(parser)
    flags.add_min_confidence(parser)
    parser.add_argument("--max-new-tokens", type=flags.count, metavar="N", help="the longest reply (default: 128)")
    flags.add_unconstrained(parser)


def run(args: Namespace) -> Result:
    backend, tools = _functions(args.backend) if args.backend else (None, ())
    model, tokenizer = flags.load(args.bank, args)
    keys = ("switch_cost", "threshold", "fallback", "max_new_tokens", "min_confidence")
    options = {key: getattr(args, key) for key in keys}
    given = {key: value for key, value in options.items() if value is not None}
    assistant = Assistant(model, tokenizer, backend, tools=tools, constrained=not args.unconstrained, **given)
    print(printable(f"Tasks: {', '.join(model.task_names)}. Commands: {COMMANDS}."), file=sys.stderr)
    return Result(None, _session(assistant, args.json, Tasks.of(model).single_model))


def _functions(path: str) -> tuple[Backend | None, Iterable[Function]]:
    sys.path.insert(0, str(Path(path).resolve().parent))  # as `python FILE` does, for the modules beside it
    names = runpy.run_path(path)
    backend = names.get("BACKEND")
    tools = names.get("TOOLS")
    if not (isinstance(backend, Mapping) or (backend is None and isinstance(tools, list | tuple | Mapping))):
        raise ValueError(
            f"{path} has no BACKEND and no TOOLS. Define TOOLS there as a list of functions or, for a bank of "
            "--mode stateful, BACKEND as a dict from each intent to its function."
        )
    return backend, tools if isinstance(tools, list | tuple | Mapping) else ()


def _session(assistant: Assistant, as_rows: bool, is_one_model: bool) -> Iterator[str]:
    """The lines to print. They are made as they are asked for, and a reply goes out ahead of its line's end."""
    for text in _messages():
        if text == "/quit":
            return
        if text == "/reset":
            assistant.reset()
            yield from [] if as_rows else ["  [a new conversation]"]
        elif text == "/state" and as_rows:
            yield as_json({"states": [asdict(state) for state in assistant.states.values()]}, indent=None)
        elif text == "/state":
            lines = [printable(f"  [{task}] {_state(state)}") for task, state in assistant.states.items()]
            yield from lines or ["  [no state yet]"]
        elif sys.stdin.isatty() and re.fullmatch(r"/\w+", text):
            print(f"  [the commands are {COMMANDS}]", file=sys.stderr)
        else:
            try:
                lines = _turn(assistant, text, as_rows, is_one_model)
            except (KeyboardInterrupt, ValueError) as error:
                if not sys.stdin.isatty():
                    raise
                print("\n  [turn taken back]", printable(str(error)), file=sys.stderr)
            else:
                yield from lines


def _turn(assistant: Assistant, text: str, as_rows: bool, is_one_model: bool) -> list[str]:
    if as_rows:
        with redirect_stdout(sys.stderr):  # a backend may print
            return [as_json({"user": text, **_row(assistant.say(text))}, indent=None)]
    _write("bot> ")
    return ["", *map(printable, _notes(assistant.say(text, _write), is_one_model))]


def _messages() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        with suppress(ImportError):  # Windows has none, and edits lines by itself
            import readline  # noqa: F401
    while True:
        sys.stdout.flush()
        try:
            text = input("you> " if typed and sys.stdout.isatty() else "").strip()
        except EOFError:
            if typed:
                print(file=sys.stderr)
            return
        if text:
            yield text


def _write(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), end="", flush=True)


def _row(reply: Reply) -> dict[str, object]:
    return {
        **vars(reply),
        "state": reply.state and asdict(reply.state),
        "result": {act.name: dict(act.slots) for act in reply.result},
        "calls": [{"name": call.name, "arguments": call.arguments, "result": call.content} for call in reply.calls],
        "error": None if reply.error is None else repr(reply.error),
    }


def _notes(reply: Reply, is_one_model: bool) -> Iterator[str]:
    if reply.task is not None:
        yield f"  [{reply.task}, margin {reply.margin:.1f}] {_state(reply.state) if reply.state else ''}".rstrip()
    elif is_one_model:
        yield "  [one model for all tasks]"
    else:
        yield "  [the base model, for a tool that no task knows]" if reply.matched else "  [no match]"
    if reply.refusal:
        yield f"  [withheld] {reply.refusal}"
    for call in reply.calls:
        yield f"  [call] {call.name}({json.dumps(call.arguments, ensure_ascii=False)}) -> {call.content}"
    if reply.result:
        yield f"  [result] {format_calls(reply.result)}"
    if reply.error is not None:
        yield f"  [error] {reply.error!r}"
    if reply.dropped_turns:
        yield f"  [the oldest {reply.dropped_turns} turns no longer fit the context; their slots hold]"


def _state(state: State) -> str:
    return format_calls(state.calls) or f"no call; slots {state.slots}"
