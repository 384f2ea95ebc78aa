"""The corpora of the tool-call benchmark, and the seeded samples of their logs that every side gets."""

import json
from random import Random

from parts.tool_calls.scores import Turn

SNIPS_INTENTS = [
    "AddToPlaylist",
    "BookRestaurant",
    "GetWeather",
    "PlayMusic",
    "RateBook",
    "SearchCreativeWork",
    "SearchScreeningEvent",
]
# What the flags of these names default to. `dialogues` and `other_turns` are for each service, at most.
CORPORA = {
    "sgd": {"services": ["Services_1", "Buses_2", "Events_2"], "batch_size": 1, "dialogues": 30, "other_turns": 50},
    "taskmaster4": {"services": ["Coffee"], "batch_size": 1, "dialogues": 24, "other_turns": 40},
    "snips": {"services": SNIPS_INTENTS, "batch_size": 8, "dialogues": 700, "other_turns": 0},
}


def read_logs(args, service: str, split: str, limit: int | None) -> dict[int, dict]:
    """A seeded sample of a service's dialogues, by line. A larger sample holds every smaller one."""
    lines = (args.logs / split / f"{service}.jsonl").read_text(encoding="utf-8").splitlines()
    chosen = Random(args.seed).sample(range(len(lines)), len(lines))[:limit]
    return {index: json.loads(lines[index]) for index in sorted(chosen)}


def training_logs(args, service: str) -> list[dict]:
    """No more dialogues than the steps can take, so that all sides see the same ones however they shuffle."""
    return list(read_logs(args, service, "train", args.steps * args.batch_size).values())


def service_tools(args, service: str) -> list[dict]:
    """Every log of a service lists all of its tools."""
    [log] = read_logs(args, service, "train", 1).values()
    return log["tools"]


def read_turns(args, service: str, split: str, dialogues: int | None, others: int | None) -> list[Turn]:
    """Every call of the sampled dialogues, then a sample of their other assistant messages. None is no limit."""
    turns = [
        Turn(service, index, position, log["messages"][:position], message, log["tools"])
        for index, log in read_logs(args, service, split, dialogues).items()
        for position, message in enumerate(log["messages"])
        if message["role"] == "assistant"
    ]
    calls = [turn for turn in turns if turn.is_call]
    words = [turn for turn in turns if not turn.is_call]
    words.sort(key=lambda turn: Random(f"{args.seed} {turn.key}").random())
    return calls + sorted(words[:others], key=lambda turn: turn.key)


def scored_turns(args, service: str) -> list[Turn]:
    return read_turns(args, service, args.split, args.dialogues, args.other_turns)
