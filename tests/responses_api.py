"""OpenAI's Responses API as its specification has it: checks of what we send, and a stand-in for an upstream."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count

from clients import client
from fastapi.responses import JSONResponse, StreamingResponse
from fronts import as_logged, front
from mock_upstream import MockUpstream
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from servers import listening

OURS = ("source", "task", "confidence")
adapter = cache(TypeAdapter)


def flat(tool):
    return {"type": "function", **tool["function"]}


def result_of(call, output='{"fare": 5}'):
    return {"type": "function_call_output", "call_id": call.call_id, "output": output}


def made(response):
    return [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]


def respond(url, given, model="auto", **options):
    """The client's response, once its JSON is known to fit the specification."""
    with client(url) as own:
        raw = own.responses.with_raw_response.create(model=model, input=given, **options)
        if options.get("stream"):
            events = checked_events(raw.http_response.read().decode())
            return Response.model_validate(events[-1]["response"])
        check(Response, without_ours(raw.http_response.json()))
        return raw.parse()


def without_ours(response):
    return {name: value for name, value in response.items() if name not in OURS}


def check(kind, found):
    """With no member missing, of another type, or unknown."""
    adapter(kind).validate_json(json.dumps(found), strict=True, extra="forbid")


def checked_events(text):
    """A stream's events, which must also tell one story: the last response is what the others have built."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data:"))
        assert name == f"event: {event['type']}"
        check(
            ResponseStreamEvent, event | ({"response": without_ours(event["response"])} if "response" in event else {})
        )
        events.append(event)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    first, second, *middle, last = events
    assert (first["type"], second["type"]) == ("response.created", "response.in_progress")
    assert (first["response"]["status"], first["response"]["output"]) == ("in_progress", [])
    assert (last["type"], last["response"]["id"]) == (f"response.{last['response']['status']}", first["response"]["id"])
    if last["type"] != "response.failed":
        assert _built(json.loads(json.dumps(middle))) == last["response"]["output"]
    return events


def _built(events):
    done = []
    item = part = None
    for event in events:
        kind = event["type"].removeprefix("response.")
        assert event["output_index"] == len(done)
        if kind == "output_item.added":
            assert item is None and event["item"]["status"] == "in_progress"
            item = event["item"]
            continue
        if kind == "output_item.done":
            assert part is None and event["item"] | {"status": "in_progress"} == item != event["item"]
            done.append(event["item"])
            item = None
            continue
        assert event["item_id"] == item["id"]
        if kind == "content_part.added":
            assert part is None
            part = event["part"]
            item["content"].append(part)
        assert event.get("content_index") == (len(item["content"]) - 1 if part else None)
        holder = part or item
        (key,) = holder.keys() & {"text", "refusal", "arguments"}
        if kind == "content_part.done":
            assert event["part"] == part
            part = None
        elif kind.endswith(".delta"):
            holder[key] += event["delta"]
        elif kind.endswith(".done"):
            assert event[key] == holder[key]
    assert item is None
    return done


class ResponsesUpstream(MockUpstream):
    """It stores its responses, and like OpenAI refuses an id that it has not made.

    Attributes:
        histories: The whole conversation of each request, as items.
        changes: Members that replace its responses' own.
    """

    def __init__(self):
        super().__init__(as_logged)
        self.histories = []
        self.changes = {}
        self._stored = {}
        self._numbers = count()

    def _response(self, request, body, behaviour):
        if behaviour.isdigit() or not request.url.path.endswith("/responses"):
            return super()._response(request, body, behaviour)
        asked = json.loads(body)
        ids = [asked.get("previous_response_id"), *(item.get("id") for item in _input(asked))]
        unknown = [each for each in ids if each and each not in self._stored]
        if unknown:
            return JSONResponse({"error": {"message": f"{unknown[0]} was not found.", "code": "mock"}}, 400)
        if asked.get("stream"):
            return StreamingResponse(iter(self._events(asked)), media_type="text/event-stream")
        return JSONResponse(self._answer(asked))

    def _answer(self, asked):
        own = [self._stored[item["id"]] if item.get("type") == "item_reference" else item for item in _input(asked)]
        history = [*self._stored.get(asked.get("previous_response_id"), ()), *own]
        self.histories.append(history)
        turns = [item for item in history if item.get("type") != "reasoning" and item.get("role") != "system"]
        output = [{"id": f"rs_{next(self._numbers)}", "type": "reasoning", "summary": [], "status": "completed"}]
        output += self._items(self.reply([{"role": "user", "content": _text(turns[0])}, *turns[1:]]))
        usage = {"input_tokens": 7, "output_tokens": 5, "total_tokens": 12}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 1}
        head = {"id": f"resp_{next(self._numbers)}", "object": "response", "created_at": 1, "model": "large"}
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        response = head | settings | {"status": "completed", "output": output, "usage": usage} | self.changes
        self._stored |= {item["id"]: item for item in output} | {response["id"]: [*history, *output]}
        return response

    def _items(self, message):
        items = []
        if message["content"]:
            content = [{"type": "output_text", "text": message["content"], "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": content})
        for call in message.get("tool_calls", ()):
            items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
        return [{"id": f"item_{next(self._numbers)}", "status": "completed", **item} for item in items]

    def _events(self, asked):
        if "messages" in asked:
            return super()._events(asked)
        response = self._answer(asked)
        begun = {"response": response | {"status": "in_progress", "output": [], "usage": None}}
        events = [("created", begun), ("in_progress", begun)]
        for index, item in enumerate(response["output"]):
            events += [(kind, {"output_index": index, **rest}) for kind, rest in _steps(item)]
        events.append((response["status"], {"response": response}))
        whole = [{"type": f"response.{kind}", "sequence_number": at, **rest} for at, (kind, rest) in enumerate(events)]
        return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in whole]


def _steps(item):
    """The events of an item, whose text comes in one piece."""
    opened = item | {"status": "in_progress"}
    steps = []
    if item["type"] == "function_call":
        opened["arguments"] = ""
        steps = [("function_call_arguments.delta", {"delta": item["arguments"]})]
    elif item["type"] == "message":
        (part,) = item["content"]
        opened["content"] = []
        steps = [
            ("content_part.added", {"content_index": 0, "part": part | {"text": ""}}),
            ("output_text.delta", {"content_index": 0, "delta": part["text"], "logprobs": []}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]
    steps = [(kind, {"item_id": item["id"], **rest}) for kind, rest in steps]
    return [("output_item.added", {"item": opened}), *steps, ("output_item.done", {"item": item})]


def _input(asked):
    given = asked.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _text(message):
    content = message.get("content")
    return content[0].get("text") if isinstance(content, list) else content


@contextmanager
def responses_front(bank, record, tools, upstream=None, **settings):
    upstream = upstream or ResponsesUpstream()
    with listening(upstream) as url, front(bank, record, tools, upstream=f"{url}/v1", **settings) as found:
        yield replace(found, upstream=upstream)
