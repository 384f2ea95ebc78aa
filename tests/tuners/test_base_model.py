from pathlib import Path

import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.baselines import FullWeightsConfig

FIXTURES = Path(__file__).parents[1] / "released" / "early"
REFUSAL = "another base model.*merging a LoRA"
COPIES = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    "fp16": {"dtype": torch.float16},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


def load(folder, copy="fp32"):
    options = COPIES[copy]
    if options and "dtype" not in options:
        pytest.importorskip("bitsandbytes")
        options = {"quantization_config": BitsAndBytesConfig(**options), "device_map": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def merged(base, share):
    """With a LoRA merged in, which moves each of its matrices by this share of their norm."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(init_lora_weights=False))
    for layer in model.modules():
        if hasattr(layer, "get_delta_weight"):
            layer.lora_B["default"].weight *= share * layer.weight.norm() / layer.get_delta_weight("default").norm()
    return model.merge_and_unload()


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def base(request, tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"), model_type=request.param, hidden_size=128)


@pytest.mark.parametrize("trained_on", ["fp32", "nf4"])
def test_every_rounded_or_quantised_copy_loads(trained_on, base, tmp_path):
    tiny.bank_model(["hotel"], load(base, trained_on)).save_pretrained(tmp_path)
    for copy in COPIES:
        model = PeftModel.from_pretrained(load(base, copy), tmp_path)
        assert model.task_names == ["hotel"]


@pytest.mark.parametrize(("copy", "share"), [("fp32", 0.002), ("bf16", 0.01), ("int8", 0.02), ("nf4", 0.1)])
def test_a_merged_lora_is_refused(copy, share, base, tmp_path):
    tiny.bank_model(["hotel"], load(base)).save_pretrained(tmp_path / "bank")
    merged(load(base), share).save_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match=REFUSAL):
        PeftModel.from_pretrained(load(tmp_path / "merged", copy), tmp_path / "bank")


def test_blocks_that_keep_their_order_and_not_their_size_are_refused(base_dir, tmp_path):
    tiny.bank_model(["hotel"], load(base_dir)).save_pretrained(tmp_path)
    other = load(base_dir)
    for weight in other.transformer.h.parameters():
        weight.data *= 2
    with pytest.raises(ValueError, match=REFUSAL):
        PeftModel.from_pretrained(other, tmp_path)


def test_tasks_do_not_travel_to_a_bank_on_a_merged_base(base, tmp_path):
    tiny.bank_model(["hotel"], load(base)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=REFUSAL):
        tiny.bank_model(["taxi"], merged(load(base), 0.01)).import_tasks(tmp_path)


def test_a_base_whose_blocks_are_not_in_memory_is_not_refused(base_dir, tmp_path):
    tiny.bank_model(["hotel"], load(base_dir)).save_pretrained(tmp_path)
    partial = load(base_dir)
    partial.transformer.h[1].to("meta")
    saved = open_bank(tmp_path).bank.base
    found = tiny.fresh_model(partial).base_model.model.transformer.h[0].twa.bank.base
    assert 0 < len(found.weight_samples) < len(saved.weight_samples)
    saved.check_same(found)


def test_a_bank_of_full_weights_brings_its_own_blocks(base, tmp_path):
    model = get_peft_model(load(base), FullWeightsConfig(task_type="CAUSAL_LM"))
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(merged(load(base), 0.1), tmp_path)
    assert torch.equal(*(each.eval()(input_ids=tiny.INPUT_IDS).logits for each in (model, loaded)))


def test_a_bank_without_samples_gains_them_when_it_is_saved_with_its_base(tmp_path):
    assert open_bank(FIXTURES / "twa-v1").bank.base.weight_samples is None
    save_bank(PeftModel.from_pretrained(load(FIXTURES / "base"), FIXTURES / "twa-v1"), tmp_path)
    PeftModel.from_pretrained(load(FIXTURES / "base", "bf16"), tmp_path)
    with pytest.raises(ValueError, match=REFUSAL):
        PeftModel.from_pretrained(merged(load(FIXTURES / "base"), 0.2), tmp_path)
