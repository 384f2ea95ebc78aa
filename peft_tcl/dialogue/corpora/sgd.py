"""Schema-Guided Dialogue (Rastogi et al., 2020)."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from ...formats.state_tracking.calls import Call
from ...formats.state_tracking.dialogues import Dialogue, Turn
from ...utils.grouping import grouped
from .files import Files, missing_files
from .reading import read_json, single_quoted, with_progress
from .splits import Splits, cut_by_position, drop_unseen_intents, shuffled

FOLDERS = ("sgd", "dstc8-schema-guided-dialogue")
LAYOUT = "train/, dev/ or test/ with dialogues_001.json and so on"

TASKS = tuple(
    f"sgd_{domain}"
    for domain in (
        *("alarm", "banks", "buses", "calendar", "events", "flights", "homes", "hotels", "media", "movies", "music"),
        *("payment", "rentalcars", "restaurants", "ridesharing", "services", "trains", "travel", "weather"),
    )
)
# In the order of Table 4 of the MetaLTDS paper.
PAIR_TASKS = (
    "sgd_events+sgd_flights",
    "sgd_events+sgd_rentalcars",
    "sgd_homes+sgd_rentalcars",
    "sgd_calendar+sgd_events",
    "sgd_rentalcars+sgd_travel",
    "sgd_calendar+sgd_ridesharing",
    "sgd_buses+sgd_travel",
    "sgd_events+sgd_music",
    "sgd_events+sgd_movies",
    "sgd_music+sgd_weather",
    "sgd_media+sgd_weather",
    "sgd_calendar+sgd_restaurants",
    "sgd_banks+sgd_media",
    "sgd_flights+sgd_trains",
    "sgd_alarm+sgd_homes",
    "sgd_payment+sgd_restaurants",
)
# The five orders of Continual Prompt Tuning (Zhu et al., 2022).
SERVICE_ORDERS = tuple(
    tuple(order.split())
    for order in (
        "services_4 flights_1 services_3 flights_3 trains_1 homes_2 rentalcars_2 restaurants_1 "
        "music_1 hotels_4 media_2 hotels_3 rentalcars_3 hotels_1 homes_1",
        "hotels_4 flights_3 rentalcars_2 rentalcars_3 media_2 restaurants_1 music_1 trains_1 "
        "services_3 homes_2 hotels_3 flights_1 services_4 homes_1 hotels_1",
        "services_4 hotels_3 music_1 flights_1 hotels_1 hotels_4 media_2 flights_3 "
        "trains_1 homes_1 restaurants_1 rentalcars_2 services_3 homes_2 rentalcars_3",
        "hotels_1 media_2 homes_1 music_1 services_4 restaurants_1 flights_1 hotels_4 "
        "services_3 homes_2 hotels_3 trains_1 flights_3 rentalcars_2 rentalcars_3",
        "services_4 flights_3 homes_1 flights_1 music_1 services_3 rentalcars_3 media_2 "
        "restaurants_1 hotels_1 rentalcars_2 hotels_4 hotels_3 homes_2 trains_1",
    )
)
_RESULT_ACTS = frozenset({"INFORM", "CONFIRM", "OFFER", "NOTIFY_SUCCESS", "NOTIFY_FAILURE", "INFORM_COUNT"})


class State(Struct):
    active_intent: str
    requested_slots: list[str]
    slot_values: dict[str, list[str]]


class Action(Struct):
    act: str
    slot: str
    values: list[str]


class UserFrame(Struct):
    state: State


class SystemFrame(Struct):
    actions: list[Action]
    service: str = ""


class UserUtterance(Struct, tag_field="speaker", tag="USER"):
    utterance: str
    frames: list[UserFrame]


class SystemUtterance(Struct, tag_field="speaker", tag="SYSTEM"):
    utterance: str
    frames: list[SystemFrame]


class SgdRecord(Struct):
    """A dialogue as the files of SGD have it, and those of MultiWOZ 2.2."""

    dialogue_id: str
    services: list[str]
    turns: list[UserUtterance | SystemUtterance]


def find(folder: Path) -> Files:
    """The dialogue files in the order that they are pooled: train, dev and test, each by name."""
    if (folder / "dialog_acts.json").exists():  # MultiWOZ 2.2, whose other files have the same names.
        return Files({})
    paths = {
        f"{part}/{path.name}": path
        for part in ("train", "dev", "test")
        for path in sorted((folder / part).glob("dialogues_*.json"))
    }
    return Files(paths, missing_files("sgd", paths))


def read(files: Files) -> Splits:
    """The dialogues with one service. Each service is cut 7:1:2 by position, and a domain pools its services."""
    by_service = grouped(_read_files(files, lambda services: len(services) == 1))
    return drop_unseen_intents(cut_by_position(by_service.values(), 0.7, 0.8))


def read_pairs(files: Files) -> Splits:
    """The dialogues of `PAIR_TASKS`. Each pair is cut 7:1:2 after a shuffle that is the same on every run."""
    dialogues = _read_files(files, lambda services: _task(services) in PAIR_TASKS)
    by_pair = grouped((dialogue.task, dialogue) for _, dialogue in dialogues)
    groups = (shuffled(group, task) for task, group in by_pair.items())
    return drop_unseen_intents(cut_by_position(groups, 0.7, 0.8))


def read_services(files: Files) -> Splits:
    """The dialogues with one service, which is their task. Each is cut 7:1:2 after a shuffle that never changes."""
    by_service = grouped(_read_files(files, lambda services: len(services) == 1, by_service=True))
    return cut_by_position((shuffled(group, f"service/{name}") for name, group in by_service.items()), 0.7, 0.8)


def read_topic_changes(files: Files, replies: bool = False) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """The split of each dialogue with several services, and each user's turn: its text, task and perhaps reply."""
    for name, path in with_progress(files.paths.items(), "SGD"):
        for record in read_json(path, list[SgdRecord]):
            turns = [turn if replies else turn[:2] for turn in _topics(record)]
            if len(record.services) > 1 and turns:
                yield "test" if name.startswith("test/") else "validation", turns


