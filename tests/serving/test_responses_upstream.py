"""The Responses API in front of an upstream that knows only its own ids, and in the record."""

import asyncio
import json
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx2
import openai
import pytest
from chats import called
from clients import RIDE, STAY, client, eventually, http
from fronts import OTHER_CALL, tools_of
from mock_upstream import told
from responses_api import flat, made, respond, responses_front, result_of
from servers import calibrated, serving

from peft_tcl.cli import main
from peft_tcl.data import read_examples
from peft_tcl.serving.record import Recorder
from peft_tcl.serving.responses import store
from peft_tcl.serving.responses.ids import new_id

CALL = RIDE[:3]  # at which `rides` calls


@pytest.fixture(scope="module")
def tools(bank):
    return list(map(flat, tools_of(bank)))


@pytest.fixture(scope="module")
def proved(bank, tmp_path_factory):
    return calibrated(bank, tmp_path_factory.mktemp("proved") / "bank", rides=0.3)


@pytest.fixture
def live(proved, tools, tmp_path):
    with responses_front(proved, tmp_path / "traffic", tools) as found:
        yield found


def ask(live, given, **options):
    return respond(live.url, given, "gpt-4o", **{"tools": live.tools, **options})


def post(live, given, headers=None, **fields):
    with http(live.url) as own:
        body = {"model": "gpt-4o", "input": given, "tools": live.tools, **fields}
        return own.post("/v1/responses", json=body, headers=headers)


def learned(record, **options):
    rows = read_examples(record, required=("prompt", "completion"), optional=("task",), **options)
    return [
        [turn.get("weight", 1) for turn in json.loads(row["messages"]) if turn["role"] == "assistant"] for row in rows
    ]


def kinds(items):
    return [item.get("role") or item["type"] for item in items if item.get("type") != "reasoning"]


def test_a_proved_call_is_answered_here_whole_or_streamed(live):
    for stream in (False, True):
        found = ask(live, CALL, stream=stream, temperature=1, reasoning={"effort": "low"}, max_output_tokens=16_000)
        assert (found.source, found.task, made(found)) == ("local", "rides", called(RIDE[3]))
        assert found.usage.output_tokens > 10 and found.confidence > 0.3
    assert post(live, CALL).headers["x-peft-tcl-reason"] == "passed" and not live.upstream.seen
    assert {(line["source"], line["response"]) for line in live.lines(3)} == {("local", None)}


