"""The server's speed, beside stock PEFT and llama.cpp's own server in the same run, and its calls in fewer bits.

python benchmarks/serving_speed.py calls one_pass --bank BANK --logs LOGS --gguf BASE.gguf --output serving.json
python benchmarks/serving_speed.py clients exact --bank BANK --logs LOGS --output others.json

BANK has LoRA tasks, and LOGS is one file of test conversations for each. The peers run the bank's own LoRAs, as
exported. They are told the task, and given its schemas. Our server is asked over HTTP, with the tools of all tasks,
and routes. It shares its cache among clients, as llama.cpp does. BASE.gguf is from llama.cpp's converter, at q8_0.
Our server runs by default and in int8, and also in bfloat16 if the CPU has instructions for that.
"""

import argparse
import gc
import json
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from random import Random
from statistics import fmean

import httpx2
import torch
from common import race, report
from parts.tool_calls.peers import parse_hermes, render
from parts.tool_calls.scores import calls as calls_in
from peft import PeftModel
from servers import llama_server, serving
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl.bank.loading import open_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.generation.feeds import Feed, Past
from peft_tcl.generation.packing import forward
from peft_tcl.routing.prototypes import encoder_of
from peft_tcl.serving import export_bank
from peft_tcl.serving.export import file_stem
from peft_tcl.training.arguments import has_native_bf16

MAX_TOKENS = 160
SETTINGS = {"default": {}, "int8": {"quantize": "int8"}, "bfloat16": {"dtype": "bfloat16"}}
WEIGHT_BYTES = {"default": 2, "int8": 1, "bfloat16": 2}  # of a base that was saved in 16 bits
CONTEXT = 512  # the tokens before the one pass


@dataclass(frozen=True)
class Log:
    task: str
    messages: list[dict]
    tools: list[dict]

    @property
    def turns(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]

    @property
    def calls(self) -> list[int]:
        return [index for index in self.turns if self.messages[index].get("tool_calls")]


def read_logs(args) -> list[list[Log]]:
    """For each file. Its task is the one that has learned its tools."""
    bank = open_bank(args.bank).bank
    task_of = {tool: task for task in bank.task_names for tool in Toolset.of(bank, task).called}
    files = []
    for path in args.logs:
        rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
        names = (tool["function"]["name"] for tool in rows[0]["tools"])
        task = next(task_of[name] for name in names if name in task_of)
        files.append([Log(task, row["messages"], row["tools"]) for row in rows])
    return files


def ask_ours(args, client: httpx2.Client, log: Log, turn: int, max_tokens: int = MAX_TOKENS) -> dict:
    body = {"model": "auto", "messages": log.messages[:turn], "tools": args.tools, "max_tokens": max_tokens}
    answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    usage = answer["usage"]
    read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return {"message": answer["choices"][0]["message"], "read": read, "written": usage["completion_tokens"]}


def connect(url: str) -> httpx2.Client:
    return httpx2.Client(base_url=url, timeout=3600, trust_env=False)


@contextmanager
def ours(args, setting: str):
    """Gives `ask(log, turn)`, and the server's `Service`."""
    settings = SETTINGS[setting] | {"device": "cpu", "shared_cache": True, "min_confidence": 0, "engine_timeout": 3600}
    with serving(args.bank, **settings) as (url, service), connect(url) as client:
        yield partial(ask_ours, args, client), service
    vars(service).clear()  # FastAPI's caches keep every app, which would keep its model and its prompt cache.
    gc.collect()


