import copy
import logging

import pytest
import tiny
import torch
from datasets import DatasetDict
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    EarlyStoppingCallback,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, Strategy, route_by_loss, score_tasks
from peft_tcl.bank.tasks import require_bank
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router
from peft_tcl.training import arguments

TASKS = {task: tiny.dataset(task) for task in tiny.WORDS}


def bank_tensors(model):
    return {key: value.clone() for key, value in model.state_dict().items() if ".twa." in key}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("config", [{}, {"hypernetwork": "linear", "norm": "post"}, {"hypernetwork": "none"}])
def test_later_tasks_learn_and_leave_earlier_logits_bit_identical(config, base_dir, tmp_path):
    model = tiny.fresh_model(AutoModelForCausalLM.from_pretrained(base_dir), **config)
    trainer = tiny.trainer(model, tmp_path, num_train_epochs=8, weight_decay=0.1, logging_steps=1)
    before, schedules = {}, []
    for task in ("hotel", "taxi"):
        trainer.train_task(task, TASKS[task])
        before[task] = tiny.logits(model, task)
        history = [entry for entry in trainer.state.log_history if "loss" in entry]
        assert history[-1]["loss"] < 0.9 * history[0]["loss"]
        schedules.append([entry["learning_rate"] for entry in history])
    assert schedules[0] == schedules[1]

    model.save_pretrained(tmp_path / "bank")
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "bank")
    for each in (model, loaded):
        tiny.trainer(each, tmp_path).train_task("train", TASKS["train"])
    assert_same(
        bank_tensors(loaded)["base_model.model.transformer.h.1.twa.twa_weights.default.rows"],
        require_bank(model).blocks[1].rows,
    )
    for task, logits in before.items():
        assert torch.equal(tiny.logits(loaded, task), logits)


def test_an_overfitted_model_routes_answers_and_stops_with_pad_equal_to_the_end_token(tmp_path):
    model, tokenizer = tiny.fresh_model(bottleneck_size=16), tiny.tokenizer(pad_token=tiny.END)
    trainer = tiny.trainer(model, tmp_path, num_train_epochs=35, options={"processing_class": tokenizer})
    trainer.train_tasks(TASKS)
    prompts = ["cab fare", "bed room", "seat rail rail"]
    for exact in (False, True):
        outputs = route_by_loss(model, tokenizer, prompts, exact=exact, max_new_tokens=20)
        assert [(out.task, out.text) for out in outputs] == [(task, task) for task in ("taxi", "hotel", "train")]


def test_train_tasks_takes_dataset_dicts_and_skips_finished_tasks(tmp_path, caplog):
    model, stored = tiny.bank_model(["hotel"]), []
    before = tiny.logits(model, "hotel")
    tasks = {task: DatasetDict(train=data, validation=data.select(range(4))) for task, data in TASKS.items()}
    trainer = tiny.trainer(model, tmp_path)
    outputs = trainer.train_tasks(tasks, after_task=lambda name: stored.append((name, model.open_task)))
    assert stored == [("taxi", None), ("train", None)]
    assert "already learned: ['hotel']" in caplog.text
    assert torch.equal(tiny.logits(model, "hotel"), before)
    expected = trainer.evaluate_task("taxi", tasks["taxi"]["validation"])["completion_loss"]
    assert outputs["taxi"].metrics["eval_completion_loss"] == pytest.approx(expected)


def test_update_trains_one_task_further_and_nothing_else(tmp_path):
    model = tiny.fresh_model()
    trainer = tiny.trainer(model, tmp_path, weight_decay=0.1)
    trainer.train_tasks(TASKS)
    with pytest.raises(ValueError, match="update=True"):
        trainer.train_task("taxi", TASKS["taxi"])
    before, loss = bank_tensors(model), trainer.evaluate_task("taxi", TASKS["taxi"])["loss"]

    trainer.args.eval_strategy, trainer.args.eval_on_start = "epoch", True
    trainer.train_task("taxi", TASKS["taxi"], TASKS["taxi"], update=True)
    assert trainer.state.log_history[0]["eval_loss"] == pytest.approx(loss)
    assert trainer.evaluate_task("taxi", TASKS["taxi"])["loss"] < loss
    assert model.task_names == list(TASKS)
    for key, after in bank_tensors(model).items():
        if key.endswith("sketch"):
            assert_same(after, before[key] * torch.tensor([[1], [2], [1]], dtype=torch.int32))
        elif key.endswith("rows"):
            assert_same(after[[0, 2]], before[key][[0, 2]])
        elif not key.endswith("_extra_state"):
            assert_same(after, before[key])


