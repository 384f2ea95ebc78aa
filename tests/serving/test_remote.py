"""In front of other engines: the real llama.cpp where it is installed, and a stand-in for vLLM that runs stock PEFT."""

import json
import socket
import string
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import chats
import families
import openai
import pytest
import tiny
from clients import HISTORIES, RIDE, STAY, ask, http, message, tool
from fastapi import FastAPI
from gguf_base import write_base
from learned_logs import learn_logs
from servers import EXACT, LLAMA_SERVER, listening, llama_server, serving
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from vllm_stand_in import stand_in

from peft_tcl import load_bank
from peft_tcl.bank.loading import load_base
from peft_tcl.bank.saving import save_bank
from peft_tcl.serving import export_bank

needs_llama = pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not on the PATH, nor named by LLAMA_SERVER")
REQUESTS = [
    *({"messages": messages} for messages in HISTORIES),
    {"messages": RIDE[:1], "model": "base", "max_tokens": 40},  # noise, with halves of characters in it
    {"messages": RIDE[:1], "model": "hotels", "max_tokens": 40},
    {"messages": RIDE[:3], "tools": [tool("book_ride", to={"enum": ["Ash", "Rye"]}, seats={"enum": [5, 7]})]},
    {"messages": RIDE[:3], "tool_choice": "none", "max_tokens": 10},
    {"messages": RIDE[:5], "stop": "booked"},
]


def answers(url, threads=1):
    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(lambda request: ask(url, **request), REQUESTS)
        return [(each.task, message(each), each.usage.completion_tokens) for each in found]


def test_the_front_loads_no_model_gives_vllm_its_adapters_and_the_local_answers(bank, lenient):
    engine = stand_in(bank.parent / "base")
    with (
        listening(engine) as behind,
        serving(bank, engine="vllm", engine_url=f"{behind}/v1", min_confidence=0) as (url, service),
    ):
        assert all(weight.is_meta for weight in service.reloader.current.router.model.model.parameters())
        assert answers(url) == answers(lenient)
        assert sorted(name.partition("-")[0] for name in engine.state.models) == ["hotels", "rides", "the"]
        with pytest.raises(openai.BadRequestError, match="Only the local engine"):
            ask(url, RIDE[:1], presence_penalty=1)


def test_an_export_is_all_that_the_front_needs_and_a_missing_adapter_is_named(bank, server, tmp_path):
    adapters, engine = export_bank(bank, tmp_path), stand_in(bank.parent / "base", loads=False)
    engine.state.load(adapters["rides"]["name"], tmp_path / "rides")
    with listening(engine) as behind, serving(tmp_path, engine="vllm", engine_url=behind) as (url, _):
        assert message(ask(url, RIDE[:3])) == message(ask(server[0], RIDE[:3]))
        with pytest.raises(openai.InternalServerError, match=f"--lora-modules {adapters['hotels']['name']}"):
            ask(url, STAY[:1])
        engine.state.load("hotels", tmp_path / "hotels")
        with pytest.raises(openai.InternalServerError, match="has no adapter"):  # That may be any version of it.
            ask(url, STAY[:1])
        engine.state.load(adapters["hotels"]["name"], tmp_path / "hotels")
        assert message(ask(url, STAY[:1])) == message(ask(server[0], STAY[:1]))


def test_vllm_keeps_clients_caches_apart_a_forced_guess_is_withheld_and_its_death_shows(bank, lenient):
    engine = stand_in(bank.parent / "base")
    with listening(engine) as behind, serving(bank, engine="vllm", engine_url=behind) as (url, _):
        for key in ("", "", "a" * 32, "a" * 32, "b" * 32):
            ask(url, RIDE[:1], max_tokens=1, prompt_cache_key=key)
        salts = [body["cache_salt"] for body in engine.state.bodies]
        assert [salts.index(salt) for salt in salts] == [0, 1, 2, 2, 4] and all(salts)
        tools = [tool("book_ride", to={"enum": ["Ash"]})]
        forced = ask(url, RIDE[:3], tools=tools)
        assert forced.confidence == pytest.approx(ask(lenient, RIDE[:3], tools=tools).confidence, rel=1e-2)
        assert "withheld" in forced.choices[0].message.refusal
        assert http(url).get("/health").status_code == 200
        engine.state.is_dead = True
        assert http(url).get("/health").status_code == 503


