"""Calls on the default base for chat logs, which has to be downloaded. It takes some minutes."""

import json
import os
import random

import chats
import pytest
from chats import called, calls, reply, result, user
from clients import ask, message
from servers import serving

from peft_tcl import load_bank, route_by_loss
from peft_tcl.cli import main
from peft_tcl.dialogue.synthetic import synthetic_logs

pytestmark = pytest.mark.skipif(not os.environ.get("PEFT_TCL_TEST_PRETRAINED"), reason="it downloads a model")

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
CITIES = ("Paris", "London", "Tokyo", "Berlin", "Boston", "Madrid", "Rome", "Sydney")
YES = ("Yes, please.", "Yes, book it.", "Sure.", "Go ahead.", "Okay, book it.")


def tool(name, description, optional=(), **properties):
    schema = {
        "type": "object",
        "properties": properties,
        "required": [key for key in properties if key not in optional],
    }
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


WEATHER = tool("get_weather", "Get the weather in a city", city=TEXT)
RIDE = tool("book_ride", "Book a cab", ["note"], city=TEXT, seats=NUMBER, note=TEXT)


def asked(city="Lisbon", seats=3):
    return [user(f"I need a cab in {city} for {seats} people"), reply(f"A cab for {seats} in {city}. Shall I book?")]


def ride_logs():
    """Twenty users say yes, and three put it off."""
    draws = random.Random(0)
    for answer in [*YES * 4, "Maybe later.", "Let me think.", "Not now, thanks."]:
        city, seats = draws.choice(CITIES), draws.randint(1, 6)
        booking = [calls(("book_ride", {"city": city, "seats": seats})), result({"fare": 9}), reply("It is booked.")]
        yield [*asked(city, seats), user(answer), *(booking if answer in YES else [reply("All right.")])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    (folder / "logs").mkdir()
    weather = synthetic_logs(size=40)["weather"]["messages"]
    for task, logs, schema in (("weather", weather, WEATHER), ("rides", ride_logs(), RIDE)):
        lines = (json.dumps({"messages": messages, "tools": [schema]}) + "\n" for messages in logs)
        (folder / "logs" / f"{task}.jsonl").write_text("".join(lines))
    flags = ["--max-steps", "18", "--batch-size", "4", "--no-check"]
    assert main(["train", "--data", str(folder / "logs"), "--output-dir", str(folder / "bank"), *flags]) == 0
    return folder / "bank"


@pytest.fixture(scope="module")
def answer(folder):
    bank = load_bank(folder, dtype="bfloat16")
    return lambda messages, *tools: route_by_loss(*bank, [messages], tools=list(tools), max_new_tokens=64)[0]


def calls_in(out):
    return called(out.message) if "tool_calls" in out.message else []


@pytest.mark.parametrize("words", ["No, don't book it.", "No.", "Please do not book that."])
def test_a_no_books_nothing(answer, words):
    assert calls_in(answer([*asked(), user(words)], RIDE, WEATHER)) == []


def test_the_strict_form_gets_a_null(answer):
    strict = tool("book_ride", "Book a cab", city=TEXT, seats=NUMBER, note={"type": ["string", "null"]})
    out = answer([*asked(), user("Yes, do.")], strict, WEATHER)
    assert calls_in(out) == [("book_ride", {"city": "Lisbon", "seats": 3, "note": None})]


def test_a_renamed_tool_is_called_by_its_new_names(answer):
    renamed = tool("order_taxi", "Order a taxi", town=TEXT, passengers=NUMBER)
    out = answer([*asked(), user("Yes, do.")], renamed, WEATHER)
    assert calls_in(out) == [("order_taxi", {"town": "Lisbon", "passengers": 3})]


@pytest.mark.parametrize("optional", [[], ["units"]])
def test_a_new_argument_is_filled(answer, optional):
    units = {"type": "string", "enum": ["fahrenheit", "celsius"]}
    changed = tool("get_weather", "Get the weather in a city", optional, city=TEXT, units=units)
    out = answer([user("What is the weather in Lisbon, in celsius?")], changed, RIDE)
    assert calls_in(out) == [("get_weather", {"city": "Lisbon", "units": "celsius"})]


@pytest.mark.parametrize(
    ("words", "new", "arguments"),
    [
        (
            "What is Acme's share price? Its ticker is ACM.",
            tool("get_quote", "Get a share's price", ticker=TEXT),
            "ACM",
        ),
        ("Cancel my cab, booking 4411", tool("cancel_ride", "Cancel a booked cab", booking=TEXT), "4411"),
        ("How is the air quality in Lisbon?", tool("get_air_quality", "Get a city's air quality", city=TEXT), "Lisbon"),
    ],
)
def test_a_tool_with_no_logs_is_called(answer, words, new, arguments):
    [(name, given)] = calls_in(answer([user(words)], RIDE, WEATHER, new))
    assert (name, [*given.values()]) == (new["function"]["name"], [arguments])


def test_an_agent_gets_two_domains_done_and_then_its_final_answer(folder):
    final = tool("final_result", "The final response, which ends this conversation", summary=TEXT)
    messages, made = [*asked(), user("Yes, book it. And what is the weather there?")], []
    with serving(folder, dtype="bfloat16") as (url, _):
        while len(made) < 5 and "final_result" not in dict(made):
            found = message(ask(url, messages, tools=[RIDE, WEATHER, final], tool_choice="required", timeout=300))
            made += called(found)
            outcome = {"fare": 9} if made[-1][0] == "book_ride" else {"sky": "sunny"}
            messages += [found, {**chats.result(outcome), "tool_call_id": found["tool_calls"][0]["id"]}]
    assert made[:2] == [("book_ride", {"city": "Lisbon", "seats": 3}), ("get_weather", {"city": "Lisbon"})]
    assert [name for name, _ in made[2:]] == ["final_result"]
