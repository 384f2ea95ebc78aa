"""Version 1 trained a `W·E` beside each block's `delta`, which its checkpoints hold."""

import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from peft_tcl import load_bank
from peft_tcl.bank.migrations.generator import dropping_generator_state

LOADERS = {
    "commands": lambda base, bank: load_bank(bank)[0],
    "PeftModel": lambda base, bank: PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), bank),
}


def as_version_1(folder, columns=1):
    """Move a random part of each `delta` into a `W`, under an `E` of 0.5."""
    path = folder / "adapter_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for key, tensor in list(weights.items()):
        if key.endswith(".embedding"):
            tensor.fill_(0.5)
        if key.endswith(".delta"):
            weight = 0.2 * torch.randn(len(tensor), columns)
            weights[key.replace(".delta", ".hyper_weight")] = weight
            tensor -= 0.5 * weight[:, 0]
    save_file(weights, path, metadata={"format": "pt"})


def saved_in_training(base_dir, folder, **config):
    model = tiny.bank_model(["hotel"], AutoModelForCausalLM.from_pretrained(base_dir), **config)
    model.add_task("taxi")
    tiny.perturb(model)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
def test_a_task_in_training_answers_as_it_did(loader, adapter_type, base_dir, tmp_path):
    model = saved_in_training(base_dir, tmp_path, adapter_type=adapter_type)
    as_version_1(tmp_path)
    loaded = LOADERS[loader](base_dir, tmp_path)
    torch.testing.assert_close(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))
    assert torch.equal(tiny.logits(loaded, "hotel"), tiny.logits(model, "hotel"))


def test_the_loader_that_would_lose_a_part_names_the_way(base_dir, tmp_path):
    model = saved_in_training(base_dir, tmp_path / "old")
    as_version_1(tmp_path / "old")
    with pytest.raises(ValueError, match="load_bank"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "old")
    load_bank(tmp_path / "old")[0].save_pretrained(tmp_path / "new")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "new")
    torch.testing.assert_close(tiny.logits(loaded, "taxi"), tiny.logits(model, "taxi"))


def test_a_generator_of_another_shape_is_refused(base_dir, tmp_path):
    saved_in_training(base_dir, tmp_path)
    as_version_1(tmp_path, columns=2)
    with pytest.raises(ValueError, match="hyper_weight does not fit"):
        load_bank(tmp_path)


@pytest.mark.parametrize("library", ["torch", "bitsandbytes"])
@pytest.mark.parametrize("own_rate", [False, True])
def test_each_delta_keeps_its_own_moments(own_rate, library):
    adamw = pytest.importorskip(library).optim.AdamW
    moment = {"torch": "exp_avg", "bitsandbytes": "state1"}[library]
    embedding, first, first_weight, second, second_weight = (torch.zeros(3, requires_grad=True) for _ in range(5))
    together = [[embedding, first, first_weight, second, second_weight], []]
    apart = [[first, second], [], [embedding, first_weight, second_weight]]
    old = adamw([{"params": group} for group in (apart if own_rate else together)])
    for weight in together[0]:
        weight.grad = torch.randn(3)
    old.step()

    new = adamw([{"params": group} for group in [[first, second], [], []][: 2 + own_rate]])
    with dropping_generator_state(new):
        new.load_state_dict(old.state_dict())
    assert len(new.state) == 2
    for weight in (first, second):
        torch.testing.assert_close(new.state[weight][moment], 0.1 * weight.grad)
