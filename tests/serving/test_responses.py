"""The Responses API of a server with no upstream, through OpenAI's client and against its types."""

import json
from typing import Literal

import openai
import pytest
from chats import called, user
from clients import HISTORIES, RIDE, STAY, ask, client, http, message, tool
from fronts import tools_of
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import BaseModel, ValidationError
from responses_api import check, checked_events, flat, made, respond, result_of, without_ours

from peft_tcl.serving.errors import Refusal
from peft_tcl.serving.responses.request import ResponsesRequest
from peft_tcl.serving.responses.writer import ResponseWriter
from peft_tcl.serving.sequence import SequenceState
from peft_tcl.serving.wire import event

ASK = RIDE[0]["content"]
ELY = flat(tool("book_ride", to={"enum": ["Ely"]}))
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture
def url(server):
    return server[0]


def items_of(messages):
    items = []
    for turn in messages:
        if turn["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": turn["tool_call_id"], "output": turn["content"]})
        elif turn["content"]:
            items.append(turn)
        items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in turn.get("tool_calls", ())]
    return items


@both_ways
def test_a_response_is_the_chat_completion(url, stream):
    for messages in HISTORIES[:5]:
        chat = ask(url, messages)
        found = respond(url, items_of(messages), stream=stream)
        assert (found.status, found.model, found.task, found.source) == ("completed", chat.model, chat.task, "local")
        assert found.output_text == (message(chat)["content"] or "")
        calls = [(item.call_id, item.arguments) for item in found.output if item.type == "function_call"]
        assert calls == [(each.id, each.function.arguments) for each in chat.choices[0].message.tool_calls or ()]
        assert (found.usage.input_tokens, found.usage.total_tokens) == (
            chat.usage.prompt_tokens,
            chat.usage.total_tokens,
        )
        assert found.confidence == pytest.approx(chat.confidence, rel=1e-2)
        assert len({item.id for item in found.output}) == len(found.output)


def test_the_clients_stream_helper_follows_text_and_calls(url):
    with client(url) as own:
        with own.responses.stream(model="auto", input=ASK) as stream:
            pieces = [each.delta for each in stream if each.type == "response.output_text.delta"]
            assert len(pieces) > 1 and "".join(pieces) == stream.get_final_response().output_text == "How many?"
        with own.responses.stream(model="auto", input=STAY[:1]) as stream:
            assert made(stream.get_final_response()) == called(STAY[1])


@pytest.mark.parametrize("way", ["items", "previous", "references", "previous and calls"])
def test_a_conversation_goes_on_in_each_way_that_clients_have(bank, url, way):
    history = []
    options = {"tools": list(map(flat, tools_of(bank)))}

    def say(item):
        history.append(item)
        found = respond(url, history, **options)
        if way.startswith("previous"):
            options["previous_response_id"] = found.id
            history.clear()
        if way == "references":
            history.extend({"type": "item_reference", "id": each.id} for each in found.output)
        elif way != "previous":
            history.extend(each for each in found.output if way == "items" or each.type == "function_call")
        return found

    assert say(RIDE[0]).output_text == "How many?"
    call = say(RIDE[2])
    assert made(call) == called(RIDE[3])
    last = say(result_of(call.output[0]))
    assert (last.output_text, last.usage.input_tokens) == ("It is booked.", ask(url, RIDE[:5]).usage.prompt_tokens)


def test_instructions_are_a_system_turn_and_are_not_carried_on(url):
    def tokens(messages):
        return ask(url, messages, max_tokens=1).usage.prompt_tokens

    first = respond(url, ASK, instructions="Be brief.", max_output_tokens=1)
    assert first.usage.input_tokens == tokens([{"role": "system", "content": "Be brief."}, RIDE[0]])
    second = respond(url, "two", previous_response_id=first.id, max_output_tokens=1)
    assert second.usage.input_tokens == tokens([RIDE[0], {"role": "assistant", "content": first.output_text}, RIDE[2]])
    assert (first.instructions, second.instructions, second.previous_response_id) == ("Be brief.", None, first.id)


