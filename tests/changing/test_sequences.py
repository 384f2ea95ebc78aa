"""Random sequences of changes, against a plain record of the logits that each task should have."""

import copy
import random
from collections import Counter

import crashes
import pytest
import tiny
import torch
from datasets import Dataset

from peft_tcl import load_bank
from peft_tcl.bank.loading import load_base
from peft_tcl.bank.saving import save_bank

NAMES, STEPS = ("a", "b", "c"), 36
ACTIONS = ("train", "correct", "delete", "import", "rollback", "rollback", "save", "kill", "reload")


class Record:
    """For each name, the logits of its versions, each of which a rollback leaves for the one before."""

    def __init__(self):
        self.stacks, self.live = {}, set()

    def push(self, name, logits):
        if not self.stacks.setdefault(name, []) or not torch.equal(self.stacks[name][-1], logits):
            self.stacks[name].append(logits)
        self.live.add(name)

    def is_true_of(self, model):
        same = (torch.equal(tiny.logits(model, name), self.stacks[name][-1]) for name in self.live)
        return set(model.task_names) == self.live and all(same)


class Walk:
    def __init__(self, seed, base_dir, folder, config):
        self.random, self.base_dir, self.folder, self.config = random.Random(seed), base_dir, folder, config
        self.model, self.record, self.done = self.new_model(), Record(), Counter()
        self.train("a")
        self.save("a")

    def new_model(self):
        base = load_base(self.base_dir)[0]
        torch.manual_seed(self.random.randrange(2**31))
        return tiny.fresh_model(base, **self.config)

    def trainer(self, model):
        return tiny.trainer(model, self.folder / "run", max_steps=2, warmup_steps=0, seed=self.random.randrange(2**31))

    def train(self, name):
        examples = tiny.dataset(self.random.choice(list(tiny.WORDS)))
        self.trainer(self.model).train_task(name, examples, update=name in self.record.live)
        self.record.push(name, tiny.logits(self.model, name))

    def correct(self, name):
        if name not in self.record.live:
            return False
        row = {"prompt": f"room {self.random.random():.4f}", "completion": "rail seat"}
        assert self.trainer(self.model).correct_task(name, Dataset.from_list([row]), max_damage=1).steps
        self.record.push(name, tiny.logits(self.model, name))

    def delete(self, name):
        if name not in self.record.live:
            return False
        self.model.delete_task(name)
        self.record.live.remove(name)

    def import_(self, name):
        if name in self.record.live:
            return False
        other, folder = self.new_model(), self.folder / f"other-{self.done.total()}"
        self.trainer(other).train_task("theirs", tiny.dataset("train"))
        other.export_tasks(folder)
        self.model.import_tasks(folder, {"theirs": name})
        self.record.push(name, tiny.logits(other, "theirs"))

    def rollback(self, name):
        stack, is_live = self.record.stacks.get(name, []), name in self.record.live
        if len(stack) <= is_live:
            with pytest.raises(ValueError, match=r"no earlier version|Unknown task"):
                self.model.rollback_task(name)
            return False
        self.model.rollback_task(name)
        del stack[len(stack) - is_live :]
        self.record.live.add(name)

    def as_saved(self):
        """A task that was deleted before any save is not written."""
        record, known = copy.deepcopy(self.record), getattr(self, "saved", Record()).stacks
        record.stacks = {name: stack for name, stack in record.stacks.items() if name in record.live or name in known}
        return record

    def save(self, _):
        save_bank(self.model, self.folder / "bank")
        self.saved = self.as_saved()

    def kill(self, name):
        """Die at some moment of saving a change, and start again from what the folder then has."""
        self.train(name)
        crashes.kill_at(self.random.randrange(70), lambda: save_bank(self.model, self.folder / "bank"))
        self.model = load_bank(self.folder / "bank")[0]
        if self.record.is_true_of(self.model):
            self.saved = self.as_saved()
        else:
            self.done["killed early"] += 1
        self.record = copy.deepcopy(self.saved)

    def reload(self, _):
        self.model, self.record = load_bank(self.folder / "bank")[0], copy.deepcopy(self.saved)

    def step(self):
        action, name = self.random.choice(ACTIONS), self.random.choice(NAMES)
        if getattr(self, "import_" if action == "import" else action)(name) is not False:
            self.done[action] += 1
        assert self.record.is_true_of(self.model), f"after {action} of {name!r}, and before that {self.done}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("config", [{}, {"adapter_type": "lora"}], ids=["bottleneck", "lora"])
def test_untouched_tasks_keep_their_logits_and_a_rollback_restores_the_old_ones(
    config, base_dir, tmp_path, monkeypatch
):
    monkeypatch.setattr("peft_tcl.training.correction.task.PAIRS", 8)
    monkeypatch.setattr("peft_tcl.training.correction.fitting.MAX_STEPS", 2)
    done = Counter()
    for seed in range(4):
        walk = Walk(f"{seed}{config}", base_dir, tmp_path / str(seed), config)
        for _ in range(STEPS):
            walk.step()
        done += walk.done
    assert set(done) == {*ACTIONS, "killed early"} and done["kill"] > done["killed early"]
