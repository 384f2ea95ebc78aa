import copy
import datetime
import json
import logging

import pytest
from datasets import Dataset

from peft_tcl.chat.messages import check_text, checked_messages, checked_tools
from peft_tcl.chat.notes import Notes

USER = {"role": "user", "content": "A cab to Ely"}
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "book", "description": "Book a cab.", "parameters": SCHEMA}}


def call(name="book", arguments=None, id="call00001"):
    arguments = {"to": "Ely"} if arguments is None else arguments
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


def result(id="call00001", name="book", content='{"fare": 9}'):
    return {"role": "tool", "content": content, "tool_call_id": id, "name": name}


class Dumped:
    """Stands for a message object of the `openai` package."""

    def model_dump(self):
        calls = [call(arguments='{"to": "Ely"}')]
        return {"role": "assistant", "content": None, "refusal": None, "function_call": None, "tool_calls": calls}


BOOKING = [USER, calling(call()), result()]
SPELLINGS = {
    "as it is": BOOKING,
    "JSON text": json.dumps(BOOKING),
    "null content and text arguments": [
        USER,
        {"role": "assistant", "content": None, "tool_calls": [call(arguments='{"to":"Ely"}')]},
        {"role": "tool", "tool_call_id": "call00001", "content": {"fare": 9}},
    ],
    "legacy functions": [
        USER,
        {"role": "assistant", "content": None, "function_call": {"name": "book", "arguments": '{"to": "Ely"}'}},
        {"role": "function", "name": "book", "content": '{"fare": 9}'},
    ],
    "flat calls without ids": [
        {"role": "User", "content": [{"type": "text", "text": "A cab to Ely"}]},
        {"role": "assistant", "tool_calls": [{"name": "book", "arguments": {"to": "Ely"}}]},
        {"role": "tool", "content": [{"type": "text", "text": '{"fare": 9}'}]},
    ],
    "objects": [USER, Dumped(), result()],
}


@pytest.mark.parametrize("messages", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_gives_the_same_messages(messages):
    notes = Notes()
    assert checked_messages(messages, notes) == BOOKING
    assert notes.lines() == []


def test_the_result_shares_nothing_with_the_input():
    messages = copy.deepcopy(BOOKING)
    checked_messages(messages)[1]["tool_calls"][0]["function"]["arguments"].clear()
    assert messages == BOOKING


@pytest.mark.parametrize(
    ("given", "fields"),
    [
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]}, {"content": "a\nb"}),
        ({"content": "a", "reasoning": "why"}, {"content": "a", "reasoning_content": "why"}),
        ({"content": [{"type": "thinking", "thinking": "why"}, "a"]}, {"content": "a", "reasoning_content": "why"}),
        ({"content": {"plant": "café", "count": 2}}, {"content": '{"plant": "café", "count": 2}'}),
        ({"content": [{"type": "fern"}]}, {"content": '[{"type": "fern"}]'}),
        ({"content": "a", "weight": "0"}, {"content": "a", "weight": 0}),
        ({"content": 0, "weight": 1}, {"content": "0"}),
        ({"content": "a", "train": False, "name": "Ann"}, {"content": "a", "name": "Ann", "weight": 0}),
    ],
)
def test_a_reply_keeps_all_that_is_learned(given, fields):
    checked = checked_messages([{"role": "assistant", **given}])
    assert checked == [{"role": "assistant", **fields}] == checked_messages(checked)


def test_a_result_that_lists_files_is_data():
    files = [{"type": "file", "path": "a"}, {"type": "text", "text": "b", "size": 1}]
    assert checked_messages([USER, calling(call()), result(content=files)])[2]["content"] == json.dumps(files)


def test_results_find_their_calls_by_id_then_name_then_order():
    calls = calling(call("a", id="x"), call("b", id="y"), call("c", id="z"), call("d", id=None))
    results = [result("z", None), result(None, "b"), result(None, None), result("theirs", None)]
    checked = checked_messages([USER, calls, *results])
    assert checked[2:] == [result("z", "c"), result("y", "b"), result("x", "a"), result("call00004", "d")]
    assert checked_messages(checked) == checked


