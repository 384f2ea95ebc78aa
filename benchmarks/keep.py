"""Keep a benchmark's results in this folder, without the corpus's text, and print them as a table.

python benchmarks/keep.py runs/transfer    # writes benchmarks/results/transfer.json
"""

import argparse
import json
from pathlib import Path
from statistics import fmean
from typing import Any

from tabulate import tabulate

from peft_tcl.benchmark.summary import spread

RESULTS = Path(__file__).parent / "results"
TRAINING = (
    *("num_train_epochs", "max_steps", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("lr_scheduler_type", "bf16", "orthogonal_updates", "prompt_loss_weight", "penalty_weight", "memory_size"),
)


def kept(results: dict[str, Any]) -> dict[str, Any]:
    """Times and memory are left out too: they compare only on a machine that does nothing else."""
    keys = ("method", "order", "seed", "config", "environments", "optimizer_steps", "scores")
    runs = [
        {**{key: run[key] for key in keys}, "training": {key: run["training"].get(key) for key in TRAINING}}
        for run in results["runs"]
    ]
    methods = {}
    for label, method in results["methods"].items():
        finals = [run["scores"]["known"]["completion_loss"][-1] for run in runs if run["method"] == label]
        later = spread(fmean(row[1:]) for row in finals if len(row) > 1)
        methods[label] = {key: method[key] for key in ("orders", "routed", "known", "parameters")}
        methods[label]["later_tasks_loss"] = later
    return {"settings": results["settings"], "data": results["data"], "methods": methods, "runs": runs}


def row(method: dict[str, Any]) -> dict[str, Any]:
    cells = {
        f"{setting} {metric}": summary["average"]["mean"]
        for setting in ("routed", "known")
        for metric, summary in method[setting].items()
        if metric != "exact_match"
    }
    cells["its backward transfer"] = method["known"]["completion_loss"]["backward_transfer"]["mean"]
    cells["on later tasks"], cells["±"] = method["later_tasks_loss"].values()
    return cells | {"parameters": method["parameters"]["added"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="the --output-dir of finished benchmarks")
    for folder in parser.parse_args().folders:
        results = kept(json.loads((folder / "results.json").read_text()))
        (RESULTS / f"{folder.name}.json").write_text(json.dumps(results, separators=(",", ":")) + "\n")
        rows = [{folder.name: label, **row(method)} for label, method in results["methods"].items()]
        print(tabulate(rows, "keys", "github", floatfmt=".3f"), end="\n\n")


if __name__ == "__main__":
    main()
