"""Months of SGD traffic through the server: how many calls does the bank take over, and for how much training?

python examples/sgd_to_logs.py sgd logs
python benchmarks/takeover.py --logs logs --work work --output takeover.json --picture takeover.svg

Each month a service arrives. We record its traffic, discover and train the new task, calibrate, and delete the record.
The peer is one TRL LoRA, retrained each month on all logs so far, and calibrated by the same rule for each service.
The upstream is a local server that replays the logged answers. A stopped run goes on with the same command.
"""

import argparse
import shutil
import time
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

from common import write_results
from matplotlib.figure import Figure
from parts.files import kept, require_same_settings
from parts.takeover.traffic import Month, play, read_months, turns_of
from parts.tool_calls.greedy_decoding import Reply, write
from parts.tool_calls.peers import parse_hermes, render, train_on_logs
from parts.tool_calls.scores import CALL_TAG
from parts.tool_calls.work import load_base, unit
from peft import PeftModel
from transformers import AutoTokenizer

from peft_tcl.cli import main as peft_tcl
from peft_tcl.evaluation.binomial import Trial, interval, proved_threshold
from peft_tcl.evaluation.calibration import RISK
from peft_tcl.evaluation.scores import gist
from peft_tcl.generation.options import CHAT_NEW_TOKENS
from peft_tcl.utils.pages import as_svg

SIDES = {"ours": ("Ours, with no old logs", "#1f6fb2"), "peer": ("One TRL LoRA, retrained on all logs", "#d98a2b")}


def command(*words) -> float:
    """Run a command of `peft-tcl`, and return its CPU seconds."""
    start = time.process_time()
    if peft_tcl([str(word) for word in words]):
        raise RuntimeError(f"`{words[0]}` has failed.")
    return time.process_time() - start


def scored(test: list[list[dict]], answers: list[dict | None]) -> dict:
    """`answers` has, for each turn, the message that was given locally, if one was."""
    turns = turns_of(test)
    due = [answer for (_, _, logged), answer in zip(turns, answers, strict=True) if logged.get("tool_calls")]
    trials = [
        Trial(gist(answer) == gist(logged), conversation)
        for (conversation, _, logged), answer in zip(turns, answers, strict=True)
        if answer
    ]
    return {
        "calls": len(due),
        "local_share": 100 * sum(answer is not None for answer in due) / len(due),
        "local_answers": len(trials),
        "right": sum(each.is_right for each in trials),
        "precision_interval": [100 * bound for bound in interval(trials)] if trials else None,
    }


def in_hindsight(args, trials: list[Trial], month: Month) -> dict:
    """Of the newest service's held-out calls: the share that are right, and that the best threshold would take over.

    That threshold has its precision on these calls alone, and promises nothing.
    """
    due = sum("tool_calls" in logged for _, _, logged in turns_of(month.held_out))
    rights = list(accumulate(each.is_right for each in sorted(trials, key=lambda each: -each.confidence)))
    passing = [right for count, right in enumerate(rights, 1) if right >= args.precision * count]
    return {
        "held_out_calls": due,
        "held_out_exact": 100 * max(rights, default=0) / due,
        "held_out_share_in_hindsight": 100 * max(passing, default=0) / due,
    }


def our_month(args, month: Month) -> dict:
    bank = args.work / "ours" / "bank"
    folder = args.work / "ours" / f"month-{month.number}"
    placement = ("--dtype", args.dtype)

    def recorded(part: str) -> Path:
        record = folder / part
        if not record.exists():
            with unit(args, record) as draft:
                play(args, bank, getattr(month, part), month.tools, record=draft / "traffic")
        return record / "traffic"

    def train() -> float:
        target = ("--from", bank) if month.number > 1 else ("--output-dir", bank, "--model", args.model)
        recipe = ("--max-steps", args.steps, "--batch-size", args.batch_size, "--seed", args.seed, "--no-check")
        return command("train", "--data", recorded("train"), "--discover-tasks", *target, *recipe, *placement)

    def calibrate() -> dict:
        flags = ("--data", recorded("held_out"), "--precision", args.precision, *placement)
        with patch("peft_tcl.evaluation.calibration.proved_threshold", wraps=proved_threshold) as watched:
            seconds = command("calibrate", bank, *flags)
        return {"seconds": seconds, "trials": max((call.args[0] for call in watched.call_args_list), key=len)}

    seconds = kept(folder / "training.json", train)
    calibration = kept(folder / "calibration.json", calibrate)
    for part in ("train", "held_out"):
        shutil.rmtree(folder / part, ignore_errors=True)
    replies = kept(folder / "test.json", lambda: play(args, bank, month.test, month.tools, audit_rate=0))
    answers = [reply["message"] if reply["source"] == "local" else None for reply in replies]
    held_out = in_hindsight(args, [Trial(*each) for each in calibration["trials"]], month)
    times = {"training_seconds": seconds, "calibration_seconds": calibration["seconds"]}
    return scored(month.test, answers) | held_out | times


