"""What the bank answers in front of an upstream, and what it leaves to it."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import chats
import pytest
from chats import called, user
from clients import RIDE, STAY, ask, client, eventually, http, message, tool
from fronts import OTHER_CALL, front, tools_of
from servers import calibrated

from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.chat.tokens import token_ids
from peft_tcl.serving import ServeSettings
from peft_tcl.serving.audit import RISK, Audits, DeclineTest
from peft_tcl.serving.protocol import ChatRequest
from peft_tcl.serving.trial import Trial

CALL = RIDE[:3]  # at which `rides` calls


@pytest.fixture(scope="module")
def tools(bank):
    return tools_of(bank)


@pytest.fixture(scope="module")
def proved(bank, tmp_path_factory):
    """`rides` has a threshold, and `hotels` has none."""
    return calibrated(bank, tmp_path_factory.mktemp("proved") / "bank", rides=0.3, hotels=None)


@pytest.fixture(scope="module")
def live(proved, tools):
    with front(proved, None, tools) as found:
        yield found


@pytest.fixture
def trials(monkeypatch):
    """Those that are made during the test."""
    made = []
    make = Trial.__init__
    monkeypatch.setattr(Trial, "__init__", lambda self, *args: (made.append(self), make(self, *args))[1])
    return made


def test_a_call_that_passes_is_answered_as_with_no_upstream(live, server, tools):
    alone = ask(server[0], CALL, tools=tools)
    assert (alone.source, called(message(alone))) == ("local", called(RIDE[3]))
    live.upstream.seen.clear()
    hints = {"temperature": 2, "top_p": 0.9, "seed": 1, "max_tokens": 16_000, "reasoning_effort": "low", "store": True}
    for options in ({}, hints, {"tool_choice": "auto", "parallel_tool_calls": False}):
        answer = live.ask(CALL, **options)
        assert (answer.source, answer.task, message(answer)) == ("local", "rides", message(alone))
        assert answer.confidence == pytest.approx(alone.confidence, rel=1e-3)
    with client(live.url) as own:
        options = {"model": "gpt-4o", "messages": CALL, "tools": tools, "stream_options": {"include_usage": True}}
        with own.chat.completions.stream(**options) as stream:
            streamed = stream.until_done().current_completion_snapshot
    assert (streamed.source, called(message(streamed))) == ("local", called(RIDE[3]))
    assert streamed.usage.total_tokens == alone.usage.total_tokens
    assert not live.upstream.seen


def test_the_source_the_task_and_the_confidence_are_headers_too(live, server):
    with http(server[0]) as own:
        alone = own.post("/v1/chat/completions", json={"messages": CALL})
    for response in (live.post(CALL), alone):
        found = [response.headers[f"x-peft-tcl-{name}"] for name in ("source", "task", "confidence")]
        assert found == ["local", "rides", str(response.json()["confidence"])]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
OUTSIDE = {
    "required": {"tool_choice": "required"},
    "none": {"tool_choice": "none"},
    "forced": {"tool_choice": {"type": "function", "function": {"name": "book_ride"}}},
    "several": {"n": 2},
    "logprobs": {"logprobs": True},
    "penalty": {"frequency_penalty": 0.5},
    "bias": {"logit_bias": {"5": 1}},
    "format": {"response_format": {"type": "json_object"}},
    "unknown": {"web_search_options": {}},
    "named": {"model": "rides"},
    "base": {"model": "base"},
    "cut": {"max_tokens": 5},
    "hosted tool": {"tools": [{"type": "web_search"}]},
    "image": {"messages": [*CALL[:2], user([{"type": "text", "text": "two"}, IMAGE])]},
    "long": {"messages": [*CALL[:2], user("two " * 2000)]},
    "begun": {"messages": RIDE[:2]},
}


@pytest.mark.parametrize("fields", OUTSIDE.values(), ids=OUTSIDE)
def test_what_no_calibration_covers_goes_upstream_as_it_came(live, fields):
    response = live.post(**{"messages": CALL, **fields})
    assert (response.json()["source"], response.headers["x-peft-tcl-reason"]) == ("upstream", "unsupported")
    assert live.upstream.seen[-1][1] == response.request.content


def test_nothing_is_generated_for_a_request_that_no_proved_task_may_answer(live, trials):
    assert live.reason(CALL, tools=None) == "no_tools"
    assert live.reason(CALL, tools=[tool("send_fax")]) == "no_task"
    response = live.post(STAY[:1])
    assert (response.headers["x-peft-tcl-reason"], response.json()["task"]) == ("uncalibrated", "hotels")
    assert not trials


def test_a_request_beyond_the_match_threshold_is_no_tasks(proved, tools, trials):
    with front(proved, None, tools, threshold=-1e6) as strict:
        assert strict.reason(RIDE[:1]) == "no_task" and not trials


def test_a_conversation_of_other_tools_is_routed_only_once_it_brings_up_a_task(proved, tools):
    faxed = [user("Fax this"), chats.calls(("send_fax", {})), chats.result("sent")]
    with front(proved, None, [*tools, tool("send_fax")], threshold=1e6) as lax:  # under which any turn matches
        assert lax.reason(faxed) == "no_task"
        assert lax.post([*faxed, chats.reply("Sent."), RIDE[0]]).json()["task"] == "rides"
        assert lax.post(RIDE[:5]).json()["task"] == "rides"


def test_text_is_given_up_at_its_first_word(live, trials):
    answer = live.ask(RIDE[:5])
    assert (answer.source, answer.task, answer.confidence) == ("upstream", "rides", None)
    (trial,) = trials
    assert trial.is_text and trial.response is None and len(trial.ids) <= 2


def test_the_threshold_is_held_exactly(bank, live, tools, tmp_path):
    sure = live.ask(CALL).confidence
    for threshold, reason in ((sure - 1e-4, "passed"), (sure + 1e-4, "low_confidence")):
        with front(calibrated(bank, tmp_path / reason, rides=threshold), None, tools) as near:
            assert near.reason(CALL) == reason


@pytest.mark.parametrize(("value", "is_doubtful"), [("Diss", True), ("Please wait for me at the door", False)])
def test_a_doubtful_value_ends_the_call_early_unless_it_is_prose(live, tools, value, is_doubtful):
    """Prose does not count in the confidence, so such a call may still pass."""
    planner = live.service.planner()
    plan = replace(planner.claim(ChatRequest(messages=CALL, tools=tools), True).plan(), holds_calls=False)
    trial = Trial(plan, floor=0.3)
    texts = ['<tool_call>\n{"name": "book_ride", "arguments": {"to": "', value, '", "seats": 2']
    for text, chance in zip(texts, (1.0, 0.1, 1.0), strict=True):
        assert not trial.is_cancelled
        for token in token_ids(planner.router.tokenizer, [text], special=True)[0]:
            trial.add(token, {token: chance})
    assert (trial.is_cancelled, trial.is_doubtful, trial.is_text) == (is_doubtful, is_doubtful, False)


def test_a_failure_or_a_full_queue_costs_no_request(live, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("peft_tcl.serving.local.forward", None)
        assert live.reason(CALL) == "error"
    with monkeypatch.context() as patch:
        patch.setattr(live.service, "_taken", 80)
        assert live.reason(CALL) == "busy"
    assert live.reason(CALL) == "passed"


@pytest.fixture
def engine_gate(monkeypatch):
    """No token is written until it is set."""
    gate = threading.Event()
    add = Trial.add
    monkeypatch.setattr(Trial, "add", lambda *args: gate.wait(30) and add(*args))
    yield gate
    gate.set()


def test_a_bank_that_takes_too_long_gives_way(proved, tools, engine_gate):
    with front(proved, None, tools, local_timeout=0.2) as slow:
        assert [slow.reason(CALL) for _ in range(2)] == ["busy"] * 2
        engine_gate.set()
        object.__setattr__(slow.service.settings, "local_timeout", 30)  # so that a busy machine passes too
        eventually(lambda: slow.reason(CALL) == "passed")


def test_a_shadow_notes_the_banks_reply_and_delays_nothing(proved, tools, tmp_path, engine_gate):
    with front(proved, tmp_path, tools, shadow=True) as shadow:
        answers = [shadow.ask(CALL), shadow.ask(STAY[:1])]
        shadow.upstream.reply = lambda messages: OTHER_CALL
        answers.append(shadow.ask(CALL))
        assert [each.source for each in answers] == ["upstream"] * 3 and not list(tmp_path.iterdir())
        engine_gate.set()
        lines = shadow.lines(3)
    found = [(line["source"], line["reason"], line["agrees"], line["tokens_saved"]) for line in lines]
    assert found == [
        ("upstream", "passed", True, 0),
        ("upstream", "uncalibrated", True, 0),
        ("upstream", "passed", False, 0),
    ]
    assert called(lines[2]["bank_response"]["choices"][0]["message"]) == called(RIDE[3])


def test_a_task_that_fails_its_audits_forwards_until_later_traffic_calibrates_it(bank, tools, tmp_path):
    own = calibrated(bank, tmp_path / "bank", rides=0.3)
    record = tmp_path / "traffic"
    with front(own, record, tools, audit_rate=1) as first, front(own, record, tools) as beside:
        assert [first.ask(CALL).source, first.post(CALL, stream=True).headers["x-peft-tcl-source"]] == ["local"] * 2
        assert [(line["agrees"], line["tokens_saved"]) for line in first.lines(2)] == [(True, 0)] * 2
        first.upstream.reply = lambda messages: OTHER_CALL
        eventually(lambda: first.reason(CALL) == "suspended")
        assert 3 <= first.metric("audits_total", task="rides", result="differed") < 20
        assert first.metric("suspended", task="rides") == 1
        assert beside.reason(CALL) == "suspended"
    for day in record.glob("*.jsonl"):
        day.unlink()
    with front(own, record, tools) as restarted:
        assert restarted.reason(CALL) == "suspended"
        calibrated(own, own, rides=0.3, hotels=0.3)
        eventually(lambda: restarted.reason(STAY[:1]) != "uncalibrated")
        assert restarted.reason(CALL) == "suspended"
        saved = open_bank(own)
        store_calibrations(saved.bank, {"rides": Calibration(0.3, 0.95, recorded_since="2999-01-01")})
        save_bank(saved, own)
        eventually(lambda: restarted.reason(CALL) == "passed")
        assert restarted.metric("suspended", task="rides") == 0


def audits_until_failure(agreements):
    test = DeclineTest()
    for agrees in agreements:
        test.add(agrees, 0.95)
        if test.has_failed:
            return test.audits
    return None


def test_a_kept_promise_is_rarely_doubted_and_a_late_decline_is_soon_noticed():
    chance = random.Random(0).random
    ends = [audits_until_failure(chance() < 0.95 for _ in range(200)) for _ in range(300)]
    assert sum(end is not None for end in ends) <= 2 * RISK * 300
    late = audits_until_failure(chance() < (0.99 if number < 3000 else 0.6) for number in range(4000))
    assert 3000 < late < 3100
    assert audits_until_failure(chance() < 0.9 for _ in range(3000))


def test_audits_count_where_they_cannot_be_stored(tmp_path):
    (tmp_path / ".audits").write_text("")
    calibration = Calibration(0.5, 0.95)
    for audits in (Audits(None), Audits(tmp_path)):
        assert not audits.is_suspended("rides", calibration)
        for _ in range(5):
            audits.add("rides", calibration, agrees=False)
        assert audits.is_suspended("rides", calibration)


@pytest.mark.parametrize("way", ["rename", "link"])
def test_a_bank_is_taken_up_and_swapped_with_no_failed_request(bank, tools, tmp_path, way):
    place = tmp_path / "banks" / "live"
    done = threading.Event()

    def put(name, **thresholds):
        made = calibrated(bank, tmp_path / "banks" / name, **thresholds)
        if way == "link":
            made = tmp_path / "banks" / "link"
            made.symlink_to(name)
        elif place.exists():
            place.rename(tmp_path / "old")
        made.replace(place)

    def keep_asking():
        return [waiting.post(STAY[:1], max_tokens=2).status_code for _ in iter(lambda: done.wait(0.01), True)]

    with front(place, None, tools) as waiting, ThreadPoolExecutor(1) as pool, http(waiting.url) as own:
        statuses = pool.submit(keep_asking)
        try:
            assert waiting.reason(CALL) == "no_bank" and own.get("/health").status_code == 200
            assert own.post("/v1/route", json={"prompt": "A cab"}).json()["error"]["code"] == "no_bank"
            put("first", rides=0.3)
            eventually(lambda: waiting.reason(CALL) == "passed")
            put("second", hotels=0.3)
            eventually(lambda: waiting.reason(CALL) == "uncalibrated")
        finally:
            done.set()
        assert set(statuses.result()) == {200} and waiting.metric("reloads_total", result="failed") == 0
        assert waiting.reason(STAY[:1]) == "passed"
        assert waiting.reason(STAY[:1], parallel_tool_calls=False) == "unsupported"  # Its reply is two calls.


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"upstream": None, "shadow": True}, "go with --upstream"),
        ({"upstream": "api.example.com"}, "must be a URL"),
        ({"upstream": "https://me:hunter2@example.com/v1"}, "PEFT_TCL_UPSTREAM_API_KEY"),
        ({"upstream_api_key": "hunter2\nx"}, "no header can hold"),
        ({"constrained": False}, "--unconstrained"),
        ({"engine": "vllm", "engine_url": "http://127.0.0.1:1"}, "only for the local engine"),
        ({"fallback": "base"}, "no --fallback"),
        ({"audit_rate": 5}, "share from 0 to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, words):
    with pytest.raises(ValueError, match=words) as caught:
        ServeSettings("bank", **{"upstream": "https://example.com/v1", **settings})
    assert "hunter2" not in str(caught.value) + repr(ServeSettings("bank", upstream_api_key="hunter2"))
