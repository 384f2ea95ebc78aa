import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import TrainerCallback

from peft_tcl import MaskedAdapterConfig
from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.methods import METHODS
from peft_tcl.training.metaltds.strategy import evenly_spaced

TASKS = {task: tiny.dataset(task) for task in tiny.WORDS}
META = {"meta_steps": 2, "meta_learning_rate": 3e-3, "memory_size": 20}


def masked(base=None, **config):
    return tiny.fresh_model(base, MaskedAdapterConfig, **{"bottleneck_size": 32, "capacity_limit": 0.99, **config})


def sizes(trainer):
    return {task: len(rows) for task, rows in trainer.memory.recall().items()}


@pytest.mark.parametrize(("limit", "adapters"), [(0.99, 1), (0.6, 2)])
def test_without_the_meta_stage_old_tasks_are_bit_identical(tmp_path, limit, adapters):
    model, seen = masked(capacity_limit=limit), {}
    trainer = tiny.trainer(model, tmp_path, meta_steps=0, weight_decay=0.5, sparsity_weight=0)
    for task, data in TASKS.items():
        model.add_task("untrained")
        before = trainer.evaluate_task("untrained", data)["loss"]
        model.delete_task("untrained")
        assert trainer.train_task(task, data, data).metrics["eval_loss"] < before - 0.1
        seen[task] = tiny.logits(model, task)
    assert require_bank(model).manifest.info["adapters"] == adapters
    assert all(torch.equal(tiny.logits(model, task), logits) for task, logits in seen.items())
    assert not sizes(trainer) and not (tmp_path / "memory").exists()


