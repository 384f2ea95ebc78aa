"""A task's LoRA as a file for llama.cpp, which names some weights otherwise, splits some, and reorders some."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import torch
from gguf import MODEL_ARCH
from transformers import PreTrainedConfig

from ..tuners.twa.lora import Factors

# By the type of the text model. `GgufLayout` knows every way in which llama.cpp's converter changes their matrices.
ARCHITECTURES = {
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoehybrid": MODEL_ARCH.GRANITE_HYBRID,
    "lfm2": MODEL_ARCH.LFM2,
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
    "smollm3": MODEL_ARCH.SMOLLM3,
}
ROTATES_NEIGHBOURS = ("granite", "granitemoehybrid", "llama", "mistral", "smollm3")


class GgufLayout:
    """Where llama.cpp has the weights of one base model."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config = config.get_text_config()
        model_type = self._config.model_type
        if model_type not in ARCHITECTURES:
            raise ValueError(
                f"GGUF files are written for the model types {', '.join(ARCHITECTURES)}, and the base is a "
                f"{model_type}. Export with --format peft, and try llama.cpp's convert_lora_to_gguf.py on each folder."
            )
        self.architecture = ARCHITECTURES[model_type]
        has_experts = bool(getattr(self._config, "num_local_experts", 0))
        if model_type == "granitemoehybrid" and set(self._config.layer_types) <= {"attention", "full_attention"}:
            self.architecture = MODEL_ARCH.GRANITE_MOE if has_experts else MODEL_ARCH.GRANITE
        self._mlp = "mlp.shared_expert" if has_experts else "mlp"
        self._names = gguf.get_tensor_name_map(self.architecture, self._config.num_hidden_layers)

    def names(self, module: str) -> list[str]:
        """Of the tensors among which llama.cpp shares out the module's outputs."""
        own = module.replace("model.language_model.", "model.")
        parts = [own]
        if own.endswith("shared_mlp.input_linear"):
            parts = [own.replace("shared_mlp.input_linear", f"{self._mlp}.{part}_proj") for part in ("gate", "up")]
        elif own.endswith("shared_mlp.output_linear"):
            parts = [own.replace("shared_mlp.output_linear", f"{self._mlp}.down_proj")]
        names = [name for part in parts if (name := self._names.get_name(part))]
        if len(names) < len(parts):
            raise ValueError(f"llama.cpp has no name for the adapted module {module}. Export with --format peft.")
        return names

    def outputs(self, module: str, rows: torch.Tensor) -> torch.Tensor:
        """One row for each of the module's outputs, in llama.cpp's order."""
        config = self._config
        if config.model_type in ROTATES_NEIGHBOURS and module.endswith(("q_proj", "k_proj")):
            # Transformers rotates each row of a head with the one half a head on, and llama.cpp with its neighbour.
            heads = config.num_attention_heads if module.endswith("q_proj") else config.num_key_value_heads
            return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if module.endswith("linear_attn.in_proj_qkv"):
            start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
            return torch.cat([rows[:start], self.tiled(rows[start:])])
        if module.endswith(("linear_attn.in_proj_z", "linear_attn.in_proj_a", "linear_attn.in_proj_b")):
            return self.tiled(rows)
        return rows

    def inputs(self, module: str, columns: torch.Tensor) -> torch.Tensor:
        """One column for each of the module's inputs, in llama.cpp's order."""
        return self.tiled(columns.T).T if module.endswith("linear_attn.out_proj") else columns

    def tiled(self, rows: torch.Tensor) -> torch.Tensor:
        """Transformers keeps the value heads of one key head together, and llama.cpp takes the key heads in turn."""
        keys = self._config.linear_num_key_heads
        values_of_each = self._config.linear_num_value_heads // keys
        return rows.unflatten(0, (keys, values_of_each, -1)).transpose(0, 1).flatten(0, 2)


class GgufLora:
    """For the adapted `modules` of one base model."""

    def __init__(self, config: PreTrainedConfig, modules: Sequence[str]) -> None:
        self._layout = GgufLayout(config)
        self._names = {module: self._layout.names(module) for module in modules}

    def write(self, path: Path, factors: Mapping[str, Factors], name: str) -> None:
        """llama-server shows the `name` in its list of adapters."""
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._layout.architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_string("adapter.lora.task_name", name)
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(factors.values()))[0]))
        for module, (down, up) in factors.items():
            columns = self._layout.inputs(module, down)
            rows = self._layout.outputs(module, up.T)
            parts = self._names[module]
            for part, own_rows in zip(parts, rows.chunk(len(parts)), strict=True):
                writer.add_tensor(f"{part}.weight.lora_a", columns.contiguous().numpy())
                writer.add_tensor(f"{part}.weight.lora_b", own_rows.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
