"""LoRA tasks: a bank's guarantees, and the ways to and from stock PEFT."""

import json
import subprocess
import sys

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from peft_tcl import TWAConfig, import_lora, load_bank, route_by_loss
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.serving import export_bank

TOKENIZER = tiny.tokenizer()


def lora_bank(names=tuple(tiny.WORDS), model_type="llama", **config):
    return tiny.bank_model(names, tiny.base_model(model_type), adapter_type="lora", rank=4, **config)


def all_logits(model):
    return {task: tiny.logits(model, task) for task in model.task_names}


def assert_unchanged(model, before):
    assert all(tiny.logits(model, task).equal(before[task]) for task in before.keys() & set(model.task_names))


def prompts(task):
    return [row["prompt"] for row in tiny.rows(task)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("llama"), model_type="llama")


def stock(folder, base, **options):
    """Saves a stock LoRA of random weights, and returns its logits."""
    model = tiny.base_model("llama")
    model.name_or_path = base
    model = get_peft_model(model, LoraConfig(**{"target_modules": "all-linear", **options}))
    tiny.perturb(model)
    model.save_pretrained(folder)
    with torch.no_grad():
        return model.eval()(input_ids=tiny.INPUT_IDS).logits


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "opt"])
def test_a_mixed_batch_equals_each_row_alone(model_type):
    model, tasks = lora_bank(model_type=model_type), ["train", None, "hotel"]
    alone = torch.stack([tiny.logits(model, task)[row] for row, task in enumerate(tasks)])
    torch.testing.assert_close(tiny.logits(model, tasks), alone, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(alone[0], tiny.logits(model, "hotel")[0], atol=1e-2)


def test_training_updating_moving_and_saving_leave_other_tasks_to_the_bit(tmp_path):
    model = lora_bank(["a", "b"])
    before, trainer = all_logits(model), tiny.trainer(model, tmp_path / "run", num_train_epochs=30)
    for task in ("hotel", "taxi"):
        trainer.train_task(task, tiny.dataset(task))
    assert_unchanged(model, before)
    before = all_logits(model)
    tiny.trainer(model, tmp_path / "again").train_task("b", tiny.dataset("train"), update=True)
    assert not tiny.logits(model, "b").equal(before.pop("b"))
    model.export_tasks(tmp_path / "hotel", ["hotel"])
    model.delete_task("hotel")
    model.delete_task("a")
    model.import_tasks(tmp_path / "hotel")
    model.save_pretrained(tmp_path / "bank")
    loaded = PeftModel.from_pretrained(tiny.base_model("llama"), tmp_path / "bank")
    assert loaded.task_names == ["b", "taxi", "hotel"]
    assert_unchanged(loaded, before)
    outputs = route_by_loss(loaded, TOKENIZER, ["cab fare", "room bed"])
    assert [(out.task, out.text[-len(out.task) :]) for out in outputs] == [("taxi", "taxi"), ("hotel", "hotel")]


def test_a_new_task_starts_from_the_mean_of_the_banks_own_tasks(base, tmp_path):
    model = lora_bank(["hotel", "taxi"])
    stock(tmp_path, base, r=4)
    import_lora(model, TOKENIZER, "train", tmp_path, prompts("train"))
    model.add_task("new")
    bank = require_bank(model)
    for block in bank.blocks:
        mean = (bank.stored(block, 0) + bank.stored(block, 1) + block.hyper_bias) / 3
        torch.testing.assert_close(block.start + block.hyper_bias, mean)


def test_settings_that_a_lora_cannot_have_are_refused():
    for options in ({"adapter_type": "ia3"}, {"rank": 0}, {"adapter_type": "lora", "hypernetwork": "linear"}):
        with pytest.raises(ValueError, match=r"adapter_type|rank|linear hypernetwork"):
            TWAConfig(**options)
    with pytest.raises(ValueError, match="linear modules only"):
        lora_bank(target_modules=["mlp"])


@pytest.mark.parametrize(
    "options",
    [
        {"r": 1},
        {"r": 20, "lora_alpha": 7, "use_rslora": True},
        {"r": 6, "target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
        {"r": 2, "rank_pattern": {"k_proj": 9}, "alpha_pattern": {"up_proj": 40}, "lora_dropout": 0.5},
    ],
)
def test_a_stock_lora_comes_in_and_goes_out_with_its_logits(base, tmp_path, options):
    expected, model = stock(tmp_path / "lora", base, **options), lora_bank(["hotel"])
    before = all_logits(model)
    import_lora(model, TOKENIZER, "taxi", tmp_path / "lora", prompts("taxi"))
    model.add_task("later")
    tiny.perturb(model)
    model.finish_task()
    save_bank(model, tmp_path / "bank")
    loaded, _ = load_bank(tmp_path / "bank", base)
    assert_unchanged(loaded, before)
    torch.testing.assert_close(tiny.logits(loaded, ["hotel", "taxi", "later"])[1], expected[1], atol=1e-3, rtol=1e-4)
    export_bank(tmp_path / "bank", tmp_path / "out", base_model=base)
    for task, logits in all_logits(loaded).items():
        with torch.no_grad():
            found = PeftModel.from_pretrained(tiny.base_model("llama"), tmp_path / "out" / task)(tiny.INPUT_IDS).logits
        torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="this bank trains rank 4"):
        loaded.add_task("taxi", update=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["lm_head"]}, "leaves its embeddings and head alone"),
    ],
)
def test_a_lora_that_is_more_than_its_factors_is_refused(base, tmp_path, options, cause):
    stock(tmp_path, base, **options)
    model = lora_bank(["hotel"])
    with pytest.raises(ValueError, match=cause):
        import_lora(model, TOKENIZER, "taxi", tmp_path, prompts("taxi"))
    assert model.task_names == ["hotel"]


