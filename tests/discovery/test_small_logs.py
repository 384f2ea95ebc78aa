"""What words and counts get wrong, above all in a dozen conversations. The encoder here knows a few subjects."""

import numpy as np
import pytest
from chats import calls, reply, result, user
from sklearn.preprocessing import normalize
from traffic import dataset, tool, use

from peft_tcl.data.discovery import boundaries
from peft_tcl.data.discovery.boundaries import Subjects, without_false_detours
from peft_tcl.data.discovery.known import Known
from peft_tcl.data.discovery.log import NO_TASK, Log, ToolIndex
from peft_tcl.data.discovery.sorting import sort_turns
from peft_tcl.data.discovery.tool_groups import group_tools
from peft_tcl.data.discovery.words import words_of_name

SUBJECTS = (
    {"hotel", "hotels", "lodging", "inn"},
    {"taxi", "cab", "minicab"},
    {"weather", "forecast"},
    {"bus"},
    {"flight"},
    {"trip"},
    {"password", "verify"},
)
TOOLS = [tool("find_hotels", "Lodging", "guests"), tool("book_taxi", "A cab", "seats")]


def embed(texts):
    """A direction for each subject, and one for all else."""
    counts = np.array([[len(each & set(words_of_name(text))) for each in SUBJECTS] for text in texts], float)
    counts = counts.reshape(len(texts), len(SUBJECTS))
    rows = np.column_stack([counts, ~counts.any(1)])
    return normalize(rows) if len(rows) else rows


def read(conversations, tools):
    index = ToolIndex()
    return Log.of(dataset(conversations, tools), index, "Logs"), index.functions


def tool_groups(conversations, tools):
    log, functions = read(conversations, tools)
    labels = group_tools(log, functions, Known(), embed, 10).labels
    return sorted(
        sorted(functions[tool]["name"] for tool in labels if labels[tool] == each) for each in {*labels.values()}
    )


def stay_and_ride(number, between):
    stay = [user(f"A hotel for {number}"), *use("find_hotels"), reply("Here is one.")]
    return [*stay, *between, user("Two, by cab"), *use("book_taxi"), reply("On its way."), user("Thanks"), reply("Bye")]


def tasks_between(between):
    """Of the turns that one conversation has between its hotel and the call for its taxi."""
    usual = [stay_and_ride(number, [user("Now a taxi"), reply("For how many?")]) for number in range(12)]
    log, functions = read([stay_and_ride(12, between), *usual], TOOLS)
    return sort_turns({"train": log}, functions, Known(), embed, 10).tasks("train")[2 : 2 + len(between) // 2]


def test_a_request_in_words_that_the_log_never_had_opens_its_task():
    between = [user("Here is one inn that looks good to me"), reply("It is."), user("Minicab next"), reply("Here?")]
    assert tasks_between([*between, user("Right outside the front door"), reply("Well?")]) == ["hotels", "taxi", "taxi"]


@pytest.mark.parametrize("embedded", [2000, 0])
def test_thanks_stay_with_the_task_that_earned_them(embedded, monkeypatch):
    monkeypatch.setattr(boundaries, "MAX_TURNS", embedded)
    between = [user("Thanks"), reply("More?"), user("I could do with a taxi to get there"), reply("For how many?")]
    assert tasks_between(between) == ["hotels", "taxi"]


@pytest.mark.parametrize(("last", "task"), [("Thanks, that is all", 0), ("And a minicab", 1)])
def test_turns_without_a_call_leave_a_task_only_if_they_ask_for_another(last, task):
    log, _ = read([[user("A hotel"), *use("find_hotels"), reply("Here."), user(last), reply("Bye")]], TOOLS)
    subjects = Subjects({0: embed(["hotel"]), 1: embed(["taxi"])}, embed)
    labels = without_false_detours(log, np.array([0, 0, 1]), np.array([0, NO_TASK, NO_TASK]), subjects)
    assert labels.tolist() == [0, 0, task]


@pytest.mark.parametrize(("first", "said", "tasks"), [("get_weather", "forecast", 3), ("verify_user", "password", 2)])
def test_what_opens_every_conversation_is_a_task_if_users_come_for_it(first, said, tasks):
    conversations = [
        [user(f"The {said} {number}"), *use(first), reply("Done."), user(f"A {subject}"), *use(name)]
        for subject, name in (("hotel", "find_hotels"), ("taxi", "book_taxi"))
        for number in range(12)
    ]
    assert len(tool_groups(conversations, [*TOOLS, tool(first)])) == tasks


def test_tools_that_share_arguments_and_no_subject_stay_apart():
    form = ("origin", "destination", "date")
    tools = [tool("find_bus", "Coach lines", *form), tool("find_flight", "Plane seats", *form)]
    conversations = [
        [user(f"A {each} trip {n}"), *use(f"find_{each}")] for n in range(12) for each in ("bus", "flight")
    ]
    assert tool_groups(conversations, tools) == [["find_bus"], ["find_flight"]]


@pytest.mark.parametrize(
    ("name", "place", "tasks"), [("pay_hotel", "", 1), ("pay_bill", "", 2), ("pay_bill", " at the hotel", 1)]
)
def test_results_that_are_taken_now_and_then_join_tools_that_share_a_subject(name, place, tasks):
    def conversation(number):
        found = [user(f"An inn {number}"), calls(("find_hotels", {})), result({"offer": f"X{number}00"})]
        return [*found, user("A cab"), *use(name, offer=f"{'XY'[number % 2]}{number}00")]

    tools = [TOOLS[0], tool(name, f"Charge the card with what is owed{place}", "offer")]
    assert len(tool_groups([conversation(number) for number in range(12)], tools)) == tasks
