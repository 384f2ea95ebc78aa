"""Seeded damage to chat logs: wrong calls, and a tool that had another name at first.

A wrong call keeps its result and the turns after it, so that no error message gives it away.
"""

import copy
import json
from collections import defaultdict
from random import Random

SHARE = 0.2
KINDS = ("wrong_tool", "missing_argument", "unknown_argument", "wrong_type", "wrong_enum", "swapped_value")
EXTRA_ARGUMENTS = {"limit": 5, "query": "best", "language": "en", "confirm": True, "sort_by": "rating"}
OLD_NAME = "legacy_action"


def functions_in(logs: list[dict]) -> dict[tuple[int, int], dict]:
    """The first call of each turn, by its row and turn."""
    return {
        (row, turn): message["tool_calls"][0]["function"]
        for row, log in enumerate(logs)
        for turn, message in enumerate(log["messages"])
        if message.get("tool_calls")
    }


def corrupted(logs: list[dict], seed: int) -> tuple[list[dict], dict[tuple[int, int], str]]:
    """A copy in which a fifth of the calls are wrong, and the kind of each. A call gets any kind that it can have."""
    logs = copy.deepcopy(logs)
    random = Random(seed)
    functions = functions_in(logs)
    values = defaultdict(list)
    for function in functions.values():
        for key, value in json.loads(function["arguments"]).items():
            values[function["name"], key].append(value)
    kinds = {}
    for row, turn in random.sample(list(functions), round(SHARE * len(functions))):
        function = functions[row, turn]
        tools = {tool["function"]["name"]: tool["function"] for tool in logs[row].get("tools", ())}
        options = wrong_calls(function["name"], json.loads(function["arguments"]), tools, values, random)
        kind = random.choice([each for each in KINDS if options[each]])
        name, arguments = random.choice(options[kind])
        function["name"] = name
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        kinds[row, turn] = kind
    return logs, kinds


def wrong_calls(name: str, arguments: dict, tools: dict, values: dict, random: Random) -> dict[str, list[tuple]]:
    """For each kind, what this call could become. Any argument may go missing or be swapped, an optional one too."""
    properties = tools.get(name, {}).get("parameters", {}).get("properties", {})
    siblings = [other for other in tools if other != name]
    made_up = random.choice(["do_", "run_", "api_"]) + name.lower()
    extra = random.choice(list(EXTRA_ARGUMENTS))
    options = {kind: [] for kind in KINDS}
    options["wrong_tool"] = [(other, arguments) for other in (made_up, *random.sample(siblings, min(1, len(siblings))))]
    if extra not in properties and extra not in arguments:
        options["unknown_argument"].append((name, arguments | {extra: EXTRA_ARGUMENTS[extra]}))
    for key, value in arguments.items():
        options["missing_argument"].append((name, {each: arguments[each] for each in arguments if each != key}))
        mistyped = int(value) if isinstance(value, str) and value.isdecimal() else [value]
        options["wrong_type"].append((name, arguments | {key: mistyped}))
        if "enum" in properties.get(key, {}):
            options["wrong_enum"].append((name, arguments | {key: f"{value} option"}))
        others = [other for other in values[name, key] if other != value]
        if others:
            options["swapped_value"].append((name, arguments | {key: random.choice(others)}))
    return options


def most_called(logs: list[dict]) -> str:
    names = [function["name"] for function in functions_in(logs).values()]
    return max(sorted(set(names)), key=names.count)


def renamed(logs: list[dict], name: str, keeps_description: bool = True) -> list[dict]:
    """A copy whose first half knows this tool as `OLD_NAME`, and perhaps with no description."""
    logs = copy.deepcopy(logs)
    early = logs[: len(logs) // 2]
    listed = [tool["function"] for log in early for tool in log.get("tools", ())]
    called = [call["function"] for log in early for turn in log["messages"] for call in turn.get("tool_calls") or ()]
    for function in (*listed, *called):
        if function["name"] == name:
            function["name"] = OLD_NAME
            if not keeps_description:
                function.pop("description", None)
    return logs
