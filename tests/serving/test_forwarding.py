"""Requests on their way upstream and back, with no bank."""

import json
import socket
from http.client import HTTPConnection

import httpx2
import openai
import pytest
from chats import called
from clients import STAY, client, eventually, http, message, tool
from fronts import KEY, front
from mock_upstream import WORDS, MockUpstream, chunks_of, told
from servers import listening, serving

from peft_tcl.serving.chat_wire import StreamedReply, is_finished
from peft_tcl.serving.json_members import with_members

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [tool("find_hotel")]


@pytest.fixture
def bare(tmp_path):
    with front(tmp_path / "bank", tmp_path / "traffic", TOOLS) as found:
        yield found


def test_a_reply_comes_back_whole_or_streamed_and_is_recorded_alike(bare):
    whole = bare.ask(STAY[:1])
    assert (whole.source, whole.task, whole.confidence, whole.model) == ("upstream", None, None, "large")
    assert called(message(whole)) == called(STAY[1]) and whole._request_id == "r1"
    with client(bare.url) as own:
        chunks = list(own.chat.completions.create(model="gpt-4o", messages=STAY[:1], tools=TOOLS, stream=True))
    stamp = {"source": "upstream", "task": None, "confidence": None}
    assert [each.to_dict() for each in chunks] == [each | stamp for each in chunks_of(STAY[1])]
    first, second = bare.lines(2)
    assert first["response"] == second["response"] and first["response"]["choices"][0]["message"] == STAY[1]
    assert [(each["outcome"], each["reason"]) for each in (first, second)] == [("complete", "no_bank")] * 2


def test_only_the_model_of_a_request_is_changed_and_only_where_one_generates(tmp_path):
    body = '{ "metadata": {"model": "a"},\n "model" : "gpt-4o", "x": 1.50, "messages": [{"content": "\\u00e9é"}] }'
    with front(tmp_path, None, TOOLS, upstream_model="big") as renaming, http(renaming.url) as own:
        for path, model in (("chat/completions", "big"), ("responses", "big"), ("embeddings", "gpt-4o")):
            assert own.post(f"/v1/{path}?a=%20b", content=body).headers["x-peft-tcl-source"] == "upstream"
            request, sent = renaming.upstream.seen[-1]
            assert (request.url.path, request.url.query) == (f"/v1/{path}", "a=%20b")
            assert sent == body.replace("gpt-4o", model).encode()
        assert [each.id for each in client(renaming.url).models.list()] == ["large"]
        assert own.post("/v1/chat/completions", content=b"{").json() == {"error": {"message": "That is no JSON."}}


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        (b"{}", b'{"model":"b"}'),
        (b'{"a\\"": [], "mod\\u0065l": null}', b'{"a\\"": [], "mod\\u0065l": "b"}'),
        (b'{"model": "a", "n": 1, "model": "a"}', b'{"model":"b","n":1}'),
        (b'{"n": 1 }\n', b'{"n": 1,"model":"b" }\n'),
        (b"[1]", b"[1]"),
        (b'{"a": "\xff', b'{"a": "\xff'),
    ],
)
def test_a_member_is_set_in_any_spelling_of_an_object(text, changed):
    assert with_members(text, {"model": "b"}) == changed


def test_no_key_reaches_the_other_side_the_log_or_the_record(tmp_path, caplog):
    caplog.set_level("DEBUG", "peft_tcl")
    secret = "client-secret-key"
    headers = {"authorization": f"Bearer {secret}", "api-key": secret, "x-api-key": secret, "cookie": secret}
    hosted = {"type": "mcp", "authorization": secret}
    with front(tmp_path / "bank", tmp_path / "traffic", TOOLS, api_key=secret) as keyed:
        assert keyed.post(HELLO).status_code == 401 and not keyed.upstream.seen
        first = keyed.post(HELLO, headers, api_key=secret, prompt_cache_key=secret, tools=[hosted])
        refused = keyed.post(HELLO, headers | told("401"))
        assert refused.json()["error"]["message"] == "No luck with Bearer ***." and "set-cookie" not in first.headers
        sent = keyed.upstream.seen[-1][0].headers
        assert sent["authorization"] == f"Bearer {KEY}" and secret not in str(sent) and "cookie" not in sent
        kept = json.dumps(keyed.lines(2)) + caplog.text
    assert secret not in kept and KEY not in kept
    with front(tmp_path / "bank", None, TOOLS, upstream_api_key=None) as keyless:
        keyless.post(HELLO, headers)
        assert "authorization" not in keyless.upstream.seen[-1][0].headers


def test_the_key_reaches_no_path_outside_the_upstreams_own(bare):
    for path in ("/v1/../admin", "/v1/%2e%2e/admin", "/v1/a/..%2F..%2Fadmin", "/admin"):
        connection = HTTPConnection(bare.url.removeprefix("http://"))  # which sends the path as it is
        connection.request("GET", path)
        assert connection.getresponse().status == 404
        connection.close()
    assert not bare.upstream.seen


