"""SGD's mixed traffic with its true domains, and how logs are given to discovery and compared with them."""

import io
import json
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from parts.files import read_lines
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

from peft_tcl.cli import main as peft_tcl
from peft_tcl.data import read_examples
from peft_tcl.data.discovery.api import Discovery


def read_traffic(args, split: str) -> list[tuple[dict, list[str]]]:
    """Each conversation, and the service of each of its assistant messages, which discovery never gets."""
    logs = read_lines(args.traffic / f"{split}.jsonl")
    return list(zip(logs, read_lines(args.traffic / "labels" / f"{split}.jsonl"), strict=True))


def domain_of(service: str) -> str:
    return service.partition("_")[0]


def written(path: Path, rows) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def discovered(path: Path, bank: Path | None = None) -> Discovery:
    return Discovery({"train": read_examples(path, required=("prompt", "completion"), skip_broken=True)}, bank)


def command(*arguments) -> dict:
    with redirect_stdout(io.StringIO()) as output:
        status = peft_tcl([*map(str, arguments), "--json"])
    if status:
        raise SystemExit(status)
    return json.loads(output.getvalue())


def matched_percent(gold, found) -> float:
    """The share that is right under the best one-to-one pairing, so that merging and splitting both cost."""
    table = contingency_matrix(gold, found)
    return round(100 * table[linear_sum_assignment(table, maximize=True)].sum() / table.sum(), 2)


def most_common(values: np.ndarray) -> str | None:
    return Counter(values.tolist()).most_common(1)[0][0] if len(values) else None
