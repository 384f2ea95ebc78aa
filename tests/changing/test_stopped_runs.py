"""A change to a bank, between a run's stop and its resume, is kept, and so is what the run had learned."""

import shutil

import crashes
import pytest
import tiny
import torch

from peft_tcl import ContinualTrainer, load_bank
from peft_tcl.bank.loading import read_bank
from peft_tcl.bank.saving import save_bank

ROUTE = {"task": "taxi", "prompt": "room bed night"}
NEW = {"train": tiny.rows("train"), "rail": [{**row, "task": "rail"} for row in tiny.rows("train")[::-1]]}


@pytest.fixture
def steps(monkeypatch):
    """The steps taken, as task and number. A run stops before the one in `steps.stop`, once."""

    class Steps(list):
        stop = None

    taken, step = Steps(), ContinualTrainer.training_step

    def watched(self, *args):
        now = (self.model.open_task, self.state.global_step)
        if now == taken.stop:
            taken.stop = None
            taken.clear()
            raise KeyboardInterrupt
        taken.append(now)
        return step(self, *args)

    monkeypatch.setattr(ContinualTrainer, "training_step", watched)
    return taken


@pytest.fixture
def train(bank, cli, jsonl, steps):
    """Learns "train" and then "rail" in place."""
    data = jsonl([row for rows in NEW.values() for row in rows], "new.jsonl")

    def run(*flags, stop=None, folder=bank):
        steps.stop = stop
        words = ["train", "--from", folder, "--data", data, "--max-steps", 4, "--save-steps", 2, "--no-check", *flags]
        status, result, log = cli(*words)
        assert status == (130 if stop else 0), log
        return result

    return run


def pins(bank):
    return {task: info["pins"] for task, info in read_bank(bank)[1].task_info.items() if info.get("pins")}


@pytest.mark.parametrize("task", NEW)
def test_a_corrected_route_is_kept_and_no_step_is_repeated(task, bank, train, cli, jsonl, steps, tmp_path):
    unbroken = shutil.copytree(bank, tmp_path / "unbroken")
    train(folder=unbroken)
    train(stop=(task, 3))
    for folder in (bank, unbroken):
        assert cli("correct", folder, "--data", jsonl([ROUTE]))[0] == 0
    train()
    assert steps[0] == (task, 2)
    assert list(pins(bank)) == ["taxi"]
    assert not crashes.differing_tensors(bank, unbroken)


def test_a_correction_that_is_undone_after_a_second_stop_stays_undone(bank, train, cli, jsonl):
    train(stop=("rail", 1))
    cli("correct", bank, "--data", jsonl([ROUTE]))
    train(stop=("rail", 3))
    assert pins(bank) and cli("tasks", "rollback", bank, "taxi")[0] == 0
    train()
    assert not pins(bank)


@pytest.mark.parametrize(
    ("change", "tasks"),
    [
        (["delete", "taxi"], ["hotel", "train", "rail"]),
        (["delete", "train"], ["hotel", "taxi", "rail"]),
        (["delete", "hotel", "taxi", "train"], ["rail"]),
        (["rename", "train", "tram"], ["hotel", "taxi", "tram", "rail"]),
    ],
)
def test_a_deletion_or_a_new_name_is_kept(change, tasks, bank, train, cli, steps):
    train(stop=("rail", 3))
    assert cli("tasks", change[0], bank, *change[1:])[0] == 0
    assert "still has copies" in cli("tasks", "prune", bank, as_json=False)[1]
    assert train()["tasks"] == read_bank(bank)[1].tasks == tasks
    assert steps == [("rail", step) for step in range(4)]
    assert not (bank / ".checkpoints").exists()


def test_an_update_that_was_rolled_back_is_not_made_again(bank, train, cli, steps):
    train()
    before = tiny.logits(load_bank(bank)[0], "train")
    train("--update", stop=("rail", 3))
    assert not torch.equal(tiny.logits(load_bank(bank)[0], "train"), before)
    cli("tasks", "rollback", bank, "train")
    train("--update")
    assert torch.equal(tiny.logits(load_bank(bank)[0], "train"), before)
    assert {task for task, _ in steps} == {"rail"}


def test_a_script_that_saves_at_its_end_keeps_its_finished_task_and_the_changed_weights(bank, steps, tmp_path):
    def script(stop=None):
        steps.stop = stop
        tasks = dict.fromkeys(NEW, tiny.dataset("train"))
        tiny.trainer(model, tmp_path / "run", max_steps=4).train_tasks(tasks, resume_from_checkpoint=True)

    model = load_bank(bank)[0]
    with pytest.raises(KeyboardInterrupt):
        script(stop=("rail", 1))
    finished = tiny.logits(model, "train")
    other = load_bank(bank)[0]
    other.add_task("hotel", update=True)
    tiny.perturb(other)
    other.finish_task()
    save_bank(other, bank)

    model = load_bank(bank)[0]
    script()
    assert {task for task, _ in steps} == {"rail"}
    assert torch.equal(tiny.logits(model, "train"), finished)
    assert torch.equal(tiny.logits(model, "hotel"), tiny.logits(other, "hotel"))
