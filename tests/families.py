"""Tiny models of the families of bases that users bring, with the layers that make each differ from Llama."""

import tiny
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

SCALES = {"attention_multiplier": 0.2, "embedding_multiplier": 2.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GRANITE_4 = SCALES | {"shared_intermediate_size": 48, "num_local_experts": 0, "num_experts_per_tok": 0}
DENSE = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
MAMBA_LAYER = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
TEXT_MODELS = {
    **{name: (name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "bloom", "openai-gpt")},
    "gptj": ("gptj", {"rotary_dim": 8}),
    "granite": ("granite", SCALES),
    "granite4": ("granitemoehybrid", GRANITE_4 | DENSE),  # as the default base
    "granite4_experts": ("granitemoehybrid", GRANITE_4 | DENSE | EXPERTS),
    "granite4_h": ("granitemoehybrid", GRANITE_4 | MAMBA_LAYER),
    "granite4_h_experts": ("granitemoehybrid", GRANITE_4 | MAMBA_LAYER | EXPERTS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 6}),
    "gemma4": ("gemma4_text", {"global_head_dim": 16, "hidden_size_per_layer_input": 0, "pad_token_id": 1}),
    "ministral3": ("ministral3", {}),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "mamba": ("mamba", {"state_size": 4}),
    "mamba2": ("mamba2", {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 16}),
    "rwkv": ("rwkv", {}),
    "recurrent_gemma": ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 32}),
    "longrope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12}),
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3_vision": ("gemma3", "gemma3", VISION),
    "gemma4_vision": ("gemma4", "gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 16}),
    "ministral3_vision": ("mistral3", "ministral3", VISION | {"head_dim": 16}),
    "qwen3_5_vision": ("qwen3_5", "qwen3_5", {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 32}),
}


def base_model(family, **overrides):
    if family not in WRAPPERS:
        model_type, settings = TEXT_MODELS[family]
        return tiny.base_model(model_type, **settings | overrides)
    model_type, text_family, vision = WRAPPERS[family]
    text = base_model(text_family, **overrides).config.to_dict()
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, initializer_range=0.2)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config).eval()


def save_base(family, folder, tokenizer=None, **overrides):
    tokenizer = tokenizer or tiny.tokenizer()
    base_model(family, vocab_size=len(tokenizer), **overrides).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
