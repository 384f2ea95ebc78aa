"""What earlier services are worth to a new one, from a blank start, a copy of the last task, and ours.

python benchmarks/carry_over.py --work WORK --output carry_over.json                        # state tracking
python benchmarks/carry_over.py --work WORK2 --logs LOGS --model MODEL --output calls.json  # tool calls, with schemas

A copy and ours each have a bank that learned the earlier services by the same rule. All else is equal. Each seed has
another new service. Run it again to resume, or with other --after or --dialogues to add to the table.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean, geometric_mean

from common import describe_run, parser_for, report
from datasets import Dataset
from parts.blocked_attention import use_blocked_attention
from parts.files import as_dataset, read_lines, require_same_settings
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, Strategy, TWAConfig, load_bank
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import load_dialogues
from peft_tcl.evaluation.evaluator import evaluate
from peft_tcl.evaluation.prediction import Options
from peft_tcl.formats.state_tracking.dialogues import DialogueSet
from peft_tcl.routing.router import Router
from peft_tcl.training.arguments import has_native_bf16
from peft_tcl.training.strategy import Learner
from peft_tcl.utils.seeds import sampled

EARLIER = (
    *("Events_2", "Banks_1", "Restaurants_1", "Flights_2", "Media_1", "Homes_1"),
    *("Services_1", "Buses_1", "Music_2", "Hotels_1", "RideSharing_1", "RentalCars_2"),
)
NEW = ("Buses_2", "Calendar_1", "Movies_1")  # Only the first has a domain that an earlier service has.
UNLEARNED = 5  # With no dialogues, a task is set up from so many, and learns none of them.
MAX_NEW_TOKENS = 80
SETTINGS = ("model", "earlier", "scored", "epochs", "min_steps", "batch_size")  # which all runs of a table share

Examples = Dataset | DialogueSet


class Blank(Strategy):
    def read_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        require_bank(trainer.model).start_from({})


class Copy(Strategy):
    def read_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        bank = require_bank(trainer.model)
        earlier = len(bank.manifest.tasks)
        bank.start_from({earlier - 1: 1.0} if earlier else {})


class Untrained(Strategy):
    """Keeps the start that the `rule` gives a task with no examples."""

    def __init__(self, rule: Strategy) -> None:
        self.rule = rule

    def read_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        self.rule.read_task(trainer, name, dataset.select([]))

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        return dataset.select([])


STARTS = {"blank": Blank, "copy": Copy, "ours": Strategy}


def to_first_call(log: dict) -> dict:
    """With that call alone to learn. The wording of replies is mostly chance, and tools' results take long to read."""
    messages: list[dict] = []
    for message in log["messages"]:
        if "tool_calls" in message:
            return log | {"messages": [*messages, message]}
        messages.append(message | {"weight": 0} if message["role"] == "assistant" else message)
    raise ValueError("A dialogue has no tool call.")


def examples_of(args: argparse.Namespace, service: str, split: str, count: int, seed: int) -> Examples:
    key = f"{service}/{seed}"
    if args.logs:
        logs = sampled(read_lines(args.logs / split / f"{service}.jsonl"), count, key)
        return as_dataset([to_first_call(log) for log in logs])
    dialogues = load_dialogues("sgd15", args.data_dir, tasks=[service.lower()])[service.lower()][split]
    return DialogueSet(sampled(dialogues, count, key), replies=False)


def arguments_for(args: argparse.Namespace, folder: str, seed: int) -> ContinualTrainingArguments:
    recipe = {
        "num_train_epochs": args.epochs,
        "min_steps": args.min_steps,
        "per_device_train_batch_size": args.batch_size,
    }
    return ContinualTrainingArguments(folder, **recipe, seed=seed, disable_tqdm=True, logging_strategy="no")


def new_model(args: argparse.Namespace) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    set_seed(0)
    adapter_type = "lora" if args.logs else "bottleneck"
    return new_bank(args.model, TWAConfig(task_type="CAUSAL_LM", adapter_type=adapter_type, router_encoder=None), "tcl")


