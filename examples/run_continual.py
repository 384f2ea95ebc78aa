"""Train a bank on your own examples, in the style of the Transformers example scripts.

    python examples/run_continual.py --model_name_or_path distilbert/distilgpt2 \
        --train_file train.jsonl --validation_file validation.jsonl --output_dir runs/bank

Every `ContinualTrainingArguments` field is a flag. One JSON file of arguments may stand in for them all.
"""

import logging
import sys
from dataclasses import dataclass, field

from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.data import read_examples, split_by_task


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "The base model's folder or Hub id."})
    bank: str | None = field(default=None, metadata={"help": "A saved bank to add the tasks to."})
    bottleneck_size: int = field(default=24, metadata={"help": "The inner width of a new bank's adapters."})


@dataclass
class DataArguments:
    train_file: str = field(metadata={"help": "Examples with the columns task, prompt and completion."})
    validation_file: str | None = field(default=None, metadata={"help": "The same, to evaluate on."})


def main() -> None:
    parser = HfArgumentParser((ModelArguments, DataArguments, ContinualTrainingArguments))
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        model_args, data_args, training_args = parser.parse_json_file(sys.argv[1])
    else:
        model_args, data_args, training_args = parser.parse_args_into_dataclasses()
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
        model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", bottleneck_size=model_args.bottleneck_size))
    model.print_trainable_parameters()

    trainer = ContinualTrainer(model=model, args=training_args, processing_class=tokenizer)
    tasks = {task: {"train": examples, "validation": validation.get(task, ())} for task, examples in train.items()}
    trainer.train_tasks(tasks)
    model.save_pretrained(training_args.output_dir, is_main_process=training_args.should_save)

    losses = {task: trainer.evaluate_task(task, examples)["completion_loss"] for task, examples in validation.items()}
    if losses:
        metrics = {f"{task}/completion_loss": loss for task, loss in losses.items()}
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