def test_the_upstreams_url_may_have_a_path_and_a_query_of_its_own(tmp_path):
    upstream = MockUpstream()
    with listening(upstream) as url:
        for given, asked in (("", "/v1/models/a%2Fb?n=1"), ("/openai/?v=2", "/openai/models/a%2Fb?v=2&n=1")):
            with serving(tmp_path, upstream=url + given) as (own_url, _), http(own_url) as own:
                own.get("/v1/models/a%2Fb?n=1")
            scope = upstream.seen[-1][0].scope
            assert (scope["raw_path"] + b"?" + scope["query_string"]).decode() == asked


def test_errors_reach_the_client_as_they_are(bare):
    for status, kind in ((429, openai.RateLimitError), (400, openai.BadRequestError), (503, openai.APIStatusError)):
        with pytest.raises(kind) as caught:
            bare.ask(HELLO, stream=status == 503, extra_headers=told(str(status)))
        error = caught.value
        assert (error.status_code, error.code, error.response.headers["retry-after"]) == (status, "mock", "7")
    found = [(line["status"], line["outcome"], line["response"]) for line in bare.lines(3)]
    assert found == [(status, "failed", None) for status in (429, 400, 503)]
    assert len(bare.upstream.seen) == 3 and bare.metric("upstream_responses_total", status="429") == 1


def test_an_upstream_that_is_silent_or_gone_gives_a_504_or_a_502(tmp_path):
    with front(tmp_path, None, TOOLS, upstream_timeout=0.1) as impatient:
        assert impatient.post(HELLO, told("silent")).status_code == 504
        with pytest.raises(httpx2.RemoteProtocolError):
            impatient.post(HELLO, told("stalls"), stream=True)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with front(tmp_path, None, TOOLS, upstream=f"http://127.0.0.1:{deaf.getsockname()[1]}") as alone:
            response = alone.post(HELLO)
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_failed")


def test_a_request_that_has_been_here_before_is_not_sent_round_again(bare):
    bare.post(HELLO)
    assert bare.post(HELLO, {"via": bare.upstream.seen[-1][0].headers["via"]}).status_code == 508


def test_a_stream_that_breaks_breaks_for_the_client_and_is_marked(bare):
    with pytest.raises(httpx2.RemoteProtocolError):
        bare.post(HELLO, told("breaks"), stream=True)
    assert "[DONE]" not in bare.post(HELLO, told("ends"), stream=True).text
    for line in bare.lines(2):
        assert (line["outcome"], line["response"]) == ("cut", None)
        assert WORDS["content"].startswith(line["partial_response"]["choices"][0]["message"]["content"])


def test_a_client_that_leaves_cancels_the_request(bare):
    body = {"messages": HELLO, "stream": True}
    with http(bare.url) as own:
        with own.stream("POST", "/v1/chat/completions", json=body, headers=told("stalls")) as response:
            assert next(response.iter_lines()).startswith("data: {")  # so it was not held back until its end
        for path in ("chat/completions", "responses"):
            with pytest.raises(httpx2.ReadTimeout):
                own.post(f"/v1/{path}", json=body, headers=told("silent"), timeout=0.5)
    eventually(lambda: bare.upstream.left == 3)
    assert [(line["outcome"], line["response"]) for line in bare.lines(3)] == [("dropped", None)] * 3


def test_a_body_beyond_the_banks_limit_is_forwarded_up_to_the_larger_one(tmp_path):
    with front(tmp_path, tmp_path / "traffic", TOOLS, max_body_bytes=500, max_forward_bytes=5000) as small:
        assert small.reason([{"role": "user", "content": "a" * 1000}]) == "unsupported"
        assert small.post([{"role": "user", "content": "a" * 6000}]).status_code == 413
        assert small.lines(1)[0]["request"] is None


def test_a_stream_is_read_wherever_its_bytes_are_parted():
    reply = {"role": "assistant", "content": "Tōkyō \u2028 it is", "tool_calls": STAY[1]["tool_calls"]}
    events = [f"data: {json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks_of(reply)]
    stream = "\r\n\r\n".join([": ping", *events, "data: [DONE]", ""]).encode()
    for size in (1, 7, len(stream)):
        streamed = StreamedReply()
        assert b"".join(streamed.feed(stream[start : start + size]) for start in range(0, len(stream), size)) == stream
        assert streamed.completion["choices"][0]["message"] == reply and is_finished(streamed.completion)
    for fault in (b'data: {"error": {"message": "Overloaded"}}\n', b"data: {\n", b'data: {"choices": [1]}\n'):
        streamed = StreamedReply()
        streamed.feed(fault + stream)
        assert not is_finished(streamed.completion)


def test_calls_that_are_streamed_with_no_index_stay_apart():
    streamed = StreamedReply()
    for call in STAY[1]["tool_calls"]:
        streamed.add({"choices": [{"delta": {"tool_calls": [call]}}]})
    assert streamed.completion["choices"][0]["message"] == STAY[1]
