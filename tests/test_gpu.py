"""The main job on a CUDA card, against the CPU."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from launching import launch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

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

    on_gpu = tiny.logits(model, "taxi")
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


@pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
def test_tasks_are_learned_on_a_4_bit_base_and_load_again(adapter_type, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    whole = tiny.save_base(tmp_path / "whole", model_type="llama", hidden_size=64, intermediate_size=128)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    for part in (AutoModelForCausalLM.from_pretrained(whole, quantization_config=nf4), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    model = tiny.fresh_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), adapter_type=adapter_type)
    trainer = tiny.trainer(model, tmp_path / "run", use_cpu=False, max_steps=80, bf16=True, gradient_checkpointing=True)
    trainer.train_tasks({task: tiny.dataset(task) for task in tiny.WORDS})
    trainer.save_model(str(tmp_path / "bank"))

    loaded, tokenizer = load_bank(tmp_path / "bank")
    layer = loaded.get_base_model().model.layers[0].mlp.up_proj
    assert isinstance(layer, bitsandbytes.nn.Linear4bit) and layer.weight.is_cuda
    outputs = route_by_loss(loaded, tokenizer, PROMPTS, max_new_tokens=3)
    assert [(out.task, out.text) for out in outputs] == [(task, task) for task in tiny.WORDS for _ in range(4)]


@pytest.mark.slow
def test_a_base_under_fsdp_trains_resumes_and_routes_as_a_whole_one_does(tmp_path):
    """On two GPUs where there are two. With one, FSDP wraps the blocks but gathers nothing."""
    path = Path(__file__).parent / "training" / "sharded_processes.py"
    script = SimpleNamespace(**runpy.run_path(str(path)))
    processes = min(2, torch.cuda.device_count())
    script.save_inputs(tmp_path)
    launch("fsdp.yaml", path, tmp_path, tmp_path, processes=processes)
    sharded = torch.load(tmp_path / "0.pt")

    assert sharded["resuming"]["stopped"] == (sharded["resuming"]["unbroken"][0], 3)
    for case in script.CASES:
        alone = script.library(case, tmp_path / f"{case}-alone", batch_size=4 * processes, use_cpu=False)
        assert sharded[case]["is_sharded"] and not alone["is_sharded"]
        assert sharded[case]["held"] == 1 / processes
        assert sharded[case]["answers"] == alone["answers"]
        for task in script.TASKS:
            learned = (alone["logits"][task] - alone["start"][task]).norm()
            assert (sharded[case]["logits"][task] - alone["logits"][task]).norm() < 1e-3 * learned
