"""Time and memory of `read_examples` at the size of SGD and at ten times that, beside `datasets.load_dataset`.

    python benchmarks/reading.py --output reading.json

Each reading runs in a new process, after a warm-up on a small file. Memory is the rise in that process's peak resident
size. `load_dataset` starts with an empty cache, and checks no rows. Linux and macOS only.
"""

import argparse
import csv
import hashlib
import json
import multiprocessing
import os
import random
import resource
import statistics
import string
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

SGD_EXAMPLES = 70_000  # The training split, end to end.
SGD_TASKS = 19
COLUMNS = ("task", "prompt", "completion")
BUILDERS = {"jsonl": "json", "json": "json", "csv": "csv", "parquet": "parquet"}
READERS = ("read_examples", "load_dataset")


def synthetic_examples(count: int, seed: int) -> Iterator[dict[str, str]]:
    """Yield examples of about 350 bytes, with commas, quotes and a few characters outside ASCII."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(2000)]
    words += ["café", "€5", "yes,", "please,"]
    for _ in range(count):
        yield {
            "task": f"task_{rng.randrange(SGD_TASKS)}",
            "prompt": " ".join(rng.choices(words, k=rng.randint(10, 80))),
            "completion": f'find(name="{" ".join(rng.choices(words, k=rng.randint(2, 16)))}")',
        }


def write_file(path: Path, count: int, seed: int) -> None:
    examples = synthetic_examples(count, seed)
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema([(name, pa.string()) for name in COLUMNS])) as parquet:
            while batch := list(islice(examples, 10_000)):
                parquet.write_table(pa.Table.from_pylist(batch))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        lines = (json.dumps(example, ensure_ascii=False) + "\n" for example in examples)
        if path.suffix == ".csv":
            table = csv.DictWriter(file, COLUMNS)
            table.writeheader()
            table.writerows(examples)
        elif path.suffix == ".jsonl":
            file.writelines(lines)
        else:
            file.writelines(("," if index else "[") + line for index, line in enumerate(lines))
            file.write("]")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def read_once(reader: str, path: Path, warm_up: Path) -> tuple[float, float, str]:
    """Return the seconds, the MiB and a hash of the examples. Runs in a child process."""
    import datasets

    from peft_tcl.data import read_examples

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:

        def read(file: Path) -> Any:
            if reader == "read_examples":
                return read_examples(file)
            return datasets.load_dataset(
                BUILDERS[file.suffix[1:]], data_files=str(file), split="train", cache_dir=cache
            )

        read(warm_up)
        before, start = peak_mib(), time.perf_counter()
        dataset = read(path)
        seconds, mib = time.perf_counter() - start, peak_mib() - before
        digest = hashlib.sha256()
        for batch in dataset.iter(10_000):
            digest.update(json.dumps([batch[name] for name in COLUMNS]).encode())
    return seconds, mib, digest.hexdigest()


def measure(path: Path, warm_up: Path, repeats: int) -> dict[str, Any]:
    """Read one file with both readers in turn, and check that they agree."""
    runs: dict[str, list[tuple[float, float, str]]] = {reader: [] for reader in READERS}
    for reader in READERS * repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
            runs[reader].append(process.submit(read_once, reader, path, warm_up).result())
    if len({digest for results in runs.values() for _, _, digest in results}) != 1:
        raise RuntimeError(f"The readers disagree on {path.name}.")
    result: dict[str, Any] = {"file_mib": path.stat().st_size / 2**20}
    for reader, results in runs.items():
        seconds, mib, _ = zip(*results, strict=True)
        result[reader] = {
            "seconds": statistics.median(seconds),
            "seconds_range": [min(seconds), max(seconds)],
            "peak_mib": statistics.median(mib),
        }
    result["ratio_to_load_dataset"] = ratios(result["read_examples"], result["load_dataset"])
    return result


def ratios(above: dict[str, Any], below: dict[str, Any]) -> dict[str, float | None]:
    return {key: round(above[key] / below[key], 2) if below[key] else None for key in ("seconds", "peak_mib")}


def show(suffix: str, result: dict[str, Any]) -> None:
    for size in ("1x", "10x"):
        ours, peer, ratio = (result[size][key] for key in (*READERS, "ratio_to_load_dataset"))
        print(
            f"{suffix:8}{size:>4}  {ours['seconds']:6.2f} s {ours['peak_mib']:6.0f} MiB"
            f"   load_dataset {peer['seconds']:6.2f} s {peer['peak_mib']:6.0f} MiB"
            f"   ours / theirs: time {ratio['seconds']}, memory {ratio['peak_mib']}"
        )
    growth = result["ratio_10x_to_1x"]
    print(f"{suffix:8}10x / 1x: time {growth['seconds']}, memory {growth['peak_mib']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--examples", type=int, default=SGD_EXAMPLES, help="examples in the smaller file")
    parser.add_argument("--formats", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"  # Or `load_dataset` spends time reporting its use over the network.
    multiprocessing.set_forkserver_preload(["peft_tcl.data"])
    results = {}
    for suffix in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            warm_up = Path(folder, f"warm_up.{suffix}")
            write_file(warm_up, 10, args.seed)
            result = {}
            for scale in (1, 10):
                path = Path(folder, f"{scale}x.{suffix}")
                write_file(path, scale * args.examples, args.seed)
                result[f"{scale}x"] = {"examples": scale * args.examples, **measure(path, warm_up, args.repeats)}
        result["ratio_10x_to_1x"] = ratios(result["10x"]["read_examples"], result["1x"]["read_examples"])
        show(suffix, result)
        results[suffix] = result

    from common import report  # It imports torch, which the measured processes should not carry.

    report(__file__, args.output, results)


if __name__ == "__main__":
    main()
