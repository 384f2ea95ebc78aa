"""What a run costs, and what it ran on."""

from __future__ import annotations

import ctypes
import gc
import platform
import sys
import threading
from importlib.metadata import version

import psutil
import torch
from peft import PeftModel

from .. import __version__
from ..bank.placement import Device, pick_device
from ..bank.tasks import require_bank

SAMPLE_SECONDS = 0.01


class PeakMemory:
    """The most memory in use since the `with` block began: tensors on an accelerator, or else resident memory.

    The system's own high-water mark covers the process's whole life, and so would charge a run with the peak of
    an earlier one. Resident memory is therefore sampled, once what earlier runs freed has been handed back.
    """

    def __init__(self, device: Device = None) -> None:
        self._on_accelerator = pick_device(device).type not in ("cpu", "mps")

    def __enter__(self) -> PeakMemory:
        gc.collect()
        self._peak = 0
        self._done = threading.Event()
        self._process = psutil.Process()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        if self._on_accelerator:
            torch.accelerator.reset_peak_memory_stats()
            self._done.set()
        elif sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not self._done.wait(SAMPLE_SECONDS):
            self._peak = max(self._peak, self._process.memory_info().rss)

    @property
    def bytes(self) -> int:
        if self._on_accelerator:
            return torch.accelerator.max_memory_allocated()
        return max(self._peak, self._process.memory_info().rss)


def count_parameters(model: PeftModel) -> dict[str, int]:
    """The `base` model's parameters, those `added` for all finished tasks and the hypernetwork, and sketch counters."""
    bank = require_bank(model)
    ours = sum(weight.numel() for state in bank.states for weight in state.parameters())
    return {
        "base": sum(weight.numel() for weight in model.parameters()) - ours,
        "added": bank.added_parameters(),
        "sketch_counters": bank.shared.sketch.numel(),
    }


def environment(model: PeftModel) -> dict[str, object]:
    packages = ("torch", "transformers", "peft", "accelerate", "datasets", "sacrebleu")
    device = model.device.type
    if device == "cpu":
        device = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
    elif device == "cuda":
        device = torch.cuda.get_device_name(model.device)
    return {
        "versions": {
            "peft-tcl": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in packages},
        },
        "device": device,
        "model_revision": getattr(model.config, "_commit_hash", None),
    }
