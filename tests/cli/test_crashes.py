import json
import os
import random
import shutil
import signal

import crashes
import pytest
import tiny

from peft_tcl.bank.files import holds_adapter
from peft_tcl.bank.loading import read_bank
from peft_tcl.cli import main
from peft_tcl.methods import METHODS
from peft_tcl.utils.locks import locked

pytestmark = pytest.mark.slow

BANK_FILES = {"adapter_config.json", "adapter_model.safetensors", "README.md", "versions"}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """`peft-tcl train` on three tasks of four steps, with validation and a base model that has dropout."""
    folder = tmp_path_factory.mktemp("inputs")
    base, data = tiny.save_base(folder / "base", resid_pdrop=0.1), folder / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for task in tiny.WORDS for row in tiny.rows(task)))
    common = ["--data", data, "--eval-data", data, "--max-eval-examples", 4, "--model", base]
    common += ["--epochs", 2, "--batch-size", 8, "--gradient-accumulation-steps", 1, "--save-steps", 1]

    def train(*arguments, status=0):
        assert main(["train", *map(str, common), *map(str, arguments)]) == status

    return train


def shape(method):
    return ["--method", method, *(["--bottleneck-size", 32, "--capacity-limit", 0.99] if method == "metaltds" else [])]


def names(folder):
    return {path.name for path in folder.iterdir()}


def has_examples(folder):
    return any(b"input_ids" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def killed_in(task, job):
    """Kill a process as it is about to store this task."""

    def doomed():
        from peft_tcl.training import inputs

        count = inputs.add_to_sketch
        inputs.add_to_sketch = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if args[1] == task else count(*args)
        job()

    assert crashes.in_a_fork(doomed) == -signal.SIGKILL


@pytest.mark.parametrize(("method", "kills"), [("tcl", 6), ("tcl-lora", 3), ("metaltds", 6)])
def test_the_same_command_resumes_after_kills_at_seeded_moments(method, kills, train, tmp_path, capfd):
    def job(name):
        return lambda: train("--output-dir", tmp_path / name, *shape(method))

    job("warm")()  # so that no fork has imports left to do
    moments, draw = crashes.count_moments(job("unbroken")), random.Random(method)
    learned = []
    for _ in range(kills):
        if not crashes.kill_at(draw.randrange(moments // (2 * kills), 3 * moments // (2 * kills)), job("bank")):
            break
        learned.append(read_bank(tmp_path / "bank")[1].tasks if holds_adapter(tmp_path / "bank") else [])
        assert not has_examples(tmp_path / "bank")
    else:
        job("bank")()
    assert learned == sorted(learned, key=len) and len(learned[-1]) > len(learned[0])
    assert "Resuming from" in capfd.readouterr().err
    assert not crashes.differing_tensors(tmp_path / "bank", tmp_path / "unbroken")
    assert names(tmp_path / "bank") == BANK_FILES


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("tcl", "tcl-paper", "metaltds")])
def test_every_other_method_resumes_within_its_second_task(method, train, tmp_path):
    def job(name):
        train("--output-dir", tmp_path / name, "--tasks", "hotel", "taxi", "--method", method)

    def doomed():
        from peft_tcl.training import ContinualTrainer

        step = ContinualTrainer.training_step

        def dying(self, *args):
            if (self.model.open_task, self.state.global_step) == (last, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            return step(self, *args)

        ContinualTrainer.training_step = dying
        job("bank")

    last = "hotel" if method == "multi" else "taxi"  # joint training takes all of its steps at once
    job("unbroken")
    assert crashes.in_a_fork(doomed) == -signal.SIGKILL
    job("bank")
    assert not crashes.differing_tensors(tmp_path / "bank", tmp_path / "unbroken")


def test_only_the_same_command_resumes_and_a_finished_bank_is_left_alone(train, tmp_path, capsys):
    bank = tmp_path / "bank"
    killed_in("taxi", lambda: train("--output-dir", bank))
    for change, cause in [
        (["--learning-rate", 0.5], "(now 0.5)"),
        (["--max-examples", 9], "other data for task 'hotel'"),
        (["--tasks", "train"], "was to learn 'taxi' next"),
        (["--method", "adaptercl"], "made with --method tcl"),
    ]:
        train("--output-dir", bank, *change, status=1)
        assert cause in capsys.readouterr().err

    other = tmp_path / "other"
    train("--output-dir", other, "--tasks", "train", "--epochs", 1)
    train("--output-dir", other, "--checkpoint-dir", bank / ".checkpoints", status=1)
    assert "never had this bank" in capsys.readouterr().err

    train("--output-dir", bank, "--save-steps", 2, "--json")
    out, err = capsys.readouterr()
    assert [entry["steps"] for entry in json.loads(out)["trained"].values()] == [4, 4, 4]
    assert "Learning task 'hotel'" not in err
    train("--output-dir", bank, status=1)
    assert "holds a bank already" in capsys.readouterr().err


def test_a_run_stopped_in_its_first_task_keeps_its_base_when_the_default_changes(tmp_path, monkeypatch):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("hotel")))
    command = ["train", "--data", str(data), "--max-steps", "4", "--save-steps", "1", "--output-dir"]
    monkeypatch.setattr("peft_tcl.cli.train.OWN_DATA_MODEL", str(tiny.save_base(tmp_path / "base")))
    assert main([*command, str(tmp_path / "unbroken")]) == 0
    killed_in("hotel", lambda: main([*command, str(tmp_path / "bank")]))
    assert not holds_adapter(tmp_path / "bank")

    monkeypatch.setattr("peft_tcl.cli.train.OWN_DATA_MODEL", str(tmp_path / "another"))
    assert main([*command, str(tmp_path / "bank")]) == 0
    assert not crashes.differing_tensors(tmp_path / "bank", tmp_path / "unbroken")


