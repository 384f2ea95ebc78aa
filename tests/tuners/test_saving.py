import json
import shutil

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from peft_tcl import TWAConfig
from peft_tcl.bank.loading import load_bank, read_bank
from peft_tcl.bank.saving import save_bank

NAMES = ["hotel", "hotel_2", "weight", "a.b", "a/b", "..", "default", "twa_", "café\n"]
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LOADERS = {
    "PeftModel": lambda base, bank: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), bank),
    "low_memory": lambda base, bank: PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), bank, low_cpu_mem_usage=True
    ),
    "AutoPeftModel": lambda base, bank: AutoPeftModelForCausalLM.from_pretrained(bank),
    "AutoModel": lambda base, bank: AutoModelForCausalLM.from_pretrained(bank),
    "commands": lambda base, bank: load_bank(bank)[0],
}


def saved(base_dir, folder, names=tuple(tiny.WORDS), **config):
    model = tiny.bank_model(names, AutoModelForCausalLM.from_pretrained(base_dir), **config)
    model.save_pretrained(folder)
    return model


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_weights(folder, edit):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    edit(weights)
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("hypernetwork", ["affine", "linear", "none"])
def test_every_loader_restores_every_task_bit_for_bit(loader, hypernetwork, base_dir, tmp_path):
    model = saved(base_dir, tmp_path, NAMES, hypernetwork=hypernetwork)
    assert {path.name for path in tmp_path.iterdir()} - {"README.md"} == {CONFIG, WEIGHTS}
    assert all(".twa." in key for key in load_file(tmp_path / WEIGHTS))
    assert json.loads((tmp_path / CONFIG).read_text())["tasks"] == NAMES

    loaded = LOADERS[loader](base_dir, tmp_path)
    for name in NAMES:
        assert torch.equal(tiny.logits(loaded, name), tiny.logits(model, name))
    if loader != "AutoModel":
        for each in (model, loaded):
            torch.manual_seed(1)
            each.add_task("next")
            tiny.perturb(each)
        assert loaded.task_names == [*NAMES, "next"]
        assert torch.equal(tiny.logits(loaded, "next"), tiny.logits(model, "next"))


@pytest.mark.parametrize("loader", ["PeftModel", "AutoModel"])
@pytest.mark.parametrize("config", [{}, {"target_modules": ["self_attn", "mlp"]}, {"layers_to_transform": [2, 10]}])
def test_an_open_task_and_chosen_targets_are_restored(loader, config, tmp_path):
    base = tiny.save_base(tmp_path / "base", model_type="llama", num_hidden_layers=11)
    model = saved(base, tmp_path / "bank", **config)
    model.add_task("bus")
    tiny.perturb(model)
    model.save_pretrained(tmp_path / "bank")
    loaded = LOADERS[loader](base, tmp_path / "bank")
    assert torch.equal(loaded(input_ids=tiny.INPUT_IDS).logits, tiny.logits(model, "bus"))
    assert torch.equal(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))


def test_any_adapter_name_and_a_plain_state_dict_work(tmp_path):
    model = get_peft_model(tiny.base_model(), TWAConfig(task_type="CAUSAL_LM"), adapter_name="mine")
    model.add_task("hotel")
    tiny.perturb(model)
    model.finish_task()
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny.base_model(), tmp_path / "mine", adapter_name="other")
    copied = get_peft_model(tiny.base_model(seed=5), TWAConfig(task_type="CAUSAL_LM"), adapter_name="mine")
    copied.load_state_dict(model.state_dict())
    for each in (loaded, copied):
        assert torch.equal(tiny.logits(each, "hotel"), tiny.logits(model, "hotel"))


@pytest.mark.parametrize("loader", LOADERS)
def test_the_weights_outrank_the_config_of_an_earlier_save(loader, base_dir, tmp_path):
    model = saved(base_dir, tmp_path / "bank", ["hotel"])
    shutil.copy(tmp_path / "bank" / CONFIG, tmp_path)
    model.add_task("taxi")
    tiny.perturb(model)
    model.finish_task()
    model.save_pretrained(tmp_path / "bank")
    shutil.copy(tmp_path / CONFIG, tmp_path / "bank")
    loaded = LOADERS[loader](base_dir, tmp_path / "bank")
    assert loaded.peft_config["default"].tasks == ["hotel", "taxi"]
    assert torch.equal(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))