def test_the_command_makes_a_routed_bank_of_stock_loras(base, tmp_path, capsys):
    data, bank = tmp_path / "sample.jsonl", str(tmp_path / "bank")
    data.write_text("".join(json.dumps(row) + "\n" for task in tiny.WORDS for row in tiny.rows(task)))
    expected = {task: stock(tmp_path / task, base, r=rank) for task, rank in (("taxi", 2), ("hotel", 16))}
    assert main(["tasks", "import", bank, "--from", str(tmp_path / "taxi")]) == 1
    assert "--data" in capsys.readouterr().err
    for task in expected:
        assert main(["tasks", "import", bank, "--from", str(tmp_path / task), "--data", str(data)]) == 0
    model, tokenizer = load_bank(bank)
    for task, logits in expected.items():
        torch.testing.assert_close(tiny.logits(model, task), logits, atol=1e-4, rtol=1e-4)
    outputs = route_by_loss(model, tokenizer, ["cab fare", "room bed"], max_new_tokens=0, shortlist_margin=1000)
    assert [(out.task, out.losses) for out in outputs] == [("taxi", {}), ("hotel", {})]


@pytest.mark.slow
def test_stock_peft_loads_an_export_without_this_package(base_dir, tmp_path):
    model = lora_bank(["taxi", "../a b"], "gpt2")
    save_bank(model, tmp_path / "bank")
    flags = ["--format", "peft", "--output-dir", str(tmp_path / "out"), "--model", base_dir]
    assert main(["export", str(tmp_path / "bank"), *flags]) == 0
    adapters = json.loads((tmp_path / "out" / "router.json").read_text())["adapters"]
    assert {path.name for path in tmp_path.iterdir()} == {"bank", "out"}
    torch.save(
        (tiny.INPUT_IDS, {adapters[task]["path"]: each for task, each in all_logits(model).items()}), tmp_path / "x"
    )
    script = """
import sys, torch, peft
ids, expected = torch.load("x")
for path, logits in expected.items():
    found = peft.AutoPeftModelForCausalLM.from_pretrained(f"out/{path}")(ids).logits
    torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
assert "peft_tcl" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_an_export_replaces_only_an_earlier_one_and_names_each_version(base, tmp_path):
    model, bank, out = lora_bank(), tmp_path / "bank", tmp_path / "out"
    save_bank(model, bank)
    first = export_bank(bank, out, base_model=base)
    model.delete_task("hotel")
    model.add_task("taxi", update=True)
    tiny.perturb(model)
    model.finish_task()
    save_bank(model, bank)
    second = export_bank(bank, out, base_model=base)
    assert second["train"] == first["train"] and second["taxi"]["name"] != first["taxi"]["name"]
    assert {path.name for path in out.iterdir() if path.is_dir()} == {"taxi", "train"}
    with pytest.raises(ValueError, match="neither empty nor an earlier export"):
        export_bank(bank, bank, base_model=base)


def test_what_no_engine_could_load_is_refused_with_the_reason(base_dir, tmp_path):
    save_bank(tiny.bank_model(), tmp_path / "bottleneck")
    with pytest.raises(ValueError, match=r"non-linear.*--method tcl-lora"):
        export_bank(tmp_path / "bottleneck", tmp_path / "out")
    save_bank(lora_bank(model_type="gpt2"), tmp_path / "gpt2")
    with pytest.raises(ValueError, match="convert_lora_to_gguf"):
        export_bank(tmp_path / "gpt2", tmp_path / "out", "gguf", base_dir)
    assert not (tmp_path / "out").exists()


def test_a_lora_of_another_base_or_template_is_refused_and_one_of_a_copy_is_not(tmp_path):
    base = tiny.base_model("llama")
    base.name_or_path = "maker/Tiny-Instruct"
    model, tokenizer = tiny.bank_model([], base, adapter_type="lora"), tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    stock(tmp_path, "maker/Tiny")
    with pytest.raises(ValueError, match="names the base 'maker/Tiny'"):
        import_lora(model, tokenizer, "taxi", tmp_path, prompts("taxi"))
    stock(tmp_path, "unsloth/tiny-instruct-bnb-4bit")
    tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE.replace("<|stop|>", "")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="another chat template"):
        import_lora(model, tokenizer, "taxi", tmp_path, prompts("taxi"))
    tiny.tokenizer(chat_template="{# The same prompts. #}" + tiny.CHAT_TEMPLATE).save_pretrained(tmp_path)
    import_lora(model, tokenizer, "taxi", tmp_path, prompts("taxi"))
    assert model.task_names == ["taxi"]