def test_the_best_step_is_restored_and_early_stopping_restarts_with_each_task(tmp_path):
    # The second task's best is worse than anything that the first one scored.
    scores = iter([3, 1, 2, 2, 9, 8, 7, 8, 8])
    model = tiny.fresh_model()
    options = {"compute_metrics": lambda _: {"error": next(scores)}, "callbacks": [EarlyStoppingCallback(2)]}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "error", "greater_is_better": False}
    trainer = tiny.trainer(
        model, tmp_path, num_train_epochs=9, eval_strategy="epoch", save_strategy="epoch", options=options, **best
    )
    for index, (task, best_step, last_step) in enumerate([("hotel", 4, 8), ("taxi", 6, 10)]):
        output = trainer.train_task(task, TASKS[task], TASKS[task])
        assert (output.global_step, output.metrics["eval_error"]) == (last_step, [1, 7][index])
        folder = tmp_path / f"task-00{index}-{task}" / f"checkpoint-{best_step}"
        saved = load_file(folder / "adapter_model.safetensors")
        block, prefix = require_bank(model).blocks[1], "base_model.model.transformer.h.1.twa.twa_weights"
        assert saved[f"{prefix}.delta"].any() and not block.delta.any()  # it is now in the task's row
        at_best = tiny.fresh_model()
        at_best.load_adapter(folder, "default")
        assert torch.equal(tiny.logits(model, task), tiny.logits(at_best, task))


def test_awkward_names_coexist_and_stay_inside_the_output_folder(tmp_path):
    names = ["hotel", "hotel_2", "weight", "a.b", "a/b", "..", "../../x", "H" * 300]
    model = tiny.fresh_model()
    trainer = tiny.trainer(model, tmp_path / "a" / "run", max_steps=2, save_strategy="steps")
    trainer.train_tasks(dict.fromkeys(names, TASKS["hotel"]))
    assert model.task_names == names
    assert len(score_tasks(model, tiny.tokenizer(), ["room"]).unique()) == len(names)
    assert [path.parent.parent for path in tmp_path.rglob("checkpoint-*")] == [tmp_path / "a" / "run"] * len(names)


def test_separate_rates_survive_a_change_of_task(tmp_path):
    model = tiny.fresh_model(hypernetwork="linear")
    trainer = tiny.trainer(model, tmp_path, hypernetwork_learning_rate=0.05)
    names = {weight: name.rpartition(".")[2] for name, weight in model.named_parameters()}
    for task, data in TASKS.items():
        trainer.train_task(task, data)
        rates = {(names[p], group["initial_lr"]) for group in trainer.optimizer.param_groups for p in group["params"]}
        assert rates == {("delta", 0.01), ("hyper_weight", 0.05), ("embedding", 0.05)}


class Sabotage(TrainerCallback):
    def __init__(self, fault):
        self.fault = fault

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 3:
            self.fault(model)


@pytest.mark.parametrize("update", [False, True])
@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda model: 1 / 0, ZeroDivisionError),
        (lambda model: require_bank(model).blocks[0].delta.data.fill_(torch.nan), FloatingPointError),
    ],
)
def test_a_task_that_fails_leaves_the_bank_as_it_was(fault, error, update, tmp_path):
    model, name = tiny.bank_model(["hotel"]), "hotel" if update else "taxi"
    before = bank_tensors(model)
    trainer = tiny.trainer(model, tmp_path, options={"callbacks": [Sabotage(fault)]})
    with pytest.raises(error):
        trainer.train_task(name, TASKS["taxi"], update=update)
    assert_same(bank_tensors(model), before)
    trainer.remove_callback(Sabotage)
    trainer.train_task(name, TASKS["taxi"], update=update)
    assert model.task_names[-1] == name


