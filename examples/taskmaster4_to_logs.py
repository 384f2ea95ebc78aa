"""Turn Taskmaster-4's coffee orders (Bill Byrne and Saravanan Ganesh, Google; CC BY 4.0) into OpenAI chat logs.

git clone https://github.com/google-research-datasets/Taskmaster
python examples/taskmaster4_to_logs.py Taskmaster/TM-4-2024/data logs

This writes `logs/{train,validation,test}/Coffee.jsonl`, one `{"messages": [...], "tools": [...]}` a line. The corpus
has no split, so its dialogues are shuffled with a seed and cut 7:1:2. It has no schemas either: those below follow its
calls, and a model wrote their descriptions. A dialogue is dropped if the arguments of one of its calls are not JSON.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from random import Random


def text(description: str | None = None) -> dict:
    return {"type": "string"} | ({"description": description} if description else {})


def record(properties: dict, required: list[str]) -> dict:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def tool(name: str, description: str, properties: dict, required: list[str]) -> dict:
    function = {"name": name, "description": description, "parameters": record(properties, required)}
    return {"type": "function", "function": function}


ATTRIBUTES = {
    "type": "array",
    "items": record({"attribute_id": text(), "attribute_name": text(), "option": text()}, ["attribute_id", "option"]),
}
ADDONS = {"type": "array", "items": record({"addon_id": text(), "option": text("Such as ADD")}, ["addon_id", "option"])}
TOOLS = [
    tool(
        "get_menu_items",
        "Look up a drink on the menu",
        {"query": text("The drink's name"), "fields": {"type": "array", "items": {"enum": ["description"]}}},
        ["query"],
    ),
    tool(
        "get_addons",
        "Look up an option or add-on, for a drink or for the whole order",
        {"query": text("Such as a milk or a syrup"), "menu_item_id": text(), "scope": text() | {"enum": ["order"]}},
        ["query"],
    ),
    tool(
        "add_order_item",
        "Add a drink to an order, or start an order with it",
        {
            "order_id": text("Only if an order is open"),
            "menu_item_id": text(),
            "quantity": text("In digits"),
            "attributes": ATTRIBUTES,
            "addons": ADDONS,
            "notes": text("A wish that is not on the menu"),
        },
        ["menu_item_id", "quantity"],
    ),
    tool(
        "update_order_item",
        "Change a drink in the order",
        {"order_item_id": text(), "attributes": ATTRIBUTES, "addons": ADDONS},
        ["order_item_id"],
    ),
    tool(
        "update_order",
        "Change the whole order, such as to take it away",
        {"order_id": text(), "attributes": ATTRIBUTES},
        ["order_id", "attributes"],
    ),
    tool("get_order_details", "Show the order for the customer to check", {"order_id": text()}, ["order_id"]),
    tool("finish_order", "Send a confirmed order to the bar", {"order_id": text()}, ["order_id"]),
    tool("show_menu", "Show the whole menu", {}, []),
]


def to_messages(dialogue: dict) -> list[dict]:
    """The corpus notes the calls and their results on the user's turn that led to them."""
    messages = []
    for utterance in dialogue["utterances"]:
        messages.append({"role": utterance["speaker"], "content": utterance["text"]})
        steps = defaultdict(dict)
        for annotation in utterance.get("annotations", ()):
            number = annotation["context"].rpartition("_")[2]
            steps[number][annotation["name"]] = annotation["value"]
        for step in steps.values():
            call_id = f"call_{len(messages)}"
            arguments = json.loads(step.get("request") or "{}")
            function = {"name": step["api_call"], "arguments": json.dumps(arguments, ensure_ascii=False)}
            tool_call = {"id": call_id, "type": "function", "function": function}
            messages.append({"role": "assistant", "content": None, "tool_calls": [tool_call]})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": step["response"]})
    return messages


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder that holds data_00.json")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the split")
    args = parser.parse_args(argv)
    dialogues = [each for path in sorted(args.data.glob("data_*.json")) for each in json.loads(path.read_bytes())]
    if not dialogues:
        parser.error(f"No Taskmaster-4 dialogues in {args.data}. Expected files such as data_00.json.")
    logs = []
    for dialogue in dialogues:
        try:
            logs.append({"messages": to_messages(dialogue), "tools": TOOLS})
        except json.JSONDecodeError:
            continue
    Random(args.seed).shuffle(logs)
    first = int(0.7 * len(logs))
    second = int(0.8 * len(logs))
    splits = {"train": logs[:first], "validation": logs[first:second], "test": logs[second:]}
    for split, part in splits.items():
        (args.output / split).mkdir(parents=True, exist_ok=True)
        lines = "".join(json.dumps(log) + "\n" for log in part)
        (args.output / split / "Coffee.jsonl").write_text(lines, encoding="utf-8")
    counts = ", ".join(f"{len(part)} {split}" for split, part in splits.items())
    print(f"Coffee: {counts}, {len(dialogues) - len(logs)} dropped")


if __name__ == "__main__":
    main()
