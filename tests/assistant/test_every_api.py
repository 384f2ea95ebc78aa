"""A stateful bank gives the same routes and replies in Python, in evaluation and from the server."""

import json
from dataclasses import replace

import openai
import pytest
import talk
from chats import user
from clients import ask, client, http, message, tool
from servers import serving

from peft_tcl import Assistant, load_bank, route_by_loss
from peft_tcl.assistant import predict_dialogues
from peft_tcl.chat.messages import checked_tools
from peft_tcl.dialogue import Dialogue, Turn
from peft_tcl.generation.dispatch import Dispatcher
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router

CAB, ROOM = talk.opening("taxi", "Ely"), talk.opening("hotel", "Diss")
SAID = [CAB, "yes please", ROOM, "yes please", "a cab", "room", "Qwx zzk jjv kkq ppf wwx", "Ely", CAB, "bye"]


@pytest.fixture(scope="module")
def url(talk_bank):
    with serving(talk_bank) as (url, _):
        yield url


@pytest.mark.parametrize("encoder", [None, "none"])
def test_every_api_gives_the_same_route(talk_bank, encoder):
    bank = load_bank(talk_bank, **{"router_encoder": None} if encoder else {})
    assistant = Assistant(*bank, max_new_tokens=8)
    replies = [assistant.say(text) for text in SAID]
    routes = [reply.task for reply in replies]
    assert {"taxi", "hotel"} <= set(routes)

    histories = [assistant.messages[: 2 * turn + 1] for turn in range(len(SAID))]
    outputs = route_by_loss(*bank, histories, threshold=0.5, max_new_tokens=0)
    assert [out.task for out in outputs] == routes
    assert [out.margin for out in outputs] == pytest.approx([reply.margin for reply in replies], abs=1e-4)

    turns = [
        (Turn("USER", text, listed=()), Turn("SYSTEM", reply.text)) for text, reply in zip(SAID, replies, strict=True)
    ]
    dialogue = Dialogue("1", "taxi", tuple(turn for pair in turns for turn in pair))
    rows = predict_dialogues(*bank, [dialogue], replies=False, max_new_tokens=2)
    assert [row["routed_task"] for row in rows] == routes

    with (
        serving(talk_bank, threshold=0.5, fallback="base", router_encoder=encoder) as (url, _),
        http(url) as web,
    ):
        served = [web.post("/v1/route", json={"messages": history}).json()["task"] for history in histories]
    assert served == routes


def test_a_state_is_a_call_and_its_result_is_worded(url, learned):
    messages, found = [], []
    for text, result in ((CAB, None), ("yes please", {"INFORM": {"fare": "five"}}), ("bye", None)):
        messages.append(user(text))
        while True:
            reply = message(ask(url, messages))
            assert reply == route_by_loss(*learned, [messages])[0].message
            messages.append(reply)
            if "tool_calls" not in reply:
                break
            (call,) = reply["tool_calls"]
            found.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
        found.append(reply["content"])
    assert found == [
        ("Ride", {"slots": {"to_city": "Ely"}, "requested": []}),
        "Just you?",
        ("Ride", {"slots": {"to_city": "Ely", "people": "1"}, "requested": ["fare"]}),
        "It is five.",
        "Goodbye.",
    ]


def test_a_stream_has_the_words_and_never_the_line_of_the_state(url):
    first = message(ask(url, [user(CAB)]))
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "null"}
    for messages, text in (([user(CAB)], ""), ([user(CAB), first, result], "Just you?")):
        with client(url) as own:
            chunks = list(own.chat.completions.create(model="auto", messages=messages, stream=True))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


@pytest.mark.parametrize("options", [{"tool_choice": "none"}, {"tools": [tool("Stay")]}])
def test_only_an_intent_on_offer_is_called(url, options):
    assert "tool_calls" in message(ask(url, [user(CAB)], tools=[tool("Ride")]))
    assert "tool_calls" not in message(ask(url, [user(CAB)], **options))


def test_what_a_stateful_task_cannot_do_is_refused_with_the_cause(url):
    first = message(ask(url, [user(CAB)]))
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "booked"}
    with pytest.raises(openai.BadRequestError, match="send JSON"):
        ask(url, [user(CAB), first, result])
    with pytest.raises(openai.BadRequestError, match="tracks a state"):
        ask(url, [user(CAB)], tools=[tool("Ride")], tool_choice="required")


def test_a_task_does_not_take_the_state_of_another_with_the_same_intent(learned):
    generator = Generator(Router(*learned))
    first = route_by_loss(*learned, [CAB])[0].message
    result = {"role": "tool", "tool_call_id": first["tool_calls"][0]["id"], "content": "null"}
    (prompt,) = generator.router.encode([[user(CAB), first, result, user("yes please")]], quietly=True)
    taxi = generator.state_formats["taxi"]
    texts = [each.decode(each.encode(prompt, None).ids) for each in (taxi, replace(taxi, task="shuttle"))]
    assert ["to city: Ely" in text for text in texts] == [True, False]


def test_a_state_with_an_unsaid_identifier_is_withheld_with_a_reason(learned):
    generator = Generator(Router(*learned))
    ids = learned[1](" Ride; to city: 4155550134\n")["input_ids"]
    system = {"role": "system", "content": "415 555 0134"}
    prompts = generator.router.encode([[user("a cab")], [system, user("a cab")]])
    unsaid, said = (generator.state_formats["taxi"].read(prompt, ids, False, []).message for prompt in prompts)
    assert "its number is not in the conversation" in unsaid["refusal"] and "tool_calls" not in unsaid
    assert "tool_calls" in said


def test_an_intent_is_no_unknown_tool_for_other_tasks(learned):
    dispatcher = Dispatcher(Generator(Router(*learned)), checked_tools([tool("Ride"), tool("play")]))
    assert [each["function"]["name"] for each in dispatcher.catalog.unknown] == ["play"]
