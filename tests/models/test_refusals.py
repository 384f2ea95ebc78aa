"""Models that would give wrong numbers get an error, and their near relatives still work."""

import pytest
import tiny
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

from peft_tcl import score_tasks


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny.base_model("bert"),
        lambda: tiny.base_model("bert-generation"),
        lambda: tiny.base_model("xlm", pad_token_id=1),
        lambda: tiny.base_model("gemma3_text", use_bidirectional_attention=True),
        lambda: tiny.base_model("llama", is_causal=False),
        lambda: AutoModelForMaskedLM.from_config(tiny.base_model("bert").config).eval(),
    ],
)
def test_a_model_that_reads_ahead_is_neither_trained_nor_scored(build, tmp_path):
    base = build()
    with torch.no_grad():
        whole, start = (base(input_ids=tiny.INPUT_IDS[:, :length]).logits[:, :3] for length in (7, 3))
    assert not torch.allclose(whole, start, atol=1e-4)
    model = tiny.bank_model(base=base, task_type=None)
    with pytest.raises(ValueError, match="see the ones after it"):
        score_tasks(model, tiny.tokenizer(), ["cab"])
    with pytest.raises(ValueError, match="see the ones after it"):
        tiny.trainer(model, tmp_path)


@pytest.mark.parametrize(("model_type", "settings"), [("bert", {"is_decoder": True}), ("openai-gpt", {})])
def test_unusual_decoders_work(model_type, settings):
    model = tiny.bank_model(base=tiny.base_model(model_type, **settings))
    together = score_tasks(model, tiny.tokenizer(), ["cab fare", "bed room night suite"])
    torch.testing.assert_close(together[:1], score_tasks(model, tiny.tokenizer(), ["cab fare"], max_batch_tokens=1))
    assert len(together[0].unique()) == 3


def test_several_residual_streams_are_refused():
    sizes = {"vocab_size_per_layer_input": len(tiny.VOCABULARY), "hidden_size_per_layer_input": 4, "laurel_rank": 4}
    layers = {"num_kv_shared_layers": 0, "layer_types": ["sliding_attention", "full_attention"]}
    base = tiny.base_model("gemma3n_text", activation_sparsity_pattern=[0.0, 0.0], **sizes, **layers)
    with pytest.raises(ValueError, match=r"got \(4, 3, 7, 32\).*Gemma 3n"):
        tiny.logits(tiny.bank_model(base=base), "taxi")


def test_tokens_before_rows_are_refused():
    config = AutoConfig.for_model("xlnet", vocab_size=20, d_model=8, n_layer=1, n_head=2, d_inner=8)
    with pytest.raises(ValueError, match="tokens before rows"):
        tiny.fresh_model(AutoModelForCausalLM.from_config(config))


def test_a_larger_vision_tower_does_not_get_the_adapters():
    text = tiny.base_model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision)
    model = tiny.bank_model(base=AutoModelForCausalLM.from_config(config))
    assert model.targeted_module_names == ["model.language_model.layers.0", "model.language_model.layers.1"]
    assert len(score_tasks(model, tiny.tokenizer(), ["cab fare"]).unique()) == 3


def test_an_offloaded_base_is_refused(tmp_path):
    folder = tiny.save_base(tmp_path / "base", model_type="llama")
    tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(tmp_path / "bank")
    parts = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    options = {"device_map": {**dict.fromkeys(parts, "cpu"), "model.layers.1": "disk"}, "offload_folder": tmp_path}
    for attempt in (
        lambda: tiny.fresh_model(AutoModelForCausalLM.from_pretrained(folder, **options)),
        lambda: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder, **options), tmp_path / "bank"),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "bank", **options),
    ):
        with pytest.raises(ValueError, match="offloads part of the base model"):
            attempt()
