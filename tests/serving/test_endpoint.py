"""OpenAI's API, through OpenAI's client."""

import json
from concurrent.futures import ThreadPoolExecutor

import chats
import openai
import pytest
from chats import called
from clients import HISTORIES, RIDE, STAY, TASKS, ask, client, http, message, tool
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import load_bank, route_by_loss
from peft_tcl.bank.loading import open_bank
from peft_tcl.chat.tools import Toolset

CITY = {"enum": ["Ash", "Ely"]}


@pytest.fixture
def url(server):
    return server[0]


def streamed(url, messages, model="auto", **options):
    with client(url) as own, own.chat.completions.stream(model=model, messages=messages, **options) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta" and event.delta]
        return stream.current_completion_snapshot, pieces


def test_answers_are_those_of_route_by_loss_alone_together_and_streamed(bank, url):
    expected = route_by_loss(*load_bank(bank), HISTORIES)
    assert [out.task for out in expected] == TASKS and called(expected[1].message) == called(RIDE[3])
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda messages: ask(url, messages), HISTORIES))
    for messages, out, beside in zip(HISTORIES, expected, together, strict=True):
        for answer in (ask(url, messages), beside):
            assert (answer.model, answer.task, message(answer)) == (out.task, out.task, out.message)
            assert answer.choices[0].finish_reason == out.finish_reason
            assert answer.confidence == pytest.approx(out.confidence, rel=1e-2)
        whole, pieces = streamed(url, messages, stream_options={"include_usage": True})
        assert "".join(pieces) == out.text and whole.usage.total_tokens == beside.usage.total_tokens
        made = whole.choices[0].message.tool_calls or []
        assert [(each.id, each.function.arguments) for each in made] == [
            (each["id"], each["function"]["arguments"]) for each in out.message.get("tool_calls", [])
        ]


def test_a_clients_own_message_objects_carry_a_conversation_on(url):
    call = ask(url, RIDE[:3]).choices[0].message
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": RIDE[4]["content"]}
    assert ask(url, [*RIDE[:3], call, result]).choices[0].message.content == "It is booked."


def test_model_picks_a_task_or_the_base(bank, url):
    assert [each.id for each in client(url).models.list()] == ["auto", "base", "rides", "hotels"]
    assert client(url).models.retrieve("rides").id == "rides"
    assert ask(url, RIDE[:1], "hotels", max_tokens=5).task == "hotels"
    base, tokenizer = (kind.from_pretrained(bank.parent / "base") for kind in (AutoModelForCausalLM, AutoTokenizer))
    inputs = tokenizer.apply_chat_template(RIDE[:1], add_generation_prompt=True, return_tensors="pt")
    for given, answer, text in (
        (inputs, found := ask(url, RIDE[:1], "base", max_tokens=9), found.choices[0].message.content),
        (
            tokenizer("I need a", return_tensors="pt"),
            found := client(url).completions.create(model="base", prompt="I need a", max_tokens=9),
            found.choices[0].text,
        ),
    ):
        start = given["input_ids"].shape[1]
        ids = base.generate(**given, max_new_tokens=9, do_sample=False)[0, start:]
        assert (answer.model, answer.task, text) == ("base", None, tokenizer.decode(ids, skip_special_tokens=True))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (start, 9)
    with pytest.raises(openai.NotFoundError, match="no model 'boats'"):
        ask(url, RIDE[:1], "boats")


def test_completions_route_each_prompt_and_stream(url):
    prompts = [RIDE[0]["content"], STAY[0]["content"]]
    answer = client(url).completions.create(model="auto", prompt=prompts, n=2)
    assert [(each.index, each.task) for each in answer.choices] == list(enumerate(["rides"] * 2 + ["hotels"] * 2))
    assert answer.choices[1].text == "How many?"
    chunks = list(client(url).completions.create(model="auto", prompt=prompts[0], stream=True))
    assert ("".join(each.choices[0].text for each in chunks), chunks[-1].choices[0].finish_reason) == (
        "How many?",
        "stop",
    )


@pytest.mark.parametrize(("stop", "text"), [(" b", "It is"), (["zz", "is book"], "It "), ("d.!", "It is booked.")])
def test_a_stop_string_ends_the_text_and_is_never_sent(url, stop, text):
    choice = ask(url, RIDE[:5], stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, "stop")
    assert "".join(streamed(url, RIDE[:5], stop=stop)[1]) == text


