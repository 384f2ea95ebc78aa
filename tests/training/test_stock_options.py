"""What users of `Trainer` already type works on a bank as its docs say."""

import pytest
import tiny
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, TrainerCallback

from peft_tcl import TWAConfig, load_bank

STOPPING = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 4, "metric_for_best_model": "loss"}


def stopping_trainer(folder, *callbacks, **arguments):
    options = {"callbacks": [EarlyStoppingCallback(1), *callbacks]}
    return tiny.trainer(tiny.bank_model(["hotel"]), folder, options=options, **STOPPING | arguments)


@pytest.mark.parametrize("event", ["on_step_end", "on_evaluate"])
def test_evaluating_an_old_task_from_a_callback_steers_nothing(event, tmp_path):
    found, watch = [], TrainerCallback()
    setattr(watch, event, lambda *_, **__: found.append(trainer.evaluate_task("hotel", tiny.dataset("hotel"))["loss"]))
    plain, trainer = stopping_trainer(tmp_path / "a"), stopping_trainer(tmp_path / "b", watch)
    outputs = [each.train_task("taxi", tiny.dataset("taxi"), tiny.dataset("taxi")) for each in (plain, trainer)]
    logged = [[log["eval_loss"] for log in each.state.log_history if "eval_loss" in log] for each in (plain, trainer)]
    assert [each.global_step for each in outputs] == [4, 4] and logged[0] == logged[1]
    assert torch.equal(tiny.logits(trainer.model, "taxi"), tiny.logits(plain.model, "taxi"))
    assert found == [plain.evaluate_task("hotel", tiny.dataset("hotel"))["loss"]] * 4


@pytest.mark.parametrize(("own", "metric"), [("taxi", "loss"), ("dev", "eval_dev_loss")])
def test_several_evaluation_sets_each_run_under_their_task_and_only_the_own_one_steers(own, metric, tmp_path):
    trainer = stopping_trainer(tmp_path, metric_for_best_model=metric)
    sets = {"hotel": tiny.dataset("hotel"), own: tiny.dataset("taxi")}
    with pytest.raises(ValueError, match="no set of its own"):
        trainer.train_task("taxi", tiny.dataset("taxi"), {"hotel": sets["hotel"]})
    output = trainer.train_task("taxi", tiny.dataset("taxi"), sets)
    assert output.global_step == 4 == sum("eval_hotel_loss" in log for log in trainer.state.log_history)
    assert output.metrics["eval_hotel_loss"] == trainer.evaluate_task("hotel", sets["hotel"])["loss"]
    expected = pytest.approx(trainer.evaluate_task("taxi", sets[own])["loss"])
    assert output.metrics["eval_loss"] == output.metrics[f"eval_{own}_loss"] == expected


def test_an_adapter_of_any_name_is_saved_and_resumed(base_dir, tmp_path):
    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if (model.open_task, state.global_step) == ("taxi", 2):
                raise KeyboardInterrupt

    def learn(name, folder, *callbacks):
        torch.manual_seed(0)
        config = TWAConfig(task_type="CAUSAL_LM", bottleneck_size=8, router_encoder=None)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_dir), config, adapter_name=name)
        best = {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True, **STOPPING, "max_steps": 3}
        trainer = tiny.trainer(model, tmp_path / folder, options={"callbacks": list(callbacks)}, **best)
        tasks = {task: dict.fromkeys(("train", "validation"), tiny.dataset(task)) for task in ("hotel", "taxi")}
        trainer.train_tasks(tasks, resume_from_checkpoint=True)
        return trainer

    with pytest.raises(KeyboardInterrupt):
        learn("mine", "named", Stop())
    learn("mine", "named").save_model(tmp_path / "bank")
    loaded, expected = load_bank(tmp_path / "bank")[0], learn("default", "usual").model
    assert all(torch.equal(tiny.logits(loaded, task), tiny.logits(expected, task)) for task in ("hotel", "taxi"))
    assert "taxi" in (tmp_path / "bank" / "README.md").read_text()


@pytest.mark.parametrize(
    ("spoiled", "arguments", "steps", "message"),
    [
        ("loss", {"logging_steps": 5}, 5, "nan at step 3"),
        ("loss", {"logging_strategy": "no", "gradient_accumulation_steps": 2}, 4, "nan at step 3"),  # an epoch
        ("loss", {"save_strategy": "steps", "save_steps": 2}, 4, "nan at step 3"),
        ("weights", {"save_strategy": "steps", "save_steps": 2}, 2, "was not stored"),
    ],
)
def test_a_diverged_run_stops_when_it_next_reports_and_is_never_checkpointed(
    spoiled, arguments, steps, message, tmp_path
):
    class Spoil(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 2 and spoiled == "loss":
                model.get_base_model().transformer.ln_f.register_forward_hook(lambda *call: call[2] * torch.nan)
            elif state.global_step == 2:
                next(each for each in model.parameters() if each.requires_grad).data.fill_(torch.nan)

    model = tiny.bank_model(["hotel"])
    trainer = tiny.trainer(
        model, tmp_path, options={"callbacks": [Spoil()]}, per_device_train_batch_size=2, **arguments
    )
    with pytest.raises(FloatingPointError, match=f"'taxi' diverged.*{message}"):
        trainer.train_task("taxi", tiny.dataset("taxi"))
    assert (trainer.state.global_step, model.task_names) == (steps, ["hotel"])
    sound = ["checkpoint-2"] if spoiled == "loss" and "save_steps" in arguments else []
    assert [path.name for path in tmp_path.glob("*/checkpoint-*")] == sound
