"""MultiWOZ (Budzianowski et al., 2018): version 2.2 as published, and the 2.1 layout.

A 2.2 dialogue takes its domains from its goal in 2.1 if MultiWOZ_2.1.zip lies beside the 2.2 folder, and otherwise from
its `services`. The comparison with the original benchmark's scripts uses the 2.1 layout.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from ...formats.state_tracking.calls import Call
from ...formats.state_tracking.dialogues import Dialogue, Turn
from ..names import SPLITS
from .files import Files, missing_files
from .reading import corpus_error, read_bytes, read_json, single_quoted, with_progress
from .sgd import SgdRecord, UserFrame, UserUtterance
from .splits import Splits, drop_unseen_intents

FOLDERS = ("multiwoz", "multiwoz22", "MultiWOZ_2.2", "multiwoz21", "MultiWOZ_2.1")
LAYOUT = (
    "dialog_acts.json beside train/, dev/ or test/ (2.2); or data.json beside valListFile.txt and testListFile.txt, "
    "MultiWOZ_2.1.zip, or train.json, val.json and test.json, zipped or not (2.1)"
)

TASKS = tuple(f"MWOZ_{domain}" for domain in ("attraction", "hotel", "restaurant", "taxi", "train"))

_ROOT_22 = "data/MultiWOZ_2.2/"
_ACTS_22 = f"{_ROOT_22}dialog_acts.json"
_ARCHIVE_21 = "data/MultiWOZ_2.1.zip"
_FOLDERS_22 = {"train": "train", "validation": "dev", "test": "test"}
_STEMS_21 = {"train": "train", "validation": "val", "test": "test"}
_LEFT_OUT_DOMAINS = frozenset({"police", "hospital", "bus"})
_UNSET = frozenset({"", "none", "not mentioned"})
_CALL_ACTS = ("Inform", "Request")
_RESULT_ACTS = ("Inform", "Recommend", "Booking-Book", "-Select")

Acts = dict[str, list[tuple[str, str]]]  # each act's slots and values


class Annotation(Struct):
    dialog_act: Acts | None = None


class DomainState(Struct):
    semi: dict[str, str | list[str]]
    book: dict[str, str | list[object]]


class LogEntry(Annotation, kw_only=True):
    text: str
    metadata: dict[str, DomainState]


class Goal(Struct):
    """A dialogue of 2.1 without its turns, which make up nearly all of that large file."""

    goal: dict[str, object]

    @property
    def domains(self) -> list[str]:
        return [key for key, goal in self.goal.items() if goal and key not in ("message", "topic")]


class Log(Goal):
    log: list[LogEntry]


def find(folder: Path) -> Files:
    """The files of 2.2 if the folder has them, or else those of 2.1."""
    for root in (folder, folder / "MultiWOZ_2.2", folder / _ROOT_22):
        files = _find_22(root)
        if files.paths:
            return files
    for root in (folder, folder / "data", folder / "data" / "MultiWOZ_2.1"):
        files = _find_21(root)
        if files.paths:
            return files
    return Files({})


def read(files: Files) -> Splits:
    """The dialogues with one domain, in the official split."""
    splits: Splits = {split: [] for split in SPLITS}
    for split, dialogue in _read_22(files.paths) if _ACTS_22 in files.paths else _read_21(files.paths):
        if dialogue is not None:
            splits[split].append(dialogue)
    # Dialogues with several domains belong to no task, but the benchmark counts their intents as trained.
    return {split: [one for one in kept if one.task in TASKS] for split, kept in drop_unseen_intents(splits).items()}


def _first_file(*candidates: Path) -> Path | None:
    return next(filter(Path.is_file, candidates), None)


def _find_22(root: Path) -> Files:
    paths = {
        f"{_ROOT_22}{part}/{path.name}": path
        for part in _FOLDERS_22.values()
        for path in sorted((root / part).glob("dialogues_*.json"))
    }
    if not paths or not (root / "dialog_acts.json").is_file():
        return Files({})
    paths[_ACTS_22] = root / "dialog_acts.json"
    parent = root.absolute().parent
    goals = _first_file(parent / "MultiWOZ_2.1.zip", parent / "MultiWOZ_2.1" / "data.json")
    if goals:
        paths[_ARCHIVE_21] = goals
    return Files(paths, missing_files("multiwoz", paths))


def _find_21(root: Path) -> Files:
    wanted: dict[str, Path | None]
    if (root / "data.json").is_file():
        wanted = {"data": root / "data.json"}
        for stem in ("valListFile", "testListFile"):
            wanted[stem] = _first_file(root / f"{stem}.txt", root / f"{stem}.json")
        if None in wanted.values():  # Without the lists, test dialogues would pass for training ones.
            return Files({})
    elif archive := _first_file(root / "MultiWOZ_2.1.zip"):
        wanted = dict.fromkeys(("data", "valListFile", "testListFile"), archive)
    else:
        names = [f"{stem}.json" for stem in _STEMS_21.values()]
        wanted = {name: _first_file(root / name, root / f"{name}.zip") for name in names}
    paths = {name: path for name, path in wanted.items() if path}
    return Files(paths, tuple(name for name in wanted if name not in paths))


def _read_21(paths: dict[str, Path]) -> Iterator[tuple[str, Dialogue | None]]:
    if "data" in paths:
        listed = {}
        for split in ("test", "validation"):
            stem = f"{_STEMS_21[split]}ListFile"
            content = read_bytes(paths[stem], f"{stem}.txt", f"{stem}.json")
            listed.update(dict.fromkeys(content.decode("utf-8-sig", "replace").split(), split))
        for dialogue_id, dialogue in _read_logs(paths["data"], "data.json"):
            yield listed.get(dialogue_id, "train"), dialogue
    for split, stem in _STEMS_21.items():
        name = f"{stem}.json"
        if name in paths:
            yield from ((split, dialogue) for _, dialogue in _read_logs(paths[name], name))


def _read_logs(path: Path, member: str) -> Iterator[tuple[str, Dialogue | None]]:
    for dialogue_id, record in with_progress(read_json(path, dict[str, Log], member).items(), "MultiWOZ", "dialogue"):
        yield dialogue_id, _dialogue(dialogue_id, record.domains, _turns_21(record.log))


def _turns_21(log: list[LogEntry]) -> list[Turn]:
    """Speakers alternate, and the state after a user's turn is stored with the system's answer."""
    turns: list[Turn] = []
    for index, entry in enumerate(log):
        acts = (entry.dialog_act or {}).items()
        if index % 2:
            turns.append(Turn("SYSTEM", entry.text, _act_calls(acts, _RESULT_ACTS, "Booking-NoBook")))
        elif index + 1 < len(log):
            turns.append(Turn("USER", entry.text, _state_21(log[index + 1].metadata) or _act_calls(acts, _CALL_ACTS)))
        else:
            turns.append(Turn("USER", entry.text))
    return turns


def _state_21(metadata: dict[str, DomainState]) -> tuple[Call, ...]:
    return _state_calls(
        (domain, slot, value)
        for domain, state in metadata.items()
        for slot, value in [*state.semi.items(), *state.book.items()]
        if slot != "booked"
    )


def _read_22(paths: dict[str, Path]) -> Iterator[tuple[str, Dialogue | None]]:
    """What the benchmark gets by converting 2.2 to the 2.1 layout, which sorts dialogues, acts, domains and slots."""
    annotations = read_json(paths[_ACTS_22], dict[str, dict[int, Annotation]])
    goals = read_json(paths[_ARCHIVE_21], dict[str, Goal], "data.json") if _ARCHIVE_21 in paths else {}
    for split, part in _FOLDERS_22.items():
        parts = [path for name, path in paths.items() if name.startswith(f"{_ROOT_22}{part}/")]
        records = [record for path in with_progress(parts, "MultiWOZ") for record in read_json(path, list[SgdRecord])]
        for record in sorted(records, key=lambda record: record.dialogue_id):
            name = record.dialogue_id
            if name not in annotations:
                raise corpus_error(paths[_ACTS_22], f"expected an entry for the dialogue {name}, got none")
            domains = goals[name].domains if name in goals else record.services
            yield split, _dialogue(name, domains, _turns_22(record, annotations[name]))


def _turns_22(record: SgdRecord, annotations: dict[int, Annotation]) -> list[Turn]:
    turns = []
    for index, turn in enumerate(record.turns):
        acts = sorted((annotations.get(index, Annotation()).dialog_act or {}).items())
        if isinstance(turn, UserUtterance):
            turns.append(Turn("USER", turn.utterance, _state_22(turn.frames) or _act_calls(acts, _CALL_ACTS)))
        else:
            turns.append(Turn("SYSTEM", turn.utterance, _act_calls(acts, _RESULT_ACTS, "Booking-NoBook")))
    return turns


def _state_22(frames: list[UserFrame]) -> tuple[Call, ...]:
    """`hotel-bookday` is the hotel's `day`. As in 2.1, booking slots follow the others."""
    slots = {}
    for frame in frames:
        for name, values in frame.state.slot_values.items():
            domain, _, slot = name.partition("-")
            slots[domain, slot.startswith("book"), slot.removeprefix("book")] = values
    return _state_calls((domain, slot, values) for (domain, _, slot), values in sorted(slots.items()))


