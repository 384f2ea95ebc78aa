"""Keep a benchmark's results in this folder, without the corpus's text, and print them as a table.

python benchmarks/keep.py runs/tcl-sgd19    # writes benchmarks/results/tcl-sgd19.json

Run it in the checkout that ran the benchmark, whose commit it records for each method. Methods that were kept earlier
stay, if they had the same settings and data.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from common import describe_run
from tabulate import tabulate

TRAINING = (
    *("num_train_epochs", "max_steps", "learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("lr_scheduler_type", "bf16", "orthogonal_updates", "prompt_loss_weight", "penalty_weight", "memory_size"),
)


def kept_method(results: dict[str, Any], label: str, commit: str) -> dict[str, Any]:
    """Times and memory are left out too: they compare only on a machine that does nothing else."""
    summary = {key: results["methods"][label][key] for key in ("routed", "known", "parameters")}
    runs = [kept_run(run) for run in results["runs"] if run["method"] == label]
    return {"commit": commit, **summary, "runs": runs}


def kept_run(run: dict[str, Any]) -> dict[str, Any]:
    kept = {key: run[key] for key in ("order", "seed", "config", "environments", "optimizer_steps")}
    kept["training"] = {key: run["training"].get(key) for key in TRAINING}
    kept["final_scores"] = {
        setting: {metric: matrix[-1] for metric, matrix in metrics.items()}
        for setting, metrics in run["scores"].items()
    }
    return kept


def earlier_methods(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    earlier = json.loads(path.read_text()) if path.exists() else {}
    return earlier["methods"] if earlier.get("settings") == settings else {}


def averages(method: dict[str, Any]) -> dict[str, float]:
    return {
        f"{setting} {metric}": summary["average"]["mean"]
        for setting in ("routed", "known")
        for metric, summary in method[setting].items()
        if metric != "exact_match"
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the --output-dir of a finished benchmark")
    parser.add_argument("--output", type=Path, help="in place of the file in benchmarks/results/")
    args = parser.parse_args()
    path = args.output or Path(__file__).parent / "results" / f"{args.folder.name}.json"
    commit = describe_run(__file__, [])["commit"]
    results = json.loads((args.folder / "results.json").read_text())
    methods = earlier_methods(path, results["settings"])
    methods |= {label: kept_method(results, label, commit) for label in results["methods"]}
    kept = {"settings": results["settings"], "data": results["data"], "methods": methods}
    path.write_text(json.dumps(kept, separators=(",", ":")) + "\n")
    rows = [{"method": label, **averages(method)} for label, method in methods.items()]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
