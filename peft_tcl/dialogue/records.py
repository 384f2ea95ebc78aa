"""The dialogue type that every corpus is read into."""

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
    """

    speaker: Literal["USER", "SYSTEM"]
    text: str
    calls: tuple[Call, ...] = ()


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
