"""Banks that need no training: their adapters are random or blank, and their routers are real."""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from peft import get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from peft_tcl import TWAConfig, add_prototypes
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tokens import token_ids
from peft_tcl.dialogue import load_stream
from peft_tcl.routing.ngrams import add_to_sketch


def word_tokenizer(words: Iterable[str], unknown: str = "<s>") -> PreTrainedTokenizerFast:
    """Token 0 begins and ends a text, and each word is one of the next tokens."""
    vocabulary = {word: number for number, word in enumerate(["<s>", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token=unknown))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<s>")


def add_random_tasks(model: Any, names: Iterable[str], deviation: float = 0.02) -> None:
    for name in names:
        model.add_task(name)
        for block in require_bank(model).blocks:
            block.delta.data.normal_(std=deviation)
        model.finish_task()


def add_described_tasks(model, tokenizer, conversations: dict[str, list[list[str]]], encoder=DEFAULT_ENCODER) -> None:
    """Tasks with the sketches and prototypes that training would give them, from the user's turns of conversations."""
    for task, own in conversations.items():
        if task not in model.task_names:
            model.add_task(task)
            model.finish_task()
        add_to_sketch(require_bank(model), task, tokenizer, (token_ids(tokenizer, turns) for turns in own))
    chats = {
        task: [[{"role": "user", "content": text} for text in turns] for turns in own]
        for task, own in conversations.items()
    }
    add_prototypes(model, tokenizer, chats, router_encoder=encoder)


def token_bank(args, conversations: dict[str, list[list[str]]]):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=len(tokenizer)))
    model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", router_encoder=args.router_encoder))
    if conversations:
        add_described_tasks(model, tokenizer, conversations, args.router_encoder)
    return model, tokenizer


def clinc_rows(args) -> dict[str, list[dict]]:
    stream = load_stream("clinc150", args.data_dir)
    return {split: [row for own in stream.values() for row in own[split]] for split in ("train", "validation", "test")}


def by_task(rows: list[dict]) -> dict[str, list[list[str]]]:
    tasks = defaultdict(list)
    for row in rows:
        tasks[row["task"]].append([row["prompt"]])
    return tasks


def add_router_flags(parser: argparse.ArgumentParser, model: str) -> None:
    """Those that `token_bank` and `clinc_rows` read, and the split to score."""
    parser.add_argument("--data-dir", help="where the corpora are (default: download them)")
    parser.add_argument("--model", default=model, help="whose tokens the sketches count")
    parser.add_argument("--router-encoder", default=DEFAULT_ENCODER)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
