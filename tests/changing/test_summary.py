"""The arithmetic of benchmarks/corrections.py, on records small enough to check by hand."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("corrections")


def test_rounds_are_pooled_over_the_tasks(script):
    def task(tests, before, *rounds):
        keys = ("learned", "earlier", "earlier_held", "seconds", "right")
        usual = {"corrections": 8, "over_the_limit": False}
        entries = [usual | dict(zip(keys, (*each[:-1], {"requests": each[-1]}), strict=True)) for each in rounds]
        return {
            "tests": {"requests": tests},
            "right_before": {"requests": before},
            "rounds": entries,
            "training_seconds": 10,
        }

    records = [task(100, 90, (8, 0, 0, 2, 85), (6, 8, 7, 4, 77)), task(300, 270, (7, 0, 0, 1, 271), (8, 8, 5, 1, 275))]
    found = script.summary_of_rounds(records)
    assert (found["learned_in_first"], found["learned"], found["earlier_held_in_last"]) == (93.8, 90.6, 75.0)
    assert [found[f"right_{when}"]["requests"] for when in ("before", "after_first", "after_last")] == [90, 89, 88]
    assert found["time_against_training"] == 0.2


def test_a_new_task_counts_by_the_old_one_that_loses_most(script):
    def new(*pairs):
        return {old: {"real": real, "estimate": estimate} for old, (real, estimate) in enumerate(pairs)}

    found = script.summary_of_taking([new((6, 2), (0, 0)), new((9, 7), (0, 0)), new((0, 4), (0.5, 0)), new((3, 9))])
    assert found == {"real": {"over_5": {"new_tasks": 2, "flagged": 1}, "under_1": {"new_tasks": 1, "flagged": 1}}}


def test_a_kind_of_test_that_no_task_has_gets_no_score(script):
    entry = {"corrections": 8, "over_the_limit": False, "learned": 8, "earlier": 0, "earlier_held": 0, "seconds": 1}
    tests, right = {"calls": 4, "others": 0}, {"calls": 3, "others": 0}
    record = {"tests": tests, "right_before": right, "rounds": [entry | {"right": right}], "training_seconds": 10}
    assert script.summary_of_rounds([record])["right_before"] == {"calls": 75}
