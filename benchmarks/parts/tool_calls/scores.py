"""Scores of predicted assistant turns against the tool calls in chat logs."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jsonschema import Draft202012Validator
from parts.shares import share

CALL_TAG = "<tool_call>"


@dataclass(frozen=True)
class Turn:
    """An assistant message to predict, with all that precedes it."""

    service: str
    dialogue: int
    position: int
    history: list[dict]
    gold: dict
    tools: list[dict]
    normal_forms: Sequence[tuple[str, str]] = ()  # (as said, as a backend takes it), from the earlier turns

    @property
    def key(self) -> tuple[str, int, int]:
        return self.service, self.dialogue, self.position

    @property
    def is_call(self) -> bool:
        return bool(self.gold.get("tool_calls"))


def calls(message: dict) -> list[tuple[str, Any]]:
    """Each call's name and parsed arguments, which are None if they are not JSON."""
    parsed = []
    for call in message.get("tool_calls") or ():
        try:
            arguments = json.loads(call["function"]["arguments"])
        except json.JSONDecodeError:
            arguments = None
        parsed.append((call["function"]["name"], arguments))
    return parsed


def is_exact(turn: Turn, prediction: dict) -> bool:
    return calls(prediction["message"]) == calls(turn.gold)


def begins_call(prediction: dict) -> bool:
    """Whether the model set out to call, even if the call is unreadable, or was cut short and so left no words."""
    message = prediction["message"]
    content = message.get("content") or ""
    is_cut_call = prediction["finish_reason"] == "length" and not content
    return bool(message.get("tool_calls")) or CALL_TAG in content or is_cut_call


def schemas(turn: Turn) -> dict[str, dict]:
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in turn.tools}


def is_valid(turn: Turn, prediction: dict) -> bool:
    """Whether there are calls, each to one of the right service's tools and with arguments that fit its schema."""
    known, made = schemas(turn), calls(prediction["message"])
    validator = partial(Draft202012Validator, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return bool(made) and all(name in known and validator(known[name]).is_valid(given) for name, given in made)


def normal_forms(dialogue: dict, history: list[dict]) -> list[tuple[str, str]]:
    """SGD's pairs of a value as said and its canonical form, from the turns of `dialogue` that `history` holds."""
    spoken = sum(message["role"] in ("user", "assistant") and not message.get("tool_calls") for message in history)
    actions = [action for turn in dialogue["turns"][:spoken] for action in turn["frames"][0]["actions"]]
    return [pair for action in actions for pair in zip(action["values"], action["canonical_values"], strict=True)]


def is_said(value: str, history: list[dict]) -> bool:
    """Whether any message, result or earlier call has the value as whole words, ignoring case."""
    texts = [message.get("content") or "" for message in history]
    texts += [call["function"]["arguments"] for message in history for call in message.get("tool_calls") or ()]
    pattern = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)", re.IGNORECASE)
    return bool(value.strip()) and any(map(pattern.search, texts))


def free_text_values(turn: Turn, prediction: dict, tools: dict[str, dict]) -> Iterator[tuple[str, bool]]:
    """Each string argument with no enum: its kind, and whether it is neither said nor a normal form of what was."""
    normal = {canonical.casefold() for surface, canonical in turn.normal_forms if is_said(surface, turn.history)}
    for name, arguments in calls(prediction["message"]):
        properties = tools.get(name, {}).get("properties", {})
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            if isinstance(value, str) and "enum" not in (schema := properties.get(key, {})):
                kind = "dates_and_times" if schema.keys() & {"format", "pattern"} else "other_text"
                yield kind, not (value.casefold() in normal or is_said(value, turn.history))


def score(turns: Sequence[Turn], predictions: Sequence[dict], other_tools: dict[str, dict] | None = None) -> dict:
    """Every share, with its counts. All but `needless_calls` are over the turns whose gold message is a call.

    `other_tools` are the other services' schemas by name, which tell the free text in a misrouted call from its enums.
    """
    pairs = list(zip(turns, predictions, strict=True))
    wanted = [(turn, each) for turn, each in pairs if turn.is_call]
    finished = [(turn, each) for turn, each in wanted if begins_call(each) and each["finish_reason"] != "length"]
    invented: dict[str, list[bool]] = {"all": [], "dates_and_times": [], "other_text": []}
    for turn, each in finished:
        for kind, is_invented in free_text_values(turn, each, (other_tools or {}) | schemas(turn)):
            invented["all"].append(is_invented)
            invented[kind].append(is_invented)
    scores = {
        "exact_calls": share([is_exact(turn, each) for turn, each in wanted]),
        "missed_calls": share([not begins_call(each) for _, each in wanted]),
        "unfinished_calls": share([begins_call(each) and each["finish_reason"] == "length" for _, each in wanted]),
        "valid_calls": share([is_valid(turn, each) for turn, each in finished]),
        "invented_values": {kind: share(hits) for kind, hits in invented.items()},
        "needless_calls": share([begins_call(each) for turn, each in pairs if not turn.is_call]),
    }
    if all("task" in each for each in predictions):
        scores["right_task"] = share([each["task"] == turn.service for turn, each in wanted])
    return scores


def is_withheld(prediction: dict, floor: float) -> bool:
    return bool(prediction["message"].get("tool_calls")) and prediction["confidence"] < floor


def with_floor(prediction: dict, floor: float) -> dict:
    """The prediction as it would have been under `min_confidence=floor`."""
    if not is_withheld(prediction, floor):
        return prediction
    return prediction | {"message": {"role": "assistant", "content": None}, "finish_reason": "stop"}


def score_floor(turns: Sequence[Turn], predictions: Sequence[dict], floor: float) -> dict:
    """What a floor on confidence does to predictions made without one. A needless call counts as a wrong one."""
    pairs = list(zip(turns, predictions, strict=True))
    made = [(turn, each) for turn, each in pairs if each["message"].get("tool_calls")]
    floored = [(turn, with_floor(each, floor)) for turn, each in pairs]
    return {
        "floor": floor,
        "exact_calls": share([is_exact(turn, each) for turn, each in floored if turn.is_call]),
        "needless_calls": share([begins_call(each) for turn, each in floored if not turn.is_call]),
        "right_calls_withheld": share([is_withheld(each, floor) for turn, each in made if is_exact(turn, each)]),
        "wrong_calls_withheld": share([is_withheld(each, floor) for turn, each in made if not is_exact(turn, each)]),
    }


def paired_difference(
    turns: Sequence[Turn],
    first: Sequence[dict],
    second: Sequence[dict],
    seed: int,
    samples: int = 10_000,
    second_turns: Sequence[Turn] | None = None,
) -> dict[str, Any]:
    """`first`'s exact calls less `second`'s, in points, with a 95% interval from resampling whole dialogues.

    `second_turns` are the same turns as `second` saw them, if its tools were different.
    """
    by_dialogue = defaultdict(list)
    for turn, other_turn, one, other in zip(turns, second_turns or turns, first, second, strict=True):
        if turn.is_call:
            by_dialogue[turn.service, turn.dialogue].append(is_exact(turn, one) - is_exact(other_turn, other))
    gains, counts = np.array([(sum(each), len(each)) for each in by_dialogue.values()]).T
    picks = np.random.default_rng(seed).integers(len(gains), size=(samples, len(gains)))
    interval = np.percentile(100 * gains[picks].sum(1) / counts[picks].sum(1), [2.5, 97.5])
    points = float(100 * gains.sum() / counts.sum())
    return {"points": round(points, 2), "interval_95": interval.round(2).tolist(), "dialogues": len(gains)}
