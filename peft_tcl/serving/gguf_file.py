"""A task's LoRA as a file for llama.cpp."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import gguf
import torch
from transformers import PreTrainedConfig

from ..tuners.twa.lora import Factors
from ..utils.files import move_in

# Those whose weights llama.cpp keeps as Transformers does, but for the order of a Llama's rows within a head.
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}


class GgufLora:
    """For the adapted `modules` of one base model."""

    def __init__(self, config: PreTrainedConfig, modules: Sequence[str]) -> None:
        if config.model_type not in ARCHITECTURES:
            raise ValueError(
                f"GGUF files are written for {list(ARCHITECTURES)}, and the base is a {config.model_type}. "
                "Export with --format peft, and convert each folder with llama.cpp's convert_lora_to_gguf.py."
            )
        self._architecture = ARCHITECTURES[config.model_type]
        names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        self._names = {module: names.get_name(module) for module in modules}
        if unknown := [module for module, name in self._names.items() if name is None]:
            raise ValueError(f"llama.cpp has no name for the adapted module {unknown[0]}. Export with --format peft.")
        is_llama = self._architecture == gguf.MODEL_ARCH.LLAMA
        self._heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads} if is_llama else {}

    def write(self, path: Path, factors: Mapping[str, Factors], name: str) -> None:
        """llama-server shows the `name` in its list of adapters."""
        draft = path.with_name(f".{path.name}")
        writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[self._architecture])
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_string("adapter.lora.task_name", name)
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(factors.values()))[0]))
        for module, (down, up) in factors.items():
            heads = self._heads.get(module.rpartition(".")[2])
            writer.add_tensor(f"{self._names[module]}.weight.lora_a", down.contiguous().numpy())
            rows = up.T if heads is None else paired(up.T, heads)
            writer.add_tensor(f"{self._names[module]}.weight.lora_b", rows.contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        move_in(draft, path)


def paired(rows: torch.Tensor, heads: int) -> torch.Tensor:
    """Transformers rotates each row of a head with the one half a head on, and llama.cpp with its neighbour."""
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
