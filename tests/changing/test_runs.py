"""No run can ruin a bank."""

import os
import re
import signal

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from transformers import TrainerCallback

from peft_tcl import MaskedAdapterConfig, TWAConfig, load_bank, route_by_loss
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.loading import load_base, read_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank

SAVES = {"save_bank": save_bank, "save_pretrained": lambda model, folder: model.save_pretrained(folder)}


def add(model, task):
    model.add_task(task)
    tiny.perturb(model)
    model.finish_task()


def data(*tasks):
    return {task: tiny.dataset(task) for task in tasks}


@pytest.mark.parametrize("config", [{}, {"adapter_type": "lora"}], ids=["bottleneck", "lora"])
def test_a_run_that_ends_worse_than_it_began_is_not_stored(config, tmp_path):
    base = tiny.base_model()
    base.transformer.ln_f.weight.data *= 3  # so that it can be sure of a wrong token
    model = tiny.fresh_model(base, **config)
    tiny.trainer(model, tmp_path, num_train_epochs=20).train_task("hotel", tiny.dataset("hotel"))
    before, mistyped = tiny.logits(model, "hotel"), tiny.trainer(model, tmp_path, learning_rate=30.0)
    for name in ("hotel", "rooms"):
        with pytest.raises(FloatingPointError, match=rf"'{name}' diverged and was not stored: the loss on .* rose"):
            mistyped.train_task(name, tiny.dataset("hotel"), update=name == "hotel")
    assert model.task_names == ["hotel"] and torch.equal(tiny.logits(model, "hotel"), before)


def test_a_task_records_the_highest_rate_that_it_was_trained_at(tmp_path):
    model = tiny.fresh_model()
    for update, rate in ((False, 1e-3), (True, 2e-2), (True, 1e-3)):
        tiny.trainer(model, tmp_path, learning_rate=rate).train_task("hotel", tiny.dataset("hotel"), update=update)
    assert require_bank(model).task_info("hotel")["learning_rate"] == 2e-2


def test_a_deleted_task_leaves_no_trace_in_the_next_or_in_the_router(tmp_path):
    models = [tiny.fresh_model(router_encoder=DEFAULT_ENCODER) for _ in range(2)]
    for model, tasks in zip(models, [("hotel",), ("hotel", "train")], strict=True):
        tiny.trainer(model, tmp_path).train_tasks(data(*tasks))
    models[1].delete_task("train")
    for model in models:
        tiny.trainer(model, tmp_path).train_tasks(data("taxi"))
    clean, used = (route_by_loss(model, tiny.tokenizer(), ["rail cab seat"], max_new_tokens=2) for model in models)
    assert clean == used and torch.equal(*(tiny.logits(model, "taxi") for model in models))


@pytest.mark.parametrize("by_command", [False, True])
def test_a_deleted_task_leaves_no_example_in_the_memory(by_command, base_dir, cli, tmp_path):
    model = tiny.fresh_model(load_base(base_dir)[0], tuner=MaskedAdapterConfig)
    trainer = tiny.trainer(model, tmp_path, max_steps=2, meta_steps=1, memory_size=12, memory_sampling="random")
    trainer.train_tasks(data("hotel", "taxi", "train"))
    trainer.save_model()

    def files_with(task):
        token = tiny.tokenizer().convert_tokens_to_ids(f" {task}")
        return [path for path in (tmp_path / "memory").iterdir() if re.search(rf"\b{token}, 0\]", path.read_text())]

    assert len(files_with("hotel")) > 1
    kept = files_with("taxi")
    if by_command:
        assert cli("tasks", "delete", tmp_path, "hotel")[0] == 0
    else:
        model.delete_task("hotel")
        trainer.save_model()
    assert files_with("hotel") == [] and files_with("taxi") == kept


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("loader", ["load_bank", "AutoPeftModel"])
def test_the_second_of_two_writers_is_refused_and_the_advice_keeps_both_tasks(loader, save, bank, cli, tmp_path):
    first, second = (
        load_bank(bank)[0] if loader == "load_bank" else AutoPeftModelForCausalLM.from_pretrained(bank)
        for _ in range(2)
    )
    add(first, "one")
    add(second, "two")
    save(first, bank)
    save(first, bank)
    with pytest.raises(ValueError, match=r"Another writer has changed the bank.*tasks import"):
        save(second, bank)
    save(second, tmp_path / "other")
    assert cli("tasks", "import", bank, "two", "--from", tmp_path / "other")[1]["tasks"][2:] == ["one", "two"]
    with pytest.raises(ValueError, match="Another writer"):
        save(first, bank)