def test_an_update_in_place_is_not_applied_twice(train, tmp_path):
    train("--output-dir", tmp_path / "bank", "--tasks", "hotel", "taxi")
    train("--from", tmp_path / "bank", "--update", "--output-dir", tmp_path / "unbroken")
    killed_in("taxi", lambda: train("--from", tmp_path / "bank", "--update"))
    train("--from", tmp_path / "bank", "--update")
    assert not crashes.differing_tensors(tmp_path / "bank", tmp_path / "unbroken")


def test_a_run_that_diverges_keeps_its_finished_tasks_and_can_go_on_at_another_rate(train, tmp_path, capsys):
    train("--output-dir", tmp_path, "--tasks", "hotel")
    train("--from", tmp_path, "--learning-rate", 1e30, status=1)
    assert "'taxi' diverged" in capsys.readouterr().err
    assert (read_bank(tmp_path)[1].tasks, names(tmp_path)) == (["hotel"], BANK_FILES)
    train("--from", tmp_path, "--tasks", "taxi")


def test_a_folder_in_use_is_refused(train, tmp_path, capfd):
    with locked(tmp_path):
        assert crashes.in_a_fork(lambda: train("--output-dir", tmp_path, status=1)) == 0
    assert "Another run is writing" in capfd.readouterr().err


def test_the_memory_follows_a_bank_and_stays_out_of_it_unless_asked_for(train, tmp_path, capsys):
    def new(name, *arguments):
        train("--output-dir", tmp_path / name, *shape("metaltds"), *arguments)
        return tmp_path / name

    unbroken, first = new("unbroken"), new("first", "--tasks", "hotel")
    assert f"They are in {first}.memory" in capsys.readouterr().err
    second = new("second", "--from", first, "--tasks", "taxi")
    shared = new("shared", "--from", second, "--tasks", "taxi", "--memory-in-bank")
    shutil.rmtree(tmp_path / "first.memory")
    train("--from", second)
    shutil.rmtree(tmp_path / "second.memory")
    third = new("third", "--from", shared, "--checkpoint-dir", tmp_path / "work")

    assert "meta_after_loss" in read_bank(unbroken)[1].task_info["train"]["metrics"]
    assert crashes.differing_tensors(second, unbroken) == crashes.differing_tensors(third, unbroken) == []
    assert [has_examples(bank) for bank in (unbroken, second, third, shared)] == [False, False, False, True]
    assert names(tmp_path / "work") == {"memory"}
    assert not (tmp_path / "shared.memory").exists()
    train("--from", third, "--checkpoint-dir", third / "work", status=1)
    assert "would lie in the bank's folder" in capsys.readouterr().err
