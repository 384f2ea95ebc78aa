import json

import pytest
from datasets import Dataset

from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import Conversation, RejectedRow, conversation_of, layout_of


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def shared(speaker, text, **fields):
    return {"from": speaker, "value": text, **fields}


def read(row):
    notes = Notes()
    return conversation_of(row, notes, "row 1"), "\n".join(notes.lines())


HI, HELLO, BAD = user("hi"), reply("hello"), reply("go away")
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "book", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "book", "arguments": {"to": "Ely"}}}
RESPONSE = {"choices": [{"message": HELLO, "finish_reason": "stop"}]}

GREETINGS = [
    ("messages", {"messages": [HI, HELLO], "id": 7}),
    ("messages", {"prompt": "hi", "messages": json.dumps([HI, HELLO])}),
    ("messages", {"messages": [HI], "response": RESPONSE}),
    ("messages", {"messages": [HI], **RESPONSE}),
    ("request-log", {"request": {"model": "a", "messages": [HI]}, "response": json.dumps(RESPONSE)}),
    ("request-log", {"body": {"messages": [HI]}, "response": {"status_code": 200, "body": RESPONSE}}),
    ("prompt-completion", {"prompt": "hi", "completion": "hello"}),
    ("prompt-completion", {"prompt": [HI], "completion": [HELLO], "label": True}),
    ("prompt-completion", {"prompt": json.dumps([HI]), "completion": "hello"}),
    ("sharegpt", {"conversations": [shared("human", "hi"), shared("gpt", "hello")], "system": "", "images": []}),
    ("alpaca", {"instruction": "hi", "input": "", "output": "hello", "history": []}),
]


@pytest.mark.parametrize(("layout", "row"), GREETINGS)
def test_every_layout_gives_the_same_conversation(layout, row):
    assert layout_of(row) == layout
    assert read(row) == read(Dataset.from_list([row])[0]) == (Conversation([HI, HELLO], [], {}), "")


def test_other_columns_have_no_layout():
    assert layout_of(["text", "label"]) is None and layout_of(["prompt"]) is None


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi", "chosen": "hello", "rejected": "go away"},
        {"prompt": [HI], "chosen": [HELLO], "rejected": [BAD]},
        {"chosen": [HI, HELLO], "rejected": [HI, BAD]},
        {"prompt": "hi", "chosen": [HI, HELLO], "rejected": [HI, BAD]},
        {"prompt": "hi", "chosen": [HI, HELLO], "rejected": [HI, BAD], "messages": [HI, HELLO]},
        {"instruction": "hi", "chosen": "hello", "rejected": "go away"},
        {"conversations": [shared("human", "hi")], "chosen": shared("gpt", "hello"), "rejected": shared("gpt", "no")},
        {"input": {"messages": [HI]}, "preferred_output": [HELLO], "non_preferred_output": [BAD]},
    ],
)
def test_of_a_preference_the_chosen_reply_is_learned(row):
    conversation, notes = read(row)
    assert conversation.messages == [HI, HELLO]
    assert "is not used: only the preferred reply is learned" in notes


def test_a_row_labelled_false_is_noted_and_is_not_a_broken_one():
    notes = Notes()
    with pytest.raises(RejectedRow, match="'label' is false"):
        conversation_of({"prompt": [HI], "completion": [BAD], "label": False}, notes, "row 1")
    assert notes.lines() == ["rows whose 'label' is false are bad examples, and are left out (row 1)"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [HI, reply("go away", weight=0), HI, HELLO]},
        {"prompt": [HI, BAD, HI], "completion": [HELLO]},
        {"chosen": [HI, BAD, HI, HELLO], "rejected": [HI, BAD, HI, BAD]},
        {"conversations": [shared("human", "hi"), shared("gpt", "go away", weight=0), HI, HELLO]},
        {"messages": [HI, reply("go away", train=False), HI, reply("hello", train=True)]},
    ],
)
def test_replies_that_are_only_context_have_the_weight_0(row):
    assert read(row)[0].messages == [HI, reply("go away", weight=0), HI, HELLO]