def test_a_strategy_is_called_in_order_and_can_add_data(tmp_path):
    calls = []

    class Doubling(Strategy):
        def begin_task(self, trainer, name, update):
            calls.append("begin")
            super().begin_task(trainer, name, update)

        def training_data(self, trainer, name, dataset):
            return dataset.select([*range(len(dataset))] * 2)

        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            calls.append("step")

        def end_task(self, trainer, name, dataset):
            calls.append(len(dataset))
            super().end_task(trainer, name, dataset)

    trainer = tiny.trainer(tiny.fresh_model(), tmp_path, num_train_epochs=1, options={"strategy": Doubling()})
    trainer.train_task("hotel", TASKS["hotel"])
    assert calls == ["begin", *["step"] * 4, 16]


def test_mixed_precision_ends_with_the_task(tmp_path):
    model, dtypes = tiny.fresh_model(), []
    trainer = tiny.trainer(model, tmp_path, bf16=True, max_steps=2)
    model.base_model.model.transformer.h[0].mlp.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    for task, data in TASKS.items():
        trainer.train_task(task, data)
        trainer.evaluate_task(task, data)
        assert set(dtypes) == {torch.bfloat16}
        tiny.logits(model, task)
        assert dtypes[-1] == torch.float32
        dtypes.clear()


def test_bf16_full_eval_leaves_finished_tasks_alone(tmp_path):
    model = tiny.bank_model()
    before = bank_tensors(model)
    tiny.trainer(model, tmp_path, bf16_full_eval=True).evaluate_task("taxi", TASKS["taxi"])
    assert model.dtype == torch.bfloat16
    assert_same(bank_tensors(model), before)


