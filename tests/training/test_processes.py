import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SCRIPT = Path(__file__).with_name("two_processes.py")


def test_two_processes_train_score_and_generate_as_one_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "PYTHONPATH": str(SCRIPT.parents[1])}
    done = subprocess.run(
        [sys.executable, *launch, SCRIPT, tmp_path], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    alone = runpy.run_path(str(SCRIPT))["run"](tmp_path / "alone", batch_size=8)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], alone["weights"], rtol=1e-4, atol=1e-7)
    for result in (first, second):
        assert result["broadcasts"] is False
        assert result["loss"] == pytest.approx(alone["loss"], rel=1e-5)
        assert torch.equal(result["scores"], alone["scores"])
        assert result["texts"] == alone["texts"]
        assert abs(2 * result["passes"] - alone["passes"]) <= 1