def test_an_adapter_that_is_slow_to_load_holds_up_no_other_task(bank):
    engine, loading, answered = stand_in(bank.parent / "base"), threading.Event(), threading.Event()
    load = engine.state.load
    engine.state.load = lambda name, path: ("hotels" in name and (loading.set(), answered.wait(60)), load(name, path))
    with (
        listening(engine) as behind,
        serving(bank, engine="vllm", engine_url=behind) as (url, _),
        ThreadPoolExecutor(1) as pool,
    ):
        slow = pool.submit(ask, url, STAY[:1])
        assert loading.wait(60)
        assert ask(url, RIDE[:1]).task == "rides" and not any("hotels" in name for name in engine.state.models)
        answered.set()
        assert slow.result().task == "hotels"


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_a_dead_silent_or_strange_engine_gives_a_5xx(bank, engine):
    def outcome(behind):
        with serving(bank, engine=engine, engine_url=behind, engine_timeout=0.3) as (url, _):
            with pytest.raises(openai.InternalServerError) as refused:
                ask(url, RIDE[:1], stream=True)
            return refused.value.status_code, refused.value.code, http(url).get("/health").status_code

    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        behind = f"http://127.0.0.1:{own.getsockname()[1]}"
        assert outcome(behind) == (502, "engine_unreachable", 503)
        own.listen()
        assert outcome(behind) == (504, "engine_timeout", 503)
    with listening(FastAPI()) as behind:
        assert outcome(behind) == (502, "engine_error", 503)