def test_arrows_nulls_go_and_real_ones_stay():
    chats = [[USER, calling(call(arguments=arguments))] for arguments in ({"to": {"town": "Ely"}}, {"seats": 2})]
    merged = Dataset.from_dict({"messages": chats})[0]["messages"]
    assert merged[1]["tool_calls"][0]["function"]["arguments"]["seats"] is None
    assert checked_messages(merged) == chats[0]
    checked = checked_messages([{**USER, "tool_calls": None}, calling(call(arguments='{"to": null}'))])
    assert checked == [USER, calling(call(arguments={"to": None}))] == checked_messages(checked)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("hello", "is 'hello'"),
        ({"content": "a"}, "has no 'role'"),
        ({"role": 7, "content": "a"}, "has the role 7"),
        ({"role": "user", "text": "a"}, "has no 'content'"),
        ({"role": "user", "content": "\ud83d"}, "holds half of a character"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "holds 'image_url'"),
        ({"role": "assistant", "content": None, "audio": {"id": "a"}}, "holds 'audio'"),
        ({"role": "assistant", "content": [{"type": "tool_use", "name": "a"}]}, "has a part of the type 'tool_use'"),
        ({"role": "assistant", "content": "a", "weight": "no"}, "has the weight 'no'"),
        ({**USER, "tool_calls": [call()]}, "has 'tool_calls' and the role 'user'"),
        (calling(call(arguments='{"to": ')), "has a call of 'book' whose 'arguments' is not valid JSON"),
        (calling(call(arguments="[1]")), r"has a call of 'book' whose 'arguments' is \[1\]"),
        (calling(call(arguments='{"to": NaN}')), "holds a value that JSON cannot express"),
        (calling(call(arguments=r'{"to": "\ud83d"}')), "holds half of a character"),
        (calling(call(name="")), "has a function with no 'name'"),
        (calling({"type": "custom", "custom": {}}), "has a call of the type 'custom'"),
        (result("lost"), "is a tool's result for 'lost'"),
    ],
)
def test_a_malformed_turn_is_named(turn, message):
    with pytest.raises(ValueError, match=f"^turn 2 {message}"):
        checked_messages([USER, turn], Notes(), "a.jsonl")


@pytest.mark.parametrize(
    ("turns", "note"),
    [
        ([{"role": "assistant", "content": "a", "weight": 0.5}], "weights other than 0 count as 1"),
        ([{**USER, "weight": 1}], "user turns are not learned"),
        ([{"role": "assistant", "content": "a", "train_detail": [{"end_offset": 1}]}], "'train_detail' in assistant"),
        ([{"role": "assistant", "content": "book(Ely)"}, result(None, None)], "follows no 'tool_calls'"),
        ([calling(call(arguments={"on": datetime.datetime(2024, 1, 2)}))], "such as timestamps"),
    ],
)
def test_what_is_not_honoured_is_noted(turns, note):
    notes = Notes()
    checked = checked_messages([USER, *turns], notes, "row 7")
    [line] = notes.lines()
    assert note in line and line.endswith("(row 7)")
    assert checked_messages(checked) == checked


def test_text_is_checked_for_half_characters():
    check_text("café 😀")
    with pytest.raises(ValueError, match=r"holds half of a character, '\\udce9'"):
        check_text("caf\udce9")


def test_every_spelling_gives_the_same_tools():
    other = {"type": "function", "function": {"name": "stop", "parameters": {"properties": {"at": {"enum": [1]}}}}}
    merged = Dataset.from_dict({"tools": [[TOOL], [other]]})[0]["tools"]
    flat = {"type": "function", **TOOL["function"], "strict": True}
    for tools in ([TOOL, TOOL], json.dumps([TOOL]), [json.dumps(TOOL)], [TOOL["function"]], [flat], merged):
        assert checked_tools(tools) == [TOOL]
    assert checked_tools(None) == checked_tools("") == []
    assert checked_tools([{"name": "stop"}])[0]["function"]["parameters"] == {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("[{", "the list of tools is not valid JSON"),
        (7, "the tools are 7"),
        ([TOOL, {"description": "a"}], "tool 2 has a function with no 'name'"),
        ([TOOL, {"name": "book"}], "tool 2 is a second, different 'book'"),
        ([{"type": "web_search"}], "tool 1 has the type 'web_search'"),
    ],
)
def test_a_malformed_tool_is_named(tools, message):
    with pytest.raises(ValueError, match=message):
        checked_tools(tools)


def test_notes_stay_few_however_many_rows_there_are(caplog):
    notes = Notes()
    for number in range(1000):
        notes.add("cut", f"row {number}")
        notes.skip(f"row {number}", f"cause {chr(ord('a') + number // 2)}.")
    lines = notes.lines()
    assert (notes.skipped, len(lines)) == (1000, 22)
    assert lines[0] == "Skipped 2 rows (row 0; row 1): cause a."
    assert lines[-2:] == ["Skipped 960 more rows for other causes.", "cut (1,000 times: row 0; row 1; row 2; ...)"]
    notes.warn(logging.getLogger("test"))
    assert caplog.messages == lines


@pytest.mark.parametrize(("skipped", "fewest"), [(1, 3), (2, 20), (10, 100)])
def test_one_row_or_a_tenth_may_be_skipped(skipped, fewest):
    notes = Notes()
    notes.check(0)
    for number in range(skipped):
        notes.skip(f"line {number + 4}", "it is empty. Fill it in.")
    notes.check(fewest)
    with pytest.raises(ValueError, match=rf"^line 4: it is empty\. Fill it in\. {skipped} of {fewest - 1} rows"):
        notes.check(fewest - 1)


def test_a_turn_of_another_role_is_kept_and_named():
    notes, turns = Notes(), [{"role": "narrator", "content": "Later"}]
    assert checked_messages(turns, notes) == turns and "'narrator' are read and not learned" in notes.lines()[0]
