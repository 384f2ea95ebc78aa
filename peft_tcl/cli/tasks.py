"""Export, import, rename, delete or roll back tasks of a saved bank, without loading its base model.

peft-tcl tasks export bank hotel taxi --output-dir travel
peft-tcl tasks import bank --from user/their-bank
peft-tcl tasks import bank taxi --from loras/taxi --data taxi.jsonl   # a stock LoRA, with a sample of its prompts
peft-tcl tasks rename bank hotel lodging
peft-tcl tasks delete bank taxi
peft-tcl tasks history bank
peft-tcl tasks rollback bank taxi     # undo its last change, or its deletion
peft-tcl tasks prune bank             # remove earlier versions and deleted tasks for good
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..bank import history
from ..bank.detached import DetachedBank
from ..bank.files import check_new_folder, copy_tokenizer
from ..bank.loading import locate, open_bank
from ..bank.moving import copy_tasks, exported
from ..bank.saving import save_bank
from ..tuners.twa.stock import lora_config_in
from ..utils.locks import locked
from ..utils.shell import command_line
from . import flags, lora, versions
from .calibrate import warn_of_void_thresholds
from .output import Result, printable
from .train import CHECKPOINTS, memory_folders


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("export", "import", "rename", "delete", "history", "rollback", "prune"))
    parser.add_argument("bank", metavar="BANK", help="the folder or Hub id of a saved bank")
    parser.add_argument("names", nargs="*", metavar="TASK", help="the tasks (by default all, where that can be)")
    parser.add_argument("--from", dest="source", metavar="BANK", help="the bank or stock LoRA to import from")
    parser.add_argument("--output-dir", metavar="DIR", help="save the result as a new bank, and leave BANK as it is")
    parser.add_argument("--memory", action="store_true", help="also take kept examples, or their hash if stored apart")
    parser.add_argument("--to", type=flags.count, metavar="N", help="the version to roll back to, from `history`")
    parser.add_argument("--keep", type=flags.at_least(0), metavar="N", help="earlier versions that `prune` leaves")
    lora.add_arguments(parser)


def run(args: Namespace) -> Result:
    _check(args)
    if args.source and (config := lora_config_in(locate(args.source))):
        return lora.run(args, config)
    if args.data or args.model or args.router_encoder or args.device or args.dtype:
        raise ValueError("--data, --model, --router-encoder, --device and --dtype are for importing a stock LoRA only.")
    folder = locate(args.bank)
    if args.action == "history":
        return versions.history(open_bank(folder).bank, args.names)
    output = args.output_dir or args.bank
    with nullcontext() if args.output_dir else locked(folder):
        changed, outcome = _changed(open_bank(folder), args)
        with locked(output):
            if args.output_dir:
                check_new_folder(output)
                copy_tokenizer(folder, Path(output))
            save_bank(changed, output)
        if changed.bank.archive.deleted_memories and not args.output_dir:
            from ..training.memory import Memory

            Memory(changed.bank, folder).forget_deleted(memory_folders(folder))
    warn_of_void_thresholds(changed)
    tasks = changed.bank.task_names
    lines = [f"Task {task!r} has version {number} again." for task, number in outcome.get("versions", {}).items()]
    lines += [f"{outcome['removed']} version(s) are gone for good."] if "removed" in outcome else []
    if args.action == "prune" and (stopped := Path(output, CHECKPOINTS)).is_dir():
        lines += [f"The stopped run in {stopped} still has copies of the bank as it was. Finish it, or remove it."]
    lines += [f"The bank in {output} has the tasks {tasks}."]
    if args.action == "delete" and not args.output_dir:
        undo = command_line("tasks rollback", output, *args.names)
        lines += ["Until `tasks prune` removes it from the folder, this brings a deleted task back:", f"  {undo}"]
    return Result({"bank": output, "tasks": tasks, **outcome}, map(printable, lines))


def _check(args: Namespace) -> None:
    if (args.action == "import") != bool(args.source):
        raise ValueError("--from names the bank to import from. `import` needs it, and no other action takes it.")
    if args.memory and args.action not in ("export", "import"):
        raise ValueError(f"--memory has no effect on `{args.action}`. Leave it out.")
    if args.action == "rename" and len(args.names) != 2:
        raise ValueError(f"`rename` takes the old name and the new one; got {args.names}.")
    if args.action == "delete" and not args.names:
        raise ValueError("`delete` takes the names of the tasks to delete, and got none.")
    if args.action == "rollback" and (not args.names or (args.to and len(args.names) > 1)):
        raise ValueError(f"`rollback` takes the names of tasks, or of one with --to; got {args.names}.")
    for flag, value, action in (("--to", args.to, "rollback"), ("--keep", args.keep, "prune")):
        if value is not None and args.action != action:
            raise ValueError(f"{flag} is for `{action}`, and has no effect on `{args.action}`. Leave it out.")
    if args.output_dir and args.action == "history":
        raise ValueError("`history` saves nothing. Leave --output-dir out.")
    if not args.output_dir and args.action == "export":
        raise ValueError("There is no folder to save the result in. Pass --output-dir.")
    if not args.output_dir and not args.data and args.action != "history":
        flags.check_changeable(args.bank)


def _changed(saved: DetachedBank, args: Namespace) -> tuple[DetachedBank, dict[str, Any]]:
    """The bank to save, and what there is to report beside its tasks."""
    bank = saved.bank
    names = list(dict.fromkeys(args.names))
    if args.action == "export":
        return exported(bank, args.names or None, args.memory), {}
    if args.action == "rollback":
        deleted = history.deleted_tasks(bank)  # The last to go comes back first, so that each finds its old place.
        names.sort(key=lambda name: -deleted.index(name) if name in deleted else 1)
        return saved, {"versions": {name: history.roll_back(bank, name, args.to).number for name in names}}
    if args.action == "prune":
        return saved, {"removed": history.prune(bank, names or None, args.keep or 0)}
    if args.action == "import":
        with history.changing(bank, (), history.Change("import")):
            copy_tasks(bank, open_bank(args.source).bank, args.names or None, args.memory)
    elif args.action == "rename":
        history.rename(bank, *args.names)
    else:
        for name in names:
            history.delete(bank, name)
    return saved, {}
