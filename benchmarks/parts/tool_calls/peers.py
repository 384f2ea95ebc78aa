"""The peers of the tool-call benchmark: TRL LoRAs and the untrained base, in the base's own chat template.

Each is given the tools of the turn's own service and no others, which tells it the task.
"""

import json
import re
import shutil
import tempfile
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

from datasets import Dataset
from parts.shares import share
from parts.tool_calls.changes import NEW_TOOL, PLAIN, cases
from parts.tool_calls.greedy_decoding import decode
from parts.tool_calls.scores import CALL_TAG, is_exact
from parts.tool_calls.turns import read_turns, service_tools, training_logs
from parts.tool_calls.work import PREDICTING, TRAINING, Answer, load_base, open_row, predict, shared_arguments, unit
from peft import LoraConfig, PeftModel
from peft.helpers import disable_input_dtype_casting
from transformers import AutoTokenizer, set_seed

PEER_LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
PEER_SCHEDULE = {"lr_scheduler_type": "linear", "warmup_steps": 0.05}
RATE_SEARCH = "rate_search.json"  # One search serves every corpus in a work folder.


def with_parsed_arguments(messages: list[dict]) -> list[dict]:
    """Chat templates take a call's arguments as a dict, and many would quote OpenAI's string a second time."""
    messages = deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


def render(tokenizer, messages: list[dict], tools: list[dict], add_generation_prompt: bool = False) -> str:
    """A conversation in the base's own template."""
    text = tokenizer.apply_chat_template(
        with_parsed_arguments(messages), tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
    )
    if not all(tool["function"]["name"] in text for tool in tools):
        raise ValueError(f"The chat template of {tokenizer.name_or_path} drops tools. Give the peers another --model.")
    return text


