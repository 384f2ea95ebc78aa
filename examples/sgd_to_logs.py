"""Turn Schema-Guided Dialogue (Rastogi et al., 2020; CC BY-SA 4.0) into OpenAI chat logs with tool calls.

git clone https://github.com/google-research-datasets/dstc8-schema-guided-dialogue sgd
python examples/sgd_to_logs.py sgd logs --services RideSharing_1 Weather_1

This writes `logs/{train,validation,test}/<Service>.jsonl`, one `{"messages": [...], "tools": [...]}` a line.
Only dialogues with one service are kept, and each service is cut 7:1:2 by position.

python examples/sgd_to_logs.py sgd traffic --mixed

This writes the other dialogues, which change service, as `traffic/{train,validation,test}.jsonl`: shuffled, cut 7:1:2,
and with no label. Line by line, `traffic/labels/` has the service of each assistant message.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from random import Random

SYSTEM_MESSAGE = "Today is Friday, 2019-03-01."  # The corpus resolves "tomorrow" and the like against this day.
MAX_RESULTS = 3


def read_corpus(folder: Path, services: Collection[str] | None) -> tuple[dict[str, dict], list[dict]]:
    """The schemas by service, and all dialogues. The corpus's own parts are pooled: they differ in services."""
    schemas = {}
    dialogues = []
    for part in (folder / name for name in ("train", "dev", "test")):
        if paths := sorted(part.glob("dialogues_*.json")):
            schemas |= {schema["service_name"]: schema for schema in json.loads((part / "schema.json").read_bytes())}
        for path in paths:
            dialogues += json.loads(path.read_bytes())
    if not dialogues:
        raise ValueError(f"No SGD dialogues in {folder}. Expected train/, dev/ or test/ with dialogues_001.json.")
    used = {service for dialogue in dialogues for service in dialogue["services"] if service in schemas}
    if unknown := sorted(set(services or ()) - used):
        raise ValueError(f"Unknown services {unknown}. Choose from {sorted(used)}.")
    return schemas, dialogues


def read_sgd(folder: Path, services: Collection[str] | None = None) -> dict[str, tuple[dict, dict[str, list[dict]]]]:
    """Each service's schema, and by split the dialogues that have no other service."""
    schemas, dialogues = read_corpus(folder, services)
    alone = defaultdict(list)
    for dialogue in dialogues:
        if len(dialogue["services"]) == 1:
            alone[dialogue["services"][0]].append(dialogue)
    if never_alone := sorted(set(services or ()) - set(alone)):
        raise ValueError(f"The services {never_alone} have no dialogues of their own. Pass --mixed.")
    return {name: (schemas[name], cut(alone[name])) for name in services or sorted(alone)}


def cut(dialogues: list) -> dict[str, list]:
    first, second = int(0.7 * len(dialogues)), int(0.8 * len(dialogues))
    return {"train": dialogues[:first], "validation": dialogues[first:second], "test": dialogues[second:]}


def to_tools(schema: dict, dialogues: list[dict]) -> list[dict]:
    """One OpenAI function for each of a service's intents.

    A few of the corpus's hotel bookings leave out a slot that their schema requires, so such a slot is made optional.
    """
    required = {intent["name"]: set(intent["required_slots"]) for intent in schema["intents"]}
    for turn in (turn for dialogue in dialogues for turn in dialogue["turns"]):
        frame = turn["frames"][0]
        call = frame.get("service_call")
        if call and frame["service"] == schema["service_name"]:
            required[call["method"]] &= call["parameters"].keys()
    slots = {slot["name"]: to_property(slot) for slot in schema["slots"]}
    return [
        {
            "type": "function",
            "function": {
                "name": intent["name"],
                "description": intent["description"],
                "parameters": {
                    "type": "object",
                    # In alphabetical order, as the corpus writes a call's arguments.
                    "properties": {
                        name: slots[name] for name in sorted({*intent["required_slots"], *intent["optional_slots"]})
                    },
                    "required": sorted(required[intent["name"]]),
                    "additionalProperties": False,
                },
            },
        }
        for intent in schema["intents"]
    ]


def to_property(slot: dict) -> dict:
    """SGD's values are all strings, and only a slot's name tells that it is a date or a time."""
    described, words = {"type": "string", "description": slot["description"]}, slot["name"].split("_")
    if slot["is_categorical"]:
        return described | {"enum": slot["possible_values"]}
    if "date" in words:
        return described | {"format": "date"}
    if "time" in words:  # JSON Schema's own `time` format demands seconds and a zone.
        return described | {"pattern": "^[0-2][0-9]:[0-5][0-9]$"}
    return described


