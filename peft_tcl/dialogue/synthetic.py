"""A small seeded generator of synthetic requests and their API calls, for the demo and the examples."""

from __future__ import annotations

import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import DatasetDict

_OPENINGS = ("", "Please, ", "Hi, ", "Okay, ", "Now ")

# For each domain: its slot, the slot's values, and each intent's wordings.
_DOMAINS = {
    "weather": (
        "city",
        ("Paris", "London", "Tokyo", "Berlin", "Boston", "Madrid", "Rome", "Sydney", "Chicago", "Dublin"),
        {
            "forecast": ("what is the weather in {}?", "give me the forecast for {}", "how is the weather in {}?"),
            "rain": ("will it rain in {}?", "do I need an umbrella in {}?", "is {} going to get rain?"),
        },
    ),
    "music": (
        "genre",
        ("jazz", "rock", "blues", "pop", "folk", "metal", "soul", "techno", "opera", "punk"),
        {
            "play": ("play some {}", "put on a {} song", "I want to listen to {}"),
            "stop": ("stop the {} music", "turn off this {} track", "no more {} songs"),
        },
    ),
    "lights": (
        "room",
        ("kitchen", "bedroom", "garage", "office", "hall", "attic", "bathroom", "garden", "cellar", "studio"),
        {
            "light": ("light up the {}", "switch on the {} lamp", "it is too dark in the {}"),
            "dim": ("dim the {} lights", "make the {} darker", "lower the lamp in the {}"),
        },
    ),
}


def synthetic_tasks(seed: int = 0, test_size: int = 30) -> dict[str, DatasetDict]:
    """Three synthetic domains of 300 distinct requests each, cut into `train` and `test`.

    A test request is a combination of opening, wording and value that training does not have.
    """
    from datasets import Dataset, DatasetDict

    tasks = {}
    for task, (slot, values, intents) in _DOMAINS.items():
        rows = [
            {"task": task, "prompt": opening + wording.format(value), "completion": f"{intent}({slot}: {value})"}
            for intent, wordings in intents.items()
            for wording in wordings
            for value in values
            for opening in _OPENINGS
        ]
        random.Random(f"{seed}/{task}").shuffle(rows)
        tasks[task] = DatasetDict(train=Dataset.from_list(rows[test_size:]), test=Dataset.from_list(rows[:test_size]))
    return tasks
