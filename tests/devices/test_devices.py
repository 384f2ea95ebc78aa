"""Picking a device and a dtype, and `scenarios.py` on an accelerator that is watched."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from peft_tcl import load_bank
from peft_tcl.bank.placement import pick_device, pick_dtype
from peft_tcl.cli import devices, main
from peft_tcl.cli.app import COMMANDS, build_parsers, parse


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="the real accelerator cannot be hidden")
@pytest.mark.slow
def test_the_scenarios_pass_on_a_watched_accelerator(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path}"]
    scenarios, environment = Path(__file__).with_name("scenarios.py"), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([*command, str(scenarios)], env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and re.search(r"\d+ passed", result.stdout), result.stdout + result.stderr


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)


def test_every_command_that_runs_a_model_has_both_flags():
    parsers = build_parsers()[1]
    lacking = {name for name in COMMANDS if not {"--device", "--dtype"} <= set(parsers[name]._option_string_actions)}
    assert lacking == {"export", "data", "score", "info", "traffic"}


def test_a_device_is_one_that_the_machine_has(two_gpus):
    assert [str(pick_device(each)) for each in (None, "auto", "cpu", "cuda:1")] == ["cuda", "cuda", "cpu", "cuda:1"]
    for wrong in ("mps", "cuda:2", "gpu"):
        with pytest.raises(ValueError, match=r"no device .*\['cpu', 'cuda', 'cuda:0', 'cuda:1'\]"):
            pick_device(wrong)


@pytest.mark.parametrize(
    ("device", "has_bf16", "saved", "expected"),
    [
        ("cpu", True, torch.bfloat16, torch.float32),
        ("cuda", True, torch.bfloat16, torch.bfloat16),
        ("cuda", False, torch.bfloat16, torch.float32),
        ("cuda", False, torch.float16, torch.float16),
        ("mps", False, torch.bfloat16, torch.bfloat16),
        ("mps", False, torch.float64, torch.float32),
    ],
)
def test_the_default_dtype_is_the_saved_one_where_that_is_quick(device, has_bf16, saved, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation)
    assert pick_dtype(None, torch.device(device), saved) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--device cpu", {"use_cpu": True}),
        ("--use-cpu --dtype float16", {"use_cpu": True, "bf16": False, "fp16": False}),
        ("--dtype float16", {"bf16": False, "fp16": True}),
        ("--dtype float32", {"bf16": False, "fp16": False}),
        ("--device cuda:1", "CUDA_VISIBLE_DEVICES=1"),
        ("--device cuda --use-cpu", "contradicts"),
    ],
)
def test_training_follows_both_flags(flags, expected, two_gpus):
    args = parse(["train", "--data", "logs", *flags.split()])
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            devices.training_options(args)
    else:
        assert devices.training_options(args) == expected
        assert "fp16" not in devices.training_options(args, {"bf16": True})


def test_the_base_is_loaded_in_the_dtype_asked_for_and_the_bank_stays_whole(base_dir, tmp_path, capsys):
    model = tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(base_dir))
    model.save_pretrained(tmp_path)
    loaded = load_bank(tmp_path, device="cpu", dtype=torch.bfloat16)[0]
    for name, tensor in loaded.state_dict().items():
        expected = model.state_dict()[name]
        assert torch.equal(tensor, expected if ".twa." in name else expected.bfloat16())
    assert loaded.get_input_embeddings().weight.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="dtype must be auto or one of"):
        load_bank(tmp_path, dtype="int8")

    shown = []
    for dtype in ("float32", "bfloat16"):
        assert main(["generate", str(tmp_path), "cab", "--json", "--device", "cpu", "--dtype", dtype]) == 0
        shown.append(capsys.readouterr().out)
    assert shown[0] != shown[1]
    assert main(["generate", str(tmp_path), "cab", "--device", "cuda:99"]) == 1
    assert "no device 'cuda:99'" in capsys.readouterr().err
