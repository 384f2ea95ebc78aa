"""Send a server many requests while its upstream is slow, fails and drops streams, and check each and its record.

python benchmarks/soak.py upstream --output upstream_soak.json

The server has a process of its own. Its bank is a tiny Llama that knows a few synthetic logs by heart, so that some
calls are answered locally and audited. The upstream is a local mock that replays those logs.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from random import Random

import httpx2
import openai
import torch
from common import write_results
from datasets import Dataset
from mock_upstream import MockUpstream, told
from servers import calibrated, listening, server_process
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.data.files import File
from peft_tcl.data.server_record import exchanges_in
from peft_tcl.dialogue.synthetic import synthetic_logs

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FLAGS = ("--upstream-timeout", "2", "--audit-rate", "0.3", "--prefix-cache-mb", "4")
# What the upstream is told, how often, what the client must see, and the outcome that the record must have.
KINDS = {
    "answers": (50, "right", "complete"),
    "slow": (15, "right", "complete"),
    "429": (5, "429", "failed"),
    "500": (5, "500", "failed"),
    "silent": (2, "504", "failed"),
    "breaks": (8, "broken", "cut"),
    "ends": (5, "unfinished", "cut"),
    "stalls": (2, "broken", "cut"),
    "left": (8, "unfinished", "dropped"),  # The upstream stalls, and the client leaves after the first chunk.
}
STREAMED = ("breaks", "ends", "stalls", "left")


def make_bank(folder: Path, logs: dict[str, list[dict]]) -> list[dict]:
    """Returns its tools."""
    core = ByteLevelBPETokenizer()
    texts = [json.dumps(log).replace("\\", "") for log in logs.values()]
    markers = ["</s>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator(texts, min_frequency=1, special_tokens=markers, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="</s>", chat_template=TEMPLATE)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    base = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, initializer_range=0.1, eos_token_id=0))
    base.lm_head.weight.data *= 3  # or no adapter could make it sure
    for part in (base, tokenizer):
        part.save_pretrained(folder / "base")
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", rank=16, router_encoder=None)
    model, tokenizer = new_bank(str(folder / "base"), config, "tcl-lora")
    recipe = {"max_steps": 150, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "schemas_in_prompt": False}
    arguments = ContinualTrainingArguments(str(folder / "run"), use_cpu=True, bf16=False, disable_tqdm=True, **recipe)
    trainer = ContinualTrainer(model, arguments, processing_class=tokenizer)
    for task, log in logs.items():
        copies = [[*log, {"role": "user", "content": str(number)}] for number in range(30)]  # of many users
        trainer.train_task(task, Dataset.from_list([{"messages": json.dumps(each)} for each in copies]))
    save_bank(model, folder / "trained")
    calibrated(folder / "trained", folder / "bank", **dict.fromkeys(logs, 0.2))
    return [tool for task in logs for tool in Toolset.of(require_bank(model), task).tools]


def essence(message: dict) -> tuple:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return message.get("content") or None, [(call["name"], json.loads(call["arguments"])) for call in calls]


def ask(client: openai.OpenAI, options: dict, is_streamed: bool, leaves: bool) -> tuple[str, tuple | None]:
    """The source and the reply, or how it went wrong."""
    try:
        if not is_streamed:
            answer = client.chat.completions.create(**options)
            return answer.source, essence(answer.choices[0].message.model_dump())
        with client.chat.completions.stream(**options) as stream:
            for _ in stream:
                if leaves and stream.current_completion_snapshot.source == "upstream":
                    break
            answer = stream.current_completion_snapshot
    except openai.APIStatusError as error:
        return str(error.status_code), None
    except openai.APITimeoutError:
        return "hang", None
    except (openai.APIConnectionError, httpx2.RemoteProtocolError):
        return "broken", None
    choice = answer.choices[0]
    return (answer.source, essence(choice.message.model_dump())) if choice.finish_reason else ("unfinished", None)


def send(client: openai.OpenAI, turns: list, tools: list[dict], number: int) -> tuple[str, str]:
    """One seeded request, whose model is its number. Returns its kind or what went wrong, and its due outcome."""
    random = Random(number)
    (kind,) = random.choices(list(KINDS), [share for share, _, _ in KINDS.values()])
    messages, reply = random.choice(turns)
    options = {"model": str(number), "messages": messages, "tools": tools if random.random() < 0.5 else openai.omit}
    options["extra_headers"] = told("stalls" if kind == "left" else kind)
    seen, found = ask(client, options, kind in STREAMED or random.random() < 0.5, kind == "left")
    if found not in (None, essence(reply)):
        return "wrong answer", "complete"
    if seen == "local":
        return seen, "complete"
    _, due, outcome = KINDS[kind]
    return kind if due == ("right" if found else seen) else f"{seen}, where the upstream {kind}", outcome


def recorded(folder: Path, count: int) -> list:
    """Once the last audits have ended."""
    for _ in range(20):
        lines = [line for _, line in exchanges_in(map(File, folder.glob("*.jsonl")))]
        if len(lines) >= count:
            break
        time.sleep(0.5)
    return lines


def soak(folder: Path, requests: int, clients: int = 32) -> dict:
    """A request that takes a minute counts as a hang."""
    logs = {task: rows[0]["messages"] for task, rows in synthetic_logs(size=1).items()}
    tools = make_bank(folder, logs)
    turns = [(log[:end], turn) for log in logs.values() for end, turn in enumerate(log) if turn["role"] == "assistant"]
    mock = MockUpstream(lambda messages: next(reply for asked, reply in turns if asked == messages))
    results = {}
    memory = []
    with (
        listening(mock) as upstream,
        server_process(folder / "bank", "--upstream", upstream, "--record", str(folder / "traffic"), *FLAGS) as served,
        httpx2.Client(trust_env=False) as http,
        ThreadPoolExecutor(clients) as pool,
    ):
        url, process = served
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=60, http_client=http)
        start = time.monotonic()
        for tenth in range(10):
            numbers = range(tenth, requests, 10)
            results.update(zip(numbers, pool.map(partial(send, client, turns, tools), numbers), strict=True))
            memory.append((round(process.memory_info().rss / 2**20), process.num_fds()))
        seconds = time.monotonic() - start
        lines = recorded(folder / "traffic", requests)
    outcomes = {int(line["request"]["model"]): line["outcome"] for line in lines}
    return {
        "seconds": round(seconds),
        "outcomes": dict(Counter(kind for kind, _ in results.values()).most_common()),
        "reasons": dict(Counter(line["reason"] for line in lines).most_common()),
        "audits": sum(line["source"] == "local" and line["agrees"] is not None for line in lines),
        "lines": len(lines),
        "lost_lines": len(results.keys() - outcomes.keys()),
        "wrongly_marked_lines": sum(outcome != results[number][1] for number, outcome in outcomes.items()),
        "server_mib_after_each_tenth": [size for size, _ in memory],
        "open_files_after_each_tenth": [files for _, files in memory],
    }


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=10_000)


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_results(args.output, args.run, soak(Path(folder), args.requests))
