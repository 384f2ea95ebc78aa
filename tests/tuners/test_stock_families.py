"""LoRAs pass between a bank and stock PEFT on wrapped and hybrid bases, and give the same logits."""

import json
import logging

import families
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from peft_tcl import TWAConfig, import_lora, load_bank
from peft_tcl.bank.base_model import auto_class
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.serving import export_bank

PROMPTS = [row["prompt"] for row in tiny.rows("taxi")]


def empty_bank(base, **settings):
    return new_bank(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", router_encoder=None, **settings))


def exported(model, folder):
    save_bank(model, folder / "bank")
    export_bank(folder / "bank", folder / "loras")
    return folder / "loras" / "taxi"


def with_random_task(model):
    model.add_task("taxi")
    tiny.perturb(model)
    model.finish_task()
    return model.eval()


@torch.no_grad()
def check_same(stock, model):
    ours = tiny.logits(model.eval(), "taxi")
    torch.testing.assert_close(stock.eval()(input_ids=tiny.INPUT_IDS).logits, ours, atol=2e-4, rtol=2e-4)
    assert not torch.allclose(ours, tiny.logits(model, None), atol=1e-2)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("family", [*families.WRAPPERS, "qwen3_5", "lfm2", "granite4_h", "mamba", "mamba2"])
def test_an_export_loads_in_stock_peft(family, tmp_path):
    base = families.save_base(family, tmp_path / "base")
    model = with_random_task(empty_bank(base)[0])
    stock = auto_class(AutoConfig.from_pretrained(base)).from_pretrained(base)
    stock = PeftModel.from_pretrained(stock, exported(model, tmp_path))
    assert len(stock.targeted_module_names) == len(model.targeted_module_names)
    check_same(stock, model)


@pytest.mark.parametrize("layers", [None, [0]])
def test_an_export_of_qwen3_5_loads_with_its_wrapper_and_without(layers, tmp_path):
    base = families.save_base("qwen3_5_vision", tmp_path / "base")
    model = with_random_task(empty_bank(base, layers_to_transform=layers)[0])
    folder = exported(model, tmp_path)
    for loader in (AutoModelForCausalLM, AutoModelForImageTextToText):
        check_same(PeftModel.from_pretrained(loader.from_pretrained(base), folder), model)
    check_same(AutoModelForCausalLM.from_pretrained(folder), model)
    other, tokenizer = empty_bank(base)
    import_lora(other, tokenizer, "taxi", folder, PROMPTS)
    torch.testing.assert_close(tiny.logits(other.eval(), "taxi"), tiny.logits(model, "taxi"))


def test_a_saved_bank_that_adapts_mambas_out_proj_opens_whole_and_its_export_warns(tmp_path, caplog):
    base = families.save_base("mamba2", tmp_path / "base")
    model = with_random_task(empty_bank(base, target_modules=["in_proj", "out_proj"])[0])
    save_bank(model, tmp_path / "old")
    path = tmp_path / "old" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": "all-linear"}))
    loaded, _ = load_bank(tmp_path / "old")
    assert torch.equal(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))
    with caplog.at_level(logging.WARNING):
        folder = exported(loaded, tmp_path)
    assert "PEFT will not load them" in caplog.text
    with pytest.raises(ValueError, match="out_proj"):
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)


OTHER_WRAPPERS = [pytest.param(each, marks=pytest.mark.slow) for each in ("gemma3_vision", "ministral3_vision")]


@pytest.mark.parametrize("family", ["qwen3_5_vision", *OTHER_WRAPPERS])
def test_a_lora_of_the_whole_wrapper_is_imported_and_trained_further(family, tmp_path, caplog):
    base = families.save_base(family, tmp_path / "base")
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, alpha_pattern={"up_proj": 3})
    stock = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    stock.save_pretrained(tmp_path / "lora")
    model, tokenizer = empty_bank(base)
    with caplog.at_level(logging.WARNING):
        import_lora(model, tokenizer, "taxi", tmp_path / "lora", PROMPTS)
    assert "layers for images" in caplog.text
    check_same(stock, model)
    trainer = tiny.trainer(
        model, tmp_path / "run", options={"processing_class": tokenizer}, max_steps=2, warmup_steps=0
    )
    trainer.train_task("hotel", tiny.dataset("hotel"))
    assert not torch.equal(tiny.logits(model.eval(), "hotel"), tiny.logits(model, None))


def test_a_lora_with_the_names_of_transformers_4_is_imported(tmp_path):
    base = families.save_base("gemma3_vision", tmp_path / "base")
    model = with_random_task(empty_bank(base)[0])
    path = exported(model, tmp_path) / "adapter_model.safetensors"
    old = {key.replace("model.language_model", "language_model.model"): each for key, each in load_file(path).items()}
    save_file({key: each.clone() for key, each in old.items()}, path)
    other, tokenizer = empty_bank(base)
    import_lora(other, tokenizer, "taxi", path.parent, PROMPTS)
    torch.testing.assert_close(tiny.logits(other.eval(), "taxi"), tiny.logits(model, "taxi"))


def test_a_model_that_writes_no_text_is_refused_in_a_sentence(tmp_path):
    AutoConfig.for_model("vit").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"^A vit model does not write text"):
        empty_bank(str(tmp_path))