def test_what_is_not_stored_or_is_deleted_cannot_be_continued(url):
    unstored = respond(url, ASK, store=False)
    deleted = respond(url, ASK)
    with client(url) as own:
        with pytest.raises(openai.NotFoundError, match="only continue or delete"):
            own.responses.retrieve(deleted.id)
        own.responses.delete(deleted.id)
    for gone in (unstored, deleted):
        with pytest.raises(openai.BadRequestError, match="There is no response"):
            respond(url, "two", previous_response_id=gone.id)
        with pytest.raises(openai.BadRequestError, match="There is no item"):
            respond(url, [RIDE[0], {"id": gone.output[0].id}, RIDE[2]])


@both_ways
def test_a_reply_at_its_limit_is_incomplete_and_no_call(url, stream):
    found = respond(url, RIDE[:3], max_output_tokens=12, stream=stream)
    assert (found.status, found.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.type, item.status) for item in found.output] == [("message", "incomplete")]
    assert (found.usage.output_tokens, found.max_output_tokens, found.completed_at) == (12, 12, None)


@both_ways
def test_a_withheld_call_is_a_refusal(url, stream):
    found = respond(
        url, RIDE[:3], tools=[flat(tool("book_ride", seats={"enum": [7]}, to={"enum": ["Ash"]}))], stream=stream
    )
    ((part,),) = [item.content for item in found.output]
    assert part.refusal.startswith("The call of book_ride was withheld")


def test_tool_choice_is_honoured_and_repeated(lenient):
    tools = [ELY, flat(tool("weather"))]
    named = {"type": "function", "name": "weather"}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        found = respond(lenient, ASK, tools=tools, tool_choice=choice)
        assert (made(found), found.tool_choice.to_dict()) == ([("weather", {})], choice)
        assert [each.to_dict() for each in found.tools] == tools
    for options in ({"tools": tools, "tool_choice": "none"}, {"tools": []}):
        assert not made(respond(lenient, RIDE[:3], max_output_tokens=60, **options))
    assert len(made(respond(lenient, STAY[:1], parallel_tool_calls=False))) == 1


def test_structured_output_is_parsed_and_leaves_room_for_a_call(lenient):
    class Trip(BaseModel):
        city: Literal["Ash", "Ely"]
        shared: bool

    with client(lenient) as own:
        found = own.responses.parse(model="auto", input=ASK, text_format=Trip)
        with own.responses.stream(model="auto", input=ASK, text_format=Trip) as stream:
            assert stream.get_final_response().output_parsed == found.output_parsed
        assert isinstance(found.output_parsed, Trip)
    text = found.text.to_dict()
    assert text["format"]["name"] == "Trip"
    assert made(respond(lenient, RIDE[:3], text=text, tools=[ELY])) == [("book_ride", {"to": "Ely"})]
    assert respond(lenient, ASK, text={"format": {"type": "json_object"}}, max_output_tokens=3).output_text[0] == "{"


HINTS = {
    "reasoning": {"effort": "high", "summary": "auto"},
    "text": {"verbosity": "low"},
    "include": ["reasoning.encrypted_content"],
    "service_tier": "priority",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"ttl": "12h"},
    "truncation": "auto",
    "context_management": [{"type": "compaction"}],
    "stream_options": {"include_obfuscation": True},
    "max_tool_calls": 1,
    "image": {"context_compression": "auto"},
    "access_programs": {"cyber": "standard"},
    "storage_routing": {"routing_key": "a"},
    "background": False,
    "background_options": {"completion_window": "soonest"},
    "safety_identifier": "a",
    "user": "a",
    "metadata": {"team": "cabs"},
}


