"""Our server and llama.cpp's on loopback ports, for the length of a block."""

import json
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

import gguf
import httpx2
import psutil
import uvicorn

from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.serving import ServeSettings
from peft_tcl.serving.app import create_app
from peft_tcl.serving.gguf_file import ARCHITECTURES, ROTATES_NEIGHBOURS, parts_of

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


def write_base(model, tokenizer, path: Path) -> Path:
    """A Llama, a Qwen or a Granite with a byte-level tokenizer, in fp32. conda-forge's llama.cpp has no converter."""
    config, architecture = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(getattr(config, "shared_intermediate_size", config.intermediate_size))
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if architecture == gguf.MODEL_ARCH.GRANITE:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    writer.add_token_types([kinds[token in tokenizer.added_tokens_decoder] for token in range(config.vocab_size)])
    writer.add_token_merges(
        [" ".join(each) for each in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        rows = weight.detach().float()
        if architecture in ROTATES_NEIGHBOURS and name.endswith(("q_proj.weight", "k_proj.weight")):
            within = [half * width // 2 + place for place in range(width // 2) for half in (0, 1)]
            rows = rows[[head + place for head in range(0, len(rows), width) for place in within]]
        parts = parts_of(name)
        for part, own_rows in zip(parts, rows.chunk(len(parts)), strict=True):
            writer.add_tensor(names.get_name(part, try_suffixes=(".weight", ".bias")), own_rows.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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
