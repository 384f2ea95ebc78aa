"""Schema-Guided Dialogue (Rastogi et al., 2020)."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from ..calls import Call
from ..grouping import grouped
from ..records import Dialogue, Turn
from .files import Files, missing_files
from .reading import field, read_dialogue_list, single_quoted, speaker_is_user, strings, with_progress, within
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
        for turns in filter(None, read_dialogue_list(path, "dialogue_id", _topics)):
            yield "test" if name.startswith("test/") else "validation", [turn[: 2 + replies] for turn in turns]


def _topics(dialogue_id: str, record: dict) -> list[tuple[str, str, str]]:
    """A turn that closes one service and opens another belongs to the one that the system answers for."""
    turns = field(record, "turns", list) if len(field(record, "services", list)) > 1 else []
    return [
        (field(user, "utterance", str), _task([field(frame, "service", str)]), field(system, "utterance", str))
        for user, system in zip(turns[::2], turns[1::2], strict=False)
        for frame in field(system, "frames", list)[:1]
    ]


def _read_files(
    files: Files, wanted: Callable[[list[str]], bool], by_service: bool = False
) -> Iterator[tuple[str, Dialogue]]:
    """Each dialogue whose services are `wanted`, after the first of those."""
    for path in with_progress(files.paths.values(), "SGD"):
        yield from filter(None, read_dialogue_list(path, "dialogue_id", partial(_dialogue, wanted, by_service)))


def _task(services: list[str]) -> str:
    return "+".join(sorted("sgd_" + re.sub(r"_\d+", "", service).lower() for service in services))


def _dialogue(
    wanted: Callable[[list[str]], bool], by_service: bool, dialogue_id: str, record: dict
) -> tuple[str, Dialogue] | None:
    services = strings(field(record, "services", list), "'services'")
    if not wanted(services):
        return None
    turns = []
    for index, turn in enumerate(field(record, "turns", list)):
        with within(f"turn {index}"):
            text, frames = field(turn, "utterance", str), field(turn, "frames", list)
            if speaker_is_user(turn, "SYSTEM"):
                turns.append(_listing_turn(text, frames) if by_service else Turn("USER", text, _calls(frames)))
            else:
                turns.append(Turn("SYSTEM", text, _result(frames[0]) if frames else ()))
    return services[0], Dialogue(dialogue_id, services[0].lower() if by_service else _task(services), tuple(turns))


def _listing_turn(text: str, frames: list) -> Turn:
    """A user's turn with all spellings of its values. Its call has the first of each, brackets and all."""
    slots = [each for frame in frames for each in field(field(frame, "state", dict), "slot_values", dict).items()]
    listed = {slot: tuple(values) for slot, values in slots if strings(values, f"the values of {slot!r}")}
    calls = tuple(
        Call(call.name, tuple((slot, value if value == "?" else listed[slot][0]) for slot, value in call.slots))
        for call in _calls(frames)
    )
    return Turn("USER", text, calls, tuple(listed.items()))


def _calls(frames: list) -> tuple[Call, ...]:
    """Each active intent with its slots' first values, and `?` for the slots that the user asks about."""
    states = [field(frame, "state", dict) for frame in frames]
    intents: dict[str, dict[str, str]] = defaultdict(dict)
    for state in states:
        if (intent := field(state, "active_intent", str)) != "NONE":
            for slot, values in field(state, "slot_values", dict).items():
                if strings(values, f"the values of {slot!r}"):
                    intents[intent][slot] = values[0].replace("(", "").replace(")", "")
    for state in states:
        for slot in strings(field(state, "requested_slots", list), "'requested_slots'"):
            intents[state["active_intent"]][slot] = "?"
    return tuple(Call(intent, tuple(slots.items())) for intent, slots in intents.items())


def _result(frame: dict) -> tuple[Call, ...]:
    acts: dict[str, list[tuple[str, str]]] = {}
    for action in field(frame, "actions", list):
        if (act := field(action, "act", str)) in _RESULT_ACTS:
            slots = acts.setdefault(act, [])
            if values := strings(field(action, "values", list), "'values'"):
                slots.append((field(action, "slot", str), single_quoted(values[0])))
    return tuple(Call(act, tuple(slots)) for act, slots in acts.items())