def mentioned_results(results: list[dict], later_turns: list[dict]) -> list[dict]:
    """The results that the assistant talks about before its next call; the first one if it names none."""
    kept: list[dict] = []
    for index, turn in enumerate(turn for turn in later_turns if turn["speaker"] == "SYSTEM"):
        frame = turn["frames"][0]
        if index and "service_call" in frame:
            break
        offers = {action["slot"]: action["canonical_values"] for action in frame["actions"] if action["act"] == "OFFER"}
        # One turn may offer several entities, as in "How about A, B or C?".
        for position in range(max(map(len, offers.values()), default=0)):
            offer = {slot: values[min(position, len(values) - 1)] for slot, values in offers.items()}
            match = next((result for result in results if offer.items() <= result.items()), None)
            if match is not None and match not in kept:
                kept.append(match)
    return kept[:MAX_RESULTS] or results[:1]


def to_messages(dialogue: dict) -> list[dict]:
    messages: list[dict] = [{"role": "system", "content": SYSTEM_MESSAGE}]
    for index, turn in enumerate(dialogue["turns"]):
        frame = turn["frames"][0]
        if call := frame.get("service_call"):
            call_id = f"call_{index}"
            function = {"name": call["method"], "arguments": json.dumps(call["parameters"], ensure_ascii=False)}
            tool_call = {"id": call_id, "type": "function", "function": function}
            results = mentioned_results(frame["service_results"], dialogue["turns"][index:])
            messages += [
                {"role": "assistant", "content": None, "tool_calls": [tool_call]},
                {"role": "tool", "tool_call_id": call_id, "content": json.dumps(results, ensure_ascii=False)},
            ]
        messages.append({"role": "user" if turn["speaker"] == "USER" else "assistant", "content": turn["utterance"]})
    return messages


def services_of(dialogue: dict) -> list[str]:
    """The service of each assistant message that `to_messages` writes."""
    frames = [turn["frames"][0] for turn in dialogue["turns"] if turn["speaker"] == "SYSTEM"]
    return [frame["service"] for frame in frames for _ in range(2 if "service_call" in frame else 1)]


def write_lines(path: Path, rows: Iterable[object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_services(folder: Path, output: Path, services: Collection[str] | None) -> None:
    for service, (schema, splits) in read_sgd(folder, services).items():
        tools = to_tools(schema, [each for dialogues in splits.values() for each in dialogues])
        for split, dialogues in splits.items():
            logs = ({"messages": to_messages(each), "tools": tools} for each in dialogues)
            write_lines(output / split / f"{service}.jsonl", logs)
        print(f"{service}: " + ", ".join(f"{len(dialogues)} {split}" for split, dialogues in splits.items()))


def write_mixed(folder: Path, output: Path, services: Collection[str] | None) -> None:
    """A row lists the tools of its dialogue's services. A dialogue in which two of those share a name is left out."""
    schemas, dialogues = read_corpus(folder, services)
    tools = {
        name: to_tools(schema, [each for each in dialogues if name in each["services"]])
        for name, schema in schemas.items()
    }
    mixed = []
    for dialogue in dialogues:
        listed = [tool for service in dialogue["services"] for tool in tools[service]]
        is_wanted = len(dialogue["services"]) > 1 and set(dialogue["services"]) <= set(services or schemas)
        if is_wanted and len({tool["function"]["name"] for tool in listed}) == len(listed):
            mixed.append((dialogue, listed))
    Random(0).shuffle(mixed)
    for split, part in cut(mixed).items():
        logs = ({"messages": to_messages(dialogue), "tools": listed} for dialogue, listed in part)
        write_lines(output / f"{split}.jsonl", logs)
        write_lines(output / "labels" / f"{split}.jsonl", (services_of(dialogue) for dialogue, _ in part))
        print(f"{split}: {len(part)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sgd", type=Path, help="the folder that holds train/, dev/ and test/")
    parser.add_argument("output", type=Path)
    parser.add_argument("--services", nargs="+", help="such as Weather_1 (default: all)")
    parser.add_argument("--mixed", action="store_true", help="write the dialogues that change service, unsorted")
    args = parser.parse_args(argv)
    write = write_mixed if args.mixed else write_services
    try:
        write(args.sgd, args.output, args.services)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
