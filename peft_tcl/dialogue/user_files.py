"""The user's own dialogues: one JSON object for each. docs/assistant.md describes the format."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

from ..formats.state_tracking.calls import REQUESTED, Call, check_name, result_calls, value_text
from ..formats.state_tracking.dialogues import Dialogue, Turn

_DIALOGUE_KEYS = ("task", "id", "turns")
_TURN_KEYS = ("user", "intent", "slots", "requested", "result", "reply")
_EXAMPLE = '{"task": "taxi", "turns": [{"user": "To Ely", "intent": "Book", "slots": {"to": "Ely"}, "reply": "When?"}]}'


def read_dialogues(source: str | os.PathLike[str], *, encoding: str | None = None) -> dict[str, list[Dialogue]]:
    """Each task's dialogues, from a JSON or JSON Lines file, a folder of them, or `"-"` for standard input.

    A dialogue without a `task` belongs to the task named after its file, and one without an `id` is named
    after its line. A slot whose value is `?` counts as requested. A requested slot keeps its earlier value, whatever
    `slots` has for it. Names of intents and slots have no spaces, no backslash and none of `()",=;:?`.

    Args:
        source: The file or folder.
        encoding: That of the text. UTF-8, UTF-16 and Windows-1252 are recognised without it.

    Returns:
        For each task, its dialogues.

    Raises:
        ValueError: A file is malformed. The message names the file, the line, the turn and the fix.
        OSError: `source` cannot be read.

    Example:
        >>> _ = Path("taxi.jsonl").write_text('{"turns": [{"user": "To Ely", "reply": "When?"}]}')
        >>> [turn.text for turn in read_dialogues("taxi.jsonl")["taxi"][0].turns]
        ['To Ely', 'When?']
    """
    # That package takes a while to import.
    from ..data.columns import identifier
    from ..data.file_types.json_text import SUFFIXES, JsonValue, json_values
    from ..data.files import File
    from ..data.folders import files_at

    path = Path(source).expanduser()
    if source != "-" and (not os.fspath(source) or not path.exists()):
        raise FileNotFoundError(f"{source}: no such file or folder. Pass a JSON or JSON Lines file of dialogues.")
    files = [File(None, encoding)] if source == "-" else files_at(path, encoding, SUFFIXES)
    tasks = defaultdict(list)
    for file in files:
        for value in json_values(file):
            try:
                if not isinstance(value, JsonValue):
                    raise ValueError(value.cause)
                record = _object(value.pairs(), "a dialogue", _DIALOGUE_KEYS)
                task = identifier(_text(record, "task", file.task if file.path else None))
                tasks[task].append(Dialogue(_text(record, "id", "") or value.place, task, _turns(record.get("turns"))))
            except ValueError as error:
                raise ValueError(f"{file.name}, {value.place}: {error}") from None
    if not tasks:
        raise ValueError(f"{source} has no dialogues. Add one such as {_EXAMPLE}.")
    return dict(tasks)


def dialogue_record(dialogue: Dialogue) -> dict[str, object]:
    """A dialogue in the format that `read_dialogues` reads. Of several calls in a turn, it has room for the last."""
    turns = []
    for user, system in dialogue.exchanges():
        call = user.calls[-1] if user.calls else Call("")
        fields = {
            "intent": call.name,
            "slots": {slot: value for slot, value in call.slots if value != REQUESTED},
            "requested": [slot for slot, value in call.slots if value == REQUESTED],
            "result": {act.name: dict(act.slots) for act in system.calls},
            "reply": system.text,
        }
        turns.append({"user": user.text} | {key: value for key, value in fields.items() if value})
    return {"task": dialogue.task, "id": dialogue.id, "turns": turns}


def _turns(records: object) -> tuple[Turn, ...]:
    if not isinstance(records, list) or not records:
        raise ValueError(f"'turns' must be a list of one turn or more, as in {_EXAMPLE}.")
    turns: list[Turn] = []
    for number, pairs in enumerate(records, start=1):
        try:
            record = _object(pairs, "a turn", _TURN_KEYS)
            acts = _object(record.get("result", ()), "'result'")
            result = result_calls({act: _object(slots, f"the act {act!r}") for act, slots in acts.items()})
            turns.append(Turn("USER", _text(record, "user"), _calls(record)))
            turns.append(Turn("SYSTEM", _text(record, "reply", ""), result))
        except ValueError as error:
            raise ValueError(f"turn {number}: {error}") from None
    return tuple(turns)


def _calls(record: Mapping[str, object]) -> tuple[Call, ...]:
    slots = {slot: value_text(value, slot) for slot, value in _object(record.get("slots", ()), "'slots'").items()}
    requested = record.get("requested", [])
    if not isinstance(requested, list):
        raise ValueError(f"'requested' is {requested!r:.60}. Make it a list of slot names.")
    intent = _text(record, "intent", "").strip()
    if not intent:
        if slots or requested:
            raise ValueError("there are slots and no 'intent'. Name the intent, or leave the slots out.")
        return ()
    for name in (intent, *slots, *requested):
        check_name(name)
    return (Call(intent, tuple((slots | dict.fromkeys(requested, REQUESTED)).items())),)


def _object(pairs: object, what: str, keys: tuple[str, ...] | None = None) -> dict[str, object]:
    """A JSON object, which comes as a tuple of pairs, without its nulls."""
    if not isinstance(pairs, tuple):
        raise ValueError(f"{what} is {pairs!r:.60}. Write it as an object, in curly brackets.")
    if keys is not None:
        pairs = tuple((key.strip().lower(), value) for key, value in pairs)
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{what} has {key!r} twice. Keep one.")
        if keys is not None and key not in keys:
            raise ValueError(f"{what} has the unknown key {key!r}. Its keys are {list(keys)}.")
    return {key: value for key, value in pairs if value is not None}


def _text(record: Mapping[str, object], key: str, default: str | None = None) -> str:
    """An empty default makes the key optional."""
    text = value_text(record.get(key, default or ""), key)
    if not text.strip() and default != "":
        raise ValueError(f"{key!r} is missing or empty. Fill it in.")
    return text
