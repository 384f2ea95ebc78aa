"""The requests and the trained tasks that `corrections.py` works on."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

import torch
from datasets import Dataset
from parts.files import read_lines
from parts.tool_calls.scores import calls
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PrinterCallback, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time  # which other work on the machine does not stretch
DOMAINS = ("banking", "credit_cards", "home", "auto_and_commute", "work")
SERVICES = ("Movies_1", "Banks_1", "Media_1", "Services_3", "Music_2")


@dataclass(frozen=True)
class Case:
    """A request, and the reply that it should get."""

    request: str | list[dict]
    reply: dict
    tools: str = ""

    @property
    def row(self) -> dict:
        if isinstance(self.request, str):
            return {"prompt": self.request, "completion": self.reply["content"]}
        return {"messages": json.dumps([*self.request, self.reply]), "tools": self.tools}

    def is_met_by(self, message: dict) -> bool:
        """In a conversation, any text is right in place of text."""
        if isinstance(self.request, str):
            return message["content"].strip() == self.reply["content"]
        return calls(message) == calls(self.reply)


def new_trainer(args) -> ContinualTrainer:
    set_seed(args.seed)
    config = TWAConfig(task_type="CAUSAL_LM", router_encoder=args.encoder, adapter_type=args.adapter_type)
    return trainer_of(args, get_peft_model(base_model(args), config))


def base_model(args) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)


def trainer_of(args, model, tokenizer=None) -> ContinualTrainer:
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(args.model)
    sizes = {"max_steps": args.max_steps, "per_device_train_batch_size": args.batch_size}
    arguments = ContinualTrainingArguments(args.scratch, seed=args.seed, disable_tqdm=True, **sizes)
    trainer = ContinualTrainer(model=model, args=arguments, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    return trainer


def train_once(args, task: str, train: Dataset) -> dict:
    """Keep a bank with this task alone in `--work`, for other parts and runs. Returns what its training took."""
    folder = args.work / task
    if not (note := folder / "training.json").exists():
        trainer = new_trainer(args)
        record = {"examples": len(train), "training_seconds": timed(lambda: trainer.train_task(task, train))}
        trainer.save_model(folder)
        note.write_text(json.dumps(record | {"training_steps": trainer.state.global_step}))
    return json.loads(note.read_bytes())


def trainer_with(args, task: str) -> ContinualTrainer:
    return trainer_of(args, PeftModel.from_pretrained(base_model(args), args.work / task))


def timed(job: Callable[[], object]) -> float:
    start = CLOCK()
    job()
    torch.get_device_module(DEVICE).synchronize()
    return round(CLOCK() - start, 2)


def are_met(trainer, task: str, cases: list[Case]) -> list[bool]:
    """By greedy generation under the task. The model sees the requests alone."""
    if not cases:
        return []
    router, tokens = Router(trainer.model, trainer.processing_class), 12 if isinstance(cases[0].request, str) else 128
    replies = Generator(router).respond(
        [case.request for case in cases], [task] * len(cases), 512 if tokens < 20 else 32, max_new_tokens=tokens
    )
    return [case.is_met_by(reply.message) for case, reply in zip(cases, replies, strict=True)]


def shuffled(args, rows) -> list:
    return Random(args.seed).sample(list(rows), len(rows))


def intent_cases(rows) -> list[Case]:
    return [Case(row["prompt"], {"content": row["completion"]}) for row in rows]


def read_logs(args, service: str, split: str) -> list[dict]:
    logs = read_lines(args.logs / split / f"{service}.jsonl")
    for turns in (log["messages"] for log in logs if args.first_calls):
        del turns[next((place for place, turn in enumerate(turns) if "tool_calls" in turn), len(turns)) + 1 :]
    return shuffled(args, logs)


def pairs(cases: list[Case]) -> Dataset:
    return Dataset.from_list([case.row for case in cases])
