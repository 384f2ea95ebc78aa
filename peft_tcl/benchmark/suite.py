"""Run every method over every order, then write the results and the report."""

from __future__ import annotations

import logging
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..dialogue import score_predictions
from ..utils.files import write_whole
from ..utils.locks import locked
from .files import read_record, write_record
from .plan import DEFAULT_SCOPE, Benchmark, task_orders
from .report import render_report
from .run import RECORD, Run, check_same
from .summary import summarise

logger = logging.getLogger(__name__)

RESULTS = "results.json"
REPORT = "report.html"


def run_benchmark(benchmark: Benchmark, output_dir: str | Path, jobs: int = 1) -> dict[str, Any]:
    """Finish whatever `output_dir` does not hold yet, and return the contents of its `results.json`.

    `jobs` runs go on at a time, each in its own process.
    """
    root = Path(output_dir)
    if root.exists() and not root.is_dir():
        raise ValueError(f"{root} is a file. Pass a folder as --output-dir.")
    _check_data(benchmark)
    orders = task_orders(
        list(benchmark.tasks), benchmark.orders, benchmark.shuffle, benchmark.seed, benchmark.first_orders
    )
    # Order by order, so that a benchmark cut short has runs of every method to compare.
    runs = [
        Run(benchmark, entry, number, order, root)
        for number, order in enumerate(orders, start=1)
        for entry in benchmark.entries
    ]
    with locked(root):
        _check_folder(benchmark, root)
        for run in runs:
            run.adopt_saved()
        diverged: dict[str, str] = {}
        with _started(runs, jobs) as outcomes:
            for run, outcome in zip(runs, outcomes, strict=True):
                try:
                    if run.entry.label not in diverged:
                        run.record = outcome()
                except FloatingPointError as error:
                    diverged[run.entry.label] = f"{run.entry.label}: {error}"
        records = [run.record for run in runs if run.entry.label not in diverged]
        if records:
            write_record(root / RESULTS, summarise(benchmark.settings, benchmark.data, records))
            results = read_record(root / RESULTS)
            write_whole(root / REPORT, [render_report(results)])
    if diverged:
        raise FloatingPointError(" ".join(diverged.values()) + f" {root / REPORT} has the others." * bool(records))
    return results


@contextmanager
def _started(runs: list[Run], jobs: int) -> Iterator[list[Callable[[], dict[str, Any]]]]:
    """For each run, a call that gives its record once it has finished."""
    if jobs == 1:
        yield [partial(_finished, run) for run in runs]
        return
    threads = max(1, torch.get_num_threads() // jobs)
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,))
    try:
        yield [pool.submit(_finished, run).result for run in runs]
    finally:
        pool.shutdown(cancel_futures=True)


def _finished(run: Run) -> dict[str, Any]:
    run.finish()
    return run.record


def _check_data(benchmark: Benchmark) -> None:
    for task, splits in benchmark.tasks.items() if benchmark.scorer and not benchmark.stateful else ():
        try:
            score_predictions({**row, "prediction": ""} for row in splits["test"])
        except ValueError as error:
            raise ValueError(f"The {benchmark.split} examples of {task!r} cannot be scored. {error}") from error
    for entry in benchmark.entries:
        if entry.method.keeps_best_epoch and not benchmark.has_validation:
            logger.warning(f"Not every task has validation examples, so {entry.label} keeps its last epoch.")


def _check_folder(benchmark: Benchmark, root: Path) -> None:
    records = sorted(root.glob(f"*/order-*/{RECORD}"))
    for path in records:
        check_same(path, DEFAULT_SCOPE | read_record(path)["settings"], benchmark.settings)
    for path in (root / RESULTS, root / REPORT):
        if path.exists() and not records:
            raise ValueError(f"{path} exists, with no runs beside it. Remove it, or pass another --output-dir.")
