"""`discover_tasks`, on logs with tools, on chat without any, and on pairs."""

import json
import re
from itertools import pairwise, product

import numpy as np
import pytest
import tiny
from chats import calls, reply, result, user
from datasets import Dataset
from traffic import EVERY_TOOL, TOOLS, called, chat, dataset, learned, request, tool, use, visit, wandering

from peft_tcl.data import discover_tasks
from peft_tcl.data.discovery import topics
from peft_tcl.data.discovery.general_tools import is_general_by_name
from peft_tcl.data.discovery.names import unique_name, words_of_requests
from peft_tcl.data.discovery.turns import _best_paths
from peft_tcl.training.conversations import as_turn_of, requests_of

THREE = {"hotels": {"find_hotels"}, "taxi": {"bookTaxi"}, "trains": {"search_trains"}}


def test_each_turn_is_learned_once_by_its_own_task_with_all_the_history():
    conversations = wandering(*TOOLS, count=18)
    tasks = discover_tasks(dataset(conversations))
    assert list(tasks) == list(THREE)
    for (domain, (name, *_)), examples in zip(TOOLS.items(), tasks.values(), strict=True):
        assert learned(examples) == [[f"Which {domain}?", name, f"The {domain} is yours."]] * 12
        assert {each["function"]["name"] for tools in examples["tools"] for each in json.loads(tools)} == {name}
    first = json.loads(tasks["taxi"][0]["messages"])
    assert [each["content"] for each in first] == [each["content"] or "" for each in conversations[0]]
    assert len(json.loads(tasks["hotels"][0]["messages"])) == len(visit("hotel", 0))


def test_the_same_logs_give_the_same_rows_and_another_order_the_same_names():
    conversations = wandering(*TOOLS, count=18)
    first, again, backwards = (discover_tasks(dataset(each)) for each in (*[conversations] * 2, conversations[::-1]))
    assert [each.to_list() for each in first.values()] == [each.to_list() for each in again.values()]
    assert called(backwards) == THREE


def test_two_domains_that_share_every_conversation_stay_apart_and_a_weight_of_0_stays():
    conversations = [[*visit("hotel", number), *visit("taxi", number)] for number in range(12)]
    conversations[0][1]["weight"] = 0
    tasks = discover_tasks(dataset(conversations))
    assert called(tasks) == {"hotels": {"find_hotels"}, "taxi": {"bookTaxi"}}
    assert learned(tasks["hotels"])[0] == ["find_hotels", "The hotel is yours."]
    assert next(requests_of(tasks["hotels"])) == [request("hotel", 0), "any"]


@pytest.mark.parametrize("name", ["think", "transfer_to_human_agents", "final_answer", "read_clock"])
def test_a_tool_that_every_domain_calls_goes_with_each(name):
    def part(domain, number):
        return visit(domain, number, before=use(name))

    tasks = discover_tasks(dataset(wandering(*TOOLS, count=18, part=part), [*EVERY_TOOL, tool(name)]))
    assert called(tasks) == {task: {*own, name} for task, own in THREE.items()}


def test_a_login_that_opens_every_conversation_is_no_task_and_joins_none_to_another():
    def login(number):
        return [
            user(f"It is me, {number}"),
            calls(("log_in", {})),
            result({"customer": f"C{number}00"}),
            reply("Go on"),
        ]

    conversations = [
        [*login(number), user(request(domain, number)), *use(name, customer=f"C{number}00")]
        for domain, (name, *_) in TOOLS.items()
        for number in range(12)
    ]
    assert called(discover_tasks(dataset(conversations))) == {task: {*own, "log_in"} for task, own in THREE.items()}


def test_a_domain_that_opens_some_conversations_is_no_login():
    opened = [[*visit("hotel", number), *visit(other, number)] for other in ("taxi", "train") for number in range(12)]
    others = [[user(f"Zzz {number}"), *use("snooze")] for number in range(24)]
    tasks = called(discover_tasks(dataset([*opened, *others]), min_conversations=5))
    assert sum("find_hotels" in tools for tools in tasks.values()) == 1


def test_tools_that_only_sound_general_are_not():
    names = ("transfer_to_account", "get_plan", "plan_trip", "call_taxi", "close_account", "get_user", "call_user")
    assert [name for name in names if is_general_by_name(tool(name)["function"])] == []


def test_a_tool_that_works_on_another_s_results_joins_it():
    def order(number, given):
        found = [user(request("hotel", number)), calls(("find_hotels", {})), result({"offer": f"X{number}00"})]
        return [*found, user(request("train", number)), *use("pay", offer=f"{given}{number}00")]

    joined, apart = (discover_tasks(dataset([order(number, given) for number in range(12)])) for given in "XY")
    assert list(called(joined).values()) == [{"find_hotels", "pay"}]
    assert list(called(apart).values()) == [{"find_hotels"}, {"pay"}]


def test_a_renamed_tool_joins_its_task_however_it_is_asked_for():
    renamed = [[user(request("train", number)), *use("mcp__stay__findHotels_v2")] for number in range(12)]
    tasks = discover_tasks(dataset([*wandering("hotel"), *wandering("taxi"), *renamed]))
    assert called(tasks) == {"hotels": {"find_hotels", "mcp__stay__findHotels_v2"}, "taxi": {"bookTaxi"}}