def _dialogue(dialogue_id: str, domains: list[str], turns: list[Turn]) -> Dialogue | None:
    if _LEFT_OUT_DOMAINS.intersection(domains):
        return None
    return Dialogue(dialogue_id, "+".join(f"MWOZ_{domain}" for domain in sorted(domains)), tuple(turns))


def _state_calls(state: Iterable[tuple[str, str, object]]) -> tuple[Call, ...]:
    """One call for each domain with a slot set. A value is a string in 2.1, and a list of spellings in 2.2."""
    domains = defaultdict(list)
    for domain, slot, value in state:
        if isinstance(value, list):
            value = value[0] if value else ""
        if value not in _UNSET:
            domains[domain.lower()].append((slot.lower(), single_quoted(str(value))))
    return tuple(Call(domain, tuple(slots)) for domain, slots in domains.items())


def _act_calls(
    acts: Iterable[tuple[str, list[tuple[str, str]]]], kept: tuple[str, ...], kept_bare: str = ""
) -> tuple[Call, ...]:
    """The acts whose names hold one of `kept`, with their slots, and the act `kept_bare` without its slots."""
    calls = []
    for act, pairs in acts:
        name = act.lower().replace("-", "_")
        if act == kept_bare:
            calls.append(Call(name))
        elif any(keyword in act for keyword in kept):
            slots = [(slot.lower(), single_quoted(value)) for slot, value in pairs if "none" not in (slot, value)]
            calls.append(Call(name, tuple(slots)))
    return tuple(calls)
