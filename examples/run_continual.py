"""Train a bank on your own examples, in the style of the Transformers example scripts.

    python examples/run_continual.py --model_name_or_path distilbert/distilgpt2 \
        --train_file train.jsonl --validation_file validation.jsonl --output_dir runs/bank

`accelerate launch` runs it on several processes, and `--resume_from_checkpoint true` lets a stopped run go on.
Every `ContinualTrainingArguments` field is a flag, whose default `--method` may change. One JSON file of arguments may
stand in for them all.
"""

import json
import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path

from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, set_seed

from peft_tcl.baselines.strategies import BaselineArguments
from peft_tcl.data import read_examples, split_by_task
from peft_tcl.methods import METHODS


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The base model's folder or Hub id."})
    method: str = field(default="tcl", metadata={"help": "How to learn.", "choices": list(METHODS)})
    bank: str | None = field(default=None, metadata={"help": "A saved bank of that method to add the tasks to."})
    bottleneck_size: int | None = field(default=None, metadata={"help": "The inner width of a new bank's adapters."})


@dataclass
class DataArguments:
    train_file: str = field(metadata={"help": "Examples with the columns task, prompt and completion."})
    validation_file: str | None = field(default=None, metadata={"help": "The same, to evaluate on."})


def parse_arguments() -> tuple[ModelArguments, DataArguments, BaselineArguments]:
    parser = HfArgumentParser((ModelArguments, DataArguments, BaselineArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        given = json.loads(Path(sys.argv[1]).read_bytes())
        if (method := given.get("method", "tcl")) not in METHODS:
            parser.error(f"The method {method!r} is none of {list(METHODS)}.")
        return parser.parse_dict({**METHODS[method].training, **given})
    parser.set_defaults(**METHODS[parser.parse_args().method].training)
    return parser.parse_args_into_dataclasses()


def main() -> None:
    model_args, data_args, training_args = parse_arguments()
    method = METHODS[model_args.method]
    logging.basicConfig()
    logging.getLogger("peft_tcl").setLevel(logging.INFO)
    set_seed(training_args.seed)

    train = split_by_task(read_examples(data_args.train_file))
    validation = split_by_task(read_examples(data_args.validation_file)) if data_args.validation_file else {}

    tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
    base = AutoModelForCausalLM.from_pretrained(model_args.model_name_or_path)
    if model_args.bank:
        model = PeftModel.from_pretrained(base, model_args.bank)
    else:
        shape = {"bottleneck_size": model_args.bottleneck_size} if model_args.bottleneck_size else {}
        model = get_peft_model(base, method.make_config(**shape))
    model.print_trainable_parameters()

    trainer = method.make_trainer(model, training_args, tokenizer)
    if model_args.bank:
        trainer.memory.fetch([Path(model_args.bank, "memory")])
    tasks = {task: {"train": examples, "validation": validation.get(task, ())} for task, examples in train.items()}
    resume = training_args.resume_from_checkpoint  # text, when it comes from a flag
    trainer.train_tasks(tasks, resume_from_checkpoint={"true": True, "false": False}.get(str(resume).lower(), resume))
    trainer.save_model()

    losses = {task: trainer.evaluate_task(task, examples)["completion_loss"] for task, examples in validation.items()}
    if losses:
        metrics = {f"{task}/completion_loss": loss for task, loss in losses.items()}
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
