"""The server's speed on SGD's logs, beside stock PEFT and llama.cpp in the same run.

    python benchmarks/serving_speed.py --bank BANK --peer LORAS --logs LOGS --output serving.json

BANK has LoRA tasks, and LORAS a stock LoRA for each of them; `tool_calls.py` trains both. The peer is told the task,
and has its schemas in the prompt. Our side is asked over HTTP with `model="auto"`. All run in fp32.
Each dialogue is a client with a `prompt_cache_key` of its own.
"""

import argparse
import hashlib
import json
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import httpx2
import torch
from common import report
from gguf_base import write_base
from peft import PeftModel
from servers import EXACT, LLAMA_SERVER, llama_server, serving
from tool_call_peers import parse_hermes, render
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl.bank.loading import open_bank
from peft_tcl.routing.prototypes import encoder_of
from peft_tcl.serving import export_bank

MAX_TOKENS = 112
PARTS = ("token_by_token", "and_forced_tokens", "and_lookup", "and_reused_prefix")


class Server:
    def __init__(self, url, service):
        self.client, self.service = httpx2.Client(base_url=url, timeout=3600, trust_env=False), service

    def ask(self, messages, max_tokens=MAX_TOKENS):
        body = {"model": "auto", "messages": messages, "max_tokens": max_tokens}
        body["prompt_cache_key"] = hashlib.sha256(json.dumps(messages[0]).encode()).hexdigest()
        answer = self.client.post("/v1/chat/completions", json=body).raise_for_status().json()
        usage = answer["usage"]
        computed = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
        return {"message": answer["choices"][0]["message"], "read": computed, "written": usage["completion_tokens"]}

    def forget(self):
        """The servers of one process share the encoder, and with it the embeddings that it remembers."""
        encoder_of(self.service.reloader.current.bank).forget()

    def routing_seconds(self):
        return sum(map(float, re.findall(r"routing_seconds_sum\S* (\S+)", self.client.get("/metrics").text)))


@contextmanager
def ours(args, parts=PARTS, **settings):
    settings |= {} if "and_reused_prefix" in parts else {"prefix_cache_mb": 0}
    with serving(args.bank, model=str(args.base), **settings) as (url, service):
        service.engine.skips_forced, service.engine.looks_up = "and_forced_tokens" in parts, "and_lookup" in parts
        yield Server(url, service)


def stock_peft(args):
    """Gives `ask(messages, task, tools)`."""
    tokenizer, (first, *others) = AutoTokenizer.from_pretrained(args.base), args.tasks
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(args.base), args.peer / first, first)
    for task in others:
        model.load_adapter(args.peer / task, task)

    def ask(messages, task, tools):
        model.set_adapter(task)
        end = tokenizer.eos_token_id
        prompt = render(tokenizer, messages, tools, add_generation_prompt=True)
        inputs = tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
        read = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False, eos_token_id=end)[0, read:]
        found = parse_hermes(tokenizer.decode(ids).removesuffix(tokenizer.eos_token), finished=end in ids)
        return {"message": found["message"], "read": read, "written": len(ids)}

    return ask


def timed(work):
    start = time.perf_counter()
    return work() | {"seconds": time.perf_counter() - start}


def turns_of(log):
    return [index for index, message in enumerate(log["messages"]) if message["role"] == "assistant"]


