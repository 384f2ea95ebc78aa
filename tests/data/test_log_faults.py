"""Fields and types that change what is learned, in layouts that other projects own."""

import json

import datasets
import pytest

from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import conversation_of
from peft_tcl.data import read_examples

FUNCTION = {"name": "book", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "book", "arguments": {"to": "Ely"}}
ASK = {"role": "user", "content": "A cab to Ely"}
DONE = {"role": "assistant", "content": "Booked."}


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def calls(messages):
    return [call["function"] for turn in messages for call in turn.get("tool_calls", ())]


def test_class_labels_in_parquet_are_read_by_name(tmp_path):
    features = {
        "task": datasets.ClassLabel(names=["bank", "travel"]),
        "prompt": datasets.Value("string"),
        "completion": datasets.List(datasets.ClassLabel(names=["pay", "fly"])),
    }
    rows = {"task": [1], "prompt": ["To Oslo"], "completion": [[1, 0]]}
    datasets.Dataset.from_dict(rows, datasets.Features(features)).to_parquet(tmp_path / "a.parquet")
    assert read_examples(tmp_path / "a.parquet")[0] == {
        "task": "travel",
        "prompt": "To Oslo",
        "completion": '["fly", "pay"]',
    }


@pytest.mark.parametrize("speaker", ["tool", "human"])
@pytest.mark.parametrize("has_column", [True, False])
def test_calls_in_tags_are_calls(read, speaker, has_column):
    system = f"Be brief. Functions are in <tools></tools> tags:\n<tools>\n{json.dumps(TOOLS)}\n</tools>\n"
    system += "Put each call in <tool_call></tool_call> tags:\n<tool_call>\n{'name': <name>}\n</tool_call>"
    turns = shared(
        ("system", system),
        ("human", ASK["content"]),
        ("gpt", f"On it.\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>\n<tool_call>{CALL!r}</tool_call>"),
        (
            speaker,
            '<tool_response>{"name": "book", "content": {"fare": 9}}</tool_response>\n<tool_response>8</tool_response>',
        ),
        ("gpt", "Booked."),
    )
    [row] = read("a.jsonl", json.dumps({"conversations": turns, "tools": json.dumps(TOOLS) if has_column else None}))
    messages = json.loads(row["messages"])
    assert [turn["content"] for turn in messages] == [
        "Be brief.",
        ASK["content"],
        "On it.",
        '{"fare": 9}',
        "8",
        "Booked.",
    ]
    assert calls(messages) == [CALL, CALL] and json.loads(row["tools"]) == TOOLS


def test_a_tag_without_a_call_stays_text_with_a_note():
    notes = Notes()
    reply = {"role": "assistant", "content": "Write <tool_call>a call</tool_call>."}
    assert conversation_of({"messages": [ASK, reply]}, notes, "").messages[1] == reply
    assert "learned as text" in notes.lines()[0]


def test_llama_factorys_call_may_follow_its_reasoning():
    turns = shared(("human", "A cab"), ("function_call", f"<think>\nEly.\n</think>\n{json.dumps(CALL)}"))
    messages = conversation_of({"conversations": turns}, Notes(), "").messages
    assert calls(messages) == [CALL] and messages[1]["reasoning_content"] == "Ely."


@pytest.mark.parametrize(
    "definition", [TOOLS[0], json.dumps(TOOLS[0]), {"name": "book", "input_schema": FUNCTION["parameters"]}]
)
def test_definitions_among_the_messages_are_tools(definition):
    conversation = conversation_of({"messages": [ASK, {"role": "tool", "content": definition}, DONE]}, Notes(), "")
    assert conversation.messages == [ASK, DONE] and conversation.tools == TOOLS


def test_a_result_that_looks_like_a_definition_is_a_result():
    turns = [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": TOOLS[0]}, DONE]
    conversation = conversation_of({"messages": turns}, Notes(), "")
    assert len(conversation.messages) == 4 and conversation.tools == []


@pytest.mark.parametrize(
    "data", [["a", "b"], [{"text": "Ely"}, {"text": "9", "kind": "fare"}], {"role": "cook", "content": "x"}]
)
def test_data_that_resembles_messages_or_parts_is_learned_as_json(data):
    for row in ({"messages": [ASK, {**DONE, "content": data}]}, {"messages": [ASK], "response": data}):
        assert json.loads(conversation_of(row, Notes(), "").messages[1]["content"]) == data


def test_json_text_inside_json_text(read):
    twice = {"name": "book", "arguments": json.dumps(json.dumps(CALL["arguments"]))}
    turns = [ASK, {"role": "assistant", "tool_calls": [twice]}]
    row = {"messages": json.dumps(json.dumps(turns)), "tools": json.dumps(json.dumps(TOOLS))}
    for conversation in (conversation_of(each, Notes(), "") for each in (row, *read("a.jsonl", json.dumps(row)))):
        assert calls(conversation.messages) == [CALL] and conversation.tools == TOOLS


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [ASK, DONE, ASK], "chosen": DONE, "rejected": {**DONE, "content": "No."}},
        {"messages": [ASK, DONE, ASK, DONE], "label": True},
        {"instruction": "a", "history": [["b", "c"]], "output": "d", "kto_tag": True},
    ],
)
def test_a_verdict_is_on_the_last_reply_alone(row):
    assert ["weight" in turn for turn in conversation_of(row, Notes(), "").messages] == [False, True, False, False]


def test_plain_rows_that_repeat_each_other_are_learned_once(read, caplog):
    turns = [{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(6)]
    rows = read("a.jsonl", "\n".join(json.dumps({"messages": turns[:end]}) for end in (2, 4, 6)))
    assert [json.loads(row["messages"]) for row in rows] == [turns]
    assert "2 rows are the start of a longer row" in caplog.text
    muted = [turns[0], {**turns[1], "weight": 0}, *turns[2:4]]
    assert len(read("a.jsonl", "\n".join(json.dumps({"messages": each}) for each in (turns[:2], muted)))) == 2
    others = [[{**ASK, "content": str(n)}, DONE] for n in range(9)]
    assert len(read("a.jsonl", "\n".join(json.dumps({"messages": each}) for each in (turns[:2], turns, *others)))) == 11


def test_a_folder_gets_one_line_for_each_kind_and_none_for_its_names(tmp_path, caplog):
    for name in ("rides", "hotels", "trains"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"id": 1, "messages": [ASK, DONE], "weight": 2}))
    assert len(read_examples(tmp_path)) == 3
    [message] = caplog.messages
    assert message.startswith("'weight' is not used") and "3 times" in message
