import json
import os
import signal

import crashes
import pytest
import tiny
import torch
from peft import get_peft_model_state_dict
from transformers import EarlyStoppingCallback, TrainerCallback

from peft_tcl.bank.tasks import require_bank
from peft_tcl.training.resume.checkpoints import last_whole_checkpoint
from peft_tcl.utils.locks import locked

TASKS = {task: tiny.dataset(task) for task in tiny.WORDS}
DROPOUT = {"resid_pdrop": 0.1, "attn_pdrop": 0.1}
STEPS = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
BEST = {"eval_strategy": "epoch", "save_strategy": "best", "load_best_model_at_end": True, "save_total_limit": 1}


class Watch(TrainerCallback):
    """Lists the steps that are taken, and calls `stop` before the one numbered `at`."""

    def __init__(self, at=None, stop=lambda: 1 / 0):
        self.steps, self.at, self.stop = [], at, stop

    def on_step_begin(self, args, state, control, model, **kwargs):
        if len(self.steps) == self.at:
            self.stop()
        self.steps.append((model.open_task, state.global_step))


def make(folder, *callbacks, seed=0, model=None, options=None, **arguments):
    if model is None:
        base = tiny.base_model(**DROPOUT)
        torch.manual_seed(seed)
        model = tiny.fresh_model(base)
    return tiny.trainer(model, folder, options={"callbacks": list(callbacks), **(options or {})}, **STEPS | arguments)


