"""A request's answer and its cost depend on no other thread, row or earlier turn."""

import chats
import pytest
import tiny
import torch
from tokenizers import normalizers

from peft_tcl import Assistant, route_by_loss
from peft_tcl.chat.tokens import token_ids, tokenised
from peft_tcl.formats.state_tracking.state import Exchange, State
from peft_tcl.formats.state_tracking.transcript import Transcript

PROMPTS = ["cab", "room bed night suite room bed", "rail ticket seat", "fare"]


def test_another_threads_truncation_and_padding_do_not_reach_us(monkeypatch):
    tokenizer = tiny.tokenizer(pad_token=tiny.END)
    kind, expected = type(tokenizer), (token_ids(tokenizer, PROMPTS), tokenised(tokenizer, PROMPTS[1]))
    set_switches = kind.set_truncation_and_padding

    def and_then_another_thread(self, **options):
        """The worst moment: after a call has set its switches, and before it encodes."""
        set_switches(self, **options)
        tokenizer.backend_tokenizer.enable_truncation(2)
        tokenizer.backend_tokenizer.enable_padding(length=2)

    monkeypatch.setattr(kind, "set_truncation_and_padding", and_then_another_thread)
    assert {len(ids) for ids in tokenizer(PROMPTS)["input_ids"]} == {2}
    assert (token_ids(tokenizer, PROMPTS), tokenised(tokenizer, PROMPTS[1])) == expected


def test_a_change_to_the_tokenizer_itself_does():
    tokenizer = tiny.tokenizer()
    assert len(token_ids(tokenizer, ["Tram"])[0]) == 4
    tokenizer.add_tokens(["Tram"])
    assert token_ids(tokenizer, ["Tram"]) == [[len(tokenizer) - 1]]
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    assert token_ids(tokenizer, ["CAB"]) == [[tiny.VOCABULARY.index("cab")]]


@pytest.mark.parametrize(
    ("model_type", "sizes", "batches"),
    [
        ("rwkv", {"attention_hidden_size": 32, "context_length": 96}, 4),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "init_std": 0.2}, 3),
        ("bloom", {}, 1),
        ("llama", {}, 1),
    ],
)
def test_replies_in_a_batch_equal_single_ones(model_type, sizes, batches, monkeypatch):
    base = tiny.base_model(model_type, **sizes)
    tiny.perturb(base, 0.3)
    model, tokenizer, calls, generate = tiny.bank_model(base=base), tiny.tokenizer(), [], base.generate
    single = [route_by_loss(model, tokenizer, [prompt], max_new_tokens=6)[0].text for prompt in PROMPTS]
    monkeypatch.setattr(base, "generate", lambda **options: calls.append(1) or generate(**options))
    assert [out.text for out in route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=6)] == single
    assert len(calls) == batches


@pytest.fixture
def read(monkeypatch):
    """The lengths of the texts that any tokenizer is given."""
    lengths, kind = [], type(tiny.tokenizer())
    encode = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda it, texts, **kw: lengths.extend(map(len, texts)) or encode(it, texts, **kw)
    )
    return lengths


def test_a_huge_turn_is_not_read_again_at_every_later_one(read, tmp_path):
    tokenizer = chats.tokenizer()
    model = tiny.fresh_model(chats.base_model(tokenizer))
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=2)
    trainer.train_task("rides", chats.logs(*map(chats.ride, chats.CITIES)))
    assistant = Assistant(model, tokenizer, max_new_tokens=2, constrained=False)
    with torch.no_grad():
        for text in ("a cab to Ely " * 2000, "two"):  # few enough characters that only its tokens rule it out
            assistant.say(text)
        read.clear()
        assistant.say("thanks")
    assert 0 < sum(read) < 10_000


def test_nor_by_a_stateful_task(read):
    transcript, state = Transcript(chats.tokenizer(), 0, 128), State("taxi")
    prompts = [transcript.call_prompt([Exchange("a cab to Ely " * count, state)], "two") for count in (50, 70_000)]
    assert prompts[0] == prompts[1] and 0 < sum(read) < 10_000
