"""Our server and llama.cpp's on loopback ports, for the length of a block."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import uvicorn

from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.serving import ServeSettings
from peft_tcl.serving.app import create_app

LLAMA_SERVER = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


@contextmanager
def listening(app):
    """Gives the app's URL."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=10))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(bank, **settings):
    """Gives the server's URL and its `Service`."""
    app = create_app(ServeSettings(bank, **settings))
    with listening(app) as url:
        yield url, app.state.service


def calibrated(bank: Path, folder: Path, **thresholds: float | None) -> Path:
    """A copy of the bank whose tasks have these thresholds, which no examples have proved."""
    saved = open_bank(bank)
    store_calibrations(saved.bank, {task: Calibration(each, 0.95) for task, each in thresholds.items()})
    save_bank(saved, folder)
    return folder


@contextmanager
def server_process(bank: Path, *flags: str):
    """Gives the URL of `peft-tcl serve`, and its `psutil.Process`."""
    command = [sys.executable, "-m", "peft_tcl", "serve", str(bank), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://[\d.:]+", line)))
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield url, psutil.Process(process.pid)
        finally:
            process.kill()


@contextmanager
def llama_server(base: Path, adapters: list[Path], *flags: str):
    """Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LLAMA_SERVER, "-m", base, "--lora", ",".join(map(str, adapters)), "--lora-init-without-apply"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--no-ui", "--offline", *flags]
    url, log = f"http://127.0.0.1:{port}", base.with_suffix(".log")
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            for _ in range(1200):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server has stopped: {log.read_text()[-2000:]}")
                with suppress(httpx2.HTTPError):
                    if httpx2.get(f"{url}/health", trust_env=False).is_success:
                        break
                time.sleep(0.1)
            yield url
        finally:
            process.kill()
