"""Send a server many requests, with dropped streams, bad bodies and reloads, and check every answer.

python benchmarks/soak.py --output soak.json

The base is a tiny Llama and the tasks are random LoRAs, so that one prompt has another reply under each task. The
server runs in a process of its own. Meanwhile its bank is saved again and again, with the tasks in other rows, and
now and then damaged.
"""

import argparse
import json
import re
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from pathlib import Path
from random import Random

import httpx2
import torch
from common import write_results
from parts.banks import add_random_tasks, word_tokenizer
from peft import get_peft_model
from servers import server_process
from transformers import LlamaConfig, LlamaForCausalLM

from peft_tcl import TWAConfig
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.ngrams import add_to_sketch
from peft_tcl.routing.router import Router

TASKS, WORDS, TOKENS = ("a", "b", "c", "d"), 30, 6
BAD_BODIES = (b"{", b"[]", b'{"messages": 1}', b'{"messages": [{"role": "user"}]}', b" " * 70_000)
FLAGS = ("--reload-seconds", "0.1", "--max-body-bytes", "65536", "--prefix-cache-mb", "4")
KINDS = {"routed": 40, "named": 25, "streamed": 15, "dropped": 10, "bad": 10}


def make_bank(folder: Path):
    """The model and its tokenizer. A task's words are its name and a number."""
    words = ["?", *(f"{task}{number}" for task in TASKS for number in range(WORDS))]
    tokenizer = word_tokenizer(words, unknown="?")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), **sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    for part in (LlamaForCausalLM(config), tokenizer):
        part.save_pretrained(folder / "base")
    base = LlamaForCausalLM.from_pretrained(folder / "base")
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", router_encoder=None)).eval()
    for task in TASKS:
        add_random_tasks(model, [task], deviation=0.2)
        own = [word for word in words if word.startswith(task)]
        conversations = [tokenizer([first, *own])["input_ids"] for first in own]
        add_to_sketch(require_bank(model), task, tokenizer, conversations)
    save_bank(model, folder / "bank")
    return model, tokenizer


def keep_changing(model, folder: Path, stop: threading.Event) -> None:
    for count, task in enumerate(cycle(TASKS)):
        if stop.wait(0.4):
            return
        model.export_tasks(folder / f"moved{count}", [task])
        model.delete_task(task)
        model.import_tasks(folder / f"moved{count}")
        save_bank(model, folder / "bank")
        if count % 3 == 1 and not stop.wait(0.3):
            (folder / "bank" / "adapter_model.safetensors").write_bytes(b"damaged")


def send(client: httpx2.Client, expected: dict[tuple[str, str], str], number: int) -> str:
    """One seeded request. Returns its kind, or what went wrong."""
    random, path = Random(number), "/v1/chat/completions"
    [kind], (task, prompt) = random.choices(list(KINDS), list(KINDS.values())), random.choice(list(expected))
    if kind == "bad":
        return kind if client.post(path, content=random.choice(BAD_BODIES)).status_code in (400, 413) else "not refused"
    task = prompt[0] if kind == "routed" else task
    body = {"model": "auto" if kind == "routed" else task, "messages": [{"role": "user", "content": prompt}]}
    body |= {"max_tokens": TOKENS, "stream": kind in ("streamed", "dropped")}
    body |= {"max_tokens": 1000, "logit_bias": {"0": -100}} if kind == "dropped" else {}
    with client.stream("POST", path, json=body) as response:
        if not response.is_success:
            return f"status {response.status_code}"
        if kind == "dropped":
            return kind
        parts = [json.loads(found[0]) for line in response.iter_lines() if (found := re.search(r"\{.*", line))]
    choices = [part["choices"][0] for part in parts]
    text = "".join((each.get("message") or each["delta"]).get("content") or "" for each in choices)
    return kind if (parts[0]["task"], text) == (task, expected[task, prompt]) else "wrong answer"


def soak(folder: Path, requests: int, clients: int = 16) -> dict:
    """A request that takes a minute counts as a hang, and raises."""
    (model, tokenizer), random = make_bank(folder), Random(0)
    prompts = [" ".join(f"{task}{random.randrange(WORDS)}" for _ in range(n)) for task in TASKS for n in range(3, 13)]
    pairs = [(task, prompt) for task in TASKS for prompt in prompts]
    texts = Generator(Router(model, tokenizer)).answer(
        [p for _, p in pairs], [t for t, _ in pairs], max_new_tokens=TOKENS
    )
    expected, outcomes, memory, stop = dict(zip(pairs, texts, strict=True)), Counter(), [], threading.Event()
    with (
        server_process(folder / "bank", *FLAGS) as (url, process),
        httpx2.Client(base_url=url, timeout=60, trust_env=False) as client,
        ThreadPoolExecutor(clients + 1) as pool,
    ):
        changing = pool.submit(keep_changing, model, folder, stop)
        try:
            for tenth in range(10):
                outcomes.update(pool.map(lambda number: send(client, expected, number), range(tenth, requests, 10)))
                memory.append(round(process.memory_info().rss / 2**20))
        finally:
            stop.set()
        changing.result()
        metrics = client.get("/metrics").text
    reloads = re.findall(r'reloads_total\{result="(\w+)"\} (\d+)', metrics)
    return {
        "outcomes": dict(outcomes),
        "distinct_replies": f"{len(set(texts))} of {len(texts)}",
        "reloads": {result: int(count) for result, count in reloads},
        "server_mib_after_each_tenth": memory,
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=10_000)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_results(args.output, args.run, soak(Path(folder), args.requests))