def peer_calls(args, lora: Path, conversations: list[list[dict]], month: Month) -> list[dict | None]:
    """For each turn on which the peer calls: its message, its confidence, and the service of its tool."""
    model = PeftModel.from_pretrained(load_base(args), lora, autocast_adapter_dtype=False).merge_and_unload()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = [render(tokenizer, history, month.tools, True) for _, history, _ in turns_of(conversations)]
    opener = tokenizer.encode(CALL_TAG, add_special_tokens=False)[0]
    prompts = tokenizer(texts, add_special_tokens=False)["input_ids"]
    replies = [Reply(prompt, CHAT_NEW_TOKENS, opener) for prompt in prompts]
    write(model, replies, {tokenizer.eos_token_id}, batch_size=16)
    found = []
    for reply in replies:
        message = parse_hermes(tokenizer.decode(reply.written[:-1]), finished=True)["message"]
        is_call = reply.written[-1] == tokenizer.eos_token_id and "tool_calls" in message
        service = month.service_of.get(message["tool_calls"][0]["function"]["name"]) if is_call else None
        found.append({"message": message, "confidence": reply.likelihood, "service": service} if service else None)
    return found


def peer_month(args, months: list[Month]) -> dict:
    month = months[-1]
    folder = args.work / "peer" / f"month-{month.number}"
    logs = [{"messages": messages, "tools": month.tools} for each in months for messages in each.train]
    held_out = [messages for each in months for messages in each.held_out]

    def train() -> float:
        shutil.rmtree(folder / "lora", ignore_errors=True)
        start = time.process_time()
        train_on_logs(args, folder / "lora", logs, args.steps * len(months), args.peer_rate)
        return time.process_time() - start

    seconds = kept(folder / "training.json", train)
    calls = kept(folder / "held_out.json", lambda: peer_calls(args, folder / "lora", held_out, month))
    trials = {service: [] for service in month.service_of.values()}
    for (conversation, _, logged), call in zip(turns_of(held_out), calls, strict=True):
        if call:
            is_right = gist(call["message"]) == gist(logged)
            trials[call["service"]].append(Trial(is_right, conversation, call["confidence"]))
    thresholds = {service: proved_threshold(own, args.precision, RISK) for service, own in trials.items()}

    def accepted(call: dict | None) -> dict | None:
        threshold = call and thresholds[call["service"]]
        return call["message"] if threshold is not None and call["confidence"] >= threshold else None

    calls = kept(folder / "test.json", lambda: peer_calls(args, folder / "lora", month.test, month))
    newest = in_hindsight(args, trials[args.services[month.number - 1]], month)
    return scored(month.test, list(map(accepted, calls))) | newest | {"training_seconds": seconds}


def picture(results: dict[str, list[dict]], steps: int) -> str:
    """`steps` are those for one service. Unlike times, they compare across machines."""
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    shares, costs = figure.subplots(ncols=2)
    for side, months in results.items():
        name, colour = SIDES[side]
        numbers = [str(number) for number in range(1, len(months) + 1)]
        shares.plot(numbers, [each["local_share"] for each in months], "o-", c=colour, label=name)
        costs.plot(numbers, [steps * (int(number) if side == "peer" else 1) for number in numbers], "o-", c=colour)
    shares.set(title="Tool calls taken over (%)", xlabel="month", ylim=(0, 100))
    costs.set(title="That month's training steps", xlabel="month", ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return as_svg(figure)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--picture", type=Path)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--services", nargs="+", default=["Banks_1", "Services_1", "Homes_1", "Events_2"])
    parser.add_argument("--dialogues", type=int, default=40, help="to train on, in a service's first month")
    parser.add_argument("--later-dialogues", type=int, default=4, help="of a service, in each later month")
    parser.add_argument("--held-out", type=int, default=100, help="dialogues of each service, to calibrate on")
    parser.add_argument("--test", type=int, default=30, help="dialogues of each service")
    parser.add_argument("--steps", type=int, default=40, help="for each service")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--peer-rate", type=float, required=True, help="from `tool_calls.py search`")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--seed", type=int, default=0)


def run(args: argparse.Namespace) -> None:
    free = ("logs", "work", "output", "picture", "sides", "device", "run")
    settings = {name: value for name, value in vars(args).items() if name not in free}
    require_same_settings(args.work, settings)

    months = read_months(args)
    results = {side: [] for side in args.sides}
    for month in months:
        for side, own in results.items():
            own.append(our_month(args, month) if side == "ours" else peer_month(args, months[: month.number]))
        write_results(args.output, args.run, {"settings": settings, **results})
    if args.picture:
        args.picture.write_text(picture(results, args.steps), encoding="utf-8")