def test_hints_change_no_reply_and_no_parameter_of_the_specification_is_overlooked(url):
    found = respond(url, ASK, **HINTS)
    assert (found.output_text, found.metadata) == ("How many?", HINTS["metadata"])
    others = ResponseCreateParamsBase.__annotations__.keys() - ResponsesRequest.model_fields.keys() - HINTS.keys()
    assert others == {"conversation", "prompt", "moderation"}


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the earlier turns"),
        ({"previous_response_id": "../../etc"}, "previous_response_id", "There is no response"),
        ({"previous_response_id": 5}, "previous_response_id", "string"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "keeps no conversations"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "keeps no prompts"),
        ({"background": True}, "background", "background"),
        ({"moderation": {"model": "omni"}}, "moderation", "cannot honour"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options", "prewarm"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'web_search'"),
        ({"tools": [{"type": "namespace", "name": "cabs", "tools": [ELY]}]}, "tools", "'namespace'"),
        ({"tools": [ELY | {"defer_loading": True}]}, "tools", "defer_loading"),
        ({"tools": [tool("book_ride")]}, "tools", "tools.0"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "tool_choice"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "max_output_tokens is at most"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "town"}}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_schema"}}}, "text", "schema"),
        ({"input": None}, "input", "input:"),
        ({"input": 5}, "input", "input"),
        ({"input": [5]}, "input", "input.0"),
        ({"input": "z" * 2000}, "input", "longer than"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input", "There is no item"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}, RIDE[0]]}, "input", "built-in"),
        ({"input": [{"type": "compaction", "encrypted_content": "a"}]}, "input", "'compaction'"),
        ({"input": [user([{"type": "input_image", "image_url": "data:,"}])]}, None, "only text"),
        ({"input": [RIDE[0], {"type": "function_call_output", "call_id": "a", "output": ""}]}, None, "no call"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_what_cannot_be_honoured_is_refused_in_this_apis_words(url, change, param, words):
    with http(url) as own:
        response = own.post("/v1/responses", json={"model": "auto", "input": ASK, "stream": True, **change})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


def test_a_bad_body_gets_an_error_in_openais_form(url):
    with http(url) as own:
        for body in (b"", b"[1]", b"{", b"\xff", b"[" * 99999, b'{"input": ' + b"[" * 900 + b"]" * 900 + b"}"):
            response = own.post("/v1/responses", content=body)
            assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_references_cannot_make_a_request_larger_than_the_limit(url):
    unread = {"type": "reasoning", "summary": [], "encrypted_content": "a" * 600_000}
    first = respond(url, [*RIDE[:1], unread, *RIDE[1:3]])
    second = respond(url, [unread, result_of(first.output[0])], previous_response_id=first.id)
    with pytest.raises(openai.APIStatusError, match="With its earlier turns"):
        respond(url, "Thanks", previous_response_id=second.id)


def test_a_stream_that_fails_says_so_in_its_last_two_events(url, monkeypatch):
    add = SequenceState.add

    def failing(self, token, top):
        if len(self.ids) == 2:
            raise Refusal(502, "The engine has gone.", "engine_unreachable")
        add(self, token, top)

    monkeypatch.setattr(SequenceState, "add", failing)
    with http(url) as own:
        *_, error, last = checked_events(own.post("/v1/responses", json={"input": ASK, "stream": True}).text)
    assert (error["type"], error["code"], error["message"]) == ("error", "engine_unreachable", "The engine has gone.")
    assert last["response"]["error"] == {"code": "server_error", "message": "The engine has gone."}
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]


@pytest.mark.parametrize(
    ("turn", "kinds"),
    [
        ({"content": ""}, ["message"]),
        ({"reasoning_content": "Hm.", "content": "So.", "refusal": "No."}, ["reasoning", "message"]),
        (STAY[1] | {"content": "So."}, ["message", "function_call", "function_call"]),
    ],
)
def test_every_kind_of_message_has_its_items(turn, kinds):
    writer = ResponseWriter(ResponsesRequest.read(json.dumps({"input": ASK}).encode()))
    writer.add({"model": "rides", "choices": [{"message": turn, "finish_reason": "stop"}]})
    writer.end()
    events = checked_events("".join(event(each, each["type"]) for each in writer.events()))
    assert [item["type"] for item in events[-1]["response"]["output"]] == kinds


def test_a_malformed_call_and_a_result_in_parts_may_be_among_the_items(url):
    *earlier, call, result = items_of(RIDE[:5])
    parts = [{"type": "input_text", "text": result["output"], "prompt_cache_breakpoint": {"mode": "explicit"}}]
    assert respond(url, [*earlier, call, result | {"output": parts}]).output_text == "It is booked."
    assert respond(url, [*earlier, call | {"arguments": '{"to": "El'}, result], max_output_tokens=2).task == "rides"


@pytest.mark.parametrize("change", [{"colour": "red"}, {"created_at": "1"}, {"usage": {"input_tokens": 1}}])
def test_the_check_against_the_specification_is_strict(url, change):
    with http(url) as own:
        found = without_ours(own.post("/v1/responses", json={"input": ASK}).json())
    with pytest.raises(ValidationError, match=next(iter(change))):
        check(Response, found | change)
