"""The local engine: shared passes, reused prefixes, and the server's life."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import chats
import openai
import pytest
import tiny
import torch
from clients import HISTORIES, RIDE, STAY, ask, client, eventually, http, message, tool
from parts.soak.reloads import KINDS, soak
from peft import LoraConfig, get_peft_model
from servers import serving

from peft_tcl import import_lora, load_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.cli import main
from peft_tcl.generation.feeds import Feed, Past
from peft_tcl.generation.packing import check_packing, forward, prepare
from peft_tcl.routing.router import Router
from peft_tcl.serving import local

KEY = "0123456789abcdef"
LONG = {"model": "base", "max_tokens": 900, "logit_bias": {"70": 100}}


@pytest.mark.parametrize("adapter_type", ["lora", "bottleneck"])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),
        ("llama", {"num_key_value_heads": 1}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 3, "num_experts": 4, "moe_intermediate_size": 8}),
        ("opt", {}),
    ],
)
def test_a_packed_pass_gives_each_sequence_its_own_logits(model_type, options, adapter_type):
    model = tiny.bank_model(base=tiny.base_model(model_type, **options), adapter_type=adapter_type)
    tasks = ["taxi", None, "hotel"]
    expected = tiny.logits(model, tasks)
    router = Router(model, tiny.tokenizer())
    prepare(router.model)
    pasts, rows = [Past() for _ in tasks], tiny.INPUT_IDS.tolist()
    for ends in ([4, 1, 2], [5, 6, 3], [7, 7, 7]):
        feeds = [
            Feed(p, ids[p.length : end], t, end - p.length)
            for p, ids, t, end in zip(pasts, rows, tasks, ends, strict=True)
        ]
        for found, own, end in zip(forward(router, feeds), expected, ends, strict=True):
            torch.testing.assert_close(found, own[end - len(found) : end], atol=1e-4, rtol=1e-4)
        pasts = [past.head(past.length) for past in pasts]
    torch.testing.assert_close(tiny.logits(model, tasks), expected)


def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    with pytest.raises(ValueError, match="can be packed"):
        prepare(tiny.base_model("bloom"))
    router = Router(tiny.bank_model(base=prepare(tiny.base_model("llama"))), tiny.tokenizer())
    check_packing(router)
    router.model.get_input_embeddings().register_forward_hook(lambda *call: call[2].cumsum(1))
    with pytest.raises(ValueError, match="can be packed"):
        check_packing(router)


@pytest.fixture
def passes(monkeypatch):
    """The tasks of each pass. While `gate` is clear, none starts."""

    class Passes(list):
        gate = threading.Event()

    def watched(router, feeds, decoder):
        assert seen.gate.wait(60)
        seen.append([feed.task for feed in feeds])
        return forward(router, feeds, decoder)

    seen = Passes()
    seen.gate.set()
    monkeypatch.setattr(local, "forward", watched)
    yield seen
    seen.gate.set()


def under_way(url):
    return float(re.search(r"^peft_tcl_replies_under_way (\S+)", http(url).get("/metrics").text, re.MULTILINE)[1])


def test_tasks_share_passes_and_join_and_leave_a_reply_under_way(server, passes):
    url = server[0]
    passes.gate.clear()
    with ThreadPoolExecutor(3) as pool:
        long = pool.submit(ask, url, RIDE[:1], **LONG)
        eventually(lambda: server[1].engine._running)
        others = [pool.submit(ask, url, messages) for messages in (RIDE[:3], STAY[:1])]
        eventually(lambda: len(server[1].engine._waiting) == 2)
        passes.gate.set()
        assert [each.result().choices[0].finish_reason for each in (long, *others)] == ["length", *["tool_calls"] * 2]
    assert passes[0] == passes[-1] == [None] and {None, "rides", "hotels"} in map(set, passes)


def test_guesses_and_reused_prefixes_save_passes_and_change_no_reply(bank):
    def run(service, url):
        start = service.engine.passes
        answers = [ask(url, messages, prompt_cache_key=KEY) for messages in HISTORIES]
        reused = [each.usage.prompt_tokens_details.cached_tokens for each in answers]
        return list(map(message, answers)), service.engine.passes - start, reused, answers

    with serving(bank, prefix_cache_mb=0) as (url, service):
        service.engine.skips_forced = service.engine.looks_up = False
        expected, plain, reused, answers = run(service, url)
        assert (plain, any(reused)) == (sum(each.usage.completion_tokens for each in answers), False)
        service.engine.skips_forced = True
        found, forced, *_ = run(service, url)
        assert found == expected
    with serving(bank) as (url, service):
        found, guessed, reused, _ = run(service, url)
        assert found == expected and guessed < forced < 0.8 * plain
        assert reused[0] == reused[3] == 0 and reused[2] >= answers[1].usage.total_tokens - 1
        other_task = ask(url, RIDE[:3], "base", max_tokens=1, prompt_cache_key=KEY)
        assert other_task.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_client_frees_its_place_and_a_full_queue_is_told(bank, passes, stream):
    with serving(bank, max_batch=1, max_queue=0) as (url, _):
        passes.gate.clear()
        with pytest.raises(openai.APITimeoutError):
            ask(url, RIDE[:1], stream=stream, timeout=0.5, **LONG)
        eventually(lambda: under_way(url) == 1)
        with pytest.raises(openai.RateLimitError) as refused:
            ask(url, RIDE[:1])
        assert refused.value.response.headers["retry-after"] == "1"
        passes.gate.set()
        eventually(lambda: under_way(url) == 0)
        assert len(passes) < 10 and 'outcome="dropped",task="base"} 1.0' in http(url).get("/metrics").text
        assert ask(url, RIDE[:1]).task == "rides"


def test_a_failed_pass_is_a_500_and_the_next_request_is_served(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local, "forward", lambda *_: 1 / 0)
        for stream in (False, True):
            with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
                ask(server[0], RIDE[:1], stream=stream)
    assert ask(server[0], RIDE[:1]).task == "rides" and under_way(server[0]) == 0


def test_a_changed_bank_goes_live_and_a_damaged_one_does_not(bank, tmp_path):
    folder, stop = shutil.copytree(bank, tmp_path / "bank"), threading.Event()
    weights = folder / "adapter_model.safetensors"
    assert main(["tasks", "delete", str(folder), "hotels"]) == 0
    with serving(folder, reload_seconds=0.02) as (url, _), ThreadPoolExecutor(1) as pool:

        def keep_asking():
            return [ask(url, RIDE[:1]).choices[0].message.content for _ in iter(stop.is_set, True)]

        def reloads(result):
            return f'peft_tcl_reloads_total{{result="{result}"}}' in http(url).get("/metrics").text

        asking = pool.submit(keep_asking)
        try:
            assert ask(url, STAY[:1], max_tokens=1).task == "rides"
            assert main(["tasks", "import", str(folder), "hotels", "--from", str(bank)]) == 0
            eventually(lambda: reloads("loaded"))
            assert chats.called(message(ask(url, STAY[:1]))) == chats.called(STAY[1])
            weights.write_bytes(weights.read_bytes()[:1000])
            eventually(lambda: reloads("failed"))
            assert chats.called(message(ask(url, STAY[:1]))) == chats.called(STAY[1])
            model, _ = load_bank(bank)
            model.rename_task("hotels", "auto")
            save_bank(model, folder)
            eventually(lambda: "task:auto" in [each.id for each in client(url).models.list()])
            assert ask(url, RIDE[:1], "task:auto", max_tokens=1).task == "auto"
        finally:
            stop.set()
        assert set(asking.result()) == {"How many?"}


def test_a_bank_for_another_base_does_not_go_live(bank, tmp_path, caplog):
    folder, tokenizer = shutil.copytree(bank, tmp_path / "bank"), chats.tokenizer("qwen2_5")
    other = chats.base_model(tokenizer)
    other = type(other)(type(other.config)(**other.config.to_dict() | {"num_hidden_layers": 1}))
    with serving(folder, reload_seconds=0.02) as (url, _):
        tiny.bank_model(base=other, adapter_type="lora").save_pretrained(folder)
        eventually(lambda: 'peft_tcl_reloads_total{result="failed"}' in http(url).get("/metrics").text)
        assert "the old one goes on serving" in caplog.text
        assert chats.called(message(ask(url, STAY[:1]))) == chats.called(STAY[1])


def test_the_fallback_answers_what_no_task_claims(bank):
    with serving(bank, fallback="base", threshold=0.0) as (url, _):
        answer = ask(url, [chats.user("%%% zzz qqq")], max_tokens=2)
        assert (answer.model, answer.confidence, ask(url, RIDE[:1]).model) == ("base", 0, "rides")


@pytest.mark.slow
def test_the_command_listens_on_loopback_wants_its_key_and_drains_on_sigterm(bank):
    command = [sys.executable, "-m", "peft_tcl", "serve", str(bank), "--port", "0"]
    environment = os.environ | {"PEFT_TCL_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))
            with pytest.raises(openai.AuthenticationError):
                ask(url, RIDE[:1])
            assert [http(url).get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
            options = LONG | {"temperature": 2, "logit_bias": {"70": 100, "71": 100}}
            stream = client(url, "sesame").chat.completions.create(messages=RIDE[:1], stream=True, **options)
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--engine", "vllm"], "each needs the other"),
        (["--engine", "ollama"], "engine must be one of"),
        (["--max-batch", "0"], "max_batch must be above 0"),
        (["--threshold", "1"], "--fallback base"),
        (["--fallback", "base"], "takes prototypes"),
        (["--api-key", ""], "key is empty"),
    ],
)
def test_bad_settings_are_refused_before_it_listens(bank, capsys, flags, cause):
    assert main(["serve", str(bank), "--port", "0", *flags]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_a_short_soak_has_no_answer_from_the_wrong_task(tmp_path):
    results = soak(tmp_path, 400)
    assert set(results["outcomes"]) == set(KINDS) and sum(results["outcomes"].values()) == 400


def test_a_demanded_call_stays_with_an_imported_task(bank, tmp_path):
    model, tokenizer = load_bank(bank)
    stock = get_peft_model(chats.base_model(tokenizer), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    stock.save_pretrained(tmp_path / "lora")
    import_lora(model, tokenizer, "mail", tmp_path / "lora", [f"Email Bob about {n} jobs" for n in range(30)])
    save_bank(model, tmp_path / "bank")
    with serving(tmp_path / "bank") as (url, _):
        tools = [tool("send_mail"), tool("book_ride")]
        answer = ask(url, [chats.user("Email Bob about 3 jobs")], tools=tools, tool_choice="required", max_tokens=3)
        assert answer.task == "mail"