def test_the_slope_anneals_in_each_epoch_and_embeddings_are_clamped(tmp_path):
    model, slopes, largest = masked(), [], []
    bank = require_bank(model)

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            slopes.append(bank.slope)

        def on_step_end(self, *args, **kwargs):
            largest.append(bank.blocks[0].gate_embedding.abs().max().item())

    recipe = {"num_train_epochs": 2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    trainer = tiny.trainer(model, tmp_path, options={"callbacks": [Watch()]}, learning_rate=5, meta_steps=0, **recipe)
    trainer.train_task("hotel", TASKS["hotel"])
    assert slopes == pytest.approx([1 / 400, (1 / 400 + 400) / 2, 400] * 2)
    assert max(largest) == 6


def test_the_penalty_saves_capacity(tmp_path):
    used = []
    for weight in (0, 20):
        model = masked()
        tiny.trainer(model, tmp_path, sparsity_weight=weight, meta_steps=0, num_train_epochs=8).train_task(
            "hotel", TASKS["hotel"]
        )
        used.append(require_bank(model).capacity_used(0))
    assert used[1] < used[0] - 0.2


def test_the_sampler_on_a_worked_example():
    rows, uncertainty = list("abcdefghij"), [-3, -9, -1, -7, -5, -2, -8, -4, -6, 0]  # in order: b g d i e h a f c j
    assert evenly_spaced(rows, uncertainty, 4) == list("bdhf")  # places 0, 2, 5 and 7
    assert evenly_spaced(rows, uncertainty, 10) == evenly_spaced(rows, uncertainty, 50) == list("bgdiehafcj")
    assert evenly_spaced(rows, uncertainty, 1) == ["b"]
    assert evenly_spaced(rows, uncertainty, 0) == evenly_spaced([], [], 3) == []


def test_uncertainty_is_the_completions_perplexity_under_dropout_that_the_adapter_supplies(tmp_path, monkeypatch):
    model = tiny.bank_model(["hotel"], tuner=MaskedAdapterConfig, bottleneck_size=32)
    trainer = tiny.trainer(model, tmp_path)
    rows = trainer.get_test_dataloader(TASKS["hotel"]).dataset.to_list()
    expected = []
    for row in rows:
        ids, start = torch.tensor([row["input_ids"]]), row["prompt_length"]
        logits = tiny.logits(model, "hotel", ids)[0, start - 1 : -1]
        expected.append(1 - torch.nn.functional.cross_entropy(logits, ids[0, start:]).exp().item())
    perturbed = trainer.strategy.uncertainty(trainer, "hotel", rows)
    assert perturbed != pytest.approx(expected, rel=1e-3)
    assert perturbed == trainer.strategy.uncertainty(trainer, "hotel", rows)
    monkeypatch.setattr("peft_tcl.training.metaltds.strategy.UNCERTAINTY_DROPOUT", 0.0)
    assert trainer.strategy.uncertainty(trainer, "hotel", rows) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("sampling", ["uncertainty", "random"])
def test_the_memory_keeps_its_total_size_and_the_meta_stage_changes_old_tasks(tmp_path, sampling):
    model = masked()
    trainer = tiny.trainer(model, tmp_path, memory_sampling=sampling, **META)
    trainer.train_task("hotel", TASKS["hotel"])
    before = tiny.logits(model, "hotel")
    assert sizes(trainer) == {"hotel": 16}
    metrics = trainer.train_task("taxi", TASKS["taxi"], TASKS["taxi"]).metrics
    assert sizes(trainer) == {"hotel": 10, "taxi": 10}
    assert metrics["meta_kept"] and not torch.equal(tiny.logits(model, "hotel"), before)
    assert metrics["eval_loss"] == trainer.evaluate_task("taxi", TASKS["taxi"])["loss"]
    trainer.train_task("train", TASKS["train"].select(range(2)))
    assert sizes(trainer) == {"hotel": 6, "taxi": 6, "train": 2}


@pytest.mark.parametrize(("method", "second_order"), [("metaltds", False), ("metaltds", True), ("agem", False)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(tmp_path, method, second_order, reentrant):
    results = []
    for checkpointing in (False, True):
        base, shape = tiny.base_model(), {"bottleneck_size": 32} if method == "metaltds" else {}
        if checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = get_peft_model(base, METHODS[method].make_config(**shape))
        recipe = {**META, "meta_second_order": second_order, "max_steps": 2, "bf16": False, "disable_tqdm": True}
        arguments = METHODS[method].make_arguments(str(tmp_path / str(checkpointing)), False, **recipe)
        METHODS[method].make_trainer(model, arguments, tiny.tokenizer()).train_tasks(TASKS)
        results.append(tiny.logits(model, "hotel"))
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


def test_a_new_adapter_restarts_the_memory_and_leaves_the_old_one_alone(tmp_path):
    model = masked(capacity_limit=0.0)
    trainer = tiny.trainer(model, tmp_path, **META)
    trainer.train_task("hotel", TASKS["hotel"])
    before = tiny.logits(model, "hotel")
    trainer.train_task("taxi", TASKS["taxi"])
    assert sizes(trainer) == {"taxi": 16}
    assert torch.equal(tiny.logits(model, "hotel"), before)


def test_examples_go_into_the_bank_only_when_asked(tmp_path, caplog):
    for in_bank in (False, True):
        model, bank = masked(), tmp_path / f"bank-{in_bank}"
        tiny.trainer(model, tmp_path / "run", memory_in_bank=in_bank, **META).train_task("hotel", TASKS["hotel"])
        model.save_pretrained(bank)
        assert any(b"input_ids" in path.read_bytes() for path in bank.iterdir()) == in_bank

        caplog.clear()
        loaded = PeftModel.from_pretrained(tiny.base_model(), bank)
        metrics = tiny.trainer(loaded, tmp_path / f"other-{in_bank}", **META).train_task("taxi", TASKS["taxi"]).metrics
        assert ("meta_kept" in metrics) == in_bank
        assert ("gets no meta stage" in caplog.text) != in_bank
        assert torch.equal(tiny.logits(loaded, "hotel"), tiny.logits(model, "hotel")) != in_bank


def test_a_failure_in_the_meta_stage_leaves_the_bank_and_the_memory_as_they_were(tmp_path, monkeypatch):
    model = masked()
    trainer = tiny.trainer(model, tmp_path, **META)
    trainer.train_task("hotel", TASKS["hotel"])
    before = {key: value.clone() for key, value in model.state_dict().items()}
    monkeypatch.setattr("peft_tcl.training.inputs.add_to_sketch", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train_task("taxi", TASKS["taxi"])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert sizes(trainer) == {"hotel": 16}


@pytest.mark.slow
def test_a_bank_reloaded_in_a_new_process_learns_on_as_an_unbroken_run(tmp_path):
    model = masked()
    trainer = tiny.trainer(model, tmp_path / "run", **META)
    trainer.train_tasks({task: TASKS[task] for task in ("hotel", "taxi")})
    model.save_pretrained(tmp_path / "two")
    script = f"""
import peft, tiny
model = peft.PeftModel.from_pretrained(tiny.base_model(), "two")
tiny.trainer(model, "run", **{META}).train_task("train", tiny.dataset("train"))
model.save_pretrained("resumed")
"""
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": path}, check=True)
    assert trainer.train_task("train", TASKS["train"]).metrics["meta_kept"]
    model.save_pretrained(tmp_path / "unbroken")
    ours, theirs = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("unbroken", "resumed"))
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []


def test_the_commands_serve_it_and_info_shows_capacity_and_overlap(tmp_path, capsys):
    data, bank, base = tmp_path / "data.jsonl", str(tmp_path / "bank"), tiny.save_base(tmp_path / "base")
    data.write_text("".join(json.dumps(row) + "\n" for task in TASKS for row in tiny.rows(task)))
    shape = ["--method", "metaltds", "--bottleneck-size", "32", "--capacity-limit", "0.99"]
    assert main(["train", "--data", str(data), "--model", base, "--output-dir", bank, "--epochs", "1", *shape]) == 0
    assert main(["generate", bank, "cab ride", "--max-new-tokens", "2"]) == 0
    assert "[taxi]" in capsys.readouterr().out

    assert main(["info", bank, "--json"]) == 0
    (adapter,) = json.loads(capsys.readouterr().out)["adapters"]
    blocks = require_bank(PeftModel.from_pretrained(tiny.base_model(), bank)).blocks
    hotel, taxi, train = torch.cat([block.masks[:, :32] for block in blocks], dim=1)
    assert adapter["capacity_used"] == pytest.approx((hotel | taxi | train).sum().item() / 64)
    assert adapter["overlap"]["hotel"]["taxi"] == pytest.approx((hotel & taxi).sum().item() / hotel.sum().item())
    assert main(["info", bank]) == 0
    assert f"{adapter['capacity_used']:.1%} of its capacity" in capsys.readouterr().out


def test_the_core_arguments_get_the_method_s_defaults(tmp_path):
    trainer = tiny.trainer(masked(), tmp_path, max_steps=2, memory_size=6)
    outputs = trainer.train_tasks({task: TASKS[task] for task in ("hotel", "taxi")})
    assert "meta_after_loss" in outputs["taxi"].metrics and sizes(trainer) == {"hotel": 3, "taxi": 3}
    assert not hasattr(tiny.trainer(tiny.fresh_model(), tmp_path).args, "meta_steps")
