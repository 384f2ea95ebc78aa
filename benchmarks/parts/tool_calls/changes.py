"""Tools that change after training. A change applies alike to the offered tools, the earlier calls and the gold call.

The new names and the sentences that are added to a user's turn were written by a model.
"""

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from random import Random

from parts.tool_calls.scores import Turn, schemas
from parts.tool_calls.turns import read_turns, scored_turns

PLAIN = "plain"
NEW_TOOL = "new_tool"
CHANGES = (PLAIN, "renamed", "strict", "new_argument", NEW_TOOL)
NEW_SERVICES = ("Weather_1", "RideSharing_1")

TOOL_NAMES = {
    "FindProvider": "search_salons",
    "BookAppointment": "schedule_haircut",
    "FindBus": "search_coach_trips",
    "BuyBusTicket": "purchase_coach_seats",
    "FindEvents": "browse_shows_and_games",
    "GetEventDates": "list_show_days",
    "BuyEventTickets": "order_admission",
}
ARGUMENT_NAMES = {
    "appointment_date": "visit_day",
    "stylist_name": "salon",
    "is_unisex": "serves_all_genders",
    "origin": "from_city",
    "departure_date": "travel_day",
    "group_size": "passengers",
    "event_name": "title",
    "event_type": "kind",
    "number_of_tickets": "seat_count",
}
NEW_ARGUMENT = "notify_by"
NEW_PROPERTY = {"type": "string", "description": "How to send the user the details", "enum": ["email", "sms", "post"]}
NEW_SENTENCES = ("Send me the details by {}.", "Please notify me by {}.", "I would like the details by {}.")

CallChange = Callable[[str, dict], tuple[str, dict]]  # from a call's name and arguments to the new ones


def rename_tool(function: dict) -> None:
    if function["name"] not in TOOL_NAMES:
        raise ValueError(f"There is no new name for {function['name']}. Add one to TOOL_NAMES in {__file__}.")
    parameters = function["parameters"]
    function["name"], parameters["properties"] = rename_call(function["name"], parameters["properties"])
    parameters["required"] = [ARGUMENT_NAMES.get(name, name) for name in parameters["required"]]


def rename_call(name: str, arguments: dict) -> tuple[str, dict]:
    return TOOL_NAMES[name], {ARGUMENT_NAMES.get(key, key): value for key, value in arguments.items()}


def make_strict(function: dict) -> None:
    """OpenAI's strict form, in which an optional argument is a required one that may be null."""
    parameters = function["parameters"]
    for name, schema in parameters["properties"].items():
        if name not in parameters["required"]:
            schema["type"] = [schema["type"], "null"]
            if "enum" in schema:
                schema["enum"].append(None)
    parameters["required"] = list(parameters["properties"])
    function["strict"] = True


def add_argument(function: dict) -> None:
    function["parameters"]["properties"][NEW_ARGUMENT] = deepcopy(NEW_PROPERTY)


def change_tools(change: str, tools: list[dict]) -> list[dict]:
    edits = {"renamed": rename_tool, "strict": make_strict, "new_argument": add_argument}
    tools = deepcopy(tools)
    if change in edits:
        for tool in tools:
            edits[change](tool["function"])
    return tools


def edit_calls(messages: list[dict], edit: CallChange) -> None:
    for message in messages:
        for call in message.get("tool_calls") or ():
            function = call["function"]
            function["name"], arguments = edit(function["name"], json.loads(function["arguments"]))
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)


def change_turn(change: str, turn: Turn, seed: int) -> Turn:
    history = deepcopy(turn.history)
    gold = deepcopy(turn.gold)
    random = Random(f"{seed} {change} {turn.key}")
    if change == "renamed":
        edit_calls([*history, gold], rename_call)
    elif change == "strict":
        nulls = {name: dict.fromkeys(schema["properties"]) for name, schema in schemas(turn).items()}
        edit_calls([*history, gold], lambda name, arguments: (name, nulls[name] | arguments))
    elif change == "new_argument" and random.random() < 0.5:
        value = random.choice(NEW_PROPERTY["enum"])
        request = next(message for message in reversed(history) if message["role"] == "user")
        request["content"] += " " + random.choice(NEW_SENTENCES).format(value)
        edit_calls([gold], lambda name, arguments: (name, arguments | {NEW_ARGUMENT: value}))
    return replace(turn, history=history, gold=gold, tools=change_tools(change, turn.tools))


def cases(args) -> Iterator[tuple[str, str, list[Turn]]]:
    """Each change that was asked for, with each service and its turns. Changed tools are scored on calls alone."""
    for change in args.changes:
        for service in NEW_SERVICES if change == NEW_TOOL else args.services:
            if change == PLAIN:
                turns = scored_turns(args, service)
            else:
                dialogues = args.new_tool_dialogues if change == NEW_TOOL else args.changed_dialogues
                turns = read_turns(args, service, args.split, dialogues, others=0)
            if turns:
                yield change, service, [change_turn(change, turn, args.seed) for turn in turns]
