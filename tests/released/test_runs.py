"""What a release stored goes on working, and seeded runs give the numbers that they gave with it."""

import math
from pathlib import Path

import pytest
from peft_tcl.storage import load_bank
from released import runs
from released.surface import RELEASES, read

TOLERANCE = {"rel_tol": 1e-4, "abs_tol": 1e-4}
# What has changed on purpose in training since fb32372. No stored task answers differently for it.
# Steps are orthogonalised by products, where they were by an eigendecomposition.
NEW_STEPS = {"rel_tol": 1e-3, "abs_tol": 3e-3}
# A later task of `tcl` starts from those that suit its data, and takes over no `W`, which a bad task could ruin.
NEW_START = {"rel_tol": 0.06, "abs_tol": 0.03}
# These are blank between tasks, so that a deleted one leaves no trace in them.
CLEARED = ("twa_shared.embedding", "twa_weights.hyper_weight")


def each(file):
    """A test for each entry of this file in each release."""
    cases = [
        pytest.param(release, name, entry, id=f"{release.name}-{name}")
        for release in RELEASES
        for name, entry in read(release, file).items()
    ]
    return pytest.mark.parametrize(("release", "name", "recorded"), cases)


@pytest.fixture(autouse=True)
def in_a_copy(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.unpack(release / "inputs")
    with runs.plain_cpu():
        yield


def differences(recorded, found, where="", tolerance=TOLERANCE):
    """Keys that a later version adds are none."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        pairs = {
            key: (value, found.get(key, "missing")) for key, value in recorded.items() if not key.endswith(CLEARED)
        }
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        pairs = dict(enumerate(zip(recorded, found, strict=True)))
    else:
        are_numbers = isinstance(recorded, float) and isinstance(found, int | float)
        is_same = math.isclose(recorded, found, **tolerance) if are_numbers else recorded == found
        return [] if is_same else [f"{where} was {recorded!r} and is {found!r}"]
    return [line for key, pair in pairs.items() for line in differences(*pair, f"{where}/{key}", tolerance)]


def assert_same(recorded, found, tolerance=TOLERANCE):
    lines = differences(recorded, found, "", tolerance)
    assert not lines, "\n".join(lines)


def tolerance_of(method):
    return {"tcl": NEW_START, "warmstart": NEW_STEPS}.get(method, TOLERANCE)


@each("flags")
def test_the_flags_of_train_set_what_they_did(release, name, recorded):
    expected = recorded["settings"]
    assert runs.settings(runs.trainer_of(recorded["flags"]), expected["arguments"], expected["config"]) == expected


@each("seeded")
def test_a_seeded_run_takes_the_same_steps(release, name, recorded):
    found = runs.first_tasks(name)
    assert_same(recorded, found, tolerance_of(name))
    assert_same(*([step for step in run["steps"] if step[0] == "hotel"] for run in (recorded, found)))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
@pytest.mark.parametrize("change", [{"seed": 43}, {"data_seed": 43}], ids=["seed", "order"])
def test_another_seed_or_order_of_batches_is_noticed(release, change):
    found = runs.learn("tcl-paper", *runs.new_model("tcl-paper"), ["hotel", "taxi"], **change)
    parts = {line.split("/")[1] for line in differences(read(release, "seeded")["tcl-paper"], found)}
    assert parts == {"steps", "metrics", "weights"}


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
        assert_same(recorded["third task"], runs.third_task(name), tolerance_of(name))


@each("stopped")
def test_a_stopped_run_resumes_at_its_checkpoint(release, name, recorded):
    runs.unpack(release / "stopped" / name)
    assert list(Path().rglob("complete.json"))
    assert_same(recorded, runs.resumable(*name.split("-")), NEW_STEPS if name.endswith("tcl") else TOLERANCE)


@each("benchmarks")
def test_a_benchmark_gives_the_same_scores_whole_or_resumed(release, name, recorded):
    if name != "whole":
        runs.unpack(release / "benchmarks" / name)
    assert_same(recorded["result"], runs.benchmark(recorded["flags"]), tolerance_of(recorded["flags"].split()[1]))