def _topics(record: SgdRecord) -> Iterator[tuple[str, ...]]:
    """A turn that closes one service and opens another belongs to the one that the system answers for."""
    for user, system in pairwise(record.turns):
        if isinstance(system, SystemUtterance) and system.frames:
            yield user.utterance, _task([system.frames[0].service]), system.utterance


def _read_files(
    files: Files, wanted: Callable[[list[str]], bool], by_service: bool = False
) -> Iterator[tuple[str, Dialogue]]:
    """Each dialogue whose services are `wanted`, after the first of those."""
    for path in with_progress(files.paths.values(), "SGD"):
        for record in read_json(path, list[SgdRecord]):
            if wanted(record.services):
                task = record.services[0].lower() if by_service else _task(record.services)
                turns = tuple(_turn(turn, by_service) for turn in record.turns)
                yield record.services[0], Dialogue(record.dialogue_id.strip(), task, turns)


def _task(services: list[str]) -> str:
    return "+".join(sorted("sgd_" + re.sub(r"_\d+", "", service).lower() for service in services))


def _turn(turn: UserUtterance | SystemUtterance, lists_values: bool) -> Turn:
    """With `lists_values`, a user's turn has all spellings of its values, and its call the first, brackets and all."""
    if isinstance(turn, SystemUtterance):
        return Turn("SYSTEM", turn.utterance, _result(turn.frames[0].actions) if turn.frames else ())
    states = [frame.state for frame in turn.frames]
    if not lists_values:
        return Turn("USER", turn.utterance, _calls(states))
    listed = {slot: tuple(values) for state in states for slot, values in state.slot_values.items() if values}
    calls = tuple(
        Call(call.name, tuple((slot, value if value == "?" else listed[slot][0]) for slot, value in call.slots))
        for call in _calls(states)
    )
    return Turn("USER", turn.utterance, calls, tuple(listed.items()))


def _calls(states: list[State]) -> tuple[Call, ...]:
    """Each active intent with its slots' first values, and `?` for the slots that the user asks about."""
    intents: dict[str, dict[str, str]] = defaultdict(dict)
    for state in states:
        for slot, values in state.slot_values.items():
            if values and state.active_intent != "NONE":
                intents[state.active_intent][slot] = values[0].replace("(", "").replace(")", "")
    for state in states:
        for slot in state.requested_slots:
            intents[state.active_intent][slot] = "?"
    return tuple(Call(intent, tuple(slots.items())) for intent, slots in intents.items())


def _result(actions: list[Action]) -> tuple[Call, ...]:
    acts: dict[str, list[tuple[str, str]]] = {}
    for action in actions:
        if action.act in _RESULT_ACTS:
            slots = acts.setdefault(action.act, [])
            if action.values:
                slots.append((action.slot, single_quoted(action.values[0])))
    return tuple(Call(act, tuple(slots)) for act, slots in acts.items())