@pytest.mark.slow
@needs_llama
def test_llama_cpp_gives_the_local_engines_tokens_on_the_default_bases_architecture(tmp_path):
    model_type, settings = families.TEXT_MODELS["granite4"]
    learn_logs(tmp_path, model_type=model_type, **settings | {"logits_scaling": 1.0})
    bank = tmp_path / "bank"
    export_bank(bank, tmp_path / "out", "gguf")
    base = bank.parent / "base"
    path = write_base(
        AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base), tmp_path / "b.gguf"
    )
    with (
        llama_server(path, sorted(tmp_path.glob("out/*.gguf")), "-c", "4096", "-np", "4", "-t", "1", *EXACT) as behind,
        serving(tmp_path / "out", engine="llama.cpp", engine_url=behind, min_confidence=0) as (url, _),
        serving(bank, min_confidence=0) as (lenient, _),
    ):
        assert answers(url) == answers(url, threads=4) == answers(lenient)
        assert chats.called(message(ask(url, RIDE[:3]))) == chats.called(RIDE[3])
        assert ask(url, RIDE[:1]).confidence == pytest.approx(ask(lenient, RIDE[:1]).confidence, rel=1e-2)
        sampled = [message(ask(url, RIDE[:1], "base", temperature=1, seed=seed, max_tokens=9)) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.slow
@needs_llama
def test_llama_cpp_is_not_asked_for_a_task_of_which_it_has_another_version(bank, tmp_path):
    export_bank(bank, tmp_path / "out", "gguf")
    model, tokenizer = load_bank(bank)
    model.add_task("hotels", update=True)
    tiny.perturb(model)
    model.finish_task()
    save_bank(model, tmp_path / "changed", tokenizer)
    path = write_base(AutoModelForCausalLM.from_pretrained(bank.parent / "base"), tokenizer, tmp_path / "b.gguf")
    with (
        llama_server(path, sorted(tmp_path.glob("out/*.gguf")), "-t", "1") as behind,
        serving(tmp_path / "changed", engine="llama.cpp", engine_url=behind) as (url, _),
    ):
        assert ask(url, RIDE[:1], "rides", max_tokens=2).task == "rides"
        with pytest.raises(openai.InternalServerError, match="another version of it"):
            ask(url, RIDE[:1], "hotels", max_tokens=2)


def check_context(url, context):
    """Under an engine with this context, which is shorter than the model's."""
    with pytest.raises(openai.BadRequestError, match=f"engine's context has {context}") as refused:
        ask(url, [chats.user("Z" * context)], "rides", stream=True)
    assert refused.value.code == "context_length_exceeded"
    spare = context - ask(url, [chats.user("Z")], "base", max_tokens=1).usage.prompt_tokens
    for room in (1, 4):
        answer = ask(url, [chats.user("Z" * (1 + spare - room))], "base")
        assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", context)
    with pytest.raises(openai.BadRequestError, match="engine's context"):
        ask(url, [chats.user("Z" * (1 + spare))], "base")


def test_vllms_own_context_gives_a_400_or_a_cut_reply(bank):
    with (
        listening(stand_in(bank.parent / "base", max_model_len=96)) as behind,
        serving(bank, engine="vllm", engine_url=behind) as (url, _),
    ):
        check_context(url, 96)


@pytest.mark.slow
@needs_llama
def test_llama_cpps_own_context_gives_a_400_or_a_cut_reply(bank, tmp_path):
    export_bank(bank, tmp_path / "out", "gguf")
    model, tokenizer = load_base(str(bank.parent / "base"))
    path = write_base(model, tokenizer, tmp_path / "b.gguf")
    with (
        llama_server(path, sorted(tmp_path.glob("out/*.gguf")), "-c", "512", "-np", "2", "-t", "1") as behind,
        serving(bank, engine="llama.cpp", engine_url=behind) as (url, _),
    ):
        check_context(url, 256)


def test_vllms_reason_for_refusing_an_adapter_is_passed_on(bank):
    with (
        listening(stand_in(bank.parent / "base", max_lora_rank=8)) as behind,
        serving(bank, engine="vllm", engine_url=behind) as (url, _),
        pytest.raises(openai.InternalServerError, match="rank 16 is greater than max_lora_rank 8"),
    ):
        ask(url, RIDE[:1])


def large_tokenizer():
    """With 49,152 tokens, of which thousands cannot stand in a JSON string, and thousands are capitals."""
    small = chats.tokenizer("qwen2_5")
    state = json.loads(small.backend_tokenizer.to_str())
    vocabulary = small.get_vocab()
    words = ["".join(letters) for letters in product(string.ascii_lowercase, repeat=3)]
    newline = small.tokenize("\n")[0]
    more = [*(word + newline for word in words[:9000]), *(word.upper() for word in words[:2500]), *words]
    more += [f"{word}{end}" for end in "0123" for word in words]
    for word in more:
        if len(vocabulary) < 49_152:
            vocabulary.setdefault(word, len(vocabulary))
    state["model"]["vocab"] = vocabulary
    special = {"eos_token": tiny.END, "bos_token": tiny.END, "chat_template": small.chat_template}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(state)), **special)


def test_a_vocabulary_of_real_size_stays_within_vllms_limits_and_gives_the_local_replies(tmp_path):
    tokenizer = large_tokenizer()
    base = chats.base_model(tokenizer, "phi", hidden_size=32)
    base.lm_head.bias.data[tokenizer.convert_tokens_to_ids("<tool_call>")] = 12
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model = tiny.fresh_model(load_base(str(tmp_path / "base"))[0], adapter_type="lora")
    recipe = {"max_steps": 1, "warmup_steps": 0, "schemas_in_prompt": False}
    trainer = tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer}, **recipe)
    trainer.train_task("rides", chats.logs(RIDE))
    save_bank(model, tmp_path / "bank", tokenizer)

    def held_to(**schema):
        schema = {"name": "a", "schema": {"type": "string", **schema}}
        return {"response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 14}

    engine = stand_in(tmp_path / "base")
    with (
        listening(engine) as behind,
        serving(tmp_path / "bank", engine="vllm", engine_url=behind) as (url, _),
        serving(tmp_path / "bank") as (local, _),
    ):
        for options in ({"tool_choice": "none", "max_tokens": 4}, held_to(), held_to(pattern="^[A-Z]{12}$")):
            engine.state.bodies.clear()
            assert message(ask(url, RIDE[:1], **options)) == message(ask(local, RIDE[:1], **options))
            assert any(body.get("logit_bias") for body in engine.state.bodies)
        assert any(len(body.get("allowed_token_ids", ())) == 1024 for body in engine.state.bodies)
        assert http(url).get("/health").status_code == 200
