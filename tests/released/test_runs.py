"""The banks, checkpoints and results that a release stored open whole, and can be built on."""

import json
import math
from pathlib import Path

import pytest
from released import runs

from peft_tcl import load_bank

TOLERANCE = {"rel_tol": 1e-4, "abs_tol": 1e-4}


def each(file):
    """A test for each entry of this file in each release."""
    cases = [
        pytest.param(release, name, entry, id=f"{release.name}-{name}")
        for release in runs.RELEASES
        for name, entry in json.loads((release / f"{file}.json").read_text()).items()
    ]
    return pytest.mark.parametrize(("release", "name", "recorded"), cases)


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.unpack(release / "inputs")
    with runs.plain_cpu():
        yield


def differences(recorded, found, where=""):
    """Keys that a later version adds are none."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        pairs = {key: (value, found.get(key, "missing")) for key, value in recorded.items()}
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        pairs = dict(enumerate(zip(recorded, found, strict=True)))
    else:
        are_numbers = isinstance(recorded, float) and isinstance(found, int | float)
        is_same = math.isclose(recorded, found, **TOLERANCE) if are_numbers else recorded == found
        return [] if is_same else [f"{where} was {recorded!r} and is {found!r}"]
    return [line for key, pair in pairs.items() for line in differences(*pair, f"{where}/{key}")]


def assert_same(recorded, found):
    lines = differences(recorded, found)
    assert not lines, "\n".join(lines)


def places(run):
    """The task and number of each step. Their losses change with the training recipe."""
    return [step[:2] for step in run["steps"]]


@each("banks")
def test_a_bank_loads_and_answers(release, name, recorded):
    runs.unpack(release / "banks" / name)
    assert_same(recorded["behaviour"], runs.behaviour(*runs.stored_model()))
    assert_same(recorded["behaviour"], runs.behaviour(*load_bank("bank")))
    without_bank = runs.logits(runs.base()[0])
    assert all(differences(logits, without_bank) for logits in recorded["behaviour"]["logits"].values())


@each("banks")
def test_a_bank_learns_on(release, name, recorded):
    runs.unpack(release / "banks" / name)
    if recorded["third task"] is None:
        with pytest.raises(ValueError, match="at once"):
            runs.third_task(name)
    else:
        assert places(runs.third_task(name)) == places(recorded["third task"])
        assert load_bank("learned")[0].task_names == [*recorded["behaviour"]["tasks"], "train"]


@each("stopped")
def test_a_stopped_run_resumes_at_its_checkpoint(release, name, recorded):
    runs.unpack(release / "stopped" / name)
    assert list(Path().rglob("complete.json"))
    resumed = runs.resumable(*name.split("-"))
    assert places(resumed) == places(recorded)
    assert_same(recorded["steps"][0], resumed["steps"][0])  # whose loss is that of the stored weights


@each("benchmarks")
def test_a_stopped_benchmark_goes_on(release, name, recorded):
    runs.unpack(release / "benchmarks" / name)
    resumed = runs.benchmark(recorded["flags"])
    assert places(resumed) == places(recorded["result"])
    for run, scores in recorded["result"]["scores"].items():
        first = next(iter(scores))
        assert list(resumed["scores"][run]) == list(scores)
        assert_same(scores[first], resumed["scores"][run][first])
