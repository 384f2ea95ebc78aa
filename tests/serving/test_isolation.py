"""One client can neither read nor hold up another, and a web page cannot reach a server that has no key."""

import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import hostile
import httpx2
import openai
import pytest
from chats import calls, result, user
from clients import RIDE, STAY, ask, eventually, http, tool
from hostile import REFUSED, TEXT, listing
from servers import serving

from peft_tcl.cli import main
from peft_tcl.generation.packing import forward
from peft_tcl.serving import local, planning
from peft_tcl.serving.metrics import CHANCES

KEY, OTHER_KEY = "a" * 32, "b" * 32
CHAT = "/v1/chat/completions"


def function(schema, name="book_ride"):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def post(url, headers=None, **body):
    with http(url) as own:
        return own.post(CHAT, json={"messages": RIDE[:1], **body}, headers=headers)


def cost(url, service, text, **options):
    """All that a request shows of the work that it took."""
    before = service.engine.passes
    answer = ask(url, [user(text)], "rides", max_tokens=9, **options)
    return answer.usage.prompt_tokens_details.cached_tokens, service.engine.passes - before


@pytest.mark.parametrize(
    ("victim", "guesser"),
    [
        ({}, {}),
        ({"user": "ann" * 9}, {"user": "ann" * 9}),
        ({"prompt_cache_key": "ann"}, {"prompt_cache_key": "ann"}),
        ({"prompt_cache_key": KEY}, {"prompt_cache_key": OTHER_KEY}),
        ({"prompt_cache_key": KEY}, {}),
    ],
    ids=["nothing", "user", "short key", "other key", "no key"],
)
def test_a_right_guess_costs_the_same_whether_or_not_another_client_has_sent_it(bank, victim, guesser):
    text = f"{RIDE[0]['content']} 4711"
    with serving(bank) as (url, service):
        alone = cost(url, service, text)
        cost(url, service, text, **victim)
        assert cost(url, service, text, **guesser) == alone and alone[0] == 0


@pytest.mark.parametrize(("settings", "options"), [({}, {"prompt_cache_key": KEY}), ({"shared_cache": True}, {})])
def test_a_secret_key_or_the_flag_brings_reuse_and_guesses_back(bank, settings, options):
    with serving(bank, **settings) as (url, service):
        first, second = (cost(url, service, RIDE[0]["content"], **options) for _ in range(2))
    assert first[0] == 0 < second[0] and second[1] < first[1]


def test_metrics_have_no_exact_confidence(bank):
    with serving(bank) as (url, _):
        exact = ask(url, RIDE[:1], "base", max_tokens=2).confidence
        shown = float(re.search(r"confidence_sum\S* (\S+)", http(url).get("/metrics").text)[1])
    assert shown in CHANCES and 0 < exact < shown


@pytest.mark.parametrize(
    ("headers", "status", "if_allowed"),
    [
        ({"Origin": "https://example.com"}, 403, 403),
        ({"Origin": "null"}, 403, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403, 403),
        ({"Content-Type": "text/plain; application/json"}, 415, 415),
        ({"Host": "example.com:8000"}, 403, 200),
        ({"Host": "localhost.example.com"}, 403, 200),
        ({"Host": "127.0.0.1.example.com"}, 403, 200),
        ({"X-Forwarded-For": "192.0.2.1"}, 403, 200),
        ({"Host": "localhost:8000", "Content-Type": "application/json; charset=utf-8"}, 200, 200),
        ({"Host": "[::1]:8000", "Sec-Fetch-Mode": "cors"}, 200, 200),  # as Node's `fetch` sends it
    ],
    ids=str,
)
def test_without_a_key_only_local_programs_are_answered(server, open_server, headers, status, if_allowed):
    assert post(server[0], headers, max_tokens=1).status_code == status
    assert http(server[0]).get("/metrics", headers=headers).status_code == status
    assert post(open_server, headers, max_tokens=1).status_code == if_allowed


@pytest.fixture(scope="module")
def open_server(bank):
    with serving(bank, allow_keyless=True) as (url, _):
        yield url


def test_with_the_key_any_host_and_origin_is_answered(bank):
    headers = {"Host": "example.com", "Origin": "https://example.com"}
    with serving(bank, api_key="sesame") as (url, _):
        assert post(url, headers).status_code == 401
        assert post(url, headers | {"Authorization": "Bearer sesame"}).status_code == 200