def test_a_call_that_is_cut_is_no_call(url):
    for name in ("max_tokens", "max_completion_tokens"):
        answer = ask(url, RIDE[:3], **{name: 12})
        assert (answer.choices[0].finish_reason, answer.choices[0].message.tool_calls) == ("length", None)
        assert (answer.usage.completion_tokens, answer.confidence) == (12, 0)


def test_sampling_follows_its_settings(url):
    def text(**options):
        return ask(url, RIDE[:1], "base", max_tokens=30, **options).choices[0].message.content

    greedy = text()
    assert text(temperature=1, seed=1) == text(temperature=1, seed=1) not in (text(temperature=1, seed=2), greedy)
    assert text(temperature=1) != text(temperature=1)
    assert text(temperature=2, top_p=0) == greedy
    token = chats.tokenizer("qwen2_5").convert_tokens_to_ids("z")
    assert text(logit_bias={token: 100}) == "z" * 30
    assert text(logit_bias={token: 20}, frequency_penalty=2).count("z") < 15
    several = ask(url, RIDE[:1], "base", max_tokens=9, temperature=1, seed=0, n=3)
    assert len({each.message.content for each in several.choices}) == 3


def test_tool_choice_forces_or_forbids_a_call(lenient):
    url = lenient
    assert ask(url, RIDE[:3], tool_choice="none", max_tokens=20).choices[0].message.tool_calls is None
    others = [tool("find_hotel", city=CITY)]
    assert "<tool_call" not in ask(url, RIDE[:3], tools=others, max_tokens=20).choices[0].message.content
    assert ask(url, RIDE[:3], tools=[tool("other")], max_tokens=1).task is None
    offered = [tool("book_ride", to=CITY), tool("find_hotel", city=CITY), tool("sing", city=CITY)]
    forced = ask(url, RIDE[:1], tools=offered[:2], tool_choice="required")
    assert (forced.task, called(message(forced))[0][0]) == ("rides", "book_ride")
    for name, task in (("find_hotel", "hotels"), ("sing", "rides")):
        choice = {"type": "function", "function": {"name": name}}
        answer = ask(url, RIDE[:1], tools=offered, tool_choice=choice)
        assert answer.task == task and called(message(answer)) in ([(name, {"city": city})] for city in CITY["enum"])
    for options in ({"parallel_tool_calls": False}, {"tools": offered}):
        assert len(ask(url, STAY[:1], **options).choices[0].message.tool_calls) == 1
    twice = {"type": "array", "items": {"enum": [1]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(openai.BadRequestError, match="no call that fits"):
        ask(url, RIDE[:3], tools=[tool("book_ride", seats=twice)], tool_choice="required")


def test_calls_fit_the_schema_that_the_client_sent_and_a_forced_guess_is_withheld(url, lenient):
    changed = tool("book_ride", seats={"enum": [7]}, to={"enum": ["Ash"]})
    assert called(message(ask(lenient, RIDE[:3], tools=[changed]))) == [("book_ride", {"to": "Ash", "seats": 7})]
    for answer in (ask(url, RIDE[:3], tools=[changed]), streamed(url, RIDE[:3], tools=[changed])[0]):
        choice = answer.choices[0]
        assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
        assert choice.message.refusal.startswith("The call of book_ride was withheld") and "Ash" not in str(choice)


def test_a_task_that_reads_no_schemas_follows_a_new_name_and_the_strict_form(bank, url):
    schema = Toolset.of(open_bank(bank).bank, "rides").schemas["book_ride"]
    properties = {{"to": "To"}.get(key, key): part for key, part in schema["properties"].items()}
    properties["note"] = {"type": ["string", "null"]}
    strict = {**schema, "properties": properties, "required": list(properties), "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "mcp__cabs__bookRide", "parameters": strict, "strict": True}}]
    call = message(ask(url, RIDE[:3], tools=tools))
    arguments = {"To": "Ely", "seats": 2, "options": {"shared": False, "stops": ["Ash"]}, "note": None}
    assert called(call) == [("mcp__cabs__bookRide", arguments)]
    result = {**RIDE[4], "tool_call_id": call["tool_calls"][0]["id"]}
    after = ask(url, [*RIDE[:3], call, result], tools=tools)
    assert after.choices[0].message.content == "It is booked."
    assert after.usage.prompt_tokens == ask(url, RIDE[:5]).usage.prompt_tokens


def test_the_base_reads_the_schemas_and_a_task_that_learned_without_them_does_not(url):
    def tokens(model, **options):
        return ask(url, RIDE[:1], model, max_tokens=1, **options).usage.prompt_tokens

    tools = [tool("book_ride", to=CITY)]
    assert tokens("rides", tools=tools) == tokens("rides") == tokens("base") < tokens("base", tools=tools) - 30


def test_response_format_holds_the_text_and_leaves_room_for_a_call(lenient):
    url = lenient
    schema = {**tool("", city=CITY, ok={"type": "boolean"})["function"]["parameters"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema, "strict": True}}
    for model in ("auto", "base"):
        found = json.loads(ask(url, RIDE[:3], model, response_format=form).choices[0].message.content)
        assert found["city"] in CITY["enum"] and isinstance(found["ok"], bool)
    assert (
        ask(url, RIDE[:1], response_format={"type": "json_object"}, max_tokens=3).choices[0].message.content[0] == "{"
    )
    either = ask(url, RIDE[:3], response_format=form, tools=[tool("book_ride", to={"enum": ["Ely"]})])
    assert called(message(either)) == [("book_ride", {"to": "Ely"})]


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"logprobs": True}, "logprobs"),
        ({"top_k": 5}, "top_k"),
        ({"audio": {"voice": "alloy"}}, "audio"),
        ({"moderation": {"model": "omni"}}, "moderation"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 17}, "n"),
        ({"stop": ""}, "stop"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"max_tokens": 1020}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [chats.user("z" * 2000)]}, "messages"),
        ({"messages": [chats.user("z" * 900_000)]}, "messages"),
        ({"messages": [chats.user(" ")]}, None),
        ({"messages": [{"role": "user"}]}, None),
        ({"messages": [{"role": "banana", "content": "hi"}]}, "messages"),
        ({"messages": [chats.user([{"type": "image_url", "image_url": {"url": "x"}}])]}, None),
        ({"messages": [chats.user("\ud800")]}, None),
        ({"tools": [{"type": "web_search"}]}, None),
        ({"tools": [tool("book_ride", to={"type": "town"})]}, None),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "sing"}}}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "town"}}}}, "response_format"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_what_cannot_be_honoured_is_refused(url, change, param):
    body = json.dumps({"model": "auto", "messages": RIDE[:1], **change})
    response = http(url).post("/v1/chat/completions", content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_null_and_neutral_parameters_are_taken(url):
    neutral = {"logprobs": False, "store": False, "user": "a", "top_logprobs": None, "tools": None, "stop": None}
    assert ask(url, RIDE[:1], **neutral).choices[0].message.content == "How many?"


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"", 400), (b"[1]", 400), (b"{", 400), (b"\xff", 400), (b"[" * 99999, 400), (b" " * (1 << 21), 413)],
    ids=range(6),
)
def test_a_bad_body_gets_an_error_in_openais_form(url, body, status):
    for path in ("chat/completions", "completions", "route"):
        for content in (body, iter([body])):
            response = http(url).post(f"/v1/{path}", content=content)
            assert (response.status_code, set(response.json()["error"])) == (
                status,
                {"message", "type", "param", "code"},
            )


def test_route_health_and_metrics(bank, url):
    def replies():
        samples = [
            each for family in text_string_to_metric_families(http(url).get("/metrics").text) for each in family.samples
        ]
        return {tuple(each.labels.values()): each.value for each in samples if each.name == "peft_tcl_replies_total"}

    [out] = route_by_loss(*load_bank(bank), [STAY[:1]], max_new_tokens=0)
    for body in ({"messages": STAY[:1]}, {"prompt": STAY[0]["content"]}):
        found = http(url).post("/v1/route", json=body).json()
        assert (found["task"], found["scores"]) == ("hotels", pytest.approx(out.scores))
    assert http(url).get("/health").json() == {"status": "ok"}
    assert http(url).get("/v1/nothing").json()["error"]["message"] == "Not Found"
    before = replies()
    ask(url, STAY[:1])
    assert replies() == before | {("tool_calls", "hotels"): before.get(("tool_calls", "hotels"), 0) + 1}
