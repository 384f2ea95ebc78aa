"""Training on chat logs: `ContinualTrainer` with LoRA tasks, against TRL's `SFTTrainer` with a LoRA of the same size.

    python examples/sgd_to_logs.py SGD LOGS
    python benchmarks/training_speed.py --logs LOGS --output training.json
    python benchmarks/training_speed.py --logs LOGS --system-tokens 500 --output training_system.json

Both get the same tokens, with no schemas, and the same loss: each token of the assistant's turns, with equal weight.
The peer trains for `--steps`. We train afresh for growing shares of those, until we reach its validation loss. Each run
has a process of its own. Its time is that of the whole call, and its memory the peak beyond the loaded model.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from common import parser_for, report
from datasets import Dataset
from parts.files import as_dataset, sampled_logs
from peft import LoraConfig, get_peft_model
from transformers import set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.bank.loading import load_base
from peft_tcl.benchmark.resources import PeakMemory
from peft_tcl.training.arguments import has_native_bf16
from peft_tcl.training.inputs import Encoder

RANK = 8
RULE = "Answer briefly and politely, and confirm every booking with the user before you make it. "


def read_logs(args, split, count):
    logs = sampled_logs(args.logs, args.service, split, count)
    for log in logs:
        log["messages"][0]["content"] += " " + RULE * (args.system_tokens // 17) if args.system_tokens else ""
    return as_dataset(logs)


def new_bank(base):
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", rank=RANK, router_encoder=None)
    return get_peft_model(base, config)


def tokenised(args):
    """The training and validation rows as our trainer encodes them, with labels on the assistant's turns alone."""
    base, tokenizer = load_base(args.model)
    encoder = Encoder(new_bank(base), tokenizer, ContinualTrainingArguments("unused", max_length=args.max_length))
    logs = {"train": read_logs(args, "train", args.dialogues), "validation": read_logs(args, "validation", args.scored)}
    (task,) = encoder.tasks({"task": logs}, {"task": False}, None)
    return [
        [
            {"input_ids": row["input_ids"], "labels": [-100] * (n := row["prompt_length"]) + row["labels"][n:]}
            for row in rows
        ]
        for rows in (task.train, task.validation)
    ]


def peer(base, tokenizer, settings, rows, args):
    """TRL never builds the logits. Its packing needs FlashAttention, so rows are grouped by length instead."""
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(**settings, activation_checkpointing=False, train_sampling_strategy="group_by_length")
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    trainer = SFTTrainer(base, config, None, Dataset.from_list(rows), None, tokenizer, peft_config=lora)
    trainer.train()
    return trainer


def ours(base, tokenizer, settings, rows, args):
    arguments = ContinualTrainingArguments(**settings, prompt_loss_weight=0, call_loss_weight=1)
    trainer = ContinualTrainer(new_bank(base), arguments, processing_class=tokenizer)
    trainer.train_task("task", read_logs(args, "train", args.dialogues))
    return trainer


@torch.no_grad()
def loss_of(model, rows):
    nats = tokens = 0
    for row in rows:
        count = sum(label != -100 for label in row["labels"][1:])
        inputs = {key: torch.tensor([values], device=model.device) for key, values in row.items()}
        nats, tokens = nats + count * model.eval()(**inputs).loss.item(), tokens + count
    return nats / tokens


def run(side, steps, rate, data, args):
    import trl  # noqa: F401, so that neither side pays for the import

    set_seed(0)
    (train, validation), (base, tokenizer) = data, load_base(args.model)
    loss_of(base, [{"input_ids": [1, 2], "labels": [1, 2]}])  # which reads the mapped weights
    with tempfile.TemporaryDirectory() as folder, PeakMemory() as memory:
        on_cpu = base.device.type == "cpu"
        settings = {"output_dir": folder, "max_steps": steps, "learning_rate": rate, "warmup_steps": 0.05}
        settings |= {"per_device_train_batch_size": args.batch_size, "max_length": args.max_length}
        settings |= {"bf16": has_native_bf16(on_cpu), "use_cpu": on_cpu, "save_strategy": "no", "disable_tqdm": True}
        before, start, busy = memory.bytes, time.perf_counter(), time.process_time()
        trainer = side(base, tokenizer, settings, train, args)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - busy
        peak = memory.bytes - before
    tokens = steps * args.batch_size * sum(len(row["input_ids"]) for row in train) / len(train)
    seconds = cpu_seconds if args.cpu_time else seconds
    found = {"steps": steps, "rate": rate, "seconds": seconds, "tokens_a_second": tokens / seconds, "peak_bytes": peak}
    return found | {"validation_loss": loss_of(trainer.model, validation)}


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def best_run(side, steps, rates, data, args):
    runs = [apart(run, side, steps, rate, data, args) for rate in rates]
    tried = {each["rate"]: each["validation_loss"] for each in runs}
    return min(runs, key=lambda each: each["validation_loss"]) | {"loss_by_rate": tried}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--logs", type=Path, required=True, help="the output of examples/sgd_to_logs.py")
    parser.add_argument("--service", default="RideSharing_1")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dialogues", type=int, default=1000, help="for training, at most")
    parser.add_argument("--scored", type=int, default=20, help="validation dialogues, at most")
    parser.add_argument("--system-tokens", type=int, default=0, help="about so many more in each system prompt")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=60, help="of the peer")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.4, 0.5, 0.7, 1.0], help="of those, for us")
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3], help="each side takes its best")
    parser.add_argument("--cpu-time", action="store_true", help="count the CPU's time, and not the clock's")
    args = parser.parse_args()

    data = apart(tokenised, args)
    theirs, runs = best_run(peer, args.steps, args.rates, data, args), []
    for share in args.shares:
        rates = [runs[0]["rate"]] if runs else args.rates
        runs.append(best_run(ours, round(share * args.steps), rates, data, args))
        reached = runs[-1]["validation_loss"] <= theirs["validation_loss"]
        ratios = {key: runs[-1][key] / theirs[key] for key in ("seconds", "tokens_a_second", "peak_bytes")}
        results = {"reached": reached, "over_peer": ratios, "peer": theirs, "ours": runs}
        report(__file__, args.output, results, "cuda" if torch.cuda.is_available() else "cpu")
        if reached:
            break


if __name__ == "__main__":
    main()
