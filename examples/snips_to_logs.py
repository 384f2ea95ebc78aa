"""Turn the Snips requests (Snips, github.com/sonos/nlu-benchmark; CC0) into OpenAI chat logs, one tool an intent.

git clone https://github.com/monologg/JointBERT
python examples/snips_to_logs.py JointBERT/data/snips logs

This writes `logs/{train,validation,test}/<Intent>.jsonl` in the usual split. A line is one request and its call, whose
arguments are the slots in the request's own words. A request that fills one slot twice has no such call, and is
dropped; the validation and test splits have none. The labels are the corpus's, and a model wrote the descriptions.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

SPLITS = {"train": "train", "validation": "dev", "test": "test"}
INTENTS = {
    "AddToPlaylist": "Add music to a playlist",
    "BookRestaurant": "Book a table",
    "GetWeather": "Get the weather forecast",
    "PlayMusic": "Play music",
    "RateBook": "Rate a book",
    "SearchCreativeWork": "Find a book, show, game or other work",
    "SearchScreeningEvent": "Find what is showing at cinemas",
}
# For each intent, its slots and their descriptions. A slot whose name says it all has none.
SLOTS = {
    "AddToPlaylist": {
        "artist": None,
        "entity_name": "Title to add",
        "music_item": "song, album, tune...",
        "playlist": None,
        "playlist_owner": "my, or a name",
    },
    "BookRestaurant": {
        "city": None,
        "country": None,
        "cuisine": None,
        "facility": "pool, parking...",
        "party_size_description": "Who is coming",
        "party_size_number": None,
        "poi": "Landmark",
        "restaurant_name": None,
        "restaurant_type": "restaurant, bar...",
        "served_dish": None,
        "sort": "best, top-rated...",
        "spatial_relation": "close, nearby...",
        "state": None,
        "timeRange": "When",
    },
    "GetWeather": {
        "city": None,
        "condition_description": "rain, windy...",
        "condition_temperature": "warm, colder...",
        "country": None,
        "current_location": "here, current place...",
        "geographic_poi": "Park or landmark",
        "spatial_relation": "close, faraway...",
        "state": None,
        "timeRange": "When",
    },
    "PlayMusic": {
        "album": None,
        "artist": None,
        "genre": None,
        "music_item": "song, album, tune...",
        "playlist": None,
        "service": "Streaming service",
        "sort": "top, newest...",
        "track": None,
        "year": "Year or decade",
    },
    "RateBook": {
        "best_rating": "Top of the scale",
        "object_name": "Title",
        "object_part_of_series_type": "series, saga, chronicle",
        "object_select": "this, current...",
        "object_type": "book, novel...",
        "rating_unit": "stars, points",
        "rating_value": None,
    },
    "SearchCreativeWork": {"object_name": "Title", "object_type": "book, tv show..."},
    "SearchScreeningEvent": {
        "location_name": "Cinema's name",
        "movie_name": None,
        "movie_type": "films, animated movies...",
        "object_location_type": "cinema, movie house...",
        "object_type": "movie times, schedule...",
        "spatial_relation": "nearest, close by...",
        "timeRange": "When",
    },
}


def to_tool(intent: str) -> dict:
    properties = {
        slot: {"type": "string"} | ({"description": description} if description else {})
        for slot, description in SLOTS[intent].items()
    }
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    description = f"{INTENTS[intent]}. Values are the user's own words."
    return {"type": "function", "function": {"name": intent, "description": description, "parameters": parameters}}


def to_arguments(words: list[str], tags: list[str]) -> dict[str, str] | None:
    """The slots that BIO tags mark, in alphabetical order as in the schema. None if one is filled twice."""
    spans = {}
    for word, tag in zip(words, tags, strict=True):
        mark, _, slot = tag.partition("-")
        if mark == "B" and slot in spans:
            return None
        if mark != "O":
            spans.setdefault(slot, []).append(word)
    return {slot: " ".join(spans[slot]) for slot in sorted(spans)}


def to_log(intent: str, words: list[str], arguments: dict[str, str]) -> dict:
    function = {"name": intent, "arguments": json.dumps(arguments, ensure_ascii=False)}
    tool_call = {"id": "call_1", "type": "function", "function": function}
    request = {"role": "user", "content": " ".join(words)}
    reply = {"role": "assistant", "content": None, "tool_calls": [tool_call]}
    return {"messages": [request, reply], "tools": [to_tool(intent)]}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("snips", type=Path, help="the folder that holds train/, dev/ and test/")
    parser.add_argument("output", type=Path)
    args = parser.parse_args(argv)
    for split, folder in SPLITS.items():
        paths = [args.snips / folder / name for name in ("label", "seq.in", "seq.out")]
        if not all(path.exists() for path in paths):
            parser.error(f"Expected label, seq.in and seq.out in {args.snips / folder}.")
        columns = [path.read_text(encoding="utf-8").splitlines() for path in paths]
        lines = defaultdict(list)
        for intent, request, tags in zip(*columns, strict=True):
            arguments = to_arguments(request.split(), tags.split())
            if arguments is not None:
                lines[intent].append(json.dumps(to_log(intent, request.split(), arguments)) + "\n")
        (args.output / split).mkdir(parents=True, exist_ok=True)
        for intent, kept in lines.items():
            (args.output / split / f"{intent}.jsonl").write_text("".join(kept), encoding="utf-8")
        count = sum(map(len, lines.values()))
        print(f"{split}: {count} requests of {len(lines)} intents, {len(columns[0]) - count} dropped")


if __name__ == "__main__":
    main()
