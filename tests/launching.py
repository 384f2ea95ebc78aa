"""Run a script as several processes, and a command inside such a script."""

import io
import json
import os
import runpy
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

import peft_tcl

CONFIGS = Path(__file__).parents[1] / "examples" / "accelerate"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_two(config, script, *arguments):
    launch(config, script, *arguments, processes=2, CUDA_VISIBLE_DEVICES="")


def launch(config, script, *arguments, processes, **environment):
    options = ["--config_file", CONFIGS / config, "--main_process_port", free_port(), f"--num_processes={processes}"]
    places = (Path(__file__).parent, Path(peft_tcl.__file__).parents[1], os.environ.get("PYTHONPATH"))
    path = os.pathsep.join(str(place) for place in places if place)
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch", *options, script, *arguments],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    lines = done.stderr.splitlines()
    assert done.returncode == 0, "\n".join(([line for line in lines if line.startswith("[rank")] or lines)[-150:])


def command(*arguments):
    """What `python -m peft_tcl` prints."""
    printed = io.StringIO()
    argv = ["peft_tcl", *map(str, arguments), "--json"]
    with patch("sys.argv", argv), redirect_stdout(printed), pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("peft_tcl", run_name="__main__")
    return json.loads(printed.getvalue() or "null")
