"""A task's LoRA as a file for llama.cpp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig

from ..tuners.twa.lora import Factors

# Those whose weights llama.cpp keeps as Transformers does, but for what `ROTATES_NEIGHBOURS` and `PARTS` say.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoehybrid": gguf.MODEL_ARCH.GRANITE,  # as llama.cpp converts one with no experts and no Mamba layers
}
ROTATES_NEIGHBOURS = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE)
# Granite 4's modules, and those among which llama.cpp shares out their outputs.
PARTS = {"shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"), "shared_mlp.output_linear": ("mlp.down_proj",)}


def parts_of(name: str) -> list[str]:
    """The names of the modules or weights that llama.cpp has in this one's place."""
    return [name.replace(whole, part) for whole, parts in PARTS.items() if whole in name for part in parts] or [name]


class GgufLora:
    """For the adapted `modules` of one base model."""

    def __init__(self, config: PreTrainedConfig, modules: Sequence[str]) -> None:
        is_hybrid = config.model_type == "granitemoehybrid" and (
            config.num_local_experts or not set(config.layer_types) <= {"attention", "full_attention"}
        )
        if config.model_type not in ARCHITECTURES or is_hybrid:
            raise ValueError(
                "GGUF files are written for Llama, Mistral, Qwen 2 and 3, and Granite without experts or Mamba layers, "
                f"and the base is a {config.model_type}. "
                "Export with --format peft, and convert each folder with llama.cpp's convert_lora_to_gguf.py."
            )
        self._architecture = ARCHITECTURES[config.model_type]
        names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        self._names = {module: [names.get_name(part) for part in parts_of(module)] for module in modules}
        unknown = [module for module, own in self._names.items() if None in own]
        if unknown:
            raise ValueError(f"llama.cpp has no name for the adapted module {unknown[0]}. Export with --format peft.")
        self._heads = {}
        if self._architecture in ROTATES_NEIGHBOURS:
            self._heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}

    def write(self, path: Path, factors: Mapping[str, Factors], name: str) -> None:
        """llama-server shows the `name` in its list of adapters."""
        writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[self._architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_string("adapter.lora.task_name", name)
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(factors.values()))[0]))
        for module, (down, up) in factors.items():
            heads = self._heads.get(module.rpartition(".")[2])
            rows = up.T if heads is None else paired(up.T, heads)
            parts = self._names[module]
            for part, own_rows in zip(parts, rows.chunk(len(parts)), strict=True):
                writer.add_tensor(f"{part}.weight.lora_a", down.contiguous().numpy())
                writer.add_tensor(f"{part}.weight.lora_b", own_rows.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def paired(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """Transformers rotates each row of a head with the one half a head on, and llama.cpp with its neighbour."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
