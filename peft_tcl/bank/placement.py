"""The device that a model is loaded on, and the dtype of its base's weights."""

from __future__ import annotations

import torch
from accelerate.utils import parse_flag_from_env

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

Device = str | torch.device | None
DType = str | torch.dtype | None


def fsdp_is_launched() -> bool:
    """Whether `accelerate launch` was given an FSDP config."""
    return parse_flag_from_env("ACCELERATE_USE_FSDP")


def pick_device(device: Device = None) -> torch.device:
    """The device asked for, if this machine has it. By default, or for `"auto"`, its accelerator or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device in (None, "auto"):
        return accelerator or torch.device("cpu")
    kind, count = (accelerator.type, torch.accelerator.device_count()) if accelerator else ("", 0)
    present = ["cpu", *[kind][:count], *(f"{kind}:{index}" for index in range(count))]
    if str(device) not in present:
        raise ValueError(f"This machine has no device {str(device)!r}. Pass auto, or one of {present}.")
    return torch.device(str(device))


def pick_dtype(dtype: DType, device: torch.device, saved: torch.dtype | None) -> torch.dtype | str:
    """The dtype asked for. By default, or for `"auto"`, that of the `saved` weights if the device is quick in it."""
    if dtype not in (None, "auto"):
        name = str(dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise ValueError(f"dtype must be auto or one of {list(DTYPES)}; got {dtype!r}.")
        return DTYPES[name]
    # Few CPUs are quick in 16 bits, and `Trainer` picks bf16 arithmetic on those that are.
    if device.type == "cpu" or saved == torch.float64:
        return torch.float32
    if saved == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False):
        return torch.float32  # and not float16, in which models that were trained in bf16 may overflow
    return saved or "auto"