def model_after(args: argparse.Namespace, start: str, earlier: int) -> tuple[PeftModel, PreTrainedTokenizerBase]:
    """A bank of so many earlier services. No task changes those before it, so one long run gives them all."""
    if not earlier:
        return new_model(args)
    folder = args.work / start
    if not (folder / "bank").exists():
        model, tokenizer = new_model(args)
        arguments = arguments_for(args, str(folder), 0)
        trainer = ContinualTrainer(model, arguments, processing_class=tokenizer, strategy=STARTS[start]())
        services = EARLIER[: max(args.after)]
        tasks = {each.lower(): {"train": examples_of(args, each, "train", args.earlier, 0)} for each in services}
        trainer.train_tasks(tasks, resume_from_checkpoint=True)
        trainer.save_model(str(folder / "bank"))
    model, tokenizer = load_bank(folder / "bank")
    if len(model.task_names) < earlier:
        raise SystemExit(f"{folder} has only {len(model.task_names)} earlier services. Pass another --work.")
    for task in model.task_names[earlier:]:
        model.delete_task(task)
    return model, tokenizer


def measure(args: argparse.Namespace, seed: int, start: str, after: int, dialogues: int) -> dict[str, float]:
    """The loss on the new service's test dialogues. States are slow to write, so only the main rows have them."""
    service = args.services[seed]
    task = service.lower()
    model, tokenizer = model_after(args, start, after)
    strategy = STARTS[start]() if dialogues else Untrained(STARTS[start]())
    train = examples_of(args, service, "train", dialogues or UNLEARNED, seed)
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments_for(args, folder, seed)
        trainer = ContinualTrainer(model, arguments, processing_class=tokenizer, strategy=strategy)
        steps = trainer.train_tasks({task: {"train": train}})[task].global_step
    test = examples_of(args, service, "test", args.scored, 0)
    if args.logs:
        return {"steps": steps, "completion_loss": trainer.evaluate_task(task, test)["completion_loss"]}
    answers = dialogues > 0 and after in (0, len(EARLIER))
    options = Options(MAX_NEW_TOKENS if answers else 0, routed=False)
    scores = evaluate(Router(model, tokenizer), list(test), options).scores[task]["known"]
    return {"steps": steps} | {key: scores[key] for key in ("completion_loss", "jga") if key in scores}


def summary(runs: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Over the seeds. The services' losses differ in size, so their mean is the geometric one."""
    cells = {}
    for cell in dict.fromkeys(key.rpartition(" ")[0] for key in runs):
        own = [run for key, run in runs.items() if key.rpartition(" ")[0] == cell]
        cells[cell] = {key: fmean(run[key] for run in own) for key in own[0] if key != "commit"}
        cells[cell] |= {"completion_loss": geometric_mean(run["completion_loss"] for run in own), "seeds": len(own)}
    return cells


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--work", type=Path, required=True, help="keeps the banks and the finished runs")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="EleutherAI/pythia-31m")
    parser.add_argument("--data-dir", help="where SGD is (default: download it)")
    parser.add_argument("--logs", type=Path, help="the output of examples/sgd_to_logs.py, to learn tool calls")
    parser.add_argument("--services", nargs="+", default=NEW, help="the new ones, one for each seed")
    parser.add_argument("--after", type=int, nargs="*", default=[12, 4, 1], help="numbers of earlier services")
    parser.add_argument("--dialogues", type=int, nargs="+", default=[20, 100, 5, 0], help="of the new service")
    parser.add_argument("--earlier", type=int, default=60, help="dialogues of each earlier service")
    parser.add_argument("--scored", type=int, default=30, help="test dialogues")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--min-steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()

    if args.logs and has_native_bf16(on_cpu=True):
        use_blocked_attention()
    finished = args.work / "runs.json"
    runs = json.loads(finished.read_text()) if finished.exists() else {}
    args.work.mkdir(parents=True, exist_ok=True)
    settings = {name: getattr(args, name) for name in SETTINGS}
    settings |= {"services": list(args.services), "logs": bool(args.logs)}
    require_same_settings(args.work, settings)
    commit = describe_run(__file__, [])["commit"]  # A resumed run may have several.
    rows = [("blank", 0), *((start, after) for after in args.after for start in ("copy", "ours"))]
    for (start, after), dialogues, seed in product(rows, args.dialogues, range(len(args.services))):
        key = f"{start} after={after} dialogues={dialogues} seed={seed}"
        if key not in runs:
            runs[key] = measure(args, seed, start, after, dialogues) | {"commit": commit}
            finished.write_text(json.dumps(runs, indent=2))
    report(__file__, args.output, {"summary": summary(runs), "runs": runs})


if __name__ == "__main__":
    main()
