"""A base model with a byte-level tokenizer as a GGUF file in fp32. conda-forge's llama.cpp has no converter."""

import json
from pathlib import Path

import gguf
import torch

from peft_tcl.serving.gguf_file import GgufLayout


def write_base(model, tokenizer, path: Path) -> Path:
    config = model.config.get_text_config()
    layout = GgufLayout(config)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[layout.architecture])
    _add_sizes(writer, config)
    _add_family(writer, config)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    for name, weight in model.named_parameters():
        if "vision_tower" not in name and "multi_modal_projector" not in name:
            for own_name, own in _tensors(layout, config, name, weight.detach().float()):
                writer.add_tensor(own_name, own.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_sizes(writer, config):
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    heads = config.num_key_value_heads
    if writer.arch in ("granitehybrid", "lfm2"):
        heads = [heads if kind in ("attention", "full_attention") else 0 for kind in config.layer_types]
    is_dense = not getattr(config, "num_local_experts", 0)
    inner = getattr(config, "shared_intermediate_size", None) if is_dense else None
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(inner or config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(int(width * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", None) or config.norm_eps)


def _add_family(writer, config):
    if writer.arch.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if getattr(config, "num_local_experts", 0):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_shared_feed_forward_length(config.shared_intermediate_size)
    if writer.arch == "granitehybrid":
        writer.add_rope_scaling_finetuned(config.position_embedding_type == "rope")
        writer.add_ssm_conv_kernel(config.mamba_d_conv)
        writer.add_ssm_state_size(config.mamba_d_state)
        writer.add_ssm_group_count(config.mamba_n_groups)
        writer.add_ssm_inner_size(config.mamba_expand * config.hidden_size)
        writer.add_ssm_time_step_rank(config.mamba_n_heads)
    if writer.arch == "qwen35":
        writer.add_rope_dimension_sections([*config.rope_parameters["mrope_section"], 0])
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    if writer.arch == "lfm2":
        writer.add_shortconv_l_cache(config.conv_L_cache)
    if writer.arch == "gemma3":
        writer.add_sliding_window(config.sliding_window)


def _add_tokenizer(writer, tokenizer, size):
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    added = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(size))))
    writer.add_token_types([kinds[token in added] for token in range(size)])
    writer.add_token_merges([" ".join(each) for each in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)


def _tensors(layout, config, name, weight):
    """The names and tensors that llama.cpp has in this weight's place."""
    if ".experts." in name:
        parts = ["gate", "up"] if "gate_up" in name else ["down"]
        names = [f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight" for part in parts]
        return zip(names, weight.chunk(len(parts), dim=1), strict=True)
    name = name.replace("dt_bias", "dt_proj.bias").replace("moe.router.", "moe.router.layer.")
    module = name.removesuffix(".weight").removesuffix(".bias")
    weight = layout.inputs(module, layout.outputs(module, _reshaped(layout, config, module, weight)))
    names = [each + name.removeprefix(module) for each in layout.names(module)]
    return zip(names, weight.chunk(len(names)), strict=True)


def _reshaped(layout, config, module, weight):
    """Weights that no LoRA adapts, and that `layout` therefore leaves alone."""
    weight = weight.squeeze(1) if weight.ndim == 3 else weight
    weight = -weight.exp() if module.endswith("A_log") else weight
    if module.endswith(("mamba.A_log", "mamba.D")):
        return weight[:, None]
    if module.endswith("mamba.norm"):
        return weight.view(config.mamba_n_groups, -1)
    if module.endswith(("linear_attn.A_log", "linear_attn.dt_proj")):
        return layout.tiled(weight)
    if module.endswith("linear_attn.conv1d"):
        return layout.outputs("linear_attn.in_proj_qkv", weight)
    is_shifted = config.model_type in ("gemma3_text", "qwen3_5_text") and not module.endswith("linear_attn.norm")
    return torch.add(weight, 1) if is_shifted and module.endswith("norm") else weight