def test_a_writer_that_never_read_the_folder_leaves_its_tasks_as_versions(base_dir, tmp_path, caplog):
    first, second = (tiny.fresh_model(load_base(base_dir)[0]) for _ in range(2))
    for model, tasks in ((first, ["hotel", "taxi"]), (second, ["taxi"])):
        trainer = tiny.trainer(model, tmp_path / "run")
        trainer.train_tasks(data(*tasks))
        trainer.save_model(tmp_path / "bank")
    assert "without its tasks ['hotel']" in caplog.text
    loaded = load_bank(tmp_path / "bank")[0]
    assert torch.equal(tiny.logits(loaded, "taxi"), tiny.logits(second, "taxi"))
    for task in first.task_names:
        loaded.rollback_task(task)
        assert torch.equal(tiny.logits(loaded, task), tiny.logits(first, task))


def test_the_advice_on_a_refused_resume_loses_nothing(base_dir, tmp_path):
    def run(**changes):
        model = tiny.fresh_model(load_base(base_dir)[0])
        tiny.trainer(model, tmp_path, **changes).train_tasks(data("hotel"), resume_from_checkpoint=True)

    run()
    with pytest.raises(ValueError, match="Cannot resume") as refusal:
        run(learning_rate=0.02)
    assert "remove" not in str(refusal.value).lower()
    assert read_bank(re.search(r"from the bank (\S+),", str(refusal.value))[1])[1].tasks == ["hotel"]


class Terminate(TrainerCallback):
    def __init__(self, task=None, step=None):
        self.at, self.steps = (task, step), []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append((model.open_task, state.global_step + 1))
        if self.steps[-1] == self.at:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture
def own_signals():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("at", [("hotel", 2), ("hotel", 5), ("taxi", 1)])
def test_sigterm_stops_the_run_and_it_resumes_at_that_step(at, tmp_path, own_signals):
    def run(folder, callback, resume):
        model, options = tiny.fresh_model(), {"callbacks": [callback]}
        trainer = tiny.trainer(model, tmp_path / folder, options=options, max_steps=5, enable_jit_checkpoint=True)
        models.append(model)
        trainer.train_tasks(data("hotel", "taxi"), resume_from_checkpoint=resume)
        return callback.steps

    models, stopper = [], Terminate(*at)
    whole = run("whole", Terminate(), False)
    with pytest.raises(SystemExit, match="143"):
        run("stopped", stopper, False)
    assert stopper.steps[-1] == at and at[0] not in require_bank(models[1]).manifest.tasks
    assert stopper.steps + run("stopped", Terminate(), True) == whole
    assert all(torch.equal(*(tiny.logits(model, task) for model in models[::2])) for task in ("hotel", "taxi"))


def test_a_task_that_takes_no_step_is_not_stored(tmp_path):
    class Stop(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            control.should_training_stop = True

    model = tiny.bank_model(["taxi"])
    trainers = {
        "before its first step": tiny.trainer(model, tmp_path, options={"callbacks": [Stop()]}),
        "smaller than a batch": tiny.trainer(
            model, tmp_path, dataloader_drop_last=True, per_device_train_batch_size=32
        ),
    }
    for message, trainer in trainers.items():
        with pytest.raises(ValueError, match=message):
            trainer.train_task("hotel", tiny.dataset("hotel"))
    assert model.task_names == ["taxi"]


@pytest.mark.filterwarnings("ignore:.*(second time|peft_config)")
@pytest.mark.parametrize(
    "replace",
    [
        lambda model, _: get_peft_model(model, TWAConfig(router_encoder=None)),
        lambda model, _: get_peft_model(model.get_base_model(), TWAConfig(router_encoder=None)),
        lambda model, other: PeftModel.from_pretrained(model.get_base_model(), other),
        lambda model, other: model.load_adapter(other, "default"),
    ],
)
def test_nothing_replaces_a_models_bank_and_drops_its_tasks(replace, tmp_path):
    tiny.bank_model(["train"]).save_pretrained(tmp_path / "other")
    model = tiny.bank_model(["hotel", "taxi"])
    before = tiny.logits(model, "hotel")
    with pytest.raises(ValueError, match=r"\['hotel', 'taxi'\]"):
        replace(model, tmp_path / "other")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(tiny.logits(PeftModel.from_pretrained(tiny.base_model(), tmp_path / "saved"), "hotel"), before)


def test_a_load_that_changes_a_task_keeps_its_version(tmp_path):
    model = tiny.bank_model(["hotel"])
    other, before = tiny.bank_model(["taxi", "hotel"]), tiny.logits(model, "hotel")
    other.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "default")
    assert torch.equal(tiny.logits(model, "hotel"), tiny.logits(other, "hotel"))
    model.rollback_task("hotel")
    assert torch.equal(tiny.logits(model, "hotel"), before)