def test_an_open_address_needs_a_key_or_the_flag(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PEFT_TCL_API_KEY", raising=False)
    command = ["serve", str(tmp_path), "--host", "0.0.0.0", "--port", "0"]  # With no bank there, it never listens.
    for flags in ([], ["--allow-keyless"], ["--api-key", "sesame"]):
        assert main([*command, *flags]) == 1
        assert ("Anyone who can reach" in capsys.readouterr().err) == (not flags)


@pytest.mark.parametrize("name", REFUSED)
def test_a_harmful_schema_is_a_400(server, name):
    schema, cause = REFUSED[name]
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    for body in ({"tools": [function(schema)]}, {"response_format": form}):
        response = post(server[0], **body)
        assert response.status_code == 400 and cause in response.text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (listing(v={"const": "a" * 40, "not": {"not": {"pattern": hostile.SLOW_PATTERN}}}), "too many steps"),
        (listing(v={"$ref": "#"}), "forces more than 4096 tokens"),
        (hostile.chain(30, lambda to: listing(left=to, right=to), {"const": 1}), "forces more than 4096 tokens"),
        (listing(v={"type": "array", "minItems": 5000, "items": {"const": 1}}), "forces more than 4096 tokens"),
    ],
    ids=["check", "endless", "doubling", "forced"],
)
def test_a_call_that_costs_too_much_fails_alone(lenient, schema, cause):
    with ThreadPoolExecutor(1) as pool:
        costly = pool.submit(post, lenient, messages=RIDE[:3], tools=[function(schema)], tool_choice="required", n=4)
        assert ask(lenient, RIDE[:1]).choices[0].message.content == "How many?"
    assert costly.result().status_code == 400 and cause in costly.result().text


@pytest.mark.parametrize(
    "messages",
    [
        [*RIDE[:3], calls(("book_ride", {"to": "a " * 450_000})), result(1)],
        [*RIDE[:3], calls(("book_ride", {"to": "ab " * 9000})), result(1)],
        [*RIDE[:1], {"role": "assistant", "content": "a", "reasoning_content": "a " * 450_000}],
        [*RIDE[:3], calls(("book_ride", {"to": [[]] * 7000})), result(1)],
    ],
    ids=["arguments", "few characters", "reasoning", "brackets"],
)
def test_a_long_history_is_refused_before_it_is_rendered(server, monkeypatch, messages):
    monkeypatch.setattr(server[1].reloader.current.router, "encode", None)
    assert post(server[0], messages=messages).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": [user("a") | {"x": [[]] * 200_000}]}, "too many values"),
        ({"messages": [1] * 40_000}, "at most 2048 items"),
        ({"messages": [user("a"), *[calls(*[("f", {})] * 9)] * 3]}, "more than 20 calls"),
        ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "more than 1024 entries"),
        (dict.fromkeys(map(str, range(1025)), 1), "more than 1024 entries"),
        (
            {"tools": [function(listing(**dict.fromkeys(map(str, range(400)), TEXT)), f"f{n}") for n in range(40)]},
            "steps",
        ),
    ],
    ids=["values", "messages", "calls", "bias", "fields", "tools"],
)
def test_too_many_of_anything_is_a_400(server, monkeypatch, body, cause):
    monkeypatch.setattr(planning, "MAX_MESSAGES", 20)  # More calls would not fit this model's context.
    response = post(server[0], **body)
    assert response.status_code == 400 and cause in response.text


@pytest.fixture
def gate(monkeypatch):
    """While it is clear, no pass starts. `fed` has each pass's tasks."""
    gate = threading.Event()
    gate.fed = []

    def held(router, feeds, decoder):
        assert gate.wait(60)
        gate.fed.append([feed.task for feed in feeds])
        return forward(router, feeds, decoder)

    monkeypatch.setattr(local, "forward", held)
    yield gate
    gate.set()


