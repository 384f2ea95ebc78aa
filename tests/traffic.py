"""Unsorted logs in the words that the tiny encoder knows."""

import json
from itertools import product

import tiny
from chats import calls, reply, result, user
from datasets import Dataset

TOOLS = {
    "hotel": ("find_hotels", "Lodging with vacancies", "guests"),
    "taxi": ("bookTaxi", "Summon a car", "passengers"),
    "train": ("search_trains", "Railway timetable", "platform"),
}


def tool(name, description="", *keys):
    parameters = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


EVERY_TOOL = [tool(*each) for each in TOOLS.values()]


def request(domain, number):
    """One of 64, each long enough to be more than a greeting."""
    words = list(product(tiny.WORDS[domain], repeat=3))[number * 7 % 64]
    return " ".join([domain, *words, *tiny.WORDS[domain]])


def use(name, **arguments):
    return [calls((name, arguments)), result("fine")]


def visit(domain, number, name=None, before=(), after=()):
    """A request, a question, its answer, a call and a last word."""
    usual, _, key = TOOLS[domain]
    asking = [user(request(domain, number)), reply(f"Which {domain}?"), user("any")]
    return [*asking, *before, *use(name or usual, **{key: "two"}), *after, reply(f"The {domain} is yours.")]


def chat(domain, number):
    return [user(request(domain, number)), reply(f"Here is the {domain} for you.")]


def wandering(*domains, count=12, part=visit):
    """Each conversation has two of the domains, if there are two."""
    turned = ([*domains[number % len(domains) :], *domains][: min(2, len(domains))] for number in range(count))
    return [[message for domain in own for message in part(domain, number)] for number, own in enumerate(turned)]


def rows(conversations, tools=EVERY_TOOL):
    return [{"messages": messages, "tools": tools} for messages in conversations]


def dataset(conversations, tools=EVERY_TOOL):
    return Dataset.from_list(
        [{key: json.dumps(cell) for key, cell in row.items()} for row in rows(conversations, tools)]
    )


def learned(examples):
    """For each row, what its learned turns call or say."""
    return [
        [
            message["tool_calls"][0]["function"]["name"] if "tool_calls" in message else message["content"]
            for message in json.loads(messages)
            if message["role"] == "assistant" and message.get("weight", 1)
        ]
        for messages in examples["messages"]
    ]


def called(tasks):
    """For each task, the tools of its learned turns."""
    return {task: {each for row in learned(rows) for each in row if " " not in each} for task, rows in tasks.items()}
