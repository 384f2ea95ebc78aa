"""The kernel benchmark, at toy sizes on the CPU."""

import json

import gpu
import kernel
import pytest
import torch
from parts.kernel import peers

from peft_tcl.kernels.reference import reference_loss

FLAGS = "--device cpu --dtype float32 --shapes 8x9000 --tokens 40 --warmup 1 --repeats 2"


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("CCE_AUTOTUNE", "0")


def run(tmp_path, *methods):
    output = tmp_path / "kernel.json"
    code = kernel.main([*FLAGS.split(), "--output", str(output), "--methods", *methods])
    return code, json.loads(output.read_text())


def test_report_has_every_cell_and_its_conditions(tmp_path):
    code, report = run(tmp_path, "fused", "eager", "F.linear_cross_entropy", "liger", "cce", "matmul")
    assert code == 0
    assert FLAGS in report["command"] and report["versions"]["python"]
    assert [cell["mode"] for cell in report["cells"]] == ["score", "train"]
    for cell in report["cells"]:
        methods = cell["methods"]
        assert {methods.pop(name)["status"] for name in ("liger", "cce")} <= {"not installed", "needs a GPU"}
        assert {setting["status"] for result in methods.values() for setting in result["settings"].values()} == {"ok"}
        assert 0 < methods["fused"]["peak_over_logits"] < 1 < methods["eager"]["peak_over_logits"]


def test_a_ratio_is_of_medians_without_the_first_call_and_the_warm_up(tmp_path, monkeypatch):
    fused, eager = [900, 500, 1, 3], [700, 300, 4, 8]
    clock = iter([*fused, *eager] * 2)
    monkeypatch.setattr(peers, "time_ms", lambda step, device: next(clock))
    for cell in run(tmp_path, "fused", "eager")[1]["cells"]:
        result = cell["methods"]["eager"]
        assert (result["first_call_ms"], result["median_ms"], result["time_over_fused"]) == (700, 6, 3)


def test_wrong_and_out_of_memory_results_are_kept_without_a_time(tmp_path, monkeypatch):
    def exhaust():
        raise torch.OutOfMemoryError

    monkeypatch.setitem(
        peers.METHODS, "fused", lambda problem: {"default": problem.step(reference_loss, logit_scale=1.01)}
    )
    monkeypatch.setitem(peers.METHODS, "eager", lambda problem: {"default": exhaust})
    code, report = run(tmp_path, "fused", "eager")
    assert code == 1
    for cell in report["cells"]:
        assert [result["status"] for result in cell["methods"].values()] == ["wrong output", "OOM"]
        assert not any("median_ms" in result for result in cell["methods"].values())


@pytest.mark.slow
def test_the_gpu_command_keeps_each_parts_results_and_goes_on_past_a_bad_one(tmp_path, monkeypatch):
    assert sum(part.seconds for part in gpu.PARTS.values()) < 600
    monkeypatch.setitem(gpu.PARTS, "tests", gpu.Part(1, "", "-c 'raise SystemExit(\"no luck\")'"))
    assert gpu.main(["--rehearse", "--parts", "tests", "kernel", "--output", str(tmp_path / "gpu.json")]) == 1
    tests, kernel = json.loads((tmp_path / "gpu.json").read_text())["parts"].values()
    assert (tests["status"], tests["last_lines"], kernel["status"]) == ("failed", ["no luck"], "ok")
    assert [cell["methods"]["fused"]["status"] for cell in kernel["results"]] == ["ok", "ok"]
    assert gpu.run_part("-c 'import time; time.sleep(60)'", 0.2)["status"] == "out of time"
