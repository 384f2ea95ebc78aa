"""The main job on a CUDA card, against the CPU."""

import copy

import pytest
import tiny
import torch

from peft_tcl import load_bank, route_by_loss, score_tasks
from peft_tcl.bank.loading import new_bank
from peft_tcl.methods import METHODS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = [row["prompt"] for task in tiny.WORDS for row in tiny.rows(task)[::5]]


@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_and_its_bank_gives_the_same_logits_on_a_cpu(name, base_dir, tmp_path):
    method = METHODS[name]
    model, tokenizer = new_bank(base_dir, method.make_config(), name)
    assert model.device.type == "cuda"
    recipe = {"max_steps": 12, "learning_rate": 3e-3, "gradient_accumulation_steps": 1, "disable_tqdm": True}
    trainer = method.make_trainer(model, method.make_arguments(str(tmp_path / "run"), False, **recipe), tokenizer)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    trainer.save_model(str(tmp_path / "bank"))
    assert len(route_by_loss(model, tokenizer, PROMPTS, max_new_tokens=3)) == len(PROMPTS)

    on_gpu = tiny.logits(model, "taxi", tiny.INPUT_IDS.cuda()).cpu()
    assert not torch.allclose(on_gpu, tiny.base_model()(tiny.INPUT_IDS).logits, atol=1e-2)
    loaded, _ = load_bank(tmp_path / "bank")
    torch.testing.assert_close(tiny.logits(loaded.cpu(), "taxi"), on_gpu, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
def test_tasks_are_learned_in_16_bits_and_routed(adapter_type, precision, tmp_path):
    model = tiny.fresh_model(adapter_type=adapter_type)
    trainer = tiny.trainer(model, tmp_path, use_cpu=False, max_steps=80, **{precision: True})
    trainer.train_tasks({task: tiny.dataset(task) for task in tiny.WORDS})
    outputs = route_by_loss(model, tiny.tokenizer(), PROMPTS, max_new_tokens=3)
    assert [(out.task, out.text) for out in outputs] == [(task, task) for task in tiny.WORDS for _ in range(4)]


@pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
def test_exact_scores_equal_those_on_a_cpu(adapter_type):
    model = tiny.bank_model(adapter_type=adapter_type)
    on_gpu = score_tasks(copy.deepcopy(model).cuda(), tiny.tokenizer(), PROMPTS)
    torch.testing.assert_close(on_gpu, score_tasks(model, tiny.tokenizer(), PROMPTS), atol=1e-4, rtol=1e-4)
