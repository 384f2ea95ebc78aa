"""Chat requests that OpenAI's specification allows, and that say more or other than a bank's logs did."""

import json

import chats
import openai
import pytest
from chats import called, calls, user
from clients import RIDE, STAY, ask, message, tool
from fronts import front, tools_of
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from servers import calibrated

from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.prompts import PromptFormat, prompt_messages
from peft_tcl.chat.records import conversation_of
from peft_tcl.serving.protocol import ChatRequest

HINTS = {
    "reasoning_effort": "high",
    "verbosity": "low",
    "prediction": {"type": "content", "content": "No."},
    "store": True,
    "service_tier": "flex",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "explicit"},
    "metadata": {"team": "cabs"},
    "safety_identifier": "a",
    "user": "a",
}
MALFORMED = ['{"to": "El', "[1]", "7", "Ely", '{"seats": NaN}', '{"to": "\\ud800"}']


def allowing(mode, *names):
    listed = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}


def miscalled(arguments):
    turn = calls(("book_ride", {}))
    turn["tool_calls"][0]["function"]["arguments"] = arguments
    return [*RIDE[:3], turn, RIDE[4]]


def test_hints_change_no_reply(server):
    assert message(ask(server[0], RIDE[:3], **HINTS)) == message(ask(server[0], RIDE[:3]))
    chunks = ask(server[0], RIDE[:1], stream_options={"include_obfuscation": True})
    assert chunks.choices[0].message.content == "How many?"


def test_each_parameter_of_the_specification_is_honoured_ignored_or_refused_on_purpose():
    refused = {"audio", "function_call", "functions", "moderation", "web_search_options"}
    assert CompletionCreateParamsBase.__annotations__.keys() - ChatRequest.model_fields.keys() == {*HINTS, *refused}


def test_only_the_allowed_tools_are_called(bank, lenient):
    tools = tools_of(bank)

    def names(messages, choice):
        found = message(ask(lenient, messages, tools=tools, tool_choice=choice, max_tokens=60))
        return [name for name, _ in called(found)] if "tool_calls" in found else []

    assert names(STAY[:1], allowing("auto", "find_hotel", "weather")) == ["find_hotel", "weather"]
    assert names(STAY[:1], allowing("auto", "find_hotel")) == ["find_hotel"]
    assert names(RIDE[:3], allowing("auto", "weather")) == names(RIDE[:3], allowing("auto")) == []
    assert names(RIDE[:1], allowing("auto", "book_ride")) == []
    assert names(RIDE[:1], allowing("required", "weather")) == ["weather"]
    for choice in (allowing("auto", "sing"), allowing("required"), allowing("sometimes", "weather")):
        with pytest.raises(openai.BadRequestError) as caught:
            names(RIDE[:1], choice)
        assert caught.value.param == "tool_choice"


def test_the_upstream_answers_where_tools_are_left_out_since_calibration_offers_all(bank, tmp_path):
    with front(calibrated(bank, tmp_path / "bank", rides=0.3), None, tools_of(bank)) as live:
        names = [each["function"]["name"] for each in live.tools]
        choices = [allowing("auto", *names), allowing("auto", "book_ride")]
        assert [live.reason(RIDE[:3], tool_choice=choice) for choice in choices] == ["passed", "unsupported"]


@pytest.mark.parametrize("arguments", MALFORMED)
def test_an_earlier_call_may_be_malformed_and_is_shown_as_text(server, arguments):
    for options in ({}, {"tools": [tool("book_ride", to={"type": "string"})]}):
        assert ask(server[0], miscalled(arguments), max_tokens=2, **options).task == "rides"
    (call,) = prompt_messages(miscalled(arguments), "It")[3]["tool_calls"]
    assert call["function"]["arguments"] == {"invalid_json": arguments}
    with pytest.raises(ValueError, match="turn 4"):  # A log's call would be learned.
        checked_messages(miscalled(arguments))


def test_the_upstream_answers_after_a_malformed_call(bank, tmp_path):
    with front(calibrated(bank, tmp_path / "bank", rides=0.3), None, tools_of(bank)) as live:
        assert [live.reason(messages) for messages in (RIDE[:5], miscalled("{"))] == ["text", "unsupported"]


@pytest.mark.parametrize("extra", [{"prompt_cache_breakpoint": {"mode": "explicit"}}, {"id": "lc_1"}])
def test_a_results_text_part_is_its_text_whatever_else_it_has(server, extra):
    parted = [*RIDE[:4], {**RIDE[4], "content": [{"type": "text", "text": RIDE[4]["content"], **extra}]}]
    assert ask(server[0], parted).usage.prompt_tokens == ask(server[0], RIDE[:5]).usage.prompt_tokens
    response = {"choices": [{"message": RIDE[5], "finish_reason": "stop"}]}
    for request in ({"messages": parted}, json.dumps({"messages": parted})):
        line = {"peft_tcl_record": 1, "request": request, "response": response}
        assert conversation_of(line, Notes(), "").messages[4]["content"] == RIDE[4]["content"]


def test_a_logs_result_may_have_a_cache_hint_and_no_file():
    def read(part):
        return checked_messages([*RIDE[:4], {**RIDE[4], "content": [part]}])[4]["content"]

    assert read({"type": "text", "text": "9", "cache_control": {}}) == "9"
    assert read({"type": "input_text", "text": "9", "id": "a"}) == "9"
    with pytest.raises(ValueError, match="input_file"):
        read({"type": "input_file", "file_id": "a"})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "numbered", None])
def test_a_developer_is_the_system_in_a_bank_of_pairs(name):
    tokenizer = chats.tokenizer(name)
    prompt_format = PromptFormat.create(None, tokenizer, " => ", chat=bool(name))
    prompts = [[{"role": role, "content": "Be brief."}, user("Hi")] for role in ("developer", "system")]
    developers, systems = prompt_format.encode_prompts(tokenizer, prompts, ["One", "Other"])
    assert developers.ids == systems.ids and "Be brief." in tokenizer.decode(developers.ids)
