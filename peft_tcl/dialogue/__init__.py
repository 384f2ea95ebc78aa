"""Task-oriented dialogue: the benchmark's corpora, examples and metrics."""

from .calls import Call, format_calls, parse_calls
from .names import MODES, STREAMS
from .records import Dialogue, Turn
from .scoring import routing_accuracy, score_predictions
from .streams import load_out_of_scope, load_stream

__all__ = [
    "MODES",
    "STREAMS",
    "Call",
    "Dialogue",
    "Turn",
    "format_calls",
    "load_out_of_scope",
    "load_stream",
    "parse_calls",
    "routing_accuracy",
    "score_predictions",
]