def with_output_layer(ask, service):
    """Its answers also say how long the output layer took, and for how many tokens it was computed."""
    head = service.reloader.current.router.model.get_output_embeddings()
    product = head.forward
    spent = Counter()

    def timed_product(hidden: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        logits = product(hidden)
        spent.update(output_layer_seconds=time.perf_counter() - start, output_layer_tokens=len(hidden))
        return logits

    def asked(*request, **options) -> dict:
        spent.clear()
        return ask(*request, **options) | dict(spent)

    head.forward = timed_product
    return asked


def peer_prompt(tokenizer, log: Log, turn: int) -> list[int]:
    return tokenizer.encode(render(tokenizer, log.messages[:turn], log.tools, True), add_special_tokens=False)


def peer_answer(tokenizer, written: list[int], read: int) -> dict:
    text = tokenizer.decode(written).removesuffix(tokenizer.eos_token)
    return {"message": parse_hermes(text, len(written) < MAX_TOKENS)["message"], "read": read, "written": len(written)}


def stock_peft(args, tokenizer, folder: Path):
    first, *others = export_bank(args.bank, folder)
    base = AutoModelForCausalLM.from_pretrained(args.base, dtype="float32")
    model = PeftModel.from_pretrained(base, folder / file_stem(first), first)
    for task in others:
        model.load_adapter(folder / file_stem(task), task)

    def ask(log: Log, turn: int, max_tokens: int = MAX_TOKENS) -> dict:
        model.set_adapter(log.task)
        ids = torch.tensor([peer_prompt(tokenizer, log, turn)])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False)
        return peer_answer(tokenizer, output[0, ids.shape[1] :].tolist(), ids.shape[1])

    return ask


@contextmanager
def llama_cpp(args, tokenizer, folder: Path):
    """Gives `ask(log, turn)`, and the instructions that the build says it uses."""
    tasks = list(export_bank(args.bank, folder, "gguf"))
    adapters = [folder / f"{file_stem(task)}.gguf" for task in tasks]
    flags = ("-c", "4096", "-np", "1", "-t", str(torch.get_num_threads()))
    with llama_server(args.gguf, adapters, *flags) as url, connect(url) as client:

        def ask(log: Log, turn: int, max_tokens: int = MAX_TOKENS) -> dict:
            body = {"prompt": peer_prompt(tokenizer, log, turn), "lora": [{"id": tasks.index(log.task), "scale": 1}]}
            body |= {"temperature": 0, "n_predict": max_tokens, "cache_prompt": True, "return_tokens": True}
            answer = client.post("/completion", json=body).raise_for_status().json()
            return peer_answer(tokenizer, answer["tokens"], answer["timings"]["prompt_n"])

        yield ask, re.findall(r"(\w+) = 1 \|", args.gguf.with_suffix(".log").read_text())


def timed(work) -> dict:
    start = time.perf_counter()
    return work() | {"seconds": time.perf_counter() - start}


def timed_calls(args, files: list[list[Log]]):
    """Each task's logged calls, no two from the same conversation, after a request that only warms the caches."""
    for *logs, last in files:
        yield None, last, last.turns[0]
        opening = [log for log in logs if log.calls[:1] == log.turns[:1]][: args.calls]
        later = [log for log in logs if log not in opening and set(log.calls) - {log.turns[0]}][: args.calls]
        for log in opening:
            yield "first_turns", log, log.turns[0]
        for number, log in enumerate(later):
            yield "later_turns", log, Random(number).choice([turn for turn in log.calls if turn != log.turns[0]])


def calls(args, files: list[list[Log]]) -> dict:
    """Before a later turn, each side that has a cache is asked for the turn before it."""
    tokenizer = AutoTokenizer.from_pretrained(args.base)
    rows = {"first_turns": [], "later_turns": [], None: []}
    results = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides = {"stock_peft": stock_peft(args, tokenizer, folder / "peft")}
        for setting in args.settings:
            ask, service = stack.enter_context(ours(args, setting))
            sides[setting] = with_output_layer(ask, service)
        if args.gguf:
            engine = llama_cpp(args, tokenizer, folder / "gguf")
            sides["llama.cpp"], results["llama.cpp_features"] = stack.enter_context(engine)
        for kind, log, turn in timed_calls(args, files):
            row = {}
            for name, ask in sides.items():
                encoder_of(service.reloader.current.bank).forget()  # which the servers of one process share
                if kind == "later_turns" and name != "stock_peft":
                    ask(log, log.turns[log.turns.index(turn) - 1], max_tokens=1)
                row[name] = timed(partial(ask, log, turn, MAX_TOKENS if kind else 1))
            rows[kind].append(row)
    return results | {kind: compared(own) for kind, own in rows.items() if kind and own}


def compared(rows: list[dict]) -> dict:
    """Over the turns where every side made a call."""
    called = [row for row in rows if all(each["message"].get("tool_calls") for each in row.values())]
    results = {"turns": len(rows), "turns_where_all_called": len(called)}
    for name in rows[0] if called else ():
        means = {key: fmean(row[name][key] for row in called) for key in called[0][name] if key != "message"}
        means["of_stock_peft"] = means["seconds"] / fmean(row["stock_peft"]["seconds"] for row in called)
        results[name] = {key: round(value, 3) for key, value in means.items()}
    return results


