"""Bases and methods that cannot share passes are served all the same, with the replies of `route_by_loss`."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import chats
import families
import pytest
import tiny
import torch
from clients import HISTORIES, RIDE, ask, client, eventually, http, message, tool
from fronts import front, tools_of
from servers import calibrated, serving

from peft_tcl import TWAConfig, load_bank, route_by_loss
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.generation.rotations import guard_rotations
from peft_tcl.methods import METHODS
from peft_tcl.serving import local

PROMPTS = ["bed room", "cab fare ride driver cab", "suite night night room bed suite room night bed night bed room"]
QUICK = ["granite4_h", "qwen3_5", "lfm2", "mamba", "bloom"]
OTHERS = ["mamba2", "rwkv", "recurrent_gemma", "gptj", "openai-gpt", *families.WRAPPERS]


def save(folder, family, config=None, tokenizer=None, **sizes):
    config = config or TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", sketch_size=1024, router_encoder=None)
    model, _ = new_bank(families.save_base(family, folder / "base", tokenizer, **sizes), config)
    for task in ("hotel", "taxi"):
        model.add_task(task)
        tiny.perturb(model)
        model.finish_task()
    save_bank(model, folder / "bank")
    return folder / "bank"


def check_replies(bank, url, tokens=8):
    expected = [route_by_loss(*load_bank(bank), prompt, max_new_tokens=tokens)[0] for prompt in PROMPTS]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        found = list(pool.map(lambda prompt: ask(url, [chats.user(prompt)], max_tokens=tokens), PROMPTS))
    assert [message(each)["content"] for each in found] == [each.text for each in expected]
    assert [each.confidence for each in found] == pytest.approx([each.confidence for each in expected], rel=1e-3)
    assert len({each.text for each in expected}) > 1
    return found, expected


@pytest.mark.parametrize("family", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_greedy_replies_are_those_of_route_by_loss(family, tmp_path):
    bank = save(tmp_path, family)
    with serving(bank) as (url, _):
        found, expected = check_replies(bank, url)
    assert [each.task for each in found] == [each.task for each in expected]


def test_longrope_is_packed_only_within_its_original_context(tmp_path):
    bank = save(tmp_path, "longrope")
    with serving(bank) as (url, service):
        found, _ = check_replies(bank, url, tokens=12)
        assert found[1].usage.prompt_tokens < 12 < found[1].usage.total_tokens
        assert service.engine.passes == 0
        check_replies(bank, url, tokens=3)
        assert service.engine.passes > 0


def test_a_long_pass_does_not_change_the_rotations_of_a_short_one():
    model = families.base_model("longrope")
    guard_rotations(model)
    rotary = model.model.rotary_emb
    hidden = torch.zeros(1)
    expected = rotary(hidden, torch.arange(4)[None])[0]
    other = threading.Thread(target=rotary, args=(hidden, torch.arange(40)[None]))

    class Meanwhile(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.Tensor.copy_:
                other.start()
                other.join(0.2)
            return result

    with Meanwhile():
        found = rotary(hidden, torch.arange(4)[None])[0]
    other.join()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("method", ["ewc", "olora", "sapt"])
def test_a_baseline_with_one_model_for_all_tasks_is_served(method, tmp_path):
    bank = save(tmp_path, "llama", METHODS[method].make_config())
    with serving(bank) as (url, _):
        check_replies(bank, url)
        answer = http(url).post("/v1/completions", json={"model": "base", "prompt": "cab", "max_tokens": 2})
        assert answer.status_code == (400 if method == "ewc" else 200)


def test_a_reload_of_full_weights_leaves_the_replies_under_way_their_own(tmp_path):
    bank = save(tmp_path, "llama", METHODS["ewc"].make_config())
    with serving(bank, reload_seconds=0.02) as (url, service):
        old = service.reloader.current
        before = tiny.logits(old.router.model, "taxi")
        model, _ = load_bank(bank)
        model.add_task("train")
        tiny.perturb(model)
        model.finish_task()
        save_bank(model, bank)
        eventually(lambda: "train" in service.reloader.current.bank.task_names)
        assert torch.equal(tiny.logits(old.router.model, "taxi"), before)
        check_replies(bank, url)


def test_a_hybrid_streams_holds_calls_to_their_schema_and_stops_for_a_client_that_left(tmp_path):
    tokenizer = chats.tokenizer("qwen2_5")
    bank = save(tmp_path, "lfm2", tokenizer=tokenizer, max_position_embeddings=100_000)
    hello = [chats.user("two")]
    endless = {"model": "taxi", "messages": hello, "logit_bias": {tokenizer.convert_tokens_to_ids("a"): 100}}
    with serving(bank, min_confidence=0, max_tokens=90_000) as (url, _), client(url) as own:
        with own.chat.completions.create(**endless, stream=True) as stream:
            assert "aaa" in "".join(next(stream).choices[0].delta.content or "" for _ in range(5))
            tools = [tool("book_ride", to={"enum": ["Ash", "Rye"]})]
            call = ask(url, hello, "taxi", tools=tools, tool_choice="required", parallel_tool_calls=False)
            assert json.loads(message(call)["tool_calls"][0]["function"]["arguments"])["to"] in ("Ash", "Rye")
            seeded = [message(ask(url, hello, "taxi", temperature=1, seed=seed, max_tokens=9)) for seed in (1, 1, 2)]
            assert seeded[0] == seeded[1] != seeded[2]
        eventually(lambda: "peft_tcl_replies_under_way 0" in http(url).get("/metrics").text)


def test_the_unbatched_path_gives_the_same_calls_and_answers_before_an_upstream(bank, server, tmp_path, monkeypatch):
    batched = [ask(server[0], messages) for messages in HISTORIES[:4]]
    monkeypatch.setattr(local, "can_be_packed", lambda plan: False)
    unbatched = [ask(server[0], messages) for messages in HISTORIES[:4]]
    assert list(map(message, unbatched)) == list(map(message, batched))
    assert [each.confidence for each in unbatched] == pytest.approx([each.confidence for each in batched], rel=1e-3)
    with front(calibrated(bank, tmp_path / "bank", rides=0.05), tmp_path / "record", tools_of(bank)) as own:
        answer = own.ask(RIDE[:3])
        assert (answer.source, chats.called(message(answer))) == ("local", chats.called(RIDE[3]))
        assert own.service.engine.passes == 0
