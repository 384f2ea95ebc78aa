"""A run that had values for today's open arguments goes on with those."""

import json

import pytest
import tiny
import torch
from transformers import TrainerCallback

from peft_tcl.bank.manifest import RATE
from peft_tcl.bank.tasks import require_bank

THEN = {"learning_rate": 7e-3, "max_length": 7}  # which cuts the longer examples
NOW = {"learning_rate": None, "max_length": None}


class Stop(TrainerCallback):
    def __init__(self, place):
        self.place = place
        self.schemas_in_prompt = set()

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.schemas_in_prompt.add(args.schemas_in_prompt)
        if (model.open_task, state.global_step) == self.place:
            raise KeyboardInterrupt


def trainer_in(folder, stop=None, **arguments):
    saving = {"save_strategy": "steps", "save_steps": 2}
    return tiny.trainer(tiny.fresh_model(), folder, options={"callbacks": [Stop(stop)]}, **saving, **arguments)


def train(trainer, names=("hotel", "taxi")):
    trainer.train_tasks({name: tiny.dataset(name) for name in names}, resume_from_checkpoint=True)
    return trainer.model


def stop_as_a_release_did(folder, place):
    with pytest.raises(KeyboardInterrupt):
        train(trainer_in(folder, place, **THEN))
    path = folder / "progress" / "journal.json"
    journal = json.loads(path.read_text())
    for settings in journal["settings"].values():
        del settings["schemas_in_prompt"]
    path.write_text(json.dumps(journal))


@pytest.mark.parametrize("place", [("hotel", 3), ("taxi", 3)])
def test_open_arguments_take_the_stopped_runs_values(place, tmp_path):
    expected = train(trainer_in(tmp_path / "whole", **THEN))
    stop_as_a_release_did(tmp_path / "run", place)
    trainer = trainer_in(tmp_path / "run", **NOW)
    resumed = train(trainer)
    assert torch.equal(tiny.logits(resumed, "taxi"), tiny.logits(expected, "taxi"))
    assert trainer.pop_callback(Stop).schemas_in_prompt == {False}
    assert (trainer.args.learning_rate, trainer.args.max_length, trainer.args.schemas_in_prompt) == (None, None, None)


@pytest.mark.parametrize(
    ("given", "cause"),
    [({"learning_rate": 1e-3}, "learning_rate=0.007"), ({"schemas_in_prompt": True}, "schemas_in_prompt=False")],
)
def test_another_value_is_still_refused(given, cause, tmp_path):
    stop_as_a_release_did(tmp_path, ("taxi", 3))
    with pytest.raises(ValueError, match=f"Cannot resume.* had {cause}"):
        train(trainer_in(tmp_path, **NOW | given))


def test_a_later_call_for_another_task_inherits_nothing(tmp_path):
    stop_as_a_release_did(tmp_path, ("taxi", 3))
    trainer = trainer_in(tmp_path, **NOW)
    train(trainer)
    bank = require_bank(train(trainer, ["train"]))
    assert bank.task_info("taxi")[RATE] == THEN["learning_rate"] != bank.task_info("train")[RATE]


def test_a_resumed_run_at_the_default_rate_equals_an_uninterrupted_one(tmp_path):
    expected = train(trainer_in(tmp_path / "whole", **NOW))
    with pytest.raises(KeyboardInterrupt):
        train(trainer_in(tmp_path / "run", ("taxi", 3), **NOW))
    resumed = train(trainer_in(tmp_path / "run", **NOW))
    assert torch.equal(tiny.logits(resumed, "taxi"), tiny.logits(expected, "taxi"))