def state(trainer):
    return {key: value.clone() for key, value in get_peft_model_state_dict(trainer.model).items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_run_killed_in_the_second_task_ends_as_an_unbroken_one_and_repeats_no_work(tmp_path):
    unbroken = make(tmp_path / "unbroken")
    expected = unbroken.train_tasks(TASKS)
    kill = Watch(8 + 5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert crashes.in_a_fork(lambda: make(tmp_path / "run", kill).train_tasks(TASKS)) == -signal.SIGKILL

    watch, stored = Watch(), []
    resumed = make((tmp_path / "run").rename(tmp_path / "moved"), watch, seed=1)
    outputs = resumed.train_tasks(TASKS, resume_from_checkpoint=True, after_task=stored.append)
    assert watch.steps == [("taxi", step) for step in range(3, 8)] + [("train", step) for step in range(8)]
    assert stored == ["taxi", "train"]
    assert_same(state(resumed), state(unbroken))
    assert {task: output[:2] for task, output in outputs.items()} == {task: each[:2] for task, each in expected.items()}


@pytest.mark.parametrize(
    ("arguments", "stop", "goes_on_at"),
    [
        ({"train_sampling_strategy": "random", "gradient_accumulation_steps": 3, "num_train_epochs": 3}, 4, 3),
        ({"save_strategy": "epoch", "logging_steps": 3, "hypernetwork_learning_rate": 0.05}, 6, 4),
        ({"save_strategy": "no", "save_steps": 5, "bf16": True}, 7, 5),
        ({**BEST, "save_steps": 2, "learning_rate": 0.3, "eval_on_start": True, "num_train_epochs": 3}, 9, 8),
        ({"save_steps": 4, "eval_strategy": "epoch"}, 6, 4),
        ({"save_only_model": True}, 7, 0),
    ],
)
def test_other_recipes_resume_alike(arguments, stop, goes_on_at, tmp_path):
    def learn(folder, watch):
        trainer = make(tmp_path / folder, watch, **arguments)
        trainer.train_task("hotel", TASKS["hotel"], TASKS["taxi"], resume_from_checkpoint=True)
        return state(trainer), [entry["step"] for entry in trainer.state.log_history if "eval_loss" in entry]

    (expected, evaluated), watch = learn("unbroken", Watch()), Watch()
    with pytest.raises(ZeroDivisionError):
        learn("run", Watch(stop))
    found, also_evaluated = learn("run", watch)
    assert (watch.steps[0], also_evaluated) == (("hotel", goes_on_at), evaluated)
    assert_same(found, expected)


@pytest.mark.parametrize("same_process", [False, True])
def test_a_script_of_single_tasks_and_updates_resumes(same_process, tmp_path):
    def script(trainer):
        trainer.train_task("hotel", TASKS["hotel"], resume_from_checkpoint=True)
        for _ in range(2):
            trainer.train_task("hotel", TASKS["taxi"], update=True, resume_from_checkpoint=True)
        return state(trainer)

    expected, stopped, watch = script(make(tmp_path / "unbroken")), make(tmp_path / "run", Watch(16 + 7)), Watch()
    with pytest.raises(ZeroDivisionError):
        script(stopped)
    assert_same(script(make(tmp_path / "run", watch, model=stopped.model if same_process else None)), expected)
    assert watch.steps == [("hotel", 6), ("hotel", 7)]


@pytest.mark.parametrize("stop", ["in the call", "in the next task"])
def test_what_after_task_does_to_the_bank_happens_once(stop, tmp_path):
    def learn(watch, fails=False):
        trainer = make(tmp_path, watch)
        bank = require_bank(trainer.model)

        def count(task):
            bank.update(info={**bank.manifest.info, task: bank.manifest.info.get(task, 0) + 1})
            1 / (not fails)

        trainer.train_tasks(dict(list(TASKS.items())[:2]), after_task=count, resume_from_checkpoint=True)
        return bank.manifest.info

    with pytest.raises(ZeroDivisionError):
        learn(Watch(9), fails=stop == "in the call")
    assert learn(Watch()) == {"hotel": 1, "taxi": 1}


def test_early_stopping_keeps_its_count_and_a_task_that_had_stopped_takes_no_more_steps(tmp_path, monkeypatch):
    def learn(folder, watch):
        errors = {4: 3, 8: 1, 12: 2, 16: 2, 20: 0}
        options = {"compute_metrics": lambda _: {"error": errors[trainer.state.global_step]}}
        best = {**BEST, "save_strategy": "epoch", "save_total_limit": 2, "greater_is_better": False}
        arguments = {"num_train_epochs": 5, "metric_for_best_model": "error", **best}
        trainer = make(tmp_path / folder, watch, EarlyStoppingCallback(2), options=options, **arguments)
        output = trainer.train_task("hotel", TASKS["hotel"], TASKS["hotel"], resume_from_checkpoint=True)
        assert (output.global_step, output.metrics["eval_error"]) == (16, 1)
        return state(trainer)

    expected, watch = learn("unbroken", Watch()), Watch()
    with pytest.raises(ZeroDivisionError):
        learn("run", Watch(14))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("peft_tcl.training.inputs.add_to_sketch", lambda *args: 1 / 0)
        learn("run", watch)
    assert_same(learn("run", watch), expected)
    assert [step for _, step in watch.steps] == [12, 13, 14, 15]


def test_a_checkpoint_that_lost_a_part_is_passed_over(tmp_path):
    unbroken, watch = make(tmp_path / "unbroken"), Watch()
    unbroken.train_task("hotel", TASKS["hotel"])
    with pytest.raises(ZeroDivisionError):
        make(tmp_path / "run", Watch(7)).train_task("hotel", TASKS["hotel"])
    last = last_whole_checkpoint(tmp_path / "run" / "task-000-hotel")
    os.truncate(last / "optimizer.pt", 100)
    resumed = make(tmp_path / "run", watch)
    resumed.train_task("hotel", TASKS["hotel"], resume_from_checkpoint=True)
    assert (last.name, watch.steps[0]) == ("checkpoint-6", ("hotel", 3))
    assert_same(state(resumed), state(unbroken))


def test_a_full_disk_costs_no_earlier_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make(tmp_path, Watch(4), save_total_limit=1).train_task("hotel", TASKS["hotel"])
    last = last_whole_checkpoint(tmp_path / "task-000-hotel")
    sizes = sorted((last / name).stat().st_size for name in ("adapter_model.safetensors", "optimizer.pt"))
    for size in sizes:
        with crashes.files_limited_to(size - 500), pytest.raises(OSError, match=r"cannot be (saved|written)"):
            make(tmp_path, save_total_limit=1).train_task("hotel", TASKS["hotel"], resume_from_checkpoint=True)
        assert last_whole_checkpoint(last.parent) == last


def test_a_resume_of_something_else_is_refused_with_the_cause(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make(tmp_path, Watch(8 + 4)).train_tasks(TASKS)
    journal = (tmp_path / "progress" / "journal.json").read_bytes()
    for options, tasks, cause in [
        ({"learning_rate": 0.5}, TASKS, r"had learning_rate=0.01 \(now 0.5\)"),
        ({}, {**TASKS, "hotel": TASKS["hotel"].select(range(15))}, "other data for task 'hotel'"),
        ({}, {**TASKS, "taxi": TASKS["train"]}, "other data for task 'taxi'"),
        ({}, {"train": TASKS["train"]}, "was to learn 'taxi' next, and this one would learn 'train'"),
        ({"model": tiny.fresh_model(bottleneck_size=4)}, TASKS, r"bottleneck_size=8 \(now 4\)"),
        ({"model": tiny.bank_model(["hotel"])}, TASKS, "never had this bank"),
        ({"model": tiny.fresh_model(tiny.base_model(seed=5))}, TASKS, "another base model"),
    ]:
        trainer = make(tmp_path, **options)
        before = state(trainer)
        with pytest.raises(ValueError, match=cause):
            trainer.train_tasks(tasks, resume_from_checkpoint=True)
        assert_same(state(trainer), before)
    assert (tmp_path / "progress" / "journal.json").read_bytes() == journal

    with pytest.raises(ValueError, match="Pass True"):
        make(tmp_path).train_tasks(TASKS, resume_from_checkpoint=str(tmp_path / "task-001-taxi" / "checkpoint-3"))
    for text in ("{", "[]", json.dumps({**json.loads(journal), "bank": "../bank-1"})):
        (tmp_path / "progress" / "journal.json").write_text(text)
        with pytest.raises(ValueError, match=r"journal\.json cannot be read"):
            make(tmp_path).train_tasks(TASKS, resume_from_checkpoint=True)


def test_a_loss_that_is_not_finite_stops_the_task_and_the_task_can_be_tried_again(tmp_path):
    model = tiny.bank_model(["hotel"])
    head = model.get_base_model().transformer.ln_f
    hooks = []
    watch = Watch(4, lambda: hooks.append(head.register_forward_hook(lambda *call: call[2] * torch.inf)))
    trainer = make(tmp_path, watch, model=model)
    before = state(trainer)
    with pytest.raises(FloatingPointError, match=r"'taxi' diverged: its loss is nan at step 5"):
        trainer.train_task("taxi", TASKS["taxi"], resume_from_checkpoint=True)
    assert_same(state(trainer), before)
    hooks[0].remove()
    make(tmp_path, model=model, learning_rate=1e-3).train_task("taxi", TASKS["taxi"], resume_from_checkpoint=True)
    assert model.task_names == ["hotel", "taxi"]


def test_gradients_that_overflow_under_a_loss_scale_only_skip_their_step(tmp_path):
    trainer = make(tmp_path, save_strategy="no")
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    delta, factors = require_bank(trainer.model).blocks[0].delta, iter([torch.inf])
    delta.register_hook(lambda gradient: gradient * next(factors, 1))
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(trainer.optimizer.optimizer)
    assert trainer.train_task("hotel", TASKS["hotel"]).global_step == 8
    assert trainer.accelerator.scaler.get_scale() == 512
    assert tiny.logits(trainer.model, "hotel").isfinite().all()


def test_a_second_run_cannot_write_the_folder_of_a_first(tmp_path):
    def second_run():
        other = make(tmp_path, model=tiny.bank_model(["taxi"]))
        for write in (lambda: other.train_task("hotel", TASKS["hotel"]), other.save_model):
            with pytest.raises(ValueError, match="Another run is writing to"):
                write()

    codes = []
    make(tmp_path, Watch(1, lambda: codes.append(crashes.in_a_fork(second_run)))).train_task("hotel", TASKS["hotel"])
    assert codes == [0]
    assert crashes.in_a_fork(lambda: locked(tmp_path).__enter__()) == 0
