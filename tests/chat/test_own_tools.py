"""A task's own tools, among the many that its rows list and that other tasks' turns call."""

import json
from dataclasses import replace

import chats
import pytest
from chats import calls, reply, result, user
from datasets import Dataset

from peft_tcl.chat.notes import Notes
from peft_tcl.chat.offers import Catalog, Offer
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.tools import Toolset
from peft_tcl.training.conversations import survey
from peft_tcl.training.examples import encode


def tool(name, *keys, kind="object"):
    parameters = {"type": kind, "properties": {key: {"type": "string"} for key in keys}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


FORTY = [tool("ride", "to", "at"), tool("rain", "city", "day"), *(tool(f"other{n}", "x") for n in range(38))]


def wandering(own):
    """About the weather and then a ride, of which one is learned."""
    rain = {"weight": int(own == "rain")}
    ride = {"weight": int(own == "ride")}
    return [
        *(user("Rain in Ely today?"), calls(("rain", {"day": "today", "city": "Ely"}), **rain)),
        *(result("no"), reply("No.", **rain)),
        *(user("A cab there at noon"), calls(("ride", {"at": "noon", "to": "Ely"}), first=1, **ride)),
    ]


def toolset_of(own):
    return survey(chats.logs(wandering(own), tools=json.dumps(FORTY)), "Logs", None, Notes())


def test_a_task_owns_only_what_its_learned_turns_call():
    toolset = toolset_of("ride")
    assert list(toolset.called) == ["ride"]
    reading = replace(toolset, in_prompt=True)
    assert [each["function"]["name"] for each in Offer.learned(reading).listed] == ["ride"]
    assert Catalog(FORTY, {"rides": reading}).of_task("rides") == FORTY[:1]


@pytest.mark.parametrize("in_prompt", [False, True])
def test_another_tasks_call_stays_in_the_history_as_it_was_written(in_prompt):
    tokenizer = chats.tokenizer("smollm2")
    prompt_format = PromptFormat.create(None, tokenizer, chat=True).with_tools(tokenizer, in_prompt)
    toolset = replace(toolset_of("ride"), in_prompt=in_prompt)
    logs = chats.logs(wandering("ride"), tools=json.dumps(FORTY))
    (row,) = encode(logs, prompt_format, tokenizer, None, len(tokenizer), "Logs", toolset)
    history = tokenizer.decode(row["input_ids"][: row["prompt_length"]])
    assert '{"day": "today", "city": "Ely"}' in history and "other0" not in history
    assert ('"name": "ride"' in history) == in_prompt


def test_a_tool_that_a_later_task_only_lists_keeps_its_learned_order():
    both = Toolset.union([toolset_of("ride"), toolset_of("rain")])
    assert [list(both.schemas[name]["properties"]) for name in ("ride", "rain")] == [["at", "to"], ["day", "city"]]


def test_other_tasks_schemas_get_no_notes():
    notes = Notes()
    listings = [[tool("ride", "to", "at"), tool("rain", key), tool("odd", kind="dict")] for key in "ab"]
    rows = [{"messages": json.dumps(wandering("ride")), "tools": json.dumps(each)} for each in listings]
    survey(Dataset.from_list(rows), "Logs", None, notes)
    assert notes.lines() == []


def test_varying_schemas_give_one_line_for_each_kind():
    rows = []
    for number in range(300):
        name = f"tool{number % 100}"
        key = f"key{number}"
        listed = tool(name, key, kind="dict" if number % 100 >= 90 else "object")
        rows.append({"messages": json.dumps([user("Go"), calls((name, {key: "a"}))]), "tools": json.dumps([listed])})
    notes = Notes()
    survey(Dataset.from_list(rows), "Logs", None, notes)
    unusable, changed, misfits = notes.lines()
    assert "and 5 more are no JSON schema" in unusable and unusable.endswith("(Logs, row 90)")
    assert "'tool4' and 85 more changes" in changed and "and 85 more do not fit" in misfits


def test_notes_that_differ_in_names_and_numbers_are_one_kind():
    notes = Notes()
    for number in range(300):
        notes.add(f"'field{number}' in a user's turn is not used", f"row {number}")
        notes.skip(f"row {number}", f"turn {number} is {[number, 'a']}. Fix it.")
    notes.add("'documents' is not used: put their text in a message", "row 0")
    assert notes.lines() == [
        "Skipped 300 rows (row 0; row 1; row 2; ...): turn 0 is [0, 'a']. Fix it. The other rows' causes are alike.",
        "'field0' in a user's turn is not used; likewise 'field1', 'field2', 'field3', 'field4', 'field5', ... "
        "(300 times: row 0; row 1; row 2; ...)",
        "'documents' is not used: put their text in a message (row 0)",
    ]