@pytest.mark.parametrize("loader", ["PeftModel", "AutoModel", "commands"])
def test_any_missing_tensor_is_an_error(loader, base_dir, tmp_path):
    model = saved(base_dir, tmp_path)
    for key in list(load_file(tmp_path / WEIGHTS)):
        model.save_pretrained(tmp_path)
        edit_weights(tmp_path, lambda weights, key=key: weights.pop(key))
        # Without a manifest, Transformers' own loader finds that the rows do not fit.
        with pytest.raises((ValueError, RuntimeError), match=r"damaged.*missing|ignore_mismatched_sizes"):
            LOADERS[loader](base_dir, tmp_path)


def test_a_refused_load_changes_nothing(base_dir, tmp_path):
    saved(base_dir, tmp_path, ["bus"])
    key = "base_model.model.transformer.h.1.twa.twa_weights.rows"
    edit_weights(tmp_path, lambda weights: weights.update({key: weights[key][:, :5].contiguous()}))
    model = tiny.bank_model()
    before = tiny.logits(model, "hotel")
    with pytest.raises(ValueError, match=r"h\.1\.twa.*rows is .*\(1, 5\)"):
        model.load_adapter(tmp_path, "default")
    assert model.task_names == list(tiny.WORDS)
    assert torch.equal(tiny.logits(model, "hotel"), before)


@pytest.mark.parametrize("loader", ["PeftModel", "AutoPeftModel", "commands"])
def test_a_truncated_file_is_named(loader, base_dir, tmp_path):
    saved(base_dir, tmp_path)
    (tmp_path / WEIGHTS).write_bytes((tmp_path / WEIGHTS).read_bytes()[:-100])
    with pytest.raises(ValueError, match=rf"{WEIGHTS} is truncated.*Restore it"):
        LOADERS[loader](base_dir, tmp_path)


@pytest.mark.parametrize(
    ("base", "cause"),
    [
        ({"seed": 1}, "same shape but other weights"),
        ({"hidden_size": 16}, "needs a gpt2 of width 32"),
        ({"num_hidden_layers": 3}, "this is a gpt2 of width 32 with 3"),
        ({"model_type": "llama"}, "this is a llama"),
    ],
)
def test_the_wrong_base_model_is_refused(base, cause, base_dir, tmp_path):
    saved(base_dir, tmp_path)
    with pytest.raises(ValueError, match=f"another base model.*{cause}.*Load it onto"):
        PeftModel.from_pretrained(tiny.base_model(**base), tmp_path)


def test_the_right_base_model_loads_in_another_dtype(base_dir, tmp_path):
    saved(base_dir, tmp_path)
    assert PeftModel.from_pretrained(tiny.base_model().bfloat16(), tmp_path).task_names == list(tiny.WORDS)


@pytest.mark.parametrize("loader", ["PeftModel", "AutoModel", "commands"])
def test_a_config_that_disagrees_or_a_newer_format_is_refused(loader, base_dir, tmp_path):
    saved(base_dir, tmp_path)
    edit_config(tmp_path, norm="post")
    with pytest.raises(ValueError, match=r"saved with \{'norm': 'pre'\}"):
        LOADERS[loader](base_dir, tmp_path)

    edit_config(tmp_path, norm="pre", format_version=3)
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        LOADERS[loader](base_dir, tmp_path)

    edit_config(tmp_path, format_version=1)
    newer = torch.tensor(list(b'{"format_version": 3}'), dtype=torch.uint8)
    edit_weights(tmp_path, lambda weights: weights.update({k: newer for k in weights if k.endswith("_extra_state")}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        LOADERS[loader](base_dir, tmp_path)


def test_a_save_that_fails_leaves_the_earlier_bank(base_dir, tmp_path, monkeypatch):
    model = saved(base_dir, tmp_path)
    model.delete_task("taxi")

    def disk_full(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(TWAConfig, "save_pretrained", disk_full)
    with pytest.raises(OSError, match="No space"):
        save_bank(model, tmp_path)
    assert read_bank(tmp_path)[1].tasks == list(tiny.WORDS)
    assert not list(tmp_path.glob(".*"))
