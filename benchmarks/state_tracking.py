"""State tracking on `sgd15`, and what separates a bank of adapters from one model that is trained on all services.

python benchmarks/state_tracking.py --split-ids IDS --work WORK --output sgd15.json
python benchmarks/state_tracking.py --split-ids IDS --work WORK2 --output gap.json --steps 60 \
    --services services_4 hotels_4 services_3 hotels_3 --arms ours one-adapter full-each multi

IDS is a JSON file that lists each service's dialogue ids under `train`, `dev` and `test`, as TaSL and RoS split them.
Of the two middle arms, one shares the data and keeps an adapter's size, and the other does the opposite. Only ours is
also scored routed. Run it again to resume.
"""

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from common import parser_for, report
from datasets import Dataset, concatenate_datasets
from parts.blocked_attention import use_blocked_attention
from transformers import set_seed

from peft_tcl import ContinualTrainer, Strategy
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.placement import pick_device
from peft_tcl.bank.tasks import require_bank
from peft_tcl.dialogue import load_dialogues
from peft_tcl.dialogue.scoring import TaskScores
from peft_tcl.evaluation.evaluator import evaluate
from peft_tcl.evaluation.prediction import Options
from peft_tcl.formats.state_tracking.dialogues import Dialogue, DialogueSet
from peft_tcl.methods import METHODS
from peft_tcl.routing.router import Router
from peft_tcl.training.arguments import has_native_bf16
from peft_tcl.training.strategy import Learner

MAX_NEW_TOKENS = 80

Services = dict[str, dict[str, list[Dialogue]]]


class OneAdapter(Strategy):
    """The first task learns all services with all their steps, and the others are copies of it."""

    def preview(self, trainer: Learner, datasets: Mapping[str, Dataset]) -> None:
        self.datasets = list(datasets.values())

    def read_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        bank = require_bank(trainer.model)
        bank.start_from({0: 1.0} if bank.manifest.tasks else {})

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        is_first = not require_bank(trainer.model).manifest.tasks
        return concatenate_datasets(self.datasets) if is_first else dataset.select([])


class Arm(NamedTuple):
    method: str
    strategy: type[Strategy] | None = None
    model_for_each: bool = False


ARMS = {
    "ours": Arm("tcl"),
    "one-adapter": Arm("tcl", OneAdapter),
    "full-each": Arm("finetune", model_for_each=True),
    "multi": Arm("multi"),
}


def published_split(args: argparse.Namespace) -> Services:
    """A partial corpus gives the dialogues that it has, and the results count them."""
    ids = json.loads(args.split_ids.read_text())
    services = {}
    for name, splits in load_dialogues("sgd15", args.data_dir, tasks=args.services).items():
        by_id = {dialogue.id: dialogue for split in splits.values() for dialogue in split}
        found = {split: [by_id[each] for each in ids[name][split] if each in by_id] for split in ("train", args.split)}
        services[name] = {"train": found["train"][: args.max_examples], "scored": found[args.split]}
    return services


def scores_of(args: argparse.Namespace, name: str, services: Services, folder: Path) -> dict[str, TaskScores]:
    arm = ARMS[name]
    method = METHODS[arm.method]
    recipe = {"per_device_train_batch_size": args.batch_size, "save_steps": 50, "save_total_limit": 1}
    if args.epochs:
        recipe["num_train_epochs"] = args.epochs
    if args.steps:
        recipe["max_steps"] = args.steps * (len(services) if arm.strategy is OneAdapter else 1)
    if not method.routes:
        recipe["learning_rate"] = args.full_rate

    set_seed(0)
    model, tokenizer = new_bank(args.model, method.make_config(), arm.method)
    arguments = method.make_arguments(str(folder), False, **recipe)
    strategy = (arm.strategy or method.strategy_class)()
    trainer = ContinualTrainer(model, arguments, processing_class=tokenizer, strategy=strategy)
    tasks = {task: {"train": DialogueSet(splits["train"], replies=False)} for task, splits in services.items()}
    trainer.train_tasks(tasks, resume_from_checkpoint=True)

    router = Router(model, tokenizer)
    options = Options(MAX_NEW_TOKENS, routed=name == "ours", routing={"threshold": math.inf})
    return {
        task: kept_scores(router, splits["scored"], options, folder / f"{args.split}-{task}.json")
        for task, splits in services.items()
    }


def kept_scores(router: Router, dialogues: list[Dialogue], options: Options, path: Path) -> TaskScores:
    """Of one service. They are kept with its predictions, so that a stopped run goes on with the next."""
    if not path.exists():
        evaluation = evaluate(router, dialogues, options)
        path.write_text(json.dumps({"scores": evaluation.scores[dialogues[0].task], "rows": evaluation.rows}))
    return json.loads(path.read_text())["scores"]


def measure(args: argparse.Namespace, name: str, services: Services) -> dict[str, object]:
    groups = [{task: splits} for task, splits in services.items()] if ARMS[name].model_for_each else [services]
    scores: dict[str, TaskScores] = {}
    for number, group in enumerate(groups):
        scores |= scores_of(args, name, group, args.work / f"{name}-{number}")
    first = next(iter(scores.values()))
    means = {
        setting: {metric: fmean(each[setting][metric] for each in scores.values()) for metric in first[setting]}
        for setting in ("known", "routed")
    }
    return {**means, "services": scores}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--split-ids", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="keeps the checkpoints and the finished arms")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["ours"])
    parser.add_argument("--services", nargs="+", help="by default all 15, in the first published order")
    parser.add_argument("--split", choices=("dev", "test"), default="test", help="the one to score")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data-dir", help="where SGD is (default: download it)")
    parser.add_argument("--max-examples", type=int, help="training dialogues of each service")
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--steps", type=int, help="for each service, in place of epochs")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--full-rate", type=float, default=3e-4, help="of the arms that train all weights")
    args = parser.parse_args()

    device = pick_device(None).type
    if device == "cpu" and has_native_bf16(on_cpu=True):
        use_blocked_attention()
    services = published_split(args)
    counts = {task: {split: len(each) for split, each in splits.items()} for task, splits in services.items()}
    arms = {}
    for name in args.arms:
        finished = args.work / f"{name}-{args.split}.json"
        if not finished.exists():
            finished.write_text(json.dumps(measure(args, name, services)))
        arms[name] = json.loads(finished.read_text())
    report(__file__, args.output, {"dialogues": counts, "arms": arms}, device)


if __name__ == "__main__":
    main()