def test_too_few_conversations_are_reported_and_stay_as_history(caplog):
    rare = [[*visit("train", number), *visit("taxi", number)] for number in range(3)]
    logs = dataset([*wandering("hotel", "taxi"), *rare])
    tasks = discover_tasks(logs)
    assert list(tasks) == ["hotels", "taxi"] and "Left out: 9 turn(s) of 'trains' (9)" in caplog.text
    assert "search_trains" in tasks["taxi"][-1]["messages"] and called(tasks)["taxi"] == {"bookTaxi"}
    assert called(discover_tasks(logs, min_conversations=3)) == THREE
    with pytest.raises(ValueError, match="No group has the 20 conversations"):
        discover_tasks(logs, min_conversations=20)


def test_the_rows_of_one_growing_conversation_are_not_many_conversations(caplog):
    whole = [message for number in range(12) for message in visit("train", number)]
    growing = [whole[:end] for end in range(6, len(whole) + 1, 6)]
    assert list(discover_tasks(dataset([*wandering("hotel"), *growing]))) == ["hotels"]
    assert "'trains'" in caplog.text


def test_chat_without_tools_is_sorted_turn_by_turn_even_beside_tools():
    tasks = discover_tasks(dataset([*wandering("hotel", "taxi", count=24, part=chat), *wandering("train")]))
    said = [{each for row in learned(examples) for each in row} for examples in tasks.values()]
    assert said[:2] == [{"Here is the hotel for you."}, {"Here is the taxi for you."}]
    assert len(tasks) == 3 and all(re.fullmatch("[a-z]+(_[a-z]+)?", task) for task in tasks)


@pytest.mark.parametrize("sample", [3000, 30])
def test_pairs_stay_pairs_and_replies_that_all_domains_give_do_not_sort_them(sample, monkeypatch):
    monkeypatch.setattr(topics, "MAX_OPENINGS", sample)
    pairs = [
        {"task": "ignored", "prompt": request(domain, number), "completion": ("yes", "no")[number % 2]}
        for number in range(20)
        for domain in TOOLS
    ]
    tasks = discover_tasks(Dataset.from_list(pairs))
    assert [{text.split()[0] for text in each["prompt"]} for each in tasks.values()] == [{each} for each in TOOLS]
    assert all(len(each) == 20 and each.column_names[:3] == ["task", "prompt", "completion"] for each in tasks.values())


def test_other_splits_are_sorted_into_the_training_split_s_tasks(caplog):
    splits = {
        "train": dataset(wandering("hotel", "taxi")),
        "validation": dataset([visit("taxi", 30), visit("train", 30)]),
    }
    tasks = discover_tasks(splits)
    assert {task: list(each) for task, each in tasks.items()} == {"hotels": ["train"], "taxi": ["train", "validation"]}
    assert called({"taxi": tasks["taxi"]["validation"]}) == {"taxi": {"bookTaxi"}}
    assert "Left out of the split 'validation': 3 turn(s)" in caplog.text


def test_a_broken_row_is_skipped_and_wrong_arguments_are_named(caplog):
    tasks = discover_tasks(dataset([*wandering("hotel"), [user("Hello?")]]))
    assert len(tasks["hotels"]) == 12 and "Skipped 1 row" in caplog.text
    with pytest.raises(TypeError, match="Pass a Dataset"):
        discover_tasks([{"prompt": "a", "completion": "b"}])
    with pytest.raises(ValueError, match="no 'train'"):
        discover_tasks({"test": tiny.dataset("hotel")})


@pytest.mark.parametrize("properties", [[], {"guests": {"enum": 5}}])
def test_a_tool_with_a_broken_schema_is_still_sorted(properties):
    broken = {"type": "function", "function": {"name": "find_hotels", "parameters": {"properties": properties}}}
    assert called(discover_tasks(dataset(wandering("hotel"), [broken]))) == {"hotels": {"find_hotels"}}


def test_a_name_has_no_person_address_or_rare_word():
    texts = [f"Priya here, I am Priya, priya@mail.com, about parcels and secret{chr(97 + n)}" for n in range(20)]
    texts += ["my parcel is late, says nakamura"] * 4
    assert words_of_requests({0: texts}) == {0: ["parcels"]}


def test_names_are_unique_in_any_spelling_and_never_reserved():
    assert unique_name(["hotel", "room"], 1, ["Hotels"]) == "hotel_room"
    assert unique_name(["hotel"], 1, ["hotel", "hotel-2"]) == "hotel_3"
    assert unique_name(["auto"], 1, []) == "auto_2"
    assert unique_name(["../x", "a" * 99], 1, []) == "task"


def test_the_best_paths_are_those_of_a_full_search():
    random = np.random.default_rng(0)
    starts = np.array([0, 1, 6, 9, 13])
    scores = random.normal(size=(13, 3))
    costs = random.uniform(0, 2, 13)

    def best(start, stop):
        def total(path):
            return scores[range(start, stop), path].sum() - costs[start + 1 : stop][np.diff(path) != 0].sum()

        return max(map(list, product(range(3), repeat=stop - start)), key=total)

    expected = [label for span in pairwise(starts) for label in best(*span)]
    assert _best_paths(scores.copy(), costs, starts).tolist() == expected


def test_the_router_gets_a_task_s_own_requests_and_one_conversation_once():
    other = as_turn_of("taxi", reply("a"))
    first = [user("cab"), other, user("room for Priya"), reply("b")]
    second = [*first[:3], as_turn_of("stays", reply("b")), user("bed for Priya"), reply("c")]
    unlearned = [user("suite"), reply("d", weight=0), user("yes"), reply("e")]
    found = list(requests_of(dataset([first, second, unlearned])))
    assert found == [["suite", "yes"], ["room for Priya", "bed for Priya"]]