@pytest.mark.parametrize(("capabilities", "expected"), [({"avx512_f": True}, False), ({"amx_bf16": True}, True)])
def test_bf16_is_picked_only_where_it_is_native(capabilities, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(arguments.torch.cpu, "get_capabilities", lambda: capabilities, raising=False)
    assert ContinualTrainingArguments(str(tmp_path), use_cpu=True).bf16 is expected
    assert ContinualTrainingArguments(str(tmp_path), use_cpu=True, bf16=False).bf16 is False


@pytest.mark.parametrize(("settings", "steps"), [({"num_train_epochs": None}, 100), ({"num_train_epochs": 2}, 16)])
def test_a_small_task_gets_more_epochs_unless_they_are_set(settings, steps, tmp_path):
    trainer = tiny.trainer(tiny.fresh_model(), tmp_path, per_device_train_batch_size=2, **settings)
    assert steps <= trainer.train_task("hotel", TASKS["hotel"]).global_step < steps + 8


def test_stock_trainer_and_plain_train_work_on_the_default_task(tmp_path):
    tokenizer = tiny.tokenizer(pad_token=tiny.END)
    tokens = TASKS["hotel"].map(lambda row: tokenizer(row["prompt"], text_target=row["prompt"]))
    args = TrainingArguments(str(tmp_path), learning_rate=1e-2, use_cpu=True, save_strategy="no", disable_tqdm=True)
    for make in (
        lambda model: Trainer(model, copy.copy(args), DataCollatorForSeq2Seq(tokenizer), tokens),
        lambda model: ContinualTrainer(model, args, train_dataset=TASKS["hotel"], processing_class=tokenizer),
    ):
        model = tiny.fresh_model()
        before = tiny.logits(model, "default")
        make(model).train()
        assert not torch.allclose(tiny.logits(model, "default"), before)
        assert route_by_loss(model, tokenizer, "room", max_new_tokens=2)[0].task == "default"


def test_setups_that_cannot_work_are_refused(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(ValueError, match="no bank of tasks"):
        tiny.trainer(tiny.base_model(), tmp_path)
    model = tiny.bank_model()
    with pytest.raises(ValueError, match="optimizer_cls_and_kwargs"):
        tiny.trainer(model, tmp_path, options={"optimizers": (torch.optim.SGD(model.parameters()), None)})
    with pytest.raises(ValueError, match="'bus' has no eval_dataset"):
        tiny.trainer(model, tmp_path, eval_strategy="epoch").train_task("bus", TASKS["taxi"])
    with pytest.raises(ValueError, match="Call train_task"):
        tiny.trainer(model, tmp_path, options={"train_dataset": TASKS["taxi"]}).train()
    with pytest.raises(ValueError, match="Unknown task 'bus'"):
        tiny.trainer(model, tmp_path).evaluate_task("bus", TASKS["taxi"])
    assert "Learning task" not in caplog.text


def test_a_later_task_does_not_change_the_prompts_of_tasks_from_another_trainer(tmp_path):
    model, tokenizer = tiny.bank_model(["hotel"]), tiny.tokenizer()
    before = Generator(Router(model, tokenizer)).answer(["room bed"], ["hotel"], max_new_tokens=8)
    tiny.trainer(model, tmp_path).train_task("taxi", TASKS["taxi"])
    assert Generator(Router(model, tokenizer)).answer(["room bed"], ["hotel"], max_new_tokens=8) == before != [""]


def test_a_bank_loaded_for_inference_is_refused(base_dir, tmp_path):
    tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(base_dir)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="inference only"):
        tiny.trainer(AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path)


def test_an_update_never_restores_a_checkpoint_of_an_earlier_run(tmp_path):
    scores = iter([3, 2, 1, 3, 2, 1, 4, 3, 1, 5])
    best = {"load_best_model_at_end": True, "metric_for_best_model": "error", "greater_is_better": False}
    steps = {"max_steps": 6, "eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
    model, options = tiny.fresh_model(), {"compute_metrics": lambda _: {"error": next(scores)}}
    trainer = tiny.trainer(model, tmp_path, options=options, **best, **steps)
    for task in ("hotel", "taxi"):
        trainer.train_task(task, TASKS[task], TASKS[task])
    trainer.args.max_steps = 8  # the best step, 6, is not saved this time
    output = trainer.train_task("hotel", TASKS["hotel"], TASKS["hotel"], update=True)
    assert model.task_names == ["hotel", "taxi"]
    stored = tiny.trainer(model, tmp_path).evaluate_task("hotel", TASKS["hotel"])["loss"]
    assert output.metrics["eval_loss"] == pytest.approx(stored)


@pytest.mark.parametrize("setting", ["bf16", "bf16_full_eval"])
def test_evaluating_a_new_task_leaves_old_logits_alone(setting, tmp_path):
    model = tiny.bank_model(["hotel"])
    before = tiny.logits(model, "hotel")
    trainer = tiny.trainer(model, tmp_path, max_steps=1, **{setting: True})
    trainer.train_task("taxi", TASKS["taxi"], TASKS["taxi"])
    if setting == "bf16":
        tiny.trainer(model, tmp_path, bf16=True).predict(TASKS["taxi"])
    assert torch.equal(tiny.logits(model, "hotel"), before)


def test_options_that_would_be_ignored_are_refused_and_other_arguments_classes_work(tmp_path):
    model, tokenizer = tiny.fresh_model(), tiny.tokenizer()
    with pytest.raises(ValueError, match="prompt_loss_weight has no effect"):
        tiny.trainer(model, tmp_path, label_smoothing_factor=0.1, prompt_loss_weight=0.5)
    with pytest.raises(ValueError, match="Leave data_collator out"):
        tiny.trainer(model, tmp_path, options={"data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)})
    args = Seq2SeqTrainingArguments(str(tmp_path), learning_rate=0.5, use_cpu=True)
    assert ContinualTrainer(model, args).args.learning_rate == 0.5
