"""What users of PEFT and Transformers already type works on a bank as their docs say, or is refused."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from peft_tcl import MaskedAdapterConfig, load_bank, score_tasks, use_task
from peft_tcl.bank.saving import save_bank
from peft_tcl.baselines import LoraBankConfig
from peft_tcl.cli import main

IDS = tiny.INPUT_IDS
KINDS = {
    "bottleneck": {},
    "lora": {"adapter_type": "lora"},
    "masked": {"tuner": MaskedAdapterConfig},
    "one lora a task": {"tuner": lambda bottleneck_size, **config: LoraBankConfig(**config)},
}
each_kind = pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)


def lora():
    return LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)


def in_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@each_kind
def test_adapter_names_picks_each_rows_task(config):
    model = tiny.bank_model(**config)
    found = model(input_ids=IDS, adapter_names=["taxi", "__base__", "default"]).logits
    assert torch.equal(found, tiny.logits(model, ["taxi", None, "train"]))
    assert torch.allclose(found[1], tiny.base_model()(IDS).logits[1], atol=1e-5)
    assert not torch.allclose(found[0], model(IDS).logits[0], atol=1e-2)


def test_adapter_names_holds_for_beams_and_a_wrong_one_is_refused():
    model, names = tiny.bank_model(), ["hotel", "__base__", "taxi"]
    beams = GenerationConfig(max_new_tokens=4, num_beams=2, num_return_sequences=2, pad_token_id=0)
    found = model.generate(input_ids=IDS, adapter_names=names, generation_config=beams)
    with use_task(model, ["hotel", None, "taxi"]):
        assert torch.equal(found, model.generate(input_ids=IDS, generation_config=beams))
    assert not torch.equal(found, model.generate(input_ids=IDS, generation_config=beams))
    for wrong, message in ((["cab"] * 3, "Unknown task 'cab'"), (names[:2], "2 names"), ("taxi", "Pass a list")):
        with pytest.raises((ValueError, TypeError), match=message):
            model(IDS, adapter_names=wrong)
    with pytest.raises(ValueError, match="Only a PeftModel"):
        model.get_base_model()(IDS, adapter_names=names)
    assert torch.equal(model(IDS).logits, tiny.logits(model, "train"))


def test_a_task_is_no_adapter_to_set_and_setting_none_runs_the_base():
    model = tiny.bank_model()
    with pytest.raises(ValueError, match="Pick a task with use_task"):
        model.base_model.set_adapter("taxi")
    model.base_model.set_adapter([])
    assert torch.equal(model(IDS).logits, tiny.base_model()(IDS).logits)


@each_kind
def test_disabling_in_one_thread_leaves_use_task_and_routing_in_another_alone(config):
    model, base = tiny.bank_model(**config), tiny.base_model()(IDS).logits

    def under_tasks():
        return tiny.logits(model, "taxi"), score_tasks(model, tiny.tokenizer(), ["cab fare"])

    expected = under_tasks()
    with model.disable_adapter():
        assert all(map(torch.equal, in_another_thread(under_tasks), expected))
        assert torch.equal(in_another_thread(lambda: model(IDS).logits), base)
        assert torch.equal(tiny.logits(model, "taxi"), base)


@each_kind
@pytest.mark.parametrize("is_trainable", [False, True])
def test_disabling_neither_freezes_nor_unfreezes(config, is_trainable, tmp_path):
    tiny.bank_model(**config).save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(tiny.base_model(), tmp_path, is_trainable=is_trainable)
    before = [weight.requires_grad for weight in model.parameters()]
    with model.disable_adapter():
        assert [weight.requires_grad for weight in model.parameters()] == before
    assert [weight.requires_grad for weight in model.parameters()] == before and any(before) == is_trainable


@pytest.mark.filterwarnings("ignore:Already found", "ignore:You are trying to modify")
@each_kind
def test_transformers_own_adapter_methods(config, tmp_path):
    bank = tiny.bank_model(**config)
    bank.save_pretrained(tmp_path / "bank")
    get_peft_model(tiny.base_model(), lora()).save_pretrained(tmp_path / "lora")
    assert bank.get_model_status().peft_types == {"default": bank.peft_type.value}
    model = tiny.base_model()
    model.load_adapter(tmp_path / "bank")
    model = copy.deepcopy(model)
    for add in (
        lambda: model.load_adapter(tmp_path / "lora", "other"),
        lambda: model.add_adapter(lora(), "other"),
        lambda: get_peft_model(model, lora()),
    ):
        with pytest.raises(ValueError, match="a bank must be a model's only adapter"):
            add()
    assert list(model.peft_config) == ["default"] and torch.equal(tiny.logits(model, "taxi"), tiny.logits(bank, "taxi"))
    model.delete_adapter("default")
    assert torch.equal(model(IDS).logits, tiny.base_model()(IDS).logits)
    model.load_adapter(tmp_path / "bank", "again")
    assert torch.equal(tiny.logits(model, "taxi"), tiny.logits(bank, "taxi"))


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("tied", "by_peft"), [(True, True), (False, False)])
def test_a_bank_saved_with_resized_embeddings_loads_everywhere_and_keeps_them(tied, by_peft, tmp_path):
    base = tiny.save_base(tmp_path / "base", model_type="llama", tie_word_embeddings=tied)
    first, resized, again = (str(tmp_path / name) for name in ("first", "resized", "again"))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    save_bank(tiny.bank_model(["hotel"], AutoModelForCausalLM.from_pretrained(base)), first, tokenizer)
    assert "embedding_rows" not in (tmp_path / "first" / "adapter_config.json").read_text()
    model = AutoPeftModelForCausalLM.from_pretrained(first)
    (model.save_pretrained if by_peft else tiny.trainer(model, tmp_path).save_model)(resized)
    ids = torch.tensor([[7, len(tokenizer) - 1, 9]])
    expected = tiny.logits(model, "hotel", ids)

    (data := tmp_path / "taxi.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("taxi")))
    assert main(["train", "--from", resized, "--data", str(data), "--output-dir", again, "--max-steps", "1"]) == 0
    assert main(["tasks", "rename", again, "taxi", "cab"]) == 0
    for folder in (resized, again):
        for loaded in (
            load_bank(folder)[0],
            AutoPeftModelForCausalLM.from_pretrained(folder),
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder, low_cpu_mem_usage=True),
            AutoModelForCausalLM.from_pretrained(folder),
        ):
            assert torch.equal(tiny.logits(loaded, "hotel", ids), expected)
