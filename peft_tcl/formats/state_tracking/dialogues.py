"""The dialogue type that every corpus is read into."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from .calls import Call


@dataclass(frozen=True, slots=True)
class Turn:
    """One utterance, with its side of the exchange with the API.

    Attributes:
        speaker: `"USER"` or `"SYSTEM"`.
        text: What was said.
        calls: For the user, the API calls that follow the utterance. For the system, the API's result that precedes it.
        listed: For the user, each slot of the state with all its accepted spellings, if the stream is scored on those.
    """

    speaker: Literal["USER", "SYSTEM"]
    text: str
    calls: tuple[Call, ...] = ()
    listed: tuple[tuple[str, tuple[str, ...]], ...] | None = None


@dataclass(frozen=True, slots=True)
class Dialogue:
    """One conversation.

    Attributes:
        id: The corpus's own id. SGD reuses ids between its three folders.
        task: The task that it belongs to, such as `"sgd_buses"`.
        turns: The utterances in order.
    """

    id: str
    task: str
    turns: tuple[Turn, ...]

    def exchanges(self) -> Iterator[tuple[Turn, Turn]]:
        """Each of the user's turns with the system's answer, which is empty if there is none."""
        for turn, following in zip(self.turns, (*self.turns[1:], None), strict=False):
            if turn.speaker == "USER":
                yield turn, following if following and following.speaker == "SYSTEM" else Turn("SYSTEM", "")


class DialogueSet(list[Dialogue]):
    """One split of a stateful task. Without `replies`, the task learns only to track the state."""

    def __init__(self, dialogues: Iterable[Dialogue], replies: bool = True) -> None:
        super().__init__(dialogues)
        self.replies = replies


def turns_to_json(turns: tuple[Turn, ...]) -> str:
    def fields(turn: Turn) -> list[object]:
        listed = [] if turn.listed is None else [turn.listed]
        return [turn.speaker, turn.text, [[call.name, call.slots] for call in turn.calls], *listed]

    return json.dumps(list(map(fields, turns)))


def turns_from_json(text: str) -> tuple[Turn, ...]:
    return tuple(
        Turn(
            speaker,
            said,
            tuple(Call(name, tuple(map(tuple, slots))) for name, slots in calls),
            *(tuple((slot, tuple(values)) for slot, values in each) for each in listed),
        )
        for speaker, said, calls, *listed in json.loads(text)
    )