def one_pass(args, files: list[list[Log]]) -> dict:
    """One token, against a sum over as many bytes as the linear layers' weights take in that setting."""

    def measured(setting: str, service) -> dict:
        served = service.reloader.current
        count = sum(each.weight.numel() for each in served.router.model.modules() if isinstance(each, nn.Linear))
        weights = torch.rand(count * WEIGHT_BYTES[setting] // 4)
        past = Past()
        task = files[0][0].task
        forward(served.router, [Feed(past, [100] * CONTEXT, task, 0)], served.decoder)

        def step() -> None:
            forward(served.router, [Feed(past, [100], task, 1)], served.decoder)

        times = race({"pass": step, "reading": weights.sum}, repeats=30)
        return times | {"ratio": round(times["pass"]["median_ms"] / times["reading"]["median_ms"], 2)}

    results = {}
    for setting in args.settings:
        with ours(args, setting) as (_, service):
            results[setting] = measured(setting, service)
    return results


def clients(args, files: list[list[Log]]) -> dict:
    """Each client asks for the first turns of its own conversation. The schemas have been read before."""
    logs = [log for log in chain(*zip_longest(*files)) if log][: args.clients]

    def talk(ask, log: Log) -> list[dict]:
        return [ask(log, turn) for turn in log.turns[: args.turns]]

    seconds = {}
    answers = {}
    for count in (1, len(logs)):
        with ours(args, "default") as (ask, service), ThreadPoolExecutor(count) as pool:
            encoder_of(service.reloader.current.bank).forget()
            for *_, last in files:
                ask(last, last.turns[0], max_tokens=1)
            start = time.perf_counter()
            answers[count] = list(chain(*pool.map(partial(talk, ask), logs)))
            seconds[count] = time.perf_counter() - start
    alone, together = answers.values()
    return {
        "requests": len(alone),
        "tokens_a_request": {key: round(fmean(each[key] for each in alone), 1) for key in ("read", "written")},
        "seconds": seconds,
        "gain": round(seconds[1] / seconds[len(logs)], 2),
        "same_replies": sum(gist(one) == gist(other) for one, other in zip(alone, together, strict=True)),
    }


def gist(answer: dict) -> tuple:
    return answer["message"].get("content"), calls_in(answer["message"])


def exact(args, files: list[list[Log]]) -> dict:
    """Every logged call of the first conversations. The default setting computes in float32."""
    logs = [log for own in files for log in own[: args.dialogues]]
    due = [calls_in(log.messages[turn]) for log in logs for turn in log.calls]
    made = {}
    for setting in args.settings:
        with ours(args, setting) as (ask, _):
            made[setting] = [calls_in(ask(log, turn)["message"]) for log in logs for turn in log.calls]

    def same(first: list, second: list) -> int:
        return sum(one == other for one, other in zip(first, second, strict=True))

    return {
        "calls": len(due),
        "exact": {name: same(own, due) for name, own in made.items()},
        "same_as_default": {name: same(own, made["default"]) for name, own in made.items() if name != "default"},
    }


def main(argv: list[str] | None = None) -> None:
    parts = {each.__name__: each for each in (calls, one_pass, clients, exact)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--bank", type=Path, required=True)
    parser.add_argument("--logs", type=Path, nargs="+", required=True)
    parser.add_argument("--gguf", type=Path, help="the base for llama.cpp, whose server LLAMA_SERVER names")
    parser.add_argument("--calls", type=int, default=4, help="to time, of each kind and task")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--turns", type=int, default=3, help="for each client")
    parser.add_argument("--dialogues", type=int, default=30, help="of each task, for `exact`")
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    args = parser.parse_args(argv)
    args.base = open_bank(args.bank).bank.config.base_model_name_or_path
    args.settings = [name for name in SETTINGS if name != "bfloat16" or has_native_bf16(on_cpu=True)]
    files = read_logs(args)
    args.tools = [tool for logs in files for tool in logs[0].tools]
    results = {}
    for name in args.parts:
        results[name] = parts[name](args, files)
        report(__file__, args.output, results)


if __name__ == "__main__":
    main()