def test_many_long_prompts_of_one_request_leave_room_for_a_short_one(server, gate):
    url, engine = server[0], server[1].engine
    with ThreadPoolExecutor(2) as pool:
        long = pool.submit(ask, url, [user("z" * 900)], "base", n=16, max_tokens=1)
        eventually(lambda: engine._running and len(engine._running) + len(engine._waiting) == 8)
        short = pool.submit(ask, url, RIDE[:1], "rides", max_tokens=1)
        eventually(lambda: any(run.sequence.plan.task for run in engine._waiting.copy()))
        gate.set()
    assert (len(long.result().choices), short.result().task) == (16, "rides") and "rides" in gate.fed[1]


def test_large_requests_that_are_slow_to_route_hold_up_no_small_one(bank, monkeypatch):
    entered, leave, encoded = [], threading.Event(), planning.Planner._encoded

    def slow(planner, messages):
        if len(messages) > 1:
            entered.append(planner)
            assert leave.wait(60)
        return encoded(planner, messages)

    monkeypatch.setattr(planning.Planner, "_encoded", slow)
    with serving(bank, engine_timeout=1.0) as (url, _), ThreadPoolExecutor(4) as pool:
        try:
            waiting = [pool.submit(post, url, messages=STAY[:3], user="a" * 40_000) for _ in range(2)]
            eventually(lambda: len(entered) == 2)
            assert ask(url, RIDE[:1], max_tokens=1).task == "rides"
            waiting += [pool.submit(post, url, messages=STAY[:3]) for _ in range(2)]
            eventually(lambda: http(url).get("/health").status_code == 503)
        finally:
            leave.set()
        assert {each.result().json()["task"] for each in waiting} == {"hotels"}


def test_health_and_new_requests_fail_while_the_engine_is_stuck(bank, gate):
    with serving(bank, engine_timeout=0.2) as (url, _), ThreadPoolExecutor(1) as pool:
        assert http(url).get("/health").status_code == 200
        stuck = pool.submit(ask, url, RIDE[:1])
        try:
            eventually(lambda: http(url).get("/health").status_code == 503)
            with pytest.raises(openai.InternalServerError, match="on one pass for over"):
                ask(url, RIDE[:1])
        finally:
            gate.set()
        assert stuck.result().task == "rides"
        eventually(lambda: http(url).get("/health").status_code == 200)


STUCK_SERVER = """
import sys, threading
from peft_tcl.cli import main, serve
from peft_tcl.serving import local
serve.EXIT_SECONDS = 1
local.forward = lambda *_: (print("stuck", file=sys.stderr), threading.Event().wait())
main(["serve", sys.argv[1], "--port", "0", "--drain-seconds", "1"])
"""


@pytest.mark.slow
def test_sigterm_ends_a_server_whose_engine_is_stuck(bank):
    command = [sys.executable, "-c", STUCK_SERVER, str(bank)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with pytest.raises(httpx2.TimeoutException):
                http(url).post(CHAT, json={"messages": RIDE[:1]}, timeout=1)
            assert any("stuck" in line for line in process.stderr)
            process.send_signal(signal.SIGTERM)
            assert "in _step" in process.communicate(timeout=60)[1] and process.returncode == 1
        finally:
            process.kill()


def test_random_requests_are_refused_or_served(lenient):
    options = {"temperature": 1, "top_p": 0.5, "seed": 1, "stop": ["a"], "n": 2, "logit_bias": {"70": 1}}
    statuses = []
    with http(lenient) as own:
        for seed in hostile.seeds(80):
            random = Random(seed)
            schema = hostile.random_schema(random)
            form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            path, body = random.choice(
                [
                    (CHAT, {"messages": RIDE[:5], "tools": [function(schema)], "tool_choice": "required"}),
                    (CHAT, {"messages": RIDE[:1], "response_format": form, "model": "base"}),
                    (CHAT, hostile.mutated(random, {"messages": STAY[:4], "tools": [tool("find_hotel", city=TEXT)]})),
                    (CHAT, hostile.mutated(random, {"messages": RIDE[:1], "model": "auto", **options})),
                    ("/v1/completions", hostile.mutated(random, {"prompt": ["a"], "model": "base", **options})),
                    ("/v1/route", hostile.mutated(random, {"messages": RIDE[:5]})),
                ]
            )
            body |= {} if path == "/v1/route" else {"max_tokens": 24}
            statuses.append(own.post(path, json=body).status_code)
            assert statuses[-1] in (200, 400, 404), f"Seed {seed}: {json.dumps(body)}"
    assert min(statuses.count(200), statuses.count(400)) > 15
