"""Whole conversations: the stateful format, constrained calls, and the assistant that uses them."""

from typing import TYPE_CHECKING

from ..formats.state_tracking.schema import Schema
from ..formats.state_tracking.state import State
from .conversation import Assistant, Reply
from .evaluation import predict_dialogues, score_dialogues
from .functions import CallMade
from .training import train_dialogues

if TYPE_CHECKING:
    from .correction import correct_dialogues

__all__ = [
    "Assistant",
    "CallMade",
    "Reply",
    "Schema",
    "State",
    "correct_dialogues",
    "predict_dialogues",
    "score_dialogues",
    "train_dialogues",
]


def __getattr__(name: str) -> object:
    # A correction needs `datasets`, which a conversation has no use for.
    if name == "correct_dialogues":
        from .correction import correct_dialogues

        return correct_dialogues
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
