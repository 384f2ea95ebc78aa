"""What a new task starts from."""

import copy

import pytest
import tiny
import torch
from datasets import Dataset
from peft import get_peft_model_state_dict
from transformers import TrainerCallback

from peft_tcl.bank.tasks import require_bank
from peft_tcl.training.starts import choose_shares

each_adapter = pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])


class FirstWeights(TrainerCallback):
    def on_train_begin(self, *args, model, **kwargs):
        bank = require_bank(model)
        self.theta = bank.open_weights(bank.blocks[1]).detach().clone()


def start_of(model, folder, task):
    seen = FirstWeights()
    tiny.trainer(model, folder, max_steps=1, options={"callbacks": [seen]}).train_task("new", tiny.dataset(task))
    model.delete_task("new")
    return seen.theta


def add_random_task(model, name, scale):
    model.add_task(name)
    tiny.perturb(model, scale)
    model.finish_task()


@each_adapter
def test_the_start_is_half_the_task_that_knows_the_data_and_half_the_last(adapter_type, tmp_path, monkeypatch):
    monkeypatch.setattr("peft_tcl.training.starts.TOLERANCE", torch.inf)
    model = tiny.fresh_model(adapter_type=adapter_type)
    tiny.trainer(model, tmp_path, max_steps=25).train_tasks({task: tiny.dataset(task) for task in tiny.WORDS})
    bank = require_bank(model)
    hotel, taxi, train = (bank.stored(bank.blocks[1], position) for position in range(3))
    torch.testing.assert_close(start_of(model, tmp_path, "hotel"), (hotel + train) / 2)
    torch.testing.assert_close(start_of(model, tmp_path, "taxi"), (taxi + train) / 2)


def test_a_poor_partner_is_passed_over_and_a_useless_bank_gives_a_blank():
    def loss_with(losses):
        return lambda shares: 5.0 + sum(share * (losses[task] - 5.0) for task, share in shares.items())

    assert choose_shares([0, 1, 2], loss_with([1.0, 1.2, 4.0])) == {0: 0.5, 1: 0.5}
    assert choose_shares([0, 1], loss_with([1.0, torch.inf])) == {0: 1.0}
    assert choose_shares([0, 1], loss_with([6.0, 7.0])) == {}


def test_a_task_that_helps_at_half_its_strength_is_taken_whole():
    losses = {0.0: 5.0, 0.5: 3.0, 1.0: 6.0}
    assert choose_shares([0], lambda shares: losses[shares.get(0, 0.0)]) == {0: 1.0}


@each_adapter
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_ruined_task_changes_nothing_of_the_next(adapter_type, is_deleted, tmp_path):
    clean = tiny.fresh_model(adapter_type=adapter_type)
    tiny.trainer(clean, tmp_path, max_steps=20).train_task("hotel", tiny.dataset("hotel"))
    spoiled = copy.deepcopy(clean)
    add_random_task(spoiled, "bad", 3.0)
    if is_deleted:
        spoiled.delete_task("bad")
    rows = Dataset.from_list(tiny.rows("hotel") + tiny.rows("taxi"))
    for model in (clean, spoiled):
        tiny.trainer(model, tmp_path, max_steps=5).train_task("both", rows)
    assert torch.equal(tiny.logits(spoiled, "both"), tiny.logits(clean, "both"))


@pytest.mark.parametrize("hypernetwork", ["affine", "linear"])
def test_no_tensor_depends_on_what_a_deleted_task_learned(hypernetwork):
    states = []
    for scale in (0.1, 0.2):
        model = tiny.bank_model(["hotel"], hypernetwork=hypernetwork)
        add_random_task(model, "secret", scale)
        model.delete_task("secret")
        weights = get_peft_model_state_dict(model)
        states.append({name: each for name, each in weights.items() if "_bank" not in name})
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_without_data_the_start_is_the_mean_of_the_blank_adapter_and_the_finished_tasks():
    model = tiny.fresh_model()
    bank = require_bank(model)
    block = bank.blocks[1]
    blank = bank.open_weights(block).detach()
    for task in tiny.WORDS:
        add_random_task(model, task, 0.1)
    model.delete_task("hotel")
    model.add_task("bus")
    torch.testing.assert_close(bank.open_weights(block), (blank + block.rows.sum(0)) / 3)