def test_alpacas_input_system_and_history():
    row = {"instruction": "Name the colour.", "input": "lemon", "output": "yellow"}
    pair = [user("Name the colour.\nlemon"), reply("yellow")]
    assert read(row)[0].messages == pair
    assert read({**row, "system": "Be brief.", "history": [["hi", "hello"]]})[0].messages == [SYSTEM, HI, HELLO, *pair]


def test_llama_factorys_calls():
    turns = [shared("function_call", json.dumps(CALL["function"])), shared("observation", "9"), shared("gpt", "£9")]
    row = {"conversations": [shared("human", "hi"), *turns], "system": "Be brief.", "tools": json.dumps([FUNCTION])}
    result = {"role": "tool", "content": "9", "tool_call_id": "call00001", "name": "book"}
    assert read(row) == (Conversation([SYSTEM, HI, reply("", tool_calls=[CALL]), result, reply("£9")], TOOLS, {}), "")


def test_a_dataset_keeps_each_rows_own_calls_tools_and_options():
    other = {**CALL, "function": {"name": "stop", "arguments": {"at": 5}}}
    rows = [
        {"prompt": [HI], "completion": [reply(None, tool_calls=[call])], "tools": tools, "chat_template_kwargs": kwargs}
        for call, tools, kwargs in [(CALL, TOOLS, {"enable_thinking": False}), (other, [], {"effort": "low"})]
    ]
    expected = Conversation([HI, reply("", tool_calls=[CALL])], TOOLS, {"enable_thinking": False})
    assert read(Dataset.from_list(rows)[0]) == (expected, "")


def test_an_object_or_list_is_learned_as_json():
    rows = Dataset.from_dict({"prompt": ["a", "b"], "completion": [{"plant": "fern", "count": 2}, {"role": "cook"}]})
    assert json.loads(read(rows[0])[0].messages[1]["content"]) == {"plant": "fern", "count": 2}
    assert read(rows[1])[0].messages[1] == reply('{"role": "cook"}')
    assert read({"prompt": "a", "completion": ["x", 1]})[0].messages[1] == reply('["x", 1]')


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"documents": [{"text": "a"}]}, "'documents' is not used"),
        ({"weight": 0}, "'weight' is not used"),
        ({"tool_choice": "required"}, "'tool_choice' is not used"),
        ({"tools": [{"type": "web_search"}]}, "tools of the type 'web_search' are left out"),
        ({"messages": [HI, reply(" "), HI, HELLO]}, "an empty assistant turn is not learned"),
        ({"messages": [SYSTEM, HI, HELLO], "system": "Be long."}, "'system' is not used"),
        ({"messages": [HI], "choices": RESPONSE["choices"] * 2}, "only the first"),
        ({"messages": [HI, HELLO, HI], "choices": [{"message": BAD, "finish_reason": "length"}]}, "cut short"),
        ({"messages": [HI, reply("", tool_calls=[CALL, CALL])], "parallel_tool_calls": False}, "several calls"),
    ],
)
def test_what_is_not_honoured_is_noted(fields, note):
    assert note in read({"messages": [HI, HELLO], **fields})[1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "hi"}, r"the columns \['text'\] hold no example"),
        ({"prompt": "hi", "completion": " "}, "'completion' is empty"),
        ({"messages": [HI]}, "the conversation has no assistant turn"),
        ({"messages": [HELLO]}, "the conversation has nothing to reply to"),
        ({"messages": [HI, reply("a", weight=0)]}, "no assistant turn is to be learned"),
        ({"messages": "hi"}, "the messages are 'hi'"),
        ({"messages": [HI, HELLO], "images": ["a.png"]}, "the example has 'images'"),
        ({"instruction": "a", "output": "b", "history": ["hi"]}, "'history' is"),
        ({"request": {"messages": [HI]}, "response": {"error": {"code": 429}}}, "the request has no reply to learn"),
        ({"request": {"query": "hi"}}, "'request' has no 'messages'"),
    ],
)
def test_a_row_that_cannot_be_learned_is_refused(row, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        read(row)
