"""Agent frameworks with their defaults: a question, its answer, a call, the call's result and a last word."""

import asyncio
import json
import os
from typing import Literal

import pytest
from chats import called
from clients import RIDE, http
from pydantic import BaseModel
from responses_api import checked_events, responses_front
from servers import calibrated

TURNS = [RIDE[0]["content"], RIDE[2]["content"]]
TRIP = called(RIDE[3])[0][1]


class Options(BaseModel):
    shared: bool
    stops: list[str]


class Town(BaseModel):
    name: Literal["Ash", "Ely"]


@pytest.fixture(scope="module")
def gateway(bank, tmp_path_factory):
    proved = calibrated(bank, tmp_path_factory.mktemp("proved") / "bank", rides=0.3)
    with responses_front(proved, None, []) as found:
        yield found


@pytest.fixture(scope="module")
def runner():
    """One event loop for all tests, since the Agents SDK keeps its connections."""
    with asyncio.Runner() as found:
        yield found


def point_at(url, monkeypatch):
    """The frameworks find the server in the environment, where the developer's own settings must not lead elsewhere."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    settings = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "NO_PROXY": "127.0.0.1"}
    settings |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["alone", "before an upstream"])
def url(request, server, gateway, monkeypatch):
    """Of a conversation, the upstream must get all but the call."""
    is_alone = request.param == "alone"
    url = server[0] if is_alone else gateway.url
    point_at(url, monkeypatch)
    gateway.upstream.seen.clear()
    yield url
    assert len(gateway.upstream.seen) == (0 if is_alone else 2)


@pytest.fixture
def book_ride():
    """It must be called once, as in the logs."""
    booked = []

    def book_ride(to: str, seats: int, options: Options) -> str:
        """Book a taxi."""
        booked.append({"to": to, "seats": seats, "options": options.model_dump()})
        return RIDE[4]["content"]

    yield book_ride
    assert booked == [TRIP]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "stream", "chained"])
def test_the_agents_sdk(url, book_ride, runner, way):
    from agents import Agent, RunConfig, Runner, function_tool
    from agents.models.openai_provider import OpenAIProvider

    async def run(given, **options):
        agent = Agent(name="Cabs", model="auto", tools=[function_tool(book_ride)])
        config = RunConfig(model_provider=OpenAIProvider(), tracing_disabled=True)
        if way != "stream":
            return await Runner.run(agent, given, run_config=config, **options)
        result = Runner.run_streamed(agent, given, run_config=config)
        assert [event async for event in result.stream_events()]
        return result

    async def talk():
        first = await run(TURNS[0])
        if way == "chained":
            return first, await run(TURNS[1], previous_response_id=first.last_response_id)
        return first, await run([*first.to_input_list(), RIDE[2]])

    assert [each.final_output for each in runner.run(talk())] == ["How many?", "It is booked."]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_pydantic_ai(url, book_ride, runner, stream):
    from pydantic_ai import Agent

    async def talk():
        history = []
        said = []
        async with Agent("openai:auto", tools=[book_ride]) as agent:
            for text in TURNS:
                if stream:
                    async with agent.run_stream(text, message_history=history) as result:
                        said.append(await result.get_output())
                else:
                    result = await agent.run(text, message_history=history)
                    said.append(result.output)
                history = result.all_messages()
        assert history[-1].provider_response_id.startswith("resp_")
        return said

    assert runner.run(talk()) == ["How many?", "It is booked."]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize(
    "options",
    [{}, {"use_responses_api": True}, {"use_previous_response_id": True}],
    ids=["chat", "responses", "chained"],
)
def test_langchain(url, book_ride, options, streaming):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="auto", streaming=streaming, **options), [book_ride])
    messages = []
    said = []
    for text in TURNS:
        messages = agent.invoke({"messages": [*messages, ("user", text)]})["messages"]
        said.append(messages[-1].text)
    assert said == ["How many?", "It is booked."]


@pytest.mark.slow
def test_each_frameworks_structured_output(lenient, runner, monkeypatch):
    import agents
    import pydantic_ai
    from langchain_openai import ChatOpenAI

    async def answers():
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(), tracing_disabled=True)
        agent = agents.Agent(name="Cabs", model="auto", output_type=Town)
        first = await agents.Runner.run(agent, TURNS[0], run_config=config)
        async with pydantic_ai.Agent("openai:auto", output_type=Town) as other:
            return [first.final_output, (await other.run(TURNS[0])).output]

    point_at(lenient, monkeypatch)
    found = runner.run(answers())
    for options in ({}, {"use_responses_api": True}):
        found.append(ChatOpenAI(model="auto", **options).with_structured_output(Town).invoke(TURNS[0]))
    assert [type(each) for each in found] == [Town] * 4


@pytest.mark.parametrize("is_chained", [False, True], ids=["references", "chained"])
def test_requests_in_the_shape_of_vercels_sdk(url, book_ride, is_chained):
    """As `ai` 6.0 and `@ai-sdk/openai` 3.0 send them: earlier words as a reference, and calls in full."""
    properties = {
        "to": {"type": "string"},
        "seats": {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
        "options": Options.model_json_schema(),
    }
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": properties}
    schema |= {"required": list(properties), "additionalProperties": False}
    tools = [{"type": "function", "name": "book_ride", "description": "Book a taxi.", "parameters": schema}]
    body = {"model": "auto", "input": [], "tools": tools, "tool_choice": "auto", "stream": True}

    def said(text):
        return {"role": "user", "content": [{"type": "input_text", "text": text}]}

    def response_to(*items):
        body["input"] += items
        with http(url) as own:
            return checked_events(own.post("/v1/responses", json=body).text)[-1]["response"]

    question = response_to(said(TURNS[0]))
    if is_chained:
        body |= {"input": [], "previous_response_id": question["id"]}
    else:
        body["input"] += [{"type": "item_reference", "id": item["id"]} for item in question["output"]]
    (call,) = response_to(said(TURNS[1]))["output"]
    arguments = json.loads(call["arguments"])
    result = book_ride(**arguments | {"options": Options(**arguments["options"])})
    last = response_to(
        {name: call[name] for name in ("type", "call_id", "name", "arguments")},
        {"type": "function_call_output", "call_id": call["call_id"], "output": result},
    )
    assert last["output"][-1]["content"][0]["text"] == "It is booked."
