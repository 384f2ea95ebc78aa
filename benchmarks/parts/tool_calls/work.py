"""The folder in which the tool-call benchmark keeps finished work, so that a stopped run goes on where it was.

WORK/<corpus>/<row>/settings.json                        what the row was made with
WORK/<corpus>/<row>/runs.jsonl                           the commands that predicted for it
WORK/<corpus>/<row>/models/<service>/                    what it learned
WORK/<corpus>/<row>/<split>/<change>/<service>.jsonl     its predictions, one turn a line
"""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path

import torch
from parts.files import read_lines
from parts.tool_calls.scores import Turn, is_exact
from transformers import AutoModelForCausalLM

PREDICTING = ("model", "dtype", "seed", "max_new_tokens", "other_new_tokens")
TRAINING = (*PREDICTING, "steps", "batch_size")

# `answer(histories, tools, max_new_tokens)` gives a prediction for each history, which has a limit of its own.
Answer = Callable[[list[list[dict]], list[dict], list[int]], list[dict]]


def open_row(args, name: str, flags: tuple[str, ...], **others) -> Path:
    """A row's folder. Its saved work holds only for the settings that made it."""
    settings = {flag: getattr(args, flag) for flag in flags} | others
    row = args.work / args.corpus / name
    path = row / "settings.json"
    if not path.exists():
        row.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings, indent=2))
    saved = json.loads(path.read_text())
    if changed := {key: saved.get(key) for key in saved | settings if saved.get(key) != settings.get(key)}:
        raise ValueError(f"{row} holds work made with {changed}. Pass these settings, or another --name or --work.")
    return row


@contextmanager
def unit(args, folder: Path):
    """A folder for one training run. It gets its name, and the record of the run, only if the work finishes."""
    draft = folder.with_name(folder.name + ".partial")
    start = time.perf_counter()
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    yield draft
    record = args.run | {"seconds": round(time.perf_counter() - start)}
    (draft / "run.json").write_text(json.dumps(record, indent=2))
    draft.rename(folder)
    print(f"Finished {folder.relative_to(args.work)} in {record['seconds']} s", flush=True)


def lines_so_far(path: Path) -> list[dict]:
    return read_lines(path) if path.exists() else []


def add_lines(path: Path, lines: list[dict]) -> None:
    """All of them or none, even if the run is stopped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    draft.write_text("".join(json.dumps(line) + "\n" for line in lines_so_far(path) + lines))
    draft.replace(path)


def read_predictions(row: Path, split: str, change: str) -> dict[tuple, dict]:
    """By `Turn.key`."""
    return {
        (path.stem, line["dialogue"], line["position"]): line
        for path in sorted((row / split / change).glob("*.jsonl"))
        for line in read_lines(path)
    }


def predict(
    args, row: Path, split: str, change: str, turns: list[Turn], tools: list[dict], load: Callable[[], Answer]
) -> list[dict]:
    """A prediction for each of one service's turns. Those that are not kept yet are made by `load()`.

    It gets no gold message. All that the gold decides is how soon a reply may be cut off.
    """
    kept = read_predictions(row, split, change)
    missing = [turn for turn in turns if turn.key not in kept]
    if missing:
        answer = load()
        start = time.perf_counter()
        limits = [args.max_new_tokens if turn.is_call else args.other_new_tokens for turn in missing]
        answers = answer([turn.history for turn in missing], tools, limits)
        lines = [
            {"dialogue": turn.dialogue, "position": turn.position, **each}
            for turn, each in zip(missing, answers, strict=True)
        ]
        path = row / split / change / f"{missing[0].service}.jsonl"
        add_lines(path, lines)
        if args.run not in lines_so_far(row / "runs.jsonl"):
            add_lines(row / "runs.jsonl", [args.run])
        exact = [is_exact(turn, each) for turn, each in zip(missing, answers, strict=True) if turn.is_call]
        summary = f"{sum(exact)} of {len(exact)} calls are exact"
        print(f"Finished {path.relative_to(args.work)} in {time.perf_counter() - start:.0f} s: {summary}", flush=True)
        kept = read_predictions(row, split, change)
    return [kept[turn.key] for turn in turns]


def load_base(args):
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))


def shared_arguments(args, steps: int) -> dict:
    """The training arguments that are the same for every side."""
    return {
        "max_steps": steps,
        "per_device_train_batch_size": args.batch_size,
        "bf16": args.dtype == "bfloat16",
        "use_cpu": True,
        "seed": args.seed,
        "logging_steps": 10,
        "disable_tqdm": True,
    }
