"""A small seeded generator of synthetic requests, API calls and chat logs, for the demo and the examples."""

from __future__ import annotations

import json
import random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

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
_VISITS = ("I am going to {} next week.", "Tell me about {}.", "What is it like in {}?", "My sister lives in {}.")
_ASKS = {
    "weather": ("What is the weather {place}?", "Will it rain {place}?", "Give me the forecast {place}"),
    "rides": (
        "I need a cab {place} for {seats} people",
        "Book a taxi for {seats} {place}",
        "Get {seats} of us a ride {place}",
    ),
}


def synthetic_logs(seed: int = 0, size: int = 200) -> dict[str, Dataset]:
    """Two tasks of synthetic chat logs, each conversation with one tool call. Half name their city before they ask."""
    from datasets import Dataset

    draws = random.Random(seed)
    return {task: Dataset.from_list([{"messages": _log(task, draws)} for _ in range(size)]) for task in _ASKS}


def _log(task: str, draws: random.Random) -> list[dict[str, object]]:
    city = draws.choice(_DOMAINS["weather"][1])
    seats = draws.randint(1, 6)
    sky = draws.choice(("sunny", "rainy", "cloudy", "windy"))
    fare = draws.randint(5, 99)
    is_known = draws.random() < 0.5
    name, arguments, result, answer = {
        "weather": ("get_weather", {"city": city}, {"sky": sky}, f"It is {sky} in {city}."),
        "rides": ("book_ride", {"city": city, "seats": seats}, {"fare": fare}, f"Your ride is booked, for ${fare}."),
    }[task]
    call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    request = draws.choice(_ASKS[task]).format(place="there" if is_known else f"in {city}", seats=seats)
    messages: list[dict[str, object]] = [
        {"role": "user", "content": draws.choice(_VISITS).format(city)},
        {"role": "assistant", "content": f"{city} is a fine place."},
        {"role": "user", "content": request},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": json.dumps(result)},
        {"role": "assistant", "content": answer},
    ]
    return messages if is_known else messages[2:]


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
