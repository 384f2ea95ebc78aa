"""Task-oriented dialogue: the benchmark's corpora, examples and metrics."""

from ..formats.state_tracking.calls import Call, format_calls, parse_calls
from ..formats.state_tracking.dialogues import Dialogue, Turn
from .names import MODES, STREAMS
from .scoring import routing_accuracy, score_predictions
from .streams import load_dialogues, load_out_of_scope, load_stream
from .user_files import read_dialogues

__all__ = [
    "MODES",
    "STREAMS",
    "Call",
    "Dialogue",
    "Turn",
    "format_calls",
    "load_dialogues",
    "load_out_of_scope",
    "load_stream",
    "parse_calls",
    "read_dialogues",
    "routing_accuracy",
    "score_predictions",
]
