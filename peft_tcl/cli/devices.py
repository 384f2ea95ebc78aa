"""`--device` and `--dtype`, for every command that runs a model."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from ..bank.placement import DTYPES, pick_device


class Placement(TypedDict):
    device: torch.device
    dtype: str | None


def add_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("hardware")
    group.add_argument("--device", help="cpu, cuda, cuda:1, mps, ... (default: auto, an accelerator if there is one)")
    group.add_argument(
        "--dtype", choices=["auto", *DTYPES], help="of the base model (default: auto, float32 on a CPU, else its own)"
    )


def placement(args: Namespace) -> Placement:
    """The keywords for `load_bank` and `new_bank`."""
    use_cpu = getattr(args, "use_cpu", None)
    device = pick_device("cpu" if use_cpu and args.device in (None, "auto") else args.device)
    if use_cpu and device.type != "cpu":
        raise ValueError(f"--use-cpu contradicts --device {args.device}. Leave one out.")
    if device.index is not None and os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError(f"Each process takes a device of its own. Pass --device {device.type}, with no number.")
    return Placement(device=device, dtype=None if args.dtype == "auto" else args.dtype)


def on_cpu(args: Namespace) -> bool:
    return placement(args)["device"].type == "cpu"


def training_options(args: Namespace, given: Mapping[str, object] | None = None) -> dict[str, Any]:
    """The training arguments that follow from both flags, under those that were `given`."""
    device = placement(args)["device"]
    given = given or {}
    if device.index:
        raise ValueError(
            f"Training takes the first device that it sees. In place of --device {device}, hide the others, as with "
            f"CUDA_VISIBLE_DEVICES={device.index}."
        )
    options: dict[str, object] = {"use_cpu": True} if device.type == "cpu" else {}
    if args.dtype in ("float32", "float16") and not (given.get("bf16") or given.get("fp16")):
        # Gradients through float16 weights need the loss scaled, which a CPU cannot do.
        options |= {"bf16": False, "fp16": args.dtype == "float16" and device.type != "cpu"}
    return {**options, **given}