def encode(tokenizer, log: dict) -> dict[str, list[int]]:
    """A dialogue's tokens, with labels on what the assistant writes, up to and with the token that ends each turn.

    TRL's `assistant_only_loss` does this only for templates with generation marks, which Granite's lacks.
    """
    messages = log["messages"]
    rendered = partial(render, tokenizer, tools=log["tools"])
    text = rendered(messages)
    spans = []
    for position, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = rendered(messages[:position], add_generation_prompt=True)
            answered = rendered(messages[: position + 1]).rstrip()
            if not (answered.startswith(prompt) and text.startswith(answered)):
                raise ValueError(f"The chat template of {tokenizer.name_or_path} rewrites earlier turns.")
            spans.append(range(len(prompt), len(answered)))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    labels = [
        token if any(end - 1 in span for span in spans) else -100
        for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    return {"input_ids": encoded["input_ids"], "labels": labels}


def head_on_labels_only():
    """Without Triton, TRL 1.20 runs the head on every token and then masks the loss. This gives that loss sooner."""
    return patch("trl.trainer.utils._use_triton", return_value=True, create=True)


def train_lora(args, folder: Path, services: list[str], rate: float) -> Path:
    """One TRL LoRA on these services' logs, shuffled together, for the sum of their steps."""
    logs = [log for service in services for log in training_logs(args, service)]
    return train_on_logs(args, folder, logs, args.steps * len(services), rate)


def train_on_logs(args, folder: Path, logs: list[dict], steps: int, rate: float) -> Path:
    from trl import SFTConfig, SFTTrainer

    if folder.exists():
        return folder
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    rows = [encode(tokenizer, log) for log in logs]
    with unit(args, folder) as draft, tempfile.TemporaryDirectory() as scratch:
        set_seed(args.seed)
        config = SFTConfig(
            scratch,
            learning_rate=rate,
            max_length=None,
            activation_checkpointing=False,
            save_strategy="no",
            **PEER_SCHEDULE,
            **shared_arguments(args, steps),
        )
        trainer = SFTTrainer(
            load_base(args),
            config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", **PEER_LORA),
        )
        # Autocast would only cast the inputs back.
        with disable_input_dtype_casting(trainer.model), head_on_labels_only():
            trainer.train()
        trainer.model.save_pretrained(draft)
    return folder


def parse_hermes(text: str, finished: bool) -> dict:
    """The message in a peer's text. A call that cannot be read stays in the content, as on a vLLM server."""
    try:
        found = [json.loads(body) for body in re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", text, re.DOTALL)]
        functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in found]
    except (json.JSONDecodeError, KeyError, TypeError):
        functions = []
    message = {"role": "assistant", "content": text}
    if functions:
        message["content"] = text.partition(CALL_TAG)[0].strip() or None
        message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
    reason = "length" if not finished else "tool_calls" if functions else "stop"
    return {"message": message, "finish_reason": reason, "text": text}


def answerer(args, lora: Path | None) -> Answer:
    """Greedy replies of the base, under a LoRA if one is given."""
    model = load_base(args)
    if lora is not None:
        model = PeftModel.from_pretrained(model, lora, autocast_adapter_dtype=False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    end = tokenizer.eos_token_id

    def answer(histories, tools, max_new_tokens):
        texts = [render(tokenizer, history, tools, add_generation_prompt=True) for history in histories]
        prompts = tokenizer(texts, add_special_tokens=False)["input_ids"]
        answers = []
        for ids in decode(model, prompts, max_new_tokens, {end}, args.generation_batch_size):
            finished = ids[-1] == end
            answers.append(parse_hermes(tokenizer.decode(ids[:-1] if finished else ids), finished))
        return answers

    return answer


def open_lora_row(args, name: str, side: str, rate: float, **others) -> Path:
    return open_row(args, name, TRAINING, side=side, rate=rate, lora=PEER_LORA, schedule=PEER_SCHEDULE, **others)


def search_row(args, rate: float) -> Path:
    return open_lora_row(args, f"search/{rate:g}", "peer", rate)


def search(args) -> None:
    """Choose the rate with the most exact calls on the first service's validation dialogues, or the first of a tie."""
    service = args.services[0]
    turns = read_turns(args, service, "validation", args.search_dialogues, others=0)
    scores = {}
    for rate in args.search_rates:
        row = search_row(args, rate)
        load = partial(answerer, args, train_lora(args, row / "models" / service, [service], rate))
        predictions = predict(args, row, "validation", PLAIN, turns, service_tools(args, service), load)
        scores[rate] = share([is_exact(turn, each) for turn, each in zip(turns, predictions, strict=True)])
    chosen = max(scores, key=lambda rate: scores[rate]["count"])
    record = {
        "corpus": args.corpus,
        "service": service,
        "exact_calls": {f"{rate:g}": scores[rate] for rate in sorted(scores)},
        "chosen": chosen,
        "chosen_is_at_an_edge": chosen in (min(scores), max(scores)),
    }
    (args.work / RATE_SEARCH).write_text(json.dumps(record, indent=2))
    print(f"The peers' rate is {chosen:g}", flush=True)


def peer_rate(args) -> float:
    if args.peer_rate is not None:
        return args.peer_rate
    path = args.work / RATE_SEARCH
    if not path.exists():
        raise ValueError(f"{args.work} holds no rate for the peers. Run `search` first, or pass --peer-rate.")
    return json.loads(path.read_text())["chosen"]


def peer(args) -> None:
    """One LoRA for each service."""
    rate = peer_rate(args)
    row = open_lora_row(args, "peer", "peer", rate)
    for change, service, turns in cases(args):
        if change == NEW_TOOL:  # No LoRA was trained for it.
            continue
        lora = row / "models" / service
        searched = row.parent / "search" / f"{rate:g}" / "models" / service
        if searched.exists() and not lora.exists():
            search_row(args, rate)  # It must have been made with the same settings.
            with unit(args, lora) as draft:
                shutil.copytree(searched, draft, dirs_exist_ok=True)
        load = partial(answerer, args, train_lora(args, lora, [service], rate))
        predict(args, row, args.split, change, turns, turns[0].tools, load)


def predict_all(args, row: Path, lora: Path | None) -> None:
    load = cache(partial(answerer, args, lora))
    for change, _, turns in cases(args):
        predict(args, row, args.split, change, turns, turns[0].tools, load)


def joint(args) -> None:
    """One LoRA for all services."""
    if len(args.services) == 1:
        print("With one service, `joint` is the same as `peer`, and is left out.")
        return
    rate = peer_rate(args)
    row = open_lora_row(args, "joint", "joint", rate, services=args.services)
    predict_all(args, row, train_lora(args, row / "models" / "all", args.services, rate))


def base(args) -> None:
    """The base, untrained."""
    predict_all(args, open_row(args, "base", PREDICTING, side="base"), lora=None)
