"""In front of other engines: the real llama.cpp where it is installed, and a stand-in for vLLM that runs stock PEFT."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
import torch
from clients import HISTORIES, RIDE, STAY, ask, http, message, tool
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from gguf_base import write_base
from peft import PeftModel
from servers import EXACT, LLAMA_SERVER, listening, llama_server, serving
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import load_bank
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


def stand_in(base, loads=True):
    """The parts of vLLM's API that the front uses."""
    app, models = FastAPI(), {"the-base": AutoModelForCausalLM.from_pretrained(base)}

    def load(name, path):
        models[name] = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), path)

    @app.get("/health")
    def health():
        if app.state.is_dead:
            raise HTTPException(503)

    @app.get("/v1/models")
    def listed():
        return {"data": [{"id": name, "parent": None if name == "the-base" else "the-base"} for name in models]}

    @app.post("/v1/load_lora_adapter")
    def load_adapter(body: dict):
        if not loads:
            raise HTTPException(404)
        app.state.load(body["lora_name"], body["lora_path"])

    @app.post("/v1/completions")
    def complete(body: dict):
        app.state.salts.append(body.get("cache_salt"))

        def events(ids):
            for _ in range(body["max_tokens"]):
                with torch.no_grad():
                    chances = models[body["model"]](input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0)
                ids.append(max(body["allowed_token_ids"] or [int(chances.argmax())], key=chances.__getitem__))
                top = {
                    f"token_id:{token}": float(chances[token]) for token in chances.topk(body["logprobs"])[1].tolist()
                }
                found = {"tokens": [f"token_id:{ids[-1]}"], "top_logprobs": [top]}
                yield f"data: {json.dumps({'choices': [{'logprobs': found}]})}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(body["prompt"]))

    app.state.load, app.state.models = load, models
    app.state.is_dead, app.state.salts = False, []
    return app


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
        salts = engine.state.salts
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
def test_llama_cpp_gives_the_local_engines_tokens(bank, lenient, tmp_path):
    export_bank(bank, tmp_path / "out", "gguf")
    base = bank.parent / "base"
    path = write_base(
        AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base), tmp_path / "b.gguf"
    )
    with (
        llama_server(path, sorted(tmp_path.glob("out/*.gguf")), "-c", "4096", "-np", "4", "-t", "1", *EXACT) as behind,
        serving(tmp_path / "out", engine="llama.cpp", engine_url=behind, min_confidence=0) as (url, _),
    ):
        assert answers(url) == answers(url, threads=4) == answers(lenient)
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
