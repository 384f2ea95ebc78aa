"""Our side of the tool-call benchmark: one bank that learns the services in order, and is never told the task."""

import tempfile
from functools import cache, partial
from pathlib import Path

from datasets import Dataset
from parts.files import as_dataset
from parts.tool_calls.changes import NEW_TOOL, cases, change_tools
from parts.tool_calls.turns import service_tools, training_logs
from parts.tool_calls.work import TRAINING, Answer, load_base, open_row, predict, shared_arguments, unit
from peft import PeftModel, get_peft_model
from transformers import AutoTokenizer, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig, route_by_loss


def load_bank(args, bank: Path | None):
    base = load_base(args)
    tokenizer = AutoTokenizer.from_pretrained(bank or args.model)
    if bank is None:
        return get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora")), tokenizer
    return PeftModel.from_pretrained(base, bank), tokenizer


def training_options(args) -> dict:
    options = shared_arguments(args, args.steps)
    if args.rate is not None:
        options["learning_rate"] = args.rate
    if args.no_schemas:
        options["schemas_in_prompt"] = False
    return options


def train_task(args, folder: Path, previous: Path | None, dataset: Dataset, **options) -> Path:
    """The `previous` bank after it has learned one more task, from this dataset alone. The folder names the task."""
    if folder.exists():
        return folder
    with unit(args, folder) as draft, tempfile.TemporaryDirectory() as scratch:
        set_seed(args.seed)
        model, tokenizer = load_bank(args, previous)
        arguments = ContinualTrainingArguments(output_dir=scratch, **training_options(args), **options)
        trainer = ContinualTrainer(model=model, args=arguments, processing_class=tokenizer)
        trainer.train_task(folder.name, dataset)
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
    return folder


def answerer(args, bank: Path) -> Answer:
    model, tokenizer = load_bank(args, bank)

    def answer(histories, tools, max_new_tokens):
        # One call shares the most prefixes. Its one limit also lets a needless call finish, and get a confidence.
        outputs = route_by_loss(
            model,
            tokenizer,
            histories,
            tools=tools,
            min_confidence=0,  # The report applies the floors.
            max_new_tokens=args.max_new_tokens,
            batch_size=args.generation_batch_size,
        )
        kept = ("task", "message", "finish_reason", "confidence", "text")
        return [{name: getattr(output, name) for name in kept} for output in outputs]

    return answer


def ours(args) -> None:
    row = open_row(args, args.name, (*TRAINING, "services", "rate", "no_schemas"), side="ours")
    bank = None
    for service in args.services:
        bank = train_task(args, row / "models" / service, bank, as_dataset(training_logs(args, service)))
    learned = [tool for service in args.services for tool in service_tools(args, service)]
    load = cache(partial(answerer, args, bank))
    for change, _, turns in cases(args):
        tools = learned + turns[0].tools if change == NEW_TOOL else change_tools(change, learned)
        predict(args, row, args.split, change, turns, tools, load)