def test_all_else_goes_upstream_as_it_came(live):
    mcp = {"type": "mcp", "authorization": "a-secret"}
    outside = [
        {"tool_choice": "required"},
        {"text": {"format": {"type": "json_object"}}},
        {"tools": [*live.tools, mcp]},
        {"conversation": "conv_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"moderation": {"model": "omni"}},
        {"previous_response_id": "resp_old"},
        {"given": [RIDE[0], {"type": "item_reference", "id": "msg_old"}, RIDE[2]]},
        {"given": [{"type": "additional_tools", "role": "developer", "tools": [mcp]}, *CALL]},
    ]
    for fields in outside:
        response = post(live, **{"given": CALL, **fields})
        assert (response.headers["x-peft-tcl-source"], response.headers["x-peft-tcl-reason"]) == (
            "upstream",
            "unsupported",
        )
        assert (live.upstream.seen[-1][0].url.path, live.upstream.seen[-1][1]) == (
            "/v1/responses",
            response.request.content,
        )
    assert post(live, CALL, background=True).json()["model"] == "large"
    lines = live.lines(len(outside))
    assert [line["request"] is None for line in lines] == [False] * 3 + [True, True, False, True, True, True]
    assert "a-secret" not in json.dumps(lines)
    with http(live.url) as own:
        assert own.get("/v1/responses/resp_old/input_items").json()["object"] == "list"


def test_the_upstreams_stream_passes_and_is_recorded_as_its_whole_response(live):
    whole = ask(live, STAY[:1])
    with client(live.url) as own, own.responses.stream(model="gpt-4o", input=STAY[:1]) as stream:
        streamed = stream.get_final_response()
    for found in (whole, streamed):
        assert (found.source, found.model, made(found)) == ("upstream", "large", called(STAY[1]))
    first, second = live.lines(2)
    assert first["request"]["messages"] == STAY[:1] and first["request"]["tools"][0]["function"]["name"] == "book_ride"
    for line in (first, second):
        assert line["response"]["choices"] == [{"index": 0, "message": STAY[1], "finish_reason": "tool_calls"}]
        assert (line["outcome"], line["response"]["usage"]["total_tokens"]) == ("complete", 12)


def test_nothing_is_learned_that_is_cut_failed_or_rests_on_a_built_in_tool(live):
    search = {"id": "ws_1", "type": "web_search_call", "status": "completed"}
    words = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sunny."}]}
    for changes in ({"status": "incomplete"}, {"status": "failed"}, {"output": [search, words]}, {"output": 5}):
        live.upstream.changes = changes
        assert post(live, STAY[:1]).json().items() >= changes.items()
    live.upstream.changes = {}
    assert post(live, STAY[:1], told("429")).status_code == 429
    assert "response.completed" not in post(live, STAY[:1], told("ends"), stream=True).text
    with pytest.raises(httpx2.RemoteProtocolError):
        post(live, STAY[:1], told("breaks"), stream=True)
    outcomes = [line["outcome"] for line in live.lines(7)]
    assert outcomes == ["complete", "failed", "complete", "complete", "failed", "cut", "cut"]
    with pytest.raises(ValueError, match="no exchange to use"):
        learned(live.record)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("way", ["items", "previous", "references"])
def test_a_conversation_passes_between_the_two_and_only_the_upstreams_turns_are_learned(live, way, stream):
    history = []
    options = {}

    def say(item):
        history.append(item)
        with client(live.url) as own:
            found = own.responses.create(model="gpt-4o", input=history, tools=live.tools, stream=stream, **options)
            found = list(found)[-1].response if stream else found
        if way == "previous":
            options["previous_response_id"] = found.id
            history.clear()
        else:
            history.extend(
                each if way == "items" else {"type": "item_reference", "id": each.id} for each in found.output
            )
        return found

    question = say(RIDE[0])
    call = say(RIDE[2])
    last = say(result_of(call.output[0]))
    assert [each.source for each in (question, call, last)] == ["upstream", "local", "upstream"]
    assert (made(call), last.output_text) == (called(RIDE[3]), "It is booked.")
    assert kinds(live.upstream.histories[-1]) == ["user", "assistant", "user", "function_call", "function_call_output"]
    sent = json.loads(live.upstream.seen[-1][1])
    assert sent.get("previous_response_id") == (question.id if way == "previous" else None)
    live.lines(3)
    assert learned(live.record) == [[1, 0, 1]]


def test_with_a_record_another_server_goes_on_from_the_banks_response(live, proved, tools):
    call = ask(live, CALL)
    turn = {"given": [result_of(call.output[0])], "previous_response_id": call.id}
    with responses_front(proved, live.record, tools) as other:
        assert ask(other, **turn).output_text == "It is booked."
        with http(other.url) as own:
            own.post("/v1/responses/compact", json={"previous_response_id": call.id})
        assert kinds(json.loads(other.upstream.seen[-1][1])["input"]) == ["user", "assistant", "user", "function_call"]
    with responses_front(proved, None, tools) as stranger, pytest.raises(openai.BadRequestError, match=call.id):
        ask(stranger, **turn)
    files = list((live.record / ".responses").rglob("*"))
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in files} == {(True, 0o700), (False, 0o600)}
    with client(live.url) as own:
        own.responses.delete(call.id)
    ask(live, CALL, store=False)
    assert not list((live.record / ".responses").glob("*/*"))


def test_a_disk_that_fails_costs_no_answer_and_no_conversation(live, caplog):
    (live.record / ".responses").touch()
    call = ask(live, CALL)
    assert ask(live, [result_of(call.output[0])], previous_response_id=call.id).output_text == "It is booked."
    assert "kept only in memory" in caplog.text


def test_a_response_that_one_server_deletes_is_gone_from_the_one_that_made_it(tmp_path):
    maker = store.Store(tmp_path)
    key = new_id("resp")
    asyncio.run(maker.keep({key: b"{}"}))
    eventually(lambda: store.Store(tmp_path).get(key) == maker.get(key) == b"{}")
    store.Store(tmp_path).remove(key)
    eventually(lambda: maker.get(key) is None)


def test_a_disk_that_hangs_holds_up_no_other_work_and_brings_back_nothing_deleted(tmp_path, monkeypatch):
    answers = threading.Event()
    append = store.append
    monkeypatch.setattr(store, "append", lambda *given: answers.wait() and append(*given))
    monkeypatch.setattr(store, "DISK_SECONDS", 0.05)
    kept = store.Store(tmp_path)
    *deleted, last = [new_id("resp") for _ in range(3)]

    async def work():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        try:
            for key in (*deleted, last):
                await kept.keep({key: b"{}"})
            assert await asyncio.wait_for(asyncio.to_thread(kept.get, last), 20) == b"{}"
            for key in deleted:
                kept.remove(key)
        finally:
            answers.set()

    asyncio.run(work())
    eventually(lambda: [path.name for path in tmp_path.glob(".responses/*/*")] == [last])


