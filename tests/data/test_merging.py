"""Requests that repeat a conversation's earlier turns become that conversation."""

import json
import random
from collections import Counter

import pytest

from peft_tcl.chat.layouts import Logged
from peft_tcl.chat.merging import RequestLog
from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import Conversation
from peft_tcl.data import read_examples


def turns(text):
    """The user and the assistant take turns, one word each."""
    return [{"role": ("user", "assistant")[index % 2], "content": word} for index, word in enumerate(text.split())]


def request(messages, finish_reason="stop", **fields):
    messages = turns(messages) if isinstance(messages, str) else messages
    choice = {"message": messages[-1], "finish_reason": finish_reason}
    return {"request": {"messages": messages[:-1], **fields}, "response": {"choices": [choice]}}


def lines(*rows):
    return "".join(json.dumps(request(row) if isinstance(row, str) else row) + "\n" for row in rows)


def words(messages):
    """Turns that are not learned are in brackets."""
    messages = json.loads(messages) if isinstance(messages, str) else messages
    return " ".join(f"({turn['content']})" if "weight" in turn else turn["content"] for turn in messages)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (["a A", "a A b B", "a A b B c C"], ["a A b B c C"]),
        (["a A b B c C", "a A b B", "a A"], ["a A b B c C"]),
        (["a A", "a A b B c C"], ["a A b B c C"]),
        (["a A b B", "a A b B c C"], ["a A b B c C"]),
        (["a A", "a A", "a A b B", "a A c C"], ["a A b B", "a A c C"]),
        (["a A", "a A b B", "a A", "a A b B"], ["a A b B", "a A b B"]),
        (["a A", "a A"], ["a A", "a A"]),
        (["a A", "a A b B", "a A c C"], ["a A b B", "a (A) c C"]),
        (["a A", "a A b X", "a A b B", "a A b B c C"], ["a A b B c C", "a (A) b X"]),
        (["a A", "a A", "a A b B", "a A b B", "a A b B", "a A b B c C"], ["a A b B c C", "a A b B"]),
        (["a A", "a A", "a A b B"], ["a A b B"]),
        (["a A", "a A b B", "a A b B", "a A b B c C"], ["a A b B c C"]),
        (["a A b B", "a A c C"], ["a A b B", "a (A) c C"]),
        (["a A", "a A b B", "b B c C", "c C d D"], ["a A b B c C d D"]),
        (["b B c C d D", "a A b B c C", "a A b B", "a A"], ["a A b B c C d D"]),
        (["a+context A", "a A b+context B"], ["a+context A", "a (A) b+context B"]),
        (["a A b B", "c B d D", "e E f F"], ["a A b B", "c B d D", "e E f F"]),
        ([request("a A", "length"), "a A b B"], ["a (A) b B"]),
        (["a A", request("a A b B", "length")], ["a A b (B)"]),
        (["a A", {"request": {"messages": turns("a A b")}, "response": {"error": "busy"}}, "a A b B"], ["a A b B"]),
        ([request([*turns("a"), {"role": "assistant", "content": "A", "weight": 0}]), "a A b B"], ["a (A) b B"]),
        ([{"messages": turns("a"), "response": "A"}, {"messages": turns("a A b"), "response": "B"}], ["a A b B"]),
    ],
)
def test_each_turn_is_learned_once(read, log, expected):
    assert [words(row["messages"]) for row in read("log.jsonl", lines(*log))] == expected


def test_a_client_may_rewrite_a_call_and_change_its_tools_and_system_text(read, caplog):
    def call(identity, arguments, **fields):
        function = {"name": "book", "arguments": arguments}
        return {"role": "assistant", "content": None, "tool_calls": [{"id": identity, "function": function}], **fields}

    def system(text):
        return {"role": "system", "content": text}

    first = [system("9:00"), *turns("a"), call("x", '{"to":"Ely","at":9,"via":null}', reasoning_content="Hm.")]
    result = {"role": "tool", "tool_call_id": "y", "content": "ok"}
    second = [system("9:01"), *turns("a"), call("y", '{"at": 9, "to": "Ely"}', refusal=None), result, turns("a A")[1]]
    [row] = read("a.jsonl", lines(request(first, tools=[{"name": "book"}]), request(second, tools=[{"name": "pay"}])))
    messages = json.loads(row["messages"])
    assert words(messages) == "9:01 a  ok A"
    assert messages[2]["reasoning_content"] == "Hm."
    assert messages[2]["tool_calls"][0]["id"] == messages[3]["tool_call_id"] == "y"
    assert [tool["function"]["name"] for tool in json.loads(row["tools"])] == ["book", "pay"]
    assert "the system text changes" in caplog.text


def test_a_conversation_may_span_files_and_tasks(tmp_path, caplog):
    (tmp_path / "day1.jsonl").write_text(lines(request("a A") | {"time": 1}))
    (tmp_path / "day2.jsonl").write_text(lines("a A b B"))
    (tmp_path / "day3.jsonl").write_text(lines({"messages": turns("c C")}))
    rows = read_examples(tmp_path, required=("prompt", "completion"))
    assert list(map(words, rows["messages"])) == ["a A b B", "c C"]
    tasks = [(row["task"], words(row["messages"])) for row in read_examples(tmp_path)]
    assert tasks == [("day1", "a A"), ("day2", "a (A) b B"), ("day3", "c C")]
    assert not caplog.messages


def test_each_task_keeps_its_own_system_text(read):
    rows = [
        request([{"role": "system", "content": task}, *turns(text)]) | {"task": task}
        for task, text in [("rides", "a A"), ("hotels", "a A b B")]
    ]
    assert [words(row["messages"]) for row in read("a.jsonl", lines(*rows))] == ["rides a A", "hotels a (A) b B"]


def test_a_greeting_does_not_join_one_customer_to_another():
    greeted = [{"role": "assistant", "content": "Hello"}, *turns("b B")]
    assert words(merged([turns("secret Hello"), greeted])[1]) == "(Hello) b B"


def merged(requests, **options):
    log = RequestLog(Notes())
    for messages in requests:
        log.add(Conversation(checked_messages(messages), [], {}), Logged(**options), "", None)
    return [each.conversation.messages for each in log.conversations()]


def test_a_layout_may_learn_only_responses():
    local = [*turns("a A b B c"), {"role": "assistant", "content": "C", "weight": 0}]
    requests = [turns("a A b B"), local, turns("a A b B c C d D")]
    assert list(map(words, merged(requests, only_response=True))) == ["a (A) b B c (C) d D"]


@pytest.mark.parametrize("seed", range(10))
def test_shuffled_requests_give_back_their_conversations(seed):
    rng = random.Random(seed)
    texts = [" ".join([*rng.choices("ab", k=2 * rng.randrange(4)), f"end{number}", "bye"]) for number in range(40)]
    requests = [turns(text)[:end] for text in texts for end in range(2, len(text.split()) + 1, 2)]
    rng.shuffle(requests)
    assert Counter(map(words, merged(requests))) == Counter(texts)
