"""Bases, banks, machines and conversations on which a shortcut of the engine could give another reply, or none."""

import copy
import platform
import threading

import chats
import families
import pytest
import tiny
import torch
from clients import RIDE, ask, message, tool
from servers import serving
from transformers import AutoModelForCausalLM
from transformers.generation import utils as generation

from peft_tcl import load_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.generation.feeds import Past
from peft_tcl.generation.module_states import separate_states
from peft_tcl.generation.prefix_cache import PrefixStore
from peft_tcl.kernels.products import has_fbgemm
from peft_tcl.serving import ServeSettings, local, speculation
from peft_tcl.serving.call_drafts import CallDrafter, Piece
from peft_tcl.serving.reload import Reloader

needs_fbgemm = pytest.mark.skipif(not has_fbgemm(), reason="needs an x86 CPU")
SETTINGS = [None, pytest.param("int8", marks=needs_fbgemm)]


def bank_on(base, folder, **config):
    base.save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    loaded = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    return tiny.bank_model(["taxi"], loaded, adapter_type="lora", **config)


def check_served(folder, model, quantize):
    """At the start, and after the bank has loaded again."""
    expected = tiny.logits(model, "taxi")
    reloader = Reloader(ServeSettings(folder, quantize=quantize, device="cpu"), print)
    models = [reloader.current.router.model, reloader._load().router.model]
    for each in [*models, load_bank(folder, quantize=quantize, device="cpu")[0]]:
        assert (tiny.logits(each, "taxi") - expected).norm() / expected.norm() < (0.2 if quantize else 1e-4)


def test_an_arm_cpu_keeps_its_weights_whatever_engine_pytorch_names(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert not has_fbgemm()


@pytest.mark.parametrize("quantize", SETTINGS)
@pytest.mark.parametrize(("tied", "added"), [(True, 3), (False, 0)])
def test_a_bank_with_its_own_embeddings_is_served_with_them(tied, added, quantize, tmp_path):
    model = bank_on(tiny.base_model("llama", tie_word_embeddings=tied).bfloat16(), tmp_path)
    model.resize_token_embeddings(len(tiny.VOCABULARY) + added, mean_resizing=False)
    model.get_output_embeddings().weight.data[64:] *= -2  # The rows before those tell the base.
    model.save_pretrained(tmp_path / "bank", save_embedding_layers=True)
    check_served(tmp_path / "bank", model, quantize)


@pytest.mark.parametrize("quantize", SETTINGS)
def test_a_deep_rwkv_answers_as_it_was_trained(quantize, tmp_path):
    model = bank_on(families.base_model("rwkv", num_hidden_layers=3, rescale_every=1), tmp_path)
    save_bank(model, tmp_path / "bank")
    check_served(tmp_path / "bank", model.train(), quantize)


@torch.no_grad()
def test_a_reply_of_recurrent_gemma_goes_on_from_its_own_state():
    base = families.base_model("recurrent_gemma")
    separate_states(base)
    model = copy.deepcopy(base)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def meanwhile(ids, scores):
        other = threading.Thread(target=model.generate, args=[tiny.INPUT_IDS[1:2]], kwargs=options)
        other.start()
        other.join()
        return scores

    expected = families.base_model("recurrent_gemma").generate(tiny.INPUT_IDS[:1], **options).logits
    torch.testing.assert_close(
        model.generate(tiny.INPUT_IDS[:1], logits_processor=[meanwhile], **options).logits, expected
    )


@pytest.mark.skipif(not hasattr(generation, "DeferredStopCheck"), reason="this Transformers stops at once")
def test_an_unbatched_reply_ends_in_time_where_generate_stops_a_step_late(server, monkeypatch):
    class Event:
        record = synchronize = __init__ = lambda *_, **__: None

    def replies():
        answers = [ask(server[0], RIDE[:1], max_tokens=tokens) for tokens in (2, 50)]
        return [(message(each), each.usage.completion_tokens) for each in answers]

    expected = replies()
    monkeypatch.setattr(local, "can_be_packed", lambda plan: False)
    monkeypatch.setattr(generation.DeferredStopCheck, "is_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch, "Event", Event)
    assert replies() == expected


def test_half_a_character_in_a_result_is_not_drafted(lenient, monkeypatch, caplog):
    history = [*RIDE[:4], {**RIDE[4], "content": '{"to": "Ely \\ud83d"}'}, chats.user("two")]
    # The tiny model babbles after a history that it never learned. Only a short value is sure to end.
    demand = {"tools": [tool("book_ride", to={"type": "string", "maxLength": 6})], "tool_choice": "required"}
    found = ask(lenient, history, "rides", **demand)
    assert "failed" not in caplog.text
    monkeypatch.setattr(local.LocalEngine, "looks_up", False)
    assert message(found) == message(ask(lenient, history, "rides", **demand))


@pytest.mark.parametrize("piece", [None, Piece("a " * 100_000, 1.0)], ids=["failing", "long"])
def test_a_draft_that_fails_or_is_long_changes_nothing(piece, server, monkeypatch):
    expected = message(ask(server[0], RIDE[:3]))
    lengths = [0]
    tokenised = speculation.tokenised

    def measured(tokenizer, text, spans):
        lengths.append(len(text))
        return tokenised(tokenizer, text, spans)

    monkeypatch.setattr(speculation, "tokenised", measured)
    monkeypatch.setattr(CallDrafter, "following", lambda *_: iter([piece]))
    assert message(ask(server[0], RIDE[:3])) == expected
    assert max(lengths) < 2000


def test_a_drafted_token_that_the_model_lacks_is_left_out(bank, monkeypatch):
    with serving(bank, constrained=False) as (url, service):
        expected = message(ask(url, RIDE[:3]))
        size = service.reloader.current.router.model.config.vocab_size
        monkeypatch.setattr(speculation, "tokenised", lambda *_: ([size], [(0, 0)]))
        assert message(ask(url, RIDE[:3])) == expected


def test_a_conversation_that_cannot_be_kept_pushes_no_other_out():
    def past(size):
        return Past({0: [torch.zeros(size, dtype=torch.uint8)]}, 2)

    store = PrefixStore(10)
    store.keep("schemas", [1, 2], past(4), is_start=True)
    store.keep("short", [1, 2], past(2))
    store.keep("long", [1, 2], past(7))
    assert [store.longest([owner], [1, 2]).length for owner in ("schemas", "short", "long")] == [2, 2, 0]
