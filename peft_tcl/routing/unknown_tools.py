"""Tell whether a conversation asks for a tool that no task has learned, by the meaning of the tools' descriptions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import Enum, auto

import torch

from ..bank.tasks import Bank
from ..chat.messages import Message, Tool
from ..chat.renaming import properties_of
from .prototypes import encoder_of
from .router import RoutedOutput
from .score_fusion import ScoreFusion
from .turns import user_turns

# The first two are cosines. `benchmarks/routing_quality.py dispatch` measures all three.
LEAST_NEARNESS = 0.2  # of a tool that a request is for
LEAD = 0.1  # by which an unknown tool must be nearer than the task's own, where the request matches the task
FADING = 0.8  # the weight of a turn against the next


class Leaning(Enum):
    OWN = auto()
    UNKNOWN = auto()  # The request also matches the task, so its tools stay on offer.
    UNKNOWN_ALONE = auto()


def leaning(
    bank: Bank | None, messages: Sequence[Message], routed: RoutedOutput, own: Sequence[Tool], unknown: Sequence[Tool]
) -> Leaning:
    """Whether the conversation is about the routed task's `own` tools, or about one of the `unknown` ones."""
    turns = user_turns(messages)
    if not unknown or not turns or bank is None or ScoreFusion.of(bank) is None:
        return Leaning.OWN
    encoder = encoder_of(bank)
    cosines = encoder.embed(turns) @ encoder.embed([_described(tool) for tool in (*own, *unknown)]).T
    weights = FADING ** torch.arange(len(turns) - 1, -1, -1)
    # Answers such as "tomorrow" are near no tool, so the turn that brought the subject up has to count.
    nearness = (weights[:, None] * cosines).amax(0)
    nearest = int(nearness[len(own) :].argmax()) + len(own)
    lead = float(nearness[nearest]) - max(nearness[: len(own)].tolist(), default=0.0)
    if float(cosines[:, nearest].max()) < LEAST_NEARNESS or lead <= 0:
        return Leaning.OWN
    if routed.task is None or min(routed.scores.values(), default=0.0) > 0:
        return Leaning.UNKNOWN_ALONE
    return Leaning.UNKNOWN if own and lead > LEAD else Leaning.OWN


def _described(tool: Tool) -> str:
    function = tool["function"]
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", function["name"])
    arguments = ", ".join(key.replace("_", " ") for key in properties_of(function["parameters"]))
    return f"{name}. {function.get('description', '')[:400]} ({arguments[:200]})"