def test_neither_an_audits_response_is_cached_nor_one_that_the_upstream_does_not_store(proved, tools, tmp_path):
    with responses_front(proved, tmp_path, tools, audit_rate=1) as audited:

        def is_cached(given, changes, lines):
            audited.upstream.changes = changes
            post(audited, given)
            audited.lines(lines - 1)
            reason = post(audited, RIDE[2:3], previous_response_id=changes["id"]).headers["x-peft-tcl-reason"]
            audited.lines(lines)
            return reason != "unsupported"

        assert not is_cached(CALL, {"id": "resp_audit"}, 2)
        assert not is_cached(RIDE[:1], {"id": "resp_unstored", "store": False}, 4)
        assert is_cached(RIDE[:1], {"id": "resp_stored"}, 6)


def test_the_upstreams_model_also_compacts_and_counts(proved, tools):
    with responses_front(proved, None, tools, upstream_model="large") as live, http(live.url) as own:
        for path in ("compact", "input_tokens"):
            own.post(f"/v1/responses/{path}", json={"model": "auto", "input": "Hi"})
            assert json.loads(live.upstream.seen[-1][1])["model"] == "large"


def test_a_body_too_large_for_the_bank_still_gets_the_banks_turns(live):
    call = ask(live, CALL)
    ask(live, [result_of(call.output[0], "a" * (1 << 20))], previous_response_id=call.id)
    assert kinds(live.upstream.histories[-1])[-2:] == ["function_call", "function_call_output"]


def test_stored_responses_expire_and_the_upstreams_push_out_none_of_the_banks(tmp_path, monkeypatch):
    days = [f"{datetime.now(UTC) - timedelta(days=age):%Y%m%d}" for age in (31, 3, 0)]
    for day in days:
        (tmp_path / ".responses" / day).mkdir(parents=True)
        (tmp_path / ".responses" / day / "a").touch()
    for record_days, left in ((90, days[1:]), (2, days[2:])):
        Recorder(tmp_path, record_days, print).close()
        assert sorted(path.name for path in (tmp_path / ".responses").iterdir()) == left
    monkeypatch.setattr(store, "MEMORY_BYTES", 2500)
    kept = store.Store(None)
    own = f"resp_tcl{days[2]}{'0' * 32}"
    for key in (own, "a", "b", "a", "c"):
        kept.remember({key: b"x" * 1000})
    assert [bool(kept.get(key)) for key in (own, "a", "b", "c")] == [True, True, False, True]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_audits_compare_the_calls(proved, tools, tmp_path, stream):
    with responses_front(proved, tmp_path, tools, audit_rate=1) as audited:
        assert ask(audited, CALL, stream=stream).source == "local"
        audited.lines(1)
        audited.upstream.reply = lambda messages: OTHER_CALL
        assert made(ask(audited, CALL, stream=stream)) == called(RIDE[3])
        assert [(line["agrees"], line["is_correction"]) for line in audited.lines(2)] == [(True, False), (False, True)]
    assert learned(tmp_path, exchanges="corrections") == [[0, 1]]


def test_a_shadows_record_is_calibrated_evaluated_and_reported(proved, bank, tools, tmp_path, cli):
    record = tmp_path / "traffic"
    with responses_front(proved, record, tools, shadow=True) as shadow:
        assert ask(shadow, CALL).source == "upstream"
        (line,) = shadow.lines(1)
    assert (line["reason"], line["agrees"], line["in_sample"]) == ("passed", True, True)
    assert main(["evaluate", str(proved), "--data", str(record), "--output-dir", str(tmp_path / "out")]) == 0
    (row,) = map(json.loads, (tmp_path / "out" / "predictions.jsonl").read_text().splitlines())
    assert row["expected"]["tool_calls"][0]["function"]["name"] == "book_ride"
    status, report, _ = cli("traffic", record)
    assert status == 0 and report["total"].items() >= {"requests": 1, "calls": 1, "agreed": 1}.items()
    status, report, _ = cli("calibrate", calibrated(bank, tmp_path / "copy"), "--data", record, "--precision", 0.9)
    assert status == 0 and report["tasks"]["rides"]["answers"] == 1


def test_a_server_with_no_upstream_records_its_responses_as_its_own(bank, tmp_path):
    with serving(bank, record=tmp_path) as (url, _):
        respond(url, CALL, stream=True)
    (line,) = [json.loads(path.read_text()) for path in tmp_path.glob("*.jsonl")]
    assert (line["source"], line["request"]["messages"], line["response"]) == ("local", CALL, None)
    assert called(line["bank_response"]["choices"][0]["message"]) == called(RIDE[3])
