import json

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from peft_tcl import calibrate_threshold, route_by_loss, score_tasks
from peft_tcl.benchmark.files import read_record
from peft_tcl.benchmark.run import Run
from peft_tcl.cli import main
from peft_tcl.methods import METHODS

BASELINES = ["warmstart", "lora", "finetune", "l2", "ewc", "agem", "lamol", "replay", "olora", "sapt", "multi"]
TASKS = {task: tiny.dataset(task) for task in tiny.WORDS}


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(tiny.base_model(), folder, **options)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for task in tiny.WORDS for row in tiny.rows(task)))
    return str(path)


@pytest.mark.parametrize("name", [name for name in BASELINES if name != "multi"])
def test_a_reloaded_bank_learns_on_as_an_unbroken_one(make, tmp_path, name):
    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4, "bf16": True}
    unbroken = make(name, **options)
    unbroken.train_tasks({task: TASKS[task] for task in ("hotel", "taxi")})
    before = tiny.logits(unbroken.model, "hotel")
    assert not torch.allclose(before, tiny.base_model()(tiny.INPUT_IDS).logits, atol=1e-3)
    model = reloaded(unbroken.model, tmp_path / "bank")
    assert torch.equal(tiny.logits(model, "hotel"), before)

    for trainer in (unbroken, make(name, model, **options)):
        trainer.train_task("train", TASKS["train"])
    assert torch.equal(tiny.logits(model, "train"), tiny.logits(unbroken.model, "train"))
    assert torch.equal(tiny.logits(model, "hotel"), before) != METHODS[name].changes_old_tasks
    assert torch.equal(tiny.logits(model, "hotel"), tiny.logits(model, "train")) != METHODS[name].routes
    assert bool(unbroken.memory.recall()) == METHODS[name].keeps_examples

    last = tiny.logits(model, "taxi")
    trainer.train_task("taxi", TASKS["taxi"], update=True)
    assert model.task_names == list(TASKS) and not torch.equal(tiny.logits(model, "taxi"), last)


@pytest.mark.parametrize("name", ["ewc", "sapt"])
def test_a_task_that_fails_leaves_the_model_as_it_was(make, monkeypatch, name):
    trainer = make(name)
    trainer.train_task("hotel", TASKS["hotel"])
    before, end_task = (
        {key: value.clone() for key, value in trainer.model.state_dict().items()},
        trainer.strategy.end_task,
    )
    monkeypatch.setattr(trainer.strategy, "end_task", lambda *call: end_task(*call) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train_task("taxi", TASKS["taxi"])
    torch.testing.assert_close(dict(trainer.model.state_dict()), before, rtol=0, atol=0)


def test_full_weights_are_saved_once_stay_tied_and_are_checked(make, tmp_path):
    trainer = make("finetune")
    trainer.train_task("hotel", TASKS["hotel"])
    model = reloaded(trainer.model, tmp_path / "bank", low_cpu_mem_usage=True)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert torch.equal(tiny.logits(model, "hotel"), tiny.logits(trainer.model, "hotel"))
    with pytest.raises(ValueError, match="another base model"):
        PeftModel.from_pretrained(tiny.base_model(seed=1), tmp_path / "bank")

    weights = load_file(tmp_path / "bank" / "adapter_model.safetensors")
    assert not any("lm_head" in key for key in weights)
    del weights["base_model.model.transformer.ln_f.bias"]
    save_file(weights, tmp_path / "bank" / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"damaged.*ln_f\.bias"):
        PeftModel.from_pretrained(tiny.base_model(), tmp_path / "bank")


@pytest.mark.parametrize("name", ["finetune", "olora", "sapt"])
def test_one_model_is_not_routed_or_taken_apart(make, name):
    trainer = make(name)
    trainer.train_tasks(TASKS)
    model, tokenizer = trainer.model, trainer.processing_class
    (out,) = route_by_loss(model, tokenizer, ["cab fare"], min_new_tokens=3, max_new_tokens=3, num_beams=2)
    assert out.text and (out.task, out.scores) == (None, {})
    for refused in (score_tasks, calibrate_threshold, lambda *call: route_by_loss(*call, threshold=1.0)):
        with pytest.raises(ValueError, match="share one model"):
            refused(model, tokenizer, ["cab fare"])
    with pytest.raises(ValueError, match="share one model"):
        model.delete_task("taxi")


@pytest.mark.parametrize("name", ["ewc", "lora", "sapt"])
def test_the_commands_take_each_kind_of_bank(base_dir, data, tmp_path, capsys, name):
    def run(*flags):
        assert main([str(flag) for flag in flags]) == 0
        return capsys.readouterr().out

    bank, quick = tmp_path / "bank", ["--data", data, "--max-steps", 2, "--fisher-examples", 2]
    run(
        "train",
        *quick,
        "--eval-data",
        data,
        "--tasks",
        "hotel",
        "--method",
        name,
        "--model",
        base_dir,
        "--output-dir",
        bank,
    )
    run("train", *quick, "--from", bank)
    info = json.loads(run("info", bank, "--json"))
    assert (info["method"], info["tasks"]) == (name, list(TASKS))
    size, lora = tiny.base_model().num_parameters(), 2 * 8 * (32 + 96)
    expected = {"ewc": {"base": size, "fisher": size}, "lora": {"per_task": lora}, "sapt": {"per_task": lora + 32}}
    assert expected[name].items() <= info["parameters"].items()
    scores = json.loads(run("evaluate", bank, "--data", data, "--max-new-tokens", 2, "--json"))
    assert ("routing_accuracy" in scores["routed"]) == (name == "lora")
    assert "no match" not in run("generate", bank, "cab fare", "--max-new-tokens", 2)


def test_a_benchmark_of_single_models_resumes_to_the_same_end(base_dir, data, tmp_path, monkeypatch):
    def run(folder, *methods):
        quick = ["--max-steps", "3", "--learning-rate", "0.01", "--max-new-tokens", "2", "--memory-size", "6"]
        flags = ["--data", data, "--model", base_dir, *quick, "--output-dir", str(tmp_path / folder)]
        return main(["benchmark", *flags, "--method", *methods])

    def stop_after_the_first_task(self, *call):
        evaluate(self, *call)
        if self.scored == 1:
            raise KeyboardInterrupt

    assert run("whole", "replay", "multi") == 0
    evaluate = Run._evaluate
    monkeypatch.setattr(Run, "_evaluate", stop_after_the_first_task)
    assert [run("broken", "replay", "multi") for _ in range(3)] == [130, 130, 0]

    whole, broken = (read_record(tmp_path / folder / "results.json") for folder in ("whole", "broken"))
    assert [each["scores"] for each in whole["runs"]] == [each["scores"] for each in broken["runs"]]
    replay, multi = (each["scores"] for each in whole["runs"])
    assert replay["routed"] == {"exact_match": replay["known"]["exact_match"]}
    assert len({row[0] for row in replay["known"]["completion_loss"]}) == 3
    assert len({row[0] for row in multi["known"]["completion_loss"]}) == 1
