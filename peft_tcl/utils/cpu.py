"""What this processor can do. The kernels ask, and they import nothing but torch."""

from collections.abc import Mapping
from typing import Any

import torch


def cpu_capabilities() -> Mapping[str, Any]:
    """`torch.cpu.get_capabilities()`. Torch 2.9 lacks it, and tells a part of it through private functions."""
    cpu = torch.cpu
    if hasattr(cpu, "get_capabilities"):
        return cpu.get_capabilities()
    return {
        "architecture": "x86_64" if cpu._is_avx2_supported() else "unknown",
        "avx512_bf16": cpu._is_avx512_bf16_supported(),
        "amx_bf16": cpu._is_amx_tile_supported(),
        "amx_fp16": cpu._is_amx_fp16_supported(),
    }
