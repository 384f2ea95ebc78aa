"""GGUF adapters under the real llama.cpp, whose own graph of each family is the judge of names and orders."""

import chats
import families
import pytest
import tiny
import torch
from clients import RIDE, http
from gguf_base import write_base
from servers import EXACT, LLAMA_SERVER, llama_server

from peft_tcl.bank.saving import save_bank
from peft_tcl.serving import export_bank

FAMILIES = [
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_5", "smollm3", "lfm2", "gemma3", "gemma3_vision"),
    *("granite", "granite4", "granite4_experts", "granite4_h", "granite4_h_experts"),
]


@pytest.mark.slow
@pytest.mark.skipif(not LLAMA_SERVER, reason="llama-server is not on the PATH, nor named by LLAMA_SERVER")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_adapter_gives_the_banks_chances(family, tmp_path):
    tokenizer = chats.tokenizer()
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 256, "initializer_range": 0.1}
    base = families.base_model(family, vocab_size=len(tokenizer), **sizes)
    base.config.save_pretrained(tmp_path / "base")
    path = write_base(base, tokenizer, tmp_path / "base.gguf")
    model = tiny.bank_model(["taxi"], base, adapter_type="lora")
    save_bank(model, tmp_path / "bank", tokenizer)
    export_bank(tmp_path / "bank", tmp_path / "out", "gguf", str(tmp_path / "base"))
    prompt = tokenizer.encode(RIDE[0]["content"])
    with llama_server(path, [tmp_path / "out" / "taxi.gguf"], "-t", "1", *EXACT) as url:
        body = {"prompt": prompt, "n_predict": 1, "n_probs": 8, "lora": [{"id": 0, "scale": 1}], "temperature": 0}
        body["logit_bias"] = [[tokenizer.convert_tokens_to_ids("a"), 100]]  # since half a character has no chances
        top = http(url).post("/completion", json=body).json()["completion_probabilities"][0]["top_logprobs"]
    tokens = [each["id"] for each in top]
    found = [each["logprob"] for each in top]
    ours, bare = (tiny.logits(model, task, torch.tensor([prompt]))[0, -1].log_softmax(0) for task in ("taxi", None))
    assert found == pytest.approx(ours[tokens].tolist(), abs=3e-3)
    assert found != pytest.approx(bare[tokens].tolist(), abs=0.1)
