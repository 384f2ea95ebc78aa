"""How much a new service gains from the hypernetwork's start, against a blank adapter and a copy of the last task.

python benchmarks/few_dialogues.py --bank runs/sgd15/tcl/order-1/bank --output few_dialogues.json

Only the start differs: the bank, optimiser, steps, rate and dialogues are the same. Each new task is deleted again.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from common import report

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, Strategy, load_bank
from peft_tcl.assistant import predict_dialogues, score_dialogues, train_dialogues
from peft_tcl.assistant.evaluation import state_losses
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import load_dialogues
from peft_tcl.utils.seeds import sampled


class Blank(Strategy):
    def read_task(self, trainer, name, dataset):
        require_bank(trainer.model).start_from({})


class Copy(Strategy):
    def read_task(self, trainer, name, dataset):
        bank = require_bank(trainer.model)
        bank.start_from({len(bank.manifest.tasks) - 1: 1.0})


STARTS = {"blank": Blank, "copy": Copy, "ours": Strategy}


def measure(model, tokenizer, start: str, recipe: dict, train: list, scored: list, generates: bool) -> dict:
    service = train[0].task
    with tempfile.TemporaryDirectory() as folder:
        arguments = ContinualTrainingArguments(folder, **recipe, disable_tqdm=True, logging_strategy="no")
        trainer = ContinualTrainer(model, arguments, processing_class=tokenizer, strategy=STARTS[start]())
        steps = train_dialogues(trainer, {service: train}, replies=False)[service].global_step
    scores = {"steps": steps, "loss": state_losses(model, tokenizer, scored)[service]}
    if generates:
        rows = predict_dialogues(model, tokenizer, scored, routed=False, batch_size=128, max_new_tokens=80)
        scores["jga"] = score_dialogues(rows)[service]["known"]["jga"]
    model.delete_task(service)
    return scores


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bank", required=True, help="one that has learned other services in the stateful mode")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--data-dir")
    parser.add_argument("--services", nargs="+", default=["hotels_2", "rentalcars_1", "media_1", "buses_1"])
    parser.add_argument("--dialogues", type=int, nargs="+", default=[5, 20, 100])
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3])
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--min-steps", type=int)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--loss-only", action="store_true")
    args = parser.parse_args(argv)
    model, tokenizer = load_bank(args.bank, router_encoder=None)
    data, results = load_dialogues("sgd15", args.data_dir, tasks=args.services), []
    for service, count, start, rate in product(args.services, args.dialogues, args.starts, args.rates):
        recipe = {"learning_rate": rate, "per_device_train_batch_size": args.batch_size}
        recipe |= {"num_train_epochs": args.epochs, "min_steps": args.min_steps}
        train = sampled(data[service]["train"], count, service)
        scores = measure(model, tokenizer, start, recipe, train, data[service][args.split], not args.loss_only)
        results.append({"service": service, "dialogues": len(train), "start": start, "rate": rate, **scores})
        report(__file__, args.output, {"split": args.split, "runs": results}, model.device.type)


if __name__ == "__main__":
    main()
