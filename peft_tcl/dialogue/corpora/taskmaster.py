"""Taskmaster-1 and Taskmaster-2 (Byrne et al., 2019)."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...formats.state_tracking.calls import Call
from ...formats.state_tracking.dialogues import Dialogue, Turn
from ...utils.grouping import grouped
from .files import Files, missing_files, official_files
from .reading import corpus_error, read_json, single_quoted, with_progress
from .splits import Splits, cut_by_position, drop_unseen_intents

FOLDERS = ("taskmaster", "Taskmaster")
LAYOUT = "TM-1-2019/woz-dialogs.json or TM-2-2020/data/flights.json and so on"

TASKS = (
    *(f"TMA_{domain}" for domain in ("auto", "coffee", "movie", "pizza", "restaurant", "uber")),
    *(f"TMB_{domain}" for domain in ("flight", "food-ordering", "hotel", "movie", "music", "restaurant", "sport")),
)
# Keyword in `instruction_id` -> domain. Where an id holds several, the earliest here wins, as in the benchmark.
_DOMAINS = {
    "music": "music",
    **dict.fromkeys(("hungry", "dinner", "lunch", "dessert"), "restaurant"),
    **dict.fromkeys(("nba", "mlb", "epl", "mls", "nfl"), "sport"),
    **{domain: domain for domain in ("hotel", "food-ordering", "flight", "sport", "auto", "pizza", "coffee")},
    **{domain: domain for domain in ("restaurant", "movie", "uber")},
}


class Annotation(Struct):
    name: str


class Segment(Struct):
    text: str
    annotations: Annotated[list[Annotation], Meta(min_length=1)]


class Utterance(Struct):
    speaker: Literal["USER", "ASSISTANT"]
    text: str
    segments: list[Segment] | None = None


class TaskmasterRecord(Struct):
    conversation_id: str
    instruction_id: str
    utterances: list[Utterance]


def find(folder: Path) -> Files:
    """The official files, under the repository's root, under one release's folder, or side by side."""
    paths = {}
    for name in official_files("taskmaster"):
        parts = Path(name).parts
        candidates = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
        path = next(filter(Path.is_file, candidates), None)
        if path:
            paths[name] = path
    return Files(paths, missing_files("taskmaster", paths))


def read(files: Files) -> Splits:
    """Every dialogue. Each domain of each release is cut 8:1:1 by position."""
    dialogues = [
        _dialogue(record, path, "TMA" if name.startswith("TM-1") else "TMB")
        for name, path in with_progress(files.paths.items(), "Taskmaster")
        for record in read_json(path, list[TaskmasterRecord])
    ]
    by_task = grouped((dialogue.task, dialogue) for dialogue in dialogues)
    return drop_unseen_intents(cut_by_position(by_task.values(), 0.8, 0.9))


def _dialogue(record: TaskmasterRecord, path: Path, release: str) -> Dialogue:
    dialogue_id = record.conversation_id.strip()
    domain = next((domain for keyword, domain in _DOMAINS.items() if keyword in record.instruction_id), None)
    if domain is None:
        problem = f"expected 'instruction_id' to hold one of {sorted(_DOMAINS)}, got {record.instruction_id!r}"
        raise corpus_error(f"{path}, dialogue {dialogue_id}", problem)
    turns = _merged_turns(record.utterances)
    for index, turn in enumerate(turns):
        if turn.speaker != "USER":
            continue
        if index == len(turns) - 1:  # Nothing answers the user's last words, so they call nothing.
            turns[index] = replace(turn, calls=())
        elif not turn.calls and turns[index + 1].calls:  # A result implies a call.
            turns[index] = replace(turn, calls=(Call(turns[index + 1].calls[0].name),))
    return Dialogue(dialogue_id, f"{release}_{domain}", tuple(turns))


def _merged_turns(utterances: list[Utterance]) -> list[Turn]:
    """Join consecutive utterances of one speaker. One without segments clears the calls of those before it."""
    turns: list[Turn] = []
    for utterance in utterances:
        turn = Turn("USER" if utterance.speaker == "USER" else "SYSTEM", utterance.text)
        if turns and turns[-1].speaker == turn.speaker:
            previous = turns.pop()
            turn = replace(previous, text=f"{previous.text} {turn.text}")
        turns.append(replace(turn, calls=_calls(turn.calls, utterance.segments) if utterance.segments else ()))
    return turns


def _calls(earlier: tuple[Call, ...], segments: list[Segment]) -> tuple[Call, ...]:
    """Add each segment under its last annotation: `flight1_detail.from.time` is `flight_detail(from_time=...)`."""
    intents = {call.name: dict(call.slots) for call in earlier}
    for segment in segments:
        intent, *slot = re.sub(r"\d", "", segment.annotations[-1].name).split(".")
        intents.setdefault(intent, {})["_".join(slot)] = single_quoted(segment.text)
    return tuple(Call(intent, tuple(slots.items())) for intent, slots in intents.items())