def one_call(args, logs):
    """A call of each dialogue, after the turn before it has been asked for. The first of each task only warms up."""
    peer, rows = stock_peft(args), []
    with ExitStack() as stack:
        servers = {name: stack.enter_context(ours(args, PARTS[: 1 + n])) for n, name in enumerate(PARTS)}
        servers |= {"llama.cpp": stack.enter_context(ours(args, **args.llama))} if args.llama else {}
        for number, (task, log) in enumerate(logs):
            messages, turns = log["messages"], turns_of(log)
            place = Random(number).choice([n for n, index in enumerate(turns) if messages[index].get("tool_calls")])
            history = messages[: turns[place]]
            row = {"stock_peft": timed(partial(peer, history, task, log["tools"]))}
            for name, server in servers.items():
                server.forget()
                if place:
                    server.ask(messages[: turns[place - 1]], max_tokens=1)
                before = server.routing_seconds()
                row[name] = timed(partial(server.ask, history))
                row[name]["routing_seconds"] = server.routing_seconds() - before
            rows.append(row)
    rows = rows[len(args.tasks) :]
    calls = [row for row in rows if all(each["message"].get("tool_calls") for each in row.values())]
    means = {
        name: {key: round(fmean(row[name][key] for row in calls), 4) for key in first if key != "message"}
        for name, first in calls[0].items()
    }
    for name, each in means.items():
        each["of_stock_peft"] = round(each["seconds"] / means["stock_peft"]["seconds"], 3)
        if name != "stock_peft":
            each["routing_share"] = round(each["routing_seconds"] / each["seconds"], 3)
            each["same_replies"] = sum(row[name]["message"] == row[PARTS[0]]["message"] for row in rows)
    return {"turns": len(rows), "turns_where_all_made_a_call": len(calls), **means}


def throughput(args, logs, **settings):
    """Each client asks for the first turns of its own dialogue, one after another."""

    def talk(server, log):
        return [server.ask(log["messages"][:index]) for index in turns_of(log)[: args.turns]]

    runs = {}
    for clients in (1, len(logs)):
        with ours(args, **settings) as server, ThreadPoolExecutor(clients) as pool:
            server.forget()
            start = time.perf_counter()
            answers = [each for own in pool.map(partial(talk, server), [log for _, log in logs]) for each in own]
            runs[clients] = time.perf_counter() - start, answers
    (alone, expected), (together, found) = runs.values()
    return {
        "requests": len(found),
        "tokens_a_request": {key: round(fmean(each[key] for each in found), 1) for key in ("read", "written")},
        "requests_a_second": {clients: round(len(found) / seconds, 2) for clients, (seconds, _) in runs.items()},
        "gain": round(alone / together, 2),
        "same_replies": sum(a["message"] == b["message"] for a, b in zip(expected, found, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bank", type=Path, required=True)
    parser.add_argument("--peer", type=Path, required=True, help="a folder with a stock LoRA for each task")
    parser.add_argument("--logs", type=Path, required=True, help="the output of examples/sgd_to_logs.py")
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--calls", type=int, default=16)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--turns", type=int, default=4, help="for each client")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args()
    bank = open_bank(args.bank).bank
    args.tasks, name, args.llama = bank.task_names, bank.config.base_model_name_or_path, None
    files = [(args.logs / args.split / f"{task}.jsonl").read_text().splitlines() for task in args.tasks]
    logs = [pair for row in zip(*files, strict=False) for pair in zip(args.tasks, map(json.loads, row), strict=True)]
    logs = [(task, log) for task, log in logs if any(each.get("tool_calls") for each in log["messages"])]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        base = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
        args.base = folder / "base"
        for part in base:
            part.save_pretrained(args.base)
        if LLAMA_SERVER:
            export_bank(args.bank, folder / "out", "gguf")
            flags = ["-c", str(1024 * args.clients), "-np", str(args.clients), "-t", str(torch.get_num_threads())]
            engine = llama_server(write_base(*base, folder / "base.gguf"), [*folder.glob("out/*.gguf")], *flags, *EXACT)
            args.llama = {"engine": "llama.cpp", "engine_url": stack.enter_context(engine), "engine_timeout": 3600.0}
        results = {"one_call": one_call(args, logs[: len(args.tasks) + args.calls])}
        results["throughput"] = {"local": throughput(args, logs[: args.clients])}
        if args.llama:
            results["throughput"]["llama.cpp"] = throughput(args, logs[: args.clients], **args.llama)
    report(__file__, args.output, results)


if __name__ == "__main__":
    main()
